"""Dequantising a model once for a GPU, where torch has no kernel for the packed layout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.quantized import QuantizedEmbedding, QuantizedLinear
from gptcli.model.transformer import Transformer


class UnpackedLinear(nn.Module):
    """A `QuantizedLinear` with its rounded weights expanded to float32."""

    weight: Tensor
    center: Tensor
    bias: Tensor

    def __init__(self, packed: QuantizedLinear) -> None:
        super().__init__()
        self.register_buffer("weight", packed.read_rows(torch.arange(packed.rows, device=packed.bias.device)))
        self.register_buffer("center", packed.center)
        self.register_buffer("bias", packed.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x - self.center, self.weight, self.bias)


class UnpackedEmbedding(UnpackedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.weight)

    def project(self, x: Tensor) -> Tensor:
        return super().forward(x)


def unpacked(module: Transformer) -> Transformer:
    """Replace the module's quantised layers, if it has any, with unpacked ones. Returns the module."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, QuantizedLinear):
            kind = UnpackedEmbedding if isinstance(layer, QuantizedEmbedding) else UnpackedLinear
            module.set_submodule(name, kind(layer))
    if module.arch.tied_head and isinstance(module.embedding, UnpackedEmbedding):
        module.head = module.embedding.project  # type: ignore[assignment]
    return module
