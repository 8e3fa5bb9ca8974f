"""The inference cache: each layer's keys and values or recurrent state, so a new token costs one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gptcli.model.saved_states import SavedStates


class LayerStates(Protocol):
    """The states of all layers that have one kind of mixer. They lie together, so that a copy is quick."""

    # Whether a slot can go on from any earlier token. Such states must also ignore padding.
    can_rewind: bool

    def copy(self, source: int, target: int, length: int, start: int) -> None:
        """Copy the states of a slot's tokens from `start` to `length`."""


class ModelCache:
    """A cache for `slots` sequences of `capacity` tokens, with their ids for a model that cannot use it."""

    def __init__(self, states: dict[str, LayerStates], slots: int, capacity: int) -> None:
        self.states, self.slots, self.capacity = states, slots, capacity  # the states by mixer
        self.saved = None if all(one.can_rewind for one in states.values()) else SavedStates(slots)
        self.tokens: list[list[int]] = [[] for _ in range(slots)]

    def write_tokens(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        """Replace a slot's tokens from `start` on."""
        if (end := start + len(tokens)) > self.capacity:
            raise ValueError(f"{end} tokens do not fit a cache of {self.capacity}")
        self.tokens[slot][start:] = tokens

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        for states in self.states.values():
            states.copy(source, target, length, start)
        self.tokens[target] = self.tokens[source][:length]
        if self.saved:
            self.saved.copy(source, target, length)


@dataclass(frozen=True)
class Placement:
    """The slots and positions in a cache of the tokens of one forward pass."""

    cache: ModelCache
    slots: Tensor  # (batch,)
    rows: Tensor | slice  # the same slots; a slice, where they are adjacent, is read without a copy
    positions: Tensor  # (batch, time); padding stands at `cache.capacity`
    # (batch, 1, time, visible), True where a token may look. None if every sequence starts at 0.
    mask: Tensor | None
    state_rows: Tensor | None = None  # (2, batch): the recurrent states to read, and those to write
