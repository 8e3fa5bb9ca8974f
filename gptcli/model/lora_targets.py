"""LoRA's targets: the rows that an adapter changes, and transformers' names for them. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import LinearSpec, mixer_spec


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


def projections(arch: Architecture, targets: Sequence[str] = ()) -> list[Projection]:
    """The projections of the blocks. As in PEFT, a target picks those whose names end with it."""
    width, hidden, (q, k, v) = arch.width, arch.mlp_width, arch.qkv_widths
    if arch.family == "gpt2":
        found = [
            Projection("attn.c_attn", "attention.qkv", 0, q + k + v, width),
            Projection("attn.c_proj", "attention.out", 0, width, q),
            Projection("mlp.c_fc", "mlp.up", 0, hidden, width),
            Projection("mlp.c_proj", "mlp.down", 0, width, hidden),
        ]
    else:
        gate = arch.up_width - hidden
        found = [
            Projection("self_attn.q_proj", "attention.qkv", 0, q, width),
            Projection("self_attn.k_proj", "attention.qkv", q, q + k, width),
            Projection("self_attn.v_proj", "attention.qkv", q + k, q + k + v, width),
            Projection("self_attn.o_proj", "attention.out", 0, width, q),
            *([Projection("mlp.gate_proj", "mlp.up", 0, gate, width)] if gate else []),
            Projection("mlp.up_proj", "mlp.up", gate, gate + hidden, width),
            Projection("mlp.down_proj", "mlp.down", 0, width, hidden),
        ]
    found = [one for one in found if one.layer.partition(".")[0] in (*arch.mixers, "mlp")]
    for mixer in sorted(set(arch.mixers) - {"attention"}):
        found += whole_layers(mixer, mixer_spec(mixer, arch).linears)
    if not targets or "all-linear" in targets:
        return found
    names = {one: (one.name, one.name.partition(".")[2]) for one in found}
    if unknown := [target for target in targets if not any(target in both for both in names.values())]:
        known = ", ".join(dict.fromkeys(short for _, short in names.values()))
        raise InputError(f"train.lora_targets names {unknown[0]}, but this model's projections are {known}.")
    return [one for one in found if any(target in names[one] for target in targets)]
