"""The events of a scheduler's step. Every sequence ends with one `Finished` or one `Failed`."""

from typing import NamedTuple

from gptcli.errors import RunError
from gptcli.generation.sequence import Sample, Sequence

Alternatives = list[tuple[int, float]]  # ids and their log-probabilities, the likeliest first


class Scored(NamedTuple):
    """A token's log-probability under the model itself, before any sampler setting."""

    id: int
    logprob: float
    top: Alternatives  # as many as the sequence's `alternatives`


class PromptScores(NamedTuple):
    """The log-probabilities of a prompt's tokens. With `score_prompt`, they come before any token."""

    sequence: Sequence
    tokens: list[Scored]  # all but the prompt's first, which nothing predicts


class TokenDrawn(NamedTuple):
    sequence: Sequence
    id: int
    logprob: float
    top: Alternatives
    text: str  # the new text, less any half character or possible start of a stop string


class Finished(NamedTuple):
    sequence: Sequence
    sample: Sample


class Failed(NamedTuple):
    sequence: Sequence
    error: RunError


Event = PromptScores | TokenDrawn | Finished | Failed
