"""Tasks with a right answer, scored as lm-evaluation-harness scores them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ScoringConfig
from gptcli.data.prompts import Question
from gptcli.engines.base import Engine, Scores
from gptcli.engines.slots import SlotInput
from gptcli.errors import InputError, notes
from gptcli.evaluation.reading import BatchReader
from gptcli.evaluation.scoring import longest_window, score_targets, windows_at_once
from gptcli.evaluation.statistics import perplexity
from gptcli.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class TaskScore:
    model: str
    accuracy: float
    accuracy_stderr: float | None  # None for a single example
    examples: int


@dataclass(frozen=True)
class LastWordScore(TaskScore):
    perplexity: float  # of the whole word


@dataclass(frozen=True)
class ChoiceScore(TaskScore):
    accuracy_norm: float  # choosing by log-probability per character, which does not favour short answers
    accuracy_norm_stderr: float | None


class Graded(NamedTuple):
    """A task's score, with the result of each example."""

    score: Any  # a `TaskScore`
    right: list[bool]  # for each example
    records: list[dict[str, Any]]  # for each example, what `--mistakes` would write of it


def accuracy_and_error(right: Sequence[bool]) -> tuple[float, float | None]:
    accuracy = sum(right) / len(right)
    return accuracy, math.sqrt(accuracy * (1 - accuracy) / (len(right) - 1)) if len(right) > 1 else None


class _EncodedQuestion(NamedTuple):
    context: list[int]
    endings: list[list[int]]

    @property
    def length(self) -> int:
        """The number of tokens fed. An ending's last token is only predicted."""
        return len(self.context) + max(map(len, self.endings)) - 1


def score_task(
    engine: Engine,
    checkpoint: Checkpoint,
    questions: Sequence[Question],
    options: ScoringConfig,
    on_progress: Callable[[int], object] = lambda count: None,
) -> Graded:
    """Score questions. `on_progress` is called with the number of examples in each batch."""
    encoded = _encode_all(questions, checkpoint.tokenizer, longest_window(engine, options))
    answers: list[list[Scores]] = [[] for _ in questions]
    reader = BatchReader(engine)
    for batch in _batches(engine, encoded, options):
        for index, scores in zip(batch, _score_endings(reader, [encoded[i] for i in batch]), strict=True):
            answers[index] = scores
        on_progress(len(batch))

    records: list[dict[str, Any]] = [
        {"index": index, "prompt": question.query, "expected": question.choices[question.gold]}
        for index, question in enumerate(questions)
    ]
    if options.task == "last-word":
        loss = -math.fsum(word.logprobs.sum() for (word,) in answers) / len(questions)
        right = [bool(word.is_likeliest.all()) for (word,) in answers]
        score = LastWordScore(checkpoint.source, *accuracy_and_error(right), len(questions), perplexity(loss))
        return Graded(score, right, records)

    right, right_per_character = [], []
    for question, endings, record in zip(questions, answers, records, strict=True):
        totals = np.array([ending.logprobs.sum() for ending in endings])
        per_character = totals / [len(choice) for choice in question.choices]
        right.append(int(totals.argmax()) == question.gold)
        right_per_character.append(int(per_character.argmax()) == question.gold)
        record["picked"] = question.choices[totals.argmax()]
    return graded_choices(checkpoint, right, right_per_character, records)


def graded_choices(
    checkpoint: Checkpoint, right: list[bool], right_per_character: list[bool], records: list[dict[str, Any]]
) -> Graded:
    plain, normalised = accuracy_and_error(right), accuracy_and_error(right_per_character)
    return Graded(ChoiceScore(checkpoint.source, *plain, len(right), *normalised), right, records)


def _encode_all(questions: Sequence[Question], tokenizer: Tokenizer, window: int) -> list[_EncodedQuestion]:
    encoded = []
    shortened, bos = 0, tokenizer.prompt_prefix
    for question in questions:
        # Spaces at the end of the query belong to the answer's first token.
        stem = question.query.rstrip()
        context = bos + tokenizer.encode(stem)
        wholes = [bos + tokenizer.encode(f"{question.query} {choice}") for choice in question.choices]
        # A composite token may reach from the query into an answer. It is then scored with the answer.
        while tokenizer.spans_words and any(whole[: len(context)] != context for whole in wholes):
            context.pop()
        endings = [whole[len(context) :] for whole in wholes]
        item = _EncodedQuestion(context or tokenizer.encode_prompt(""), endings)
        if not item.context:
            raise InputError(f"{question.place}: this model has no start token, so it needs a query.")
        excess = max(item.length - window, 0)
        if excess >= max(len(item.context) - len(bos), 1) or not all(endings):
            raise InputError(
                f"{question.place}: an answer needs 1 to {window} tokens, the context of this model."
            )
        shortened += excess > 0
        encoded.append(_EncodedQuestion(bos + item.context[len(bos) + excess :], endings))
    if shortened:
        notes.warning(f"{shortened} examples are longer than the context of {window}, and lose their start.")
    return encoded


def _batches(engine: Engine, encoded: list[_EncodedQuestion], options: ScoringConfig) -> Iterator[list[int]]:
    """Batches of indices, longest first, for little padding and so that a lack of memory shows at once."""
    order = iter(sorted(range(len(encoded)), key=lambda index: -encoded[index].length))
    for first in order:
        longest = encoded[first]
        more = windows_at_once(engine, options, longest.length * len(longest.endings)) - 1
        yield [first, *itertools.islice(order, more)]


def _score_endings(reader: BatchReader, batch: list[_EncodedQuestion]) -> list[list[Scores]]:
    endings = [ending for item in batch for ending in item.endings]
    inputs = [SlotInput(item.context + each[:-1], len(each)) for item in batch for each in item.endings]
    hidden = reader.hidden(inputs, max(item.length for item in batch))
    scores = score_targets(reader.engine, hidden, list(itertools.chain(*endings)), greedy=True)
    cuts = np.cumsum([len(ending) for ending in endings])[:-1]
    each = map(Scores, np.split(scores.logprobs, cuts), np.split(scores.is_likeliest, cuts))
    return [list(itertools.islice(each, len(item.endings))) for item in batch]
