"""The names, shapes and types of the stock model's tensors, to check a checkpoint without torch."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import TensorSpec, mixer_spec

Quantization = Literal["int8", "int4"]

BITS = (4, 5, 6, 7, 8)
GROUP = 32  # numbers in a row that share a scale
TILE = 16  # rows stored interleaved, so that one load serves them all
MOST_HEADS = 8  # for future tokens


class Packing(NamedTuple):
    """How one quantised matrix is stored. model/quantized.py explains the parts."""

    bits: int = 8
    has_roots: bool = False  # whether each scale is a byte, its cube root, in place of a float16
    has_midpoints: bool = False

    @classmethod
    def of(cls, tensors: Mapping[str, Any], prefix: str = "") -> "Packing":
        """The packing of the layer whose tensors' names begin with `prefix`."""
        shape = tensors[f"{prefix}codes"].shape
        bits = shape[0] if len(shape) == 4 and shape[0] in BITS else 8  # which a damaged tensor will not fit
        return cls(bits, f"{prefix}scale_roots" in tensors, f"{prefix}midpoints" in tensors)

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        tiles, groups = math.ceil(rows / TILE), math.ceil(columns / GROUP)
        found = {"codes": TensorSpec((self.bits, tiles, groups, 4 * TILE), "uint8")}
        if self.has_roots:
            found["scale_roots"] = TensorSpec((tiles, groups, TILE), "uint8")
        else:
            found["scales"] = TensorSpec((tiles, groups, TILE), "float16")
        if self.has_midpoints:
            found["midpoints"] = TensorSpec((tiles, groups, TILE), "float16")
        found |= dict.fromkeys(("column_scales", "mean_row", "center"), TensorSpec((columns,)))
        return found | {"bias": TensorSpec((rows,))}


def model_tensors(arch: Architecture, packings: Mapping[str, Packing] | None = None) -> dict[str, TensorSpec]:
    """The tensors of `Transformer.state_dict()`, or with `packings`, of that `QuantizedTransformer`."""
    found: dict[str, TensorSpec] = {}
    width = arch.width

    def norm(name: str) -> None:
        found[f"{name}.weight"] = TensorSpec((width,))
        if arch.norm == "layer" and arch.bias:
            found[f"{name}.bias"] = TensorSpec((width,))

    def matrix(name: str, rows: int, columns: int, bias: bool = False) -> None:
        if packings is not None:
            parts = packings.get(name, Packing()).tensors(rows, columns)
            found.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
            return
        if bias:
            found[f"{name}.bias"] = TensorSpec((rows,))
        found[f"{name}.weight"] = TensorSpec((rows, columns))

    matrix("embedding", arch.vocab_size, width)
    if arch.positions == "learned":
        found["position_embedding.weight"] = TensorSpec((arch.context, width))
    for layer in range(arch.layers):
        block, mixer = f"blocks.{layer}", arch.mixer(layer)
        spec = mixer_spec(mixer, arch)
        for part, linears in ((mixer, spec.linears), ("mlp", arch.mlp_linears)):
            for name, linear in linears.items():
                matrix(f"{block}.{part}.{name}", *linear)
        found.update({f"{block}.{mixer}.{name}": tensor for name, tensor in spec.other_tensors.items()})
        for branch in ("attention", "mlp"):
            norm(f"{block}.{branch}_norm")
            if arch.sandwich_norm:
                norm(f"{block}.{branch}_output_norm")
    if arch.norm_first:
        norm("norm")
    if not arch.tied_head:
        matrix("head", arch.vocab_size, width)
    return found


def future_tensors(arch: Architecture, count: int) -> dict[str, TensorSpec]:
    """The tensors of `FutureHeads.state_dict()`."""
    width = arch.width
    shapes = {"mix": (width, 2 * width), "mlp.up": (4 * width, width), "mlp.down": (width, 2 * width)}
    heads = {
        f"heads.{n}.{name}.weight": TensorSpec(shape) for n in range(count) for name, shape in shapes.items()
    }
    return heads | {"center": TensorSpec((width,)), "scale": TensorSpec((width,))}
