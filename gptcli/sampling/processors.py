"""Logit processors: the bias, penalties and masks that change a row of logits before it is sampled.

A processor is a callable from a row of logits to a new row. Its name is what `inspect sampling` shows.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

ArrayT = TypeVar("ArrayT", "Tensor", np.ndarray)


class Correction(NamedTuple):
    """A processor that changes the logits of a few tokens."""

    name: str
    ids: np.ndarray
    amounts: np.ndarray | float  # one for each id, or one for all
    change: Callable[[Any, Any], Any] = operator.add  # from logits and amounts, as arrays or as tensors

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        result, amounts = logits.copy(), self.amounts
        if isinstance(amounts, np.ndarray):
            amounts = amounts.astype(logits.dtype)
        result[self.ids] = self.change(logits[self.ids], amounts)
        return result


class Mask(NamedTuple):
    """A processor that rules out every token that is not allowed."""

    name: str
    allowed: np.ndarray  # a bool for each token

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return np.where(self.allowed, logits, np.float32(-np.inf))


Processor = Correction | Mask


def process(logits: np.ndarray, processors: Iterable[Processor]) -> np.ndarray:
    for processor in processors:
        logits = processor(logits)
    return logits


def ban(ids: np.ndarray) -> Correction:
    """Rule out a few tokens, for which a mask over the whole vocabulary would be slower."""
    return Correction("allowed", ids, -np.inf, _replaced)


def bias_and_penalties(
    options: SamplingConfig, seen: Collection[int], counts: Mapping[int, int]
) -> list[Correction]:
    """The corrections that the options turn on, in order.

    `seen` has the ids of the prompt and the sample. `counts` has only the sample's, since OpenAI's presence
    and frequency penalties leave the prompt out.
    """
    corrections = []
    if bias := options.logit_bias:
        corrections.append(Correction("bias", _ids(bias), np.fromiter(bias.values(), np.float64)))
    if options.repetition_penalty != 1:
        corrections.append(Correction("penalty", _ids(seen), options.repetition_penalty, penalized))
    if options.presence_penalty:
        corrections.append(Correction("presence", _ids(counts), -options.presence_penalty))
    if options.frequency_penalty:
        amounts = -options.frequency_penalty * np.fromiter(counts.values(), np.float32)
        corrections.append(Correction("frequency", _ids(counts), amounts))
    return corrections


@np.errstate(over="ignore")
def penalized(logits: ArrayT, penalty: ArrayT | float) -> ArrayT:
    """Logits under the repetition penalty (Keskar et al., "CTRL", 2019)."""
    if isinstance(logits, np.ndarray):
        return np.where(logits > 0, logits / penalty, logits * penalty)
    return (logits / penalty).where(logits > 0, logits * penalty)


def check_bias(bias: dict[int, float], vocab_size: int) -> None:
    if bias and max(bias) >= vocab_size:
        raise InputError(f"logit_bias names the id {max(bias)}, but the ids are from 0 to {vocab_size - 1}.")


def _replaced(logits: ArrayT, replacements: ArrayT) -> ArrayT:
    return replacements


def _ids(tokens: Collection[int]) -> np.ndarray:
    return np.fromiter(tokens, np.int64, len(tokens))
