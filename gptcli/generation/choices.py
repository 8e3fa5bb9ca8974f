"""`classify --choice`: a language model as a classifier, by the probability of each whole label."""

from collections.abc import Sequence

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.engines.base import Engine
from gptcli.engines.row_reader import RowReader
from gptcli.engines.slots import SlotInput
from gptcli.errors import InputError
from gptcli.evaluation.classifier import softmax
from gptcli.generation.prompts import chat_prompt, text_prompt

_ENDINGS = (b"\n", b"\r", b".", b",", b";", b":", b"!", b"?", b")", b'"', "。".encode(), "\uff0c".encode())
_ANSWER_AT_ONCE = {"enable_thinking": False}  # for the template of a model that would reason first


class ChoiceClassifier:
    """Scores a label by the probability that the answer is that label, and then ends.

    An answer ends at an end token, a line break or a punctuation mark. Without that factor, "card" could
    never be less likely than "card lost".
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: SamplingConfig) -> None:
        """The labels are `options.choice`. Of the other options, only the chat's and `batch_size` count."""
        self.labels = tuple(options.choice)
        if len({label.strip() for label in self.labels} - {""}) < max(len(self.labels), 2):
            raise InputError("Give two or more choices, which differ and are not blank.")
        self._engine, self._checkpoint = engine, checkpoint
        self._options = options.updated(heal=False)
        self._reader = RowReader(engine, options.batch_size)
        tokenizer = checkpoint.tokenizer
        self._spellings = {  # by whether a space comes first
            spaced: [
                tokenizer.encode_segment(" " * spaced + label.lstrip(" "), first=False)
                for label in self.labels
            ]
            for spaced in {False, b" " in tokenizer.pieces}
        }
        self.room = max(len(tokens) for spellings in self._spellings.values() for tokens in spellings)
        self._is_ending = np.zeros(engine.arch.vocab_size, np.bool_)
        self._is_ending[: tokenizer.vocab_size] = [(p or b"").startswith(_ENDINGS) for p in tokenizer.pieces]

    def encode(self, text: str) -> list[int]:
        if not text.strip():
            raise InputError("The text is empty, so there is nothing to classify.")
        if self._options.chat:
            messages = [{"role": "user", "content": text}]
            prompt = chat_prompt(messages, self._checkpoint, self._options, variables=_ANSWER_AT_ONCE)
        else:  # a space at the end belongs to the label's first token
            prompt = text_prompt(text.rstrip(" "), self._checkpoint, self._options)
        if (needed := len(prompt.tokens) + self.room) > (context := self._engine.arch.context):
            raise InputError(
                f"The prompt and the longest choice have {needed:,} tokens, but the model's context is "
                f"{context:,}. Shorten the text."
            )
        self._is_ending[list(prompt.end_ids)] = True
        return prompt.tokens

    def probabilities(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The share of each label in the probability of all the labels, (rows, labels)."""
        scores = np.empty((len(rows), len(self.labels)))
        for batch, states in self._reader.batches(rows, self.room):
            spaced = [self._needs_space(rows[index]) for index in batch]
            for kind in set(spaced):
                slots = [slot for slot, each in enumerate(spaced) if each == kind]
                prompts = {slot: rows[batch[slot]] for slot in slots}
                scores[[batch[slot] for slot in slots]] = self._scores(
                    prompts, states[slots], self._spellings[kind]
                )
        return softmax(scores)

    def _needs_space(self, prompt: list[int]) -> bool:
        """Whether a label follows a space, as it does after "Topic:" but not at the start of a line."""
        last = self._checkpoint.tokenizer.pieces[prompt[-1]]
        return bool(last and last[-1:].strip()) and True in self._spellings

    def _scores(
        self, prompts: dict[int, list[int]], states: np.ndarray, spellings: list[list[int]]
    ) -> np.ndarray:
        """The log-probability of each label after the prompts in these slots.

        It walks the tree of the labels' tokens depth first, so what labels begin with is computed once.
        """
        scores = np.zeros((len(prompts), len(spellings)))
        paths = sorted({tuple(tokens[:depth]) for tokens in spellings for depth in range(len(tokens) + 1)})
        for path in paths:
            depth = len(path)
            if path:
                inputs = {slot: SlotInput([*prompt, *path]) for slot, prompt in prompts.items()}
                states = self._reader.slots.hidden(inputs)
            logits = self._engine.logits(states)
            total = _log_sum_exp(logits)
            below = [label for label, tokens in enumerate(spellings) if tuple(tokens[:depth]) == path]
            following = {label: spellings[label][depth] for label in below if len(spellings[label]) > depth}
            is_ending = self._is_ending.copy()
            is_ending[list(following.values())] = False  # the point of "1.5" does not end the label "1"
            for label in below:
                wanted = (
                    logits[:, following[label]]
                    if label in following
                    else _log_sum_exp(logits.compress(is_ending, 1))
                )
                scores[:, label] += wanted - total
        return scores


@np.errstate(all="ignore")  # the caller reports logits that are not finite
def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peaks = logits.max(1)
    return peaks + np.log(np.exp(logits - peaks[:, None]).sum(1))
