"""The names, shapes and types of the stock model's tensors, to check a checkpoint without torch."""

import math
from collections.abc import Collection, Mapping
from typing import Literal

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import TensorSpec, mixer_spec

Quantization = Literal["int8", "int4"]

BITS = (4, 5, 6, 7, 8)
GROUP = 32  # numbers in a row that share a scale
TILE = 16  # rows stored interleaved, so that one load serves them all
MOST_HEADS = 8  # for future tokens


def model_tensors(
    arch: Architecture, bits: Mapping[str, int] | None = None, with_midpoints: Collection[str] = ()
) -> dict[str, TensorSpec]:
    """The tensors of `Transformer.state_dict()`, or with `bits`, of that `QuantizedTransformer`."""
    found: dict[str, TensorSpec] = {}
    width = arch.width

    def norm(name: str) -> None:
        found[f"{name}.weight"] = TensorSpec((width,))
        if arch.norm == "layer" and arch.bias:
            found[f"{name}.bias"] = TensorSpec((width,))

    def matrix(name: str, rows: int, columns: int, bias: bool = False) -> None:
        if bias or bits is not None:
            found[f"{name}.bias"] = TensorSpec((rows,))
        if bits is None:
            found[f"{name}.weight"] = TensorSpec((rows, columns))
            return
        tiles, groups = math.ceil(rows / TILE), math.ceil(columns / GROUP)
        found[f"{name}.codes"] = TensorSpec((bits.get(name, 8), tiles, groups, 4 * TILE), "uint8")
        for part in ("scales", "midpoints") if name in with_midpoints else ("scales",):
            found[f"{name}.{part}"] = TensorSpec((tiles, groups, TILE), "float16")
        for part in ("column_scales", "mean_row", "center"):
            found[f"{name}.{part}"] = TensorSpec((columns,))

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
