"""The base classes of mixers. Subclass `RecurrentMixer` for a convolution or a recurrence."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.cache import LayerStates, Placement
from gptcli.model.positions import RotaryEmbedding
from gptcli.model.saved_states import NO_STATE, state_rows


class Mixer(nn.Module, ABC):
    """A layer that moves information from earlier tokens to later ones.

    All layers with the same mixer have tensors of the same shapes. `Transformer.initialize` sets their
    `Linear` layers, and zeroes the one named `out`. Other weights stay as the constructor draws them.
    """

    # See `MixerSpec`.
    cached_per_token = 0
    work_per_token = 0
    work_per_pair = 0

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, self.name = layer, arch.mixer(layer)
        self.cache_index = sum(arch.mixer(earlier) == self.name for earlier in range(layer))

    @property
    def state_size(self) -> int:
        return 0

    @abstractmethod
    def forward(self, x: Tensor, rotary: RotaryEmbedding | None, placement: Placement | None) -> Tensor:
        """(batch, time, width) -> the same shape. Without a `placement`, there are no earlier tokens."""

    @abstractmethod
    def new_states(self, layers: int, slots: int, capacity: int, like: Tensor) -> LayerStates:
        """The cache for this many layers with this mixer, with the device and type of `like`."""


class RecurrentStates:
    """Tensors of fixed size that each sum up a text. `SavedStates` knows which text each row has."""

    can_rewind = False

    def __init__(self, values: Tensor) -> None:
        self.values = values  # (layers, rows, *state_shape)

    def copy(self, source: int, target: int, length: int, start: int) -> None:
        """Nothing to do, since slots share rows."""


class RecurrentMixer(Mixer):
    """A mixer that carries a state of fixed size from token to token. The state starts as zeros."""

    state_shape: tuple[int, ...]  # for one sequence
    state_dtype: torch.dtype | None = None  # unset, that of the model

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape)

    @abstractmethod
    def scan(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Mix (batch, time, width) inputs, given the state before them. Returns the state after them too."""

    def forward(self, x: Tensor, rotary: RotaryEmbedding | None, placement: Placement | None) -> Tensor:
        state = x.new_zeros(len(x), *self.state_shape, dtype=self.state_dtype)
        if placement is None:
            return self.scan(x, state)[0]
        states = placement.cache.states[self.name]
        assert isinstance(states, RecurrentStates) and placement.state_rows is not None
        stored, (before, after) = states.values[self.cache_index], placement.state_rows
        state = stored[before].where((before != NO_STATE).view(-1, *[1] * len(self.state_shape)), state)
        mixed, state = self.scan(x, state)
        stored[after] = state.type_as(stored)
        return mixed

    def new_states(self, layers: int, slots: int, capacity: int, like: Tensor) -> RecurrentStates:
        shape = (layers, state_rows(slots) + 1, *self.state_shape)  # the last takes the writes to `NO_STATE`
        return RecurrentStates(like.new_empty(shape, dtype=self.state_dtype))
