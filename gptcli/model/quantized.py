"""Matrices of 4 to 8 bits a weight: their stored layout, and the layers that run them in PyTorch.

A matrix is W ≈ Q · diag(column_scales) + mean_row, where each group of 32 numbers in a row of Q is
small integers times one scale. A layer computes W(x - center) + bias, and its bias includes the
exact W · center, so the constant part of its input meets no rounding.

A scale is a float16, or a byte that holds its cube root, which spans a wide range in steps of a few percent.
In a matrix from a GGUF file, a group may also have a midpoint, which is added to all its numbers.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.shapes import TILE, Packing
from gptcli.model.shapes import Quantization as Quantization
from gptcli.model.transformer import Transformer


def pack(codes: Tensor, bits: int) -> Tensor:
    """(tiles * TILE, groups, GROUP) unsigned codes -> (bits, tiles, groups, 64) bytes.

    A quad is four neighbouring codes from each row of a tile, and a group has eight. At 8 bits,
    plane q holds quad q. Otherwise it holds the low four bits of quads q and q + 4. At 6 or 7 bits two
    more planes hold the next two, and at 5 or 7 a last one holds the highest. A core reads several
    planes at once faster than one long one.
    """
    fours = codes.contiguous().view(torch.int32).unflatten(0, (-1, TILE))  # moved four bytes at a time
    quads = fours.permute(3, 0, 2, 1).contiguous().view(torch.uint8)  # (8, tiles, groups, 64)
    if bits == 8:
        return quads
    planes = [quads[:4] & 15 | quads[4:] << 4]
    if bits & 2:
        high = quads[:4] >> 4 & 3 | quads[4:] >> 2 & 12
        planes.append(high[0::2] | high[1::2] << 4)
    if bits & 1:
        planes.append((quads >> bits - 1 << _quad_numbers(quads)).sum(0, keepdim=True, dtype=torch.uint8))
    return torch.cat(planes)


def unpack(planes: Tensor) -> Tensor:
    """The inverse of `pack`."""
    bits = len(planes)
    quads = planes if bits == 8 else torch.cat((planes[:4] & 15, planes[:4] >> 4))
    if bits & 2:
        high = torch.stack((planes[4:6] & 15, planes[4:6] >> 4), dim=1).flatten(0, 1)
        quads |= torch.cat((high & 3, high >> 2)) << 4
    if bits & 1:
        quads |= (planes[-1] >> _quad_numbers(planes) & 1) << bits - 1
    fours = quads.view(torch.int32).permute(1, 3, 2, 0).contiguous()  # (tiles, TILE, groups, 8)
    return fours.view(torch.uint8).flatten(0, 1)


def by_tile(numbers: Tensor) -> Tensor:
    """(tiles * TILE, groups, 1) scales or midpoints -> (tiles, groups, TILE), as they are stored."""
    return numbers.view(-1, TILE, numbers.shape[1]).transpose(1, 2).contiguous()


def _by_row(stored: Tensor) -> Tensor:
    """The inverse of `by_tile`."""
    return stored.transpose(1, 2).flatten(0, 1).float()[..., None]


def cubed(roots: Tensor) -> Tensor:
    """The scales, from -1 to nearly 1, that these values of a byte stand for."""
    return (roots / 128 - 1) ** 3


def _quad_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device).view(8, 1, 1, 1)


class QuantizedLinear(nn.Module):
    """A linear layer whose weights stay packed, and are expanded a slice at a time when used."""

    codes: Tensor
    scales: Tensor
    scale_roots: Tensor
    midpoints: Tensor
    column_scales: Tensor
    mean_row: Tensor
    center: Tensor
    bias: Tensor

    def __init__(self, rows: int, columns: int, packing: Packing) -> None:
        super().__init__()
        self.rows, self.columns, self.packing = rows, columns, packing
        for name, (shape, dtype) in packing.tensors(rows, columns).items():
            self.register_buffer(name, torch.empty(shape, dtype=getattr(torch, dtype)))

    def forward(self, x: Tensor) -> Tensor:
        x = x - self.center
        scaled = x * self.column_scales
        weights_per_slice = 2**19 if x.is_cpu else 2**25  # a CPU is fastest within its cache
        step = math.ceil(weights_per_slice / (TILE * self.columns))
        slices = (slice(tile, tile + step) for tile in range(0, self.codes.shape[1], step))
        y = torch.cat([F.linear(scaled, self._expand(tiles)) for tiles in slices], dim=-1)
        return y[..., : self.rows] + self.bias + (x @ self.mean_row)[..., None]

    def read_rows(self, rows: Tensor) -> Tensor:
        """The rows of W at these indices, in any shape."""
        tiles, places = (rows // TILE).unique(return_inverse=True)
        return self._expand(tiles)[places * TILE + rows % TILE] * self.column_scales + self.mean_row

    def _expand(self, tiles: slice | Tensor) -> Tensor:
        """These tiles of Q, as (rows, columns) floats."""
        bits, has_roots, has_midpoints = self.packing
        groups = unpack(self.codes[:, tiles]).float().sub_(2 ** (bits - 1))
        groups *= cubed(_by_row(self.scale_roots[tiles])) if has_roots else _by_row(self.scales[tiles])
        if has_midpoints:
            groups += _by_row(self.midpoints[tiles])
        return groups.flatten(1)[:, : self.columns]


class QuantizedEmbedding(QuantizedLinear):
    """A quantised embedding. `project` uses the same matrix as a tied head."""

    def forward(self, x: Tensor) -> Tensor:
        return self.read_rows(x)

    def project(self, x: Tensor) -> Tensor:
        return super().forward(x)


class QuantizedTransformer(Transformer):
    """A transformer with quantised matrices. One that `packings` leaves out has 8 bits."""

    def __init__(self, arch: Architecture, packings: Mapping[str, Packing]) -> None:
        super().__init__(arch)
        for name, (rows, columns) in matrix_shapes(self).items():
            kind = QuantizedEmbedding if name == "embedding" else QuantizedLinear
            self.set_submodule(name, kind(rows, columns, packings.get(name, Packing())))
        if self.head is None:
            self.head = self.embedding.project  # type: ignore[assignment]


def matrix_shapes(module: Transformer) -> dict[str, torch.Size]:
    """The shapes of the matrices to quantise, by layer. The rest is too small to matter."""
    return {
        name: layer.weight.shape
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Embedding)
        and (name in ("embedding", "head") or (name.startswith("blocks.") and isinstance(layer, nn.Linear)))
    }


def quantized_layers(arch: Architecture) -> list[str]:
    """The names of the layers to quantise."""
    with torch.device("meta"):
        return list(matrix_shapes(Transformer(arch)))


def check_quantizable(arch: Architecture) -> None:
    """Refuse a new mixer, or an edit inside one of the layers that quantised ones replace."""
    if new := sorted(set(arch.mixers) - {"attention", "short_conv", "delta_net"}):
        raise InputError(f"The new mixer {new[0]} cannot be quantised. Use the unquantised model.")
    with torch.device("meta"):
        module = Transformer(arch)
    for name in matrix_shapes(module):
        if type(module.get_submodule(name)).forward not in (nn.Linear.forward, nn.Embedding.forward):
            raise InputError(
                f"The layer {name} has an edited forward method, which a quantised layer would lose. "
                "Use the unquantised model."
            )
