"""The inference cache: each layer's keys and values or recurrent state, so a new token costs one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class LayerStates(Protocol):
    """The states of all layers that have one kind of mixer. They lie together, so that a copy is quick."""

    # Whether a slot can go on from any earlier token. Such states must also ignore padding.
    can_rewind: bool

    def copy(self, source: int, target: int, length: int, start: int) -> None:
        """Copy a slot's states. States that can rewind need only the tokens from `start` to `length`."""


class ModelCache:
    """A cache for `slots` sequences of `capacity` tokens. It keeps their ids too, to recompute states."""

    def __init__(self, states: dict[str, LayerStates], slots: int, capacity: int) -> None:
        self.states, self.slots, self.capacity = states, slots, capacity  # the states by mixer
        self.can_rewind = all(one.can_rewind for one in states.values())
        self.tokens: list[list[int]] = [[] for _ in range(slots)]
        self._tokens_in_states = [0] * slots  # more than a slot's tokens, after a copy of only a prefix

    def write_tokens(self, slot: int, start: int, tokens: Sequence[int]) -> bool:
        """Replace a slot's tokens from `start` on. Returns whether its states can go on from there."""
        if (end := start + len(tokens)) > self.capacity:
            raise ValueError(f"{end} tokens do not fit a cache of {self.capacity}")
        continues = self.can_rewind or start == self._tokens_in_states[slot]
        self.tokens[slot][start:], self._tokens_in_states[slot] = tokens, end
        return continues

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        for states in self.states.values():
            states.copy(source, target, length, start)
        self.tokens[target] = self.tokens[source][:length]
        self._tokens_in_states[target] = self._tokens_in_states[source]


@dataclass(frozen=True)
class Placement:
    """The slots and positions in a cache of the tokens of one forward pass."""

    cache: ModelCache
    slots: Tensor  # (batch,)
    rows: Tensor | slice  # the same slots; a slice, where they are adjacent, is read without a copy
    positions: Tensor  # (batch, time); padding stands at `cache.capacity`
    # (batch, 1, time, visible), True where a token may look. None if every sequence starts at 0.
    mask: Tensor | None
