"""`--task answer`: the model writes each example's last answer, which is compared with the true one.

Generation is a layer above this one, so the caller hands in the function that does it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gptcli.checkpoint.contents import Checkpoint
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.fitting import without_oldest_turns
from gptcli.errors import InputError, notes
from gptcli.evaluation.matching import END_THINK, THINK, is_same_answer, without_reasoning
from gptcli.evaluation.scoring import encoder_of
from gptcli.evaluation.tasks import Graded, TaskScore, accuracy_and_error
from gptcli.tokenizer.messages import as_context

_SPARE_TOKENS = 16
_REASONING_TOKENS = 2048
_OPENS_REASONING = re.compile(rf"{THINK}\s*\Z")


@dataclass(frozen=True)
class AnswerScore(TaskScore):
    cut_short: int  # answers that had not ended at the limit of tokens, all of which count as wrong


class AnswerRequest(NamedTuple):
    """The prompt that the model gets for one example."""

    text: str  # a plain prompt, or a conversation's last message
    tokens: list[int]
    end_ids: frozenset[int]
    templated: bool


class GeneratedAnswer(NamedTuple):
    text: str
    ended: bool  # by an end token, and not by the limit


# Given requests and the most tokens for each, yields each one's place in the list and its greedy reply.
Generate = Callable[[Sequence[AnswerRequest], int], Iterator[tuple[int, GeneratedAnswer]]]


class _Case(NamedTuple):
    request: AnswerRequest
    expected: str
    has_tool_calls: bool
    opening: str  # of a reasoning block, if the chat template ends the prompt with one
    limit: int


def score_answers(
    checkpoint: Checkpoint,
    examples: Mapping[int, Example],
    generate: Generate,
    *,
    max_tokens: int | None = None,
    encoder: ExampleEncoder | None = None,
    on_progress: Callable[[int], object] = lambda count: None,
) -> Graded:
    """Generate and grade each example's last answer. `examples` are keyed by their place in the data."""
    cases = dict(zip(examples, _cases(checkpoint, examples, encoder or encoder_of(checkpoint)), strict=True))
    replies: dict[int, GeneratedAnswer] = {}

    def answer(limits: Mapping[int, int]) -> Iterator[int]:
        """Generate replies and yield their indexes. Examples with the same limit share batches."""
        groups: dict[int, list[int]] = defaultdict(list)
        for index, limit in limits.items():
            groups[limit].append(index)
        for limit, group in groups.items():
            for place, reply in generate([cases[index].request for index in group], limit):
                replies[group[place]] = reply._replace(text=cases[group[place]].opening + reply.text)
                yield group[place]

    reasoning = {}
    for index in answer({index: max_tokens or case.limit for index, case in cases.items()}):
        text, ended = replies[index]
        if max_tokens is None and not ended and text.lstrip().startswith(THINK):
            reasoning[index] = cases[index].limit + _REASONING_TOKENS
        else:
            on_progress(1)
    for _ in answer(reasoning):  # only these need room to think, and any other could ramble for as long
        on_progress(1)

    right, records = [], []
    for index, case in cases.items():
        text, ended = replies[index]
        right.append(ended and is_same_answer(text, case.expected, has_tool_calls=case.has_tool_calls))
        records.append(
            {
                "index": index,
                "prompt": case.request.text,
                "expected": case.expected,
                "generated": text,
                "finish_reason": "eos" if ended else "length",
            }
        )
    cut_short = sum(not reply.ended for reply in replies.values())
    return Graded(
        AnswerScore(checkpoint.source, *accuracy_and_error(right), len(right), cut_short), right, records
    )


def _cases(
    checkpoint: Checkpoint, examples: Mapping[int, Example], encoder: ExampleEncoder
) -> Iterator[_Case]:
    """Each example's prompt and true answer. A prompt has the tokens that it would have in training."""
    tokenizer, chat, spell = checkpoint.tokenizer, encoder.chat, encoder.text.spell
    endings = [spell([token]) for token in chat.stop_ids]
    if checkpoint.chat_template is None and any(example.templated for example in examples.values()):
        notes.info(f"{checkpoint.source} has no chat template, so it is asked in the one that training adds.")

    for index, example in examples.items():
        *before, turn = example.messages
        try:
            if example.templated:
                asked = _prompt_that_fits(example, encoder, checkpoint.arch.context)
                request = AnswerRequest(before[-1]["content"], asked, chat.stop_ids, True)
            else:
                text = "".join(each["content"] for each in before)
                blank = ({"role": "user", "content": text}, {"role": "assistant", "content": ""})
                marked = encoder.whole(Example(blank, templated=False)).marked
                stops = chat.stop_ids if encoder.control_tokens else tokenizer.stop_ids
                request = AnswerRequest(text, marked.tokens[~marked.scored].tolist(), stops, False)
            expected = _rendered_answer(example, encoder) if turn.get("tool_calls") else turn["content"]
            if encoder.control_tokens or "tool_calls" in turn:
                expected = _without_ending(expected.rstrip(), endings)
            length = len(tokenizer.encode(without_reasoning(expected)))
        except InputError as error:
            raise InputError(f"Example {index + 1:,}, for {checkpoint.source}: {error}") from error
        opens = example.templated and _OPENS_REASONING.search(spell(request.tokens[-16:]))
        opening = opens[0] if opens else ""
        if opening and "tool_calls" in turn and not expected.lstrip().startswith(THINK):
            expected = expected.rpartition(END_THINK)[2]
        # A power of two, so that there are few different limits, and none depends on the other examples.
        limit = 1 << (2 * length + _SPARE_TOKENS - 1).bit_length()
        yield _Case(request, expected, bool(turn.get("tool_calls")), opening, limit)


def _prompt_that_fits(example: Example, encoder: ExampleEncoder, context: int) -> list[int]:
    """The prompt for the last answer, without its oldest turns if the two are longer than the context."""

    def prompt(kept: Example) -> list[int]:
        return encoder.chat_for(kept).prompt(list(kept.messages[:-1]), kept.tools, kept.options)

    room = context - len(encoder.tokenizer.encode(example.messages[-1]["content"]))
    if len(tokens := prompt(example)) <= room:
        return tokens
    shorter = without_oldest_turns(example, lambda kept: len(prompt(kept)) <= room)
    return prompt(shorter) if shorter else tokens


def _rendered_answer(example: Example, encoder: ExampleEncoder) -> str:
    """The last answer as the template writes it, which has a syntax of its own for tool calls."""
    *before, last = example.messages
    last = {key: value for key, value in last.items() if key != "train_detail"}
    encoded = encoder.single(replace(example, messages=(*as_context(before), last)))
    return "".join(text for text, scored in encoded.stretches if scored)


def _without_ending(text: str, endings: list[str]) -> str:
    return next((text.removesuffix(ending) for ending in endings if ending and text.endswith(ending)), text)
