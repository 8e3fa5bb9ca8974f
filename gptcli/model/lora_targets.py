"""LoRA's targets: the rows that an adapter changes, and transformers' names for them. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import LinearSpec, mixer_spec

# For each of our linear layers, transformers' module and the layers in it that ours stacks.
_NAMES = {
    "attention.qkv": "self_attn.q_proj k_proj v_proj",
    "attention.out": "self_attn.o_proj",
    "short_conv.input": "conv.in_proj",
    "short_conv.out": "conv.out_proj",
    "delta_net.input": "linear_attn.in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "delta_net.out": "linear_attn.out_proj",
    "mlp.up": "mlp.gate_proj up_proj",
    "mlp.down": "mlp.down_proj",
}
_FAMILY_NAMES = {
    "gpt2": {
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    "granite4": {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"},
    "lfm2": {
        "attention.out": "self_attn.out_proj",
        "mlp.up": "feed_forward.w1 w3",
        "mlp.down": "feed_forward.w2",
    },
}
# A new model may be `lfm2` or `modern`, as its budget decides, so one list of targets has to suit both.
_USUAL_NAMES = {
    "self_attn.out_proj": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


@dataclass(frozen=True)
class AdapterSpec:
    """An adapter's place and scale: it adds `scale * B @ A` to rows `start` to `stop` of a layer's matrix."""

    layer: str
    start: int
    stop: int
    scale: float

    def merge(self, matrix: Any, a: Any, b: Any) -> None:
        """Fold the adapter into its layer's matrix, in place. All three are arrays, or all tensors."""
        matrix[self.start : self.stop] += (b * self.scale) @ a


class Projection(NamedTuple):
    """Some rows of a block's linear layer, which transformers keeps as a layer of its own."""

    name: str  # in transformers, within a block
    layer: str  # in our module, within a block
    start: int
    stop: int
    inputs: int


def whole_layers(part: str, linears: Mapping[str, LinearSpec]) -> list[Projection]:
    """The linear layers of a mixer or an MLP, each as one projection under our own name."""
    return [
        Projection(f"{part}.{name}", f"{part}.{name}", 0, linear.outputs, linear.inputs)
        for name, linear in linears.items()
    ]


def block_projections(arch: Architecture, mixer: str) -> list[Projection]:
    """The projections of a block with this mixer, in the order of our rows."""
    linears = {f"{mixer}.{name}": linear for name, linear in mixer_spec(mixer, arch).linears.items()}
    linears |= {f"mlp.{name}": linear for name, linear in arch.mlp_linears.items()}
    heights = {
        "attention.qkv": arch.qkv_widths,
        "delta_net.input": arch.delta.input_widths,
        "mlp.up": (arch.mlp_width, arch.mlp_width),
    }
    names = _NAMES | ({"mlp.up": "mlp.up_proj"} if arch.up_width == arch.mlp_width else {})
    names |= _FAMILY_NAMES.get(arch.family, {})
    found = []
    for layer, linear in linears.items():
        module, _, listed = names.get(layer, layer).partition(".")
        parts = listed.split()
        borders = pairwise((0, *accumulate(heights[layer] if len(parts) > 1 else [linear.outputs])))
        for part, rows in zip(parts, borders, strict=True):
            found.append(Projection(f"{module}.{part}", layer, *rows, linear.inputs))
    return found


def projections(arch: Architecture, targets: Sequence[str] = ()) -> list[Projection]:
    """The projections of the blocks. As in PEFT, a target picks those whose names end with it."""
    found = list(dict.fromkeys(one for mixer in arch.mixers for one in block_projections(arch, mixer)))
    if not targets or "all-linear" in targets:
        return found
    whole_names = {one: (one.name, _USUAL_NAMES.get(one.name, one.name)) for one in found}
    names = {one: {*both, *(name.partition(".")[2] for name in both)} for one, both in whole_names.items()}
    if unknown := [target for target in targets if not any(target in own for own in names.values())]:
        known = ", ".join(dict.fromkeys(one.name.partition(".")[2] for one in found))
        raise InputError(f"train.lora_targets names {unknown[0]}, but this model's projections are {known}.")
    return [one for one in found if any(target in names[one] for target in targets)]
