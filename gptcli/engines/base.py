"""The interface of an inference engine, as generation and evaluation use it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.model.architecture import Architecture
from gptcli.sampling.processors import Correction
from gptcli.sampling.sampler import Sampler

CANDIDATES = 1024  # the likeliest tokens of a row, which a device sends to a sampler with a filter


class Feed(NamedTuple):
    """Tokens for one sequence of a batch.

    They follow the first `start` tokens in that slot of the cache and replace whatever came after
    those, so going back is a matter of feeding at an earlier `start`. A mixer whose state cannot rewind
    then reads the tokens since a saved state again (model/saved_states.py).
    """

    slot: int
    start: int
    tokens: Sequence[int]
    outputs: int = 1  # how many of the last tokens need a result; may be 0


class Scores(NamedTuple):
    logprobs: np.ndarray  # of each target
    is_likeliest: np.ndarray  # whether greedy decoding would have picked it; empty unless asked for


class NextDraw(NamedTuple):
    """How to draw a token from a row of logits that is still on the device."""

    corrections: list[Correction]
    sampler: Sampler
    uniform: float


Drawn = tuple[int, float] | np.ndarray  # a token and its log-probability, or else the whole row of logits


class Cache(Protocol):
    """An engine's cache, with room for `slots` sequences of `capacity` tokens."""

    slots: int
    capacity: int

    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        """Copy the first `length` tokens of a slot to `target`, which has the first `start` already."""


class Future(Protocol):
    """A model's `FutureHeads`, as its engine runs them."""

    count: int

    def __call__(self, index: int, states: np.ndarray, tokens: list[int]) -> np.ndarray:
        """Run head `index` on the states that predicted these tokens, giving the next: (tokens, width)."""


CacheT = TypeVar("CacheT", bound=Cache)


class Engine(Protocol[CacheT]):
    """A way to run a model. Each feed has its own slot. Results are float32, a row for each output."""

    name: str
    arch: Architecture

    @staticmethod
    def supports(arch: Architecture) -> bool:
        """Whether the engine computes such a model. The torch engine runs those that the others do not."""

    def new_cache(self, slots: int, capacity: int) -> CacheT: ...

    def forward(self, cache: CacheT, feeds: Sequence[Feed]) -> np.ndarray:
        """Logits, (outputs, vocab)."""

    def hidden(self, cache: CacheT, feeds: Sequence[Feed]) -> np.ndarray:
        """`forward` up to the head, (outputs, width), for when all the logits would not fit at once."""

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """The head, which turns the result of `hidden` into logits."""

    def rough_logits(self, hidden: np.ndarray, context: list[int]) -> np.ndarray:
        """Cheaper `logits`, for drafts. It may give -inf for rare tokens, unless they are in `context`."""

    def score(self, hidden: np.ndarray, targets: np.ndarray, *, greedy: bool) -> Scores:
        """Score `targets[i]` under `logits(hidden)[i]`. An engine on a GPU leaves the logits there."""

    def future(self, checkpoint: Checkpoint, *, exact: bool = False) -> Future:
        """The checkpoint's heads on this engine. Unless `exact`, they may round more than the model does."""


@runtime_checkable
class Narrowing(Protocol):
    """An engine whose logits are on another device than the sampler."""

    def draw(self, cache: Any, feeds: Sequence[Feed], draws: Sequence[NextDraw]) -> list[Drawn]:
        """`forward`, and a draw from each row of its logits."""
