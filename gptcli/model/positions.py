"""Position encodings: sinusoids and rotary embeddings (RoPE), which share their frequencies."""

from typing import NamedTuple

import torch
from torch import Tensor

from gptcli.model.architecture import Architecture
from gptcli.model.frequencies import SINUSOID_THETA, rope_frequencies


def inverse_frequencies(size: int, theta: float, device: torch.device | str = "cpu") -> Tensor:
    """Radians per position for each pair of `size` numbers, from 1 down to about 1 / theta."""
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """The fixed encoding that the 2017 transformer adds to its embeddings: sin, cos, sin, cos, ..."""
    angles = positions[..., None] * inverse_frequencies(width, SINUSOID_THETA, positions.device)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., :width]


class RotaryEmbedding(NamedTuple):
    """Rotary position embedding (Su et al., "RoFormer", 2021).

    Queries and keys are rotated by an angle that grows with their position, so their dot product
    depends only on how far apart they are. Number i is paired with number i + rotary_width / 2.
    """

    cos: Tensor  # (batch or 1, time, tables, rotary_width / 2); see `rope_tables`
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, amplitude: float) -> "RotaryEmbedding":
        angles = positions[..., None, None] * frequencies
        return cls(angles.cos() * amplitude, angles.sin() * amplitude)

    def table(self, index: int) -> "RotaryEmbedding":
        return RotaryEmbedding(self.cos[:, :, index : index + 1], self.sin[:, :, index : index + 1])

    def apply(self, x: Tensor) -> Tensor:
        pairs = self.cos.shape[-1]
        first, second, rest = x.split((pairs, pairs, x.shape[-1] - 2 * pairs), dim=-1)  # of each head
        rotated = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat((*rotated, rest) if rest.shape[-1] else rotated, dim=-1).type_as(x)


def rope_tables(arch: Architecture) -> Tensor:
    """`rope_frequencies` from torch's own powers, which match transformers' to the last bit."""
    tables = rope_frequencies(arch, lambda size, theta: inverse_frequencies(size, theta).numpy())
    return torch.tensor(tables, device="cpu")
