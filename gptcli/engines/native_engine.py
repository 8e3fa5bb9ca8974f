"""The CPU engine: the whole forward pass in one call to the C++ in kernels/inference."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Feed
from gptcli.kernels import _inference
from gptcli.model.positions import rope_amplitude, rope_frequencies, wave_frequencies
from gptcli.model.quantized import TILE


class NativeEngine:
    """A token's logits have the same bits alone, in a batch or in a prefill, at any number of threads."""

    name = "native"

    def __init__(self, checkpoint: Checkpoint, threads: int, kernels: str | None = None) -> None:
        checkpoint.check()
        self.arch = checkpoint.arch
        self.kernels = kernels or _inference.usable_kernels()[0]
        self._model = _inference.Model(
            self.arch, rope_amplitude(self.arch), _arrays(checkpoint), self.kernels, threads
        )

    def new_cache(self, slots: int, capacity: int) -> _inference.Cache:
        return self._model.new_cache(slots, capacity)

    def forward(self, cache: _inference.Cache, feeds: Sequence[Feed]) -> Tensor:
        logits = np.empty((sum([feed.outputs for feed in feeds]), self.arch.vocab_size), np.float32)
        self._model.forward(cache, feeds, logits)
        return torch.from_numpy(logits)

    def hidden(self, cache: _inference.Cache, feeds: Sequence[Feed]) -> Tensor:
        hidden = np.empty((sum([feed.outputs for feed in feeds]), self.arch.width), np.float32)
        self._model.hidden(cache, feeds, hidden)
        return torch.from_numpy(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = np.empty((len(hidden), self.arch.vocab_size), np.float32)
        self._model.logits(hidden.contiguous().numpy(), logits)
        return torch.from_numpy(logits)


def _arrays(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """The weights as the C++ reads them. Quantised ones are stored that way, so they are not copied."""
    arch, weights = checkpoint.arch, checkpoint.weights
    if checkpoint.quantization is None:
        matrices = {
            name: w for name, w in weights.items() if w.ndim == 2 and name != "position_embedding.weight"
        }
        weights = {name: w.float() for name, w in weights.items() if name not in matrices} | _in_tiles(
            matrices
        )
    frequencies = (
        rope_frequencies(arch) if arch.positions == "rope" else wave_frequencies(arch.width, 10_000.0)
    )
    # Some files put floats at odd addresses.
    return {
        name: np.require(w.detach().numpy(), requirements=["C_CONTIGUOUS", "ALIGNED"])
        for name, w in (weights | {"frequencies": frequencies}).items()
    }


@torch.no_grad()
def _in_tiles(matrices: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each (rows, columns) matrix as float32 of shape (tiles, columns, TILE), padded with zeros."""
    sizes = [math.ceil(len(matrix) / TILE) * TILE * matrix.shape[1] for matrix in matrices.values()]
    # One block from NumPy, which asks the system for huge pages. It starts on a line of the CPU's cache.
    memory = torch.from_numpy(np.zeros(sum(sizes) + TILE, np.float32))
    memory = memory[-memory.data_ptr() % 64 // 4 :][: sum(sizes)]
    tiled = {}
    for (name, matrix), part in zip(matrices.items(), memory.split(sizes), strict=True):
        tiled[name] = part.view(-1, matrix.shape[1], TILE)
        whole, left = divmod(len(matrix), TILE)
        tiled[name][:whole] = matrix[: whole * TILE].unflatten(0, (whole, TILE)).transpose(1, 2)
        tiled[name][whole:, :, :left] = matrix[whole * TILE :].T
    return tiled
