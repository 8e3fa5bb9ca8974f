"""Converting weights between our names and layout and transformers', by one table for both directions."""

from collections.abc import Iterator, Mapping
from itertools import groupby, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gptcli.checkpoint.huggingface.config import folded_scalar
from gptcli.checkpoint.weights import (
    FLOAT_TYPES,
    Deferred,
    Weights,
    as_array,
    as_float32,
    entries,
    stacked,
    type_name,
)
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.model.lora_targets import block_projections
from gptcli.model.mixers.spec import mixer_spec

if TYPE_CHECKING:
    from torch import Tensor

HEAD = "lm_head.weight"

# Older files also store the causal mask and the rotary frequencies, which follow from the config.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_SKIPPED = {
    "model.visual.": "vision encoder",
    "model.mtp.": "multi-token prediction (mtp) layers",
}  # Qwen3.5's

_NORM_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "norm": "norm",
}
_FAMILY_NORM_NAMES = {
    "gemma3": {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    "lfm2": {
        "attention_norm": "operator_norm",
        "attention.q_norm": "self_attn.q_layernorm",
        "attention.k_norm": "self_attn.k_layernorm",
        "mlp_norm": "ffn_norm",
        "norm": "embedding_norm",
    },
}
_MIXER_TENSORS = {
    "short_conv.taps": "conv.conv.weight",
    "delta_net.taps": "linear_attn.conv1d.weight",
    "delta_net.a_log": "linear_attn.A_log",
    "delta_net.dt_bias": "linear_attn.dt_bias",
    "delta_net.norm.weight": "linear_attn.norm.weight",
}


class Place(NamedTuple):
    """The rows that one of transformers' tensors takes in one of ours, which may stack several."""

    ours: str
    theirs: str
    shape: tuple[int, ...]  # as they store it
    rows: slice = slice(None)
    transposed: bool = False  # GPT-2's matrices are (inputs, outputs), and a convolution (channels, 1, taps)
    less_one: bool = False  # Gemma and Qwen3.5 store a norm's weights as their difference from 1

    def in_our_layout(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 3:
            return np.ascontiguousarray(array[:, 0].T)
        return array.T if self.transposed else array


def embedding_name(arch: Architecture) -> str:
    return "transformer.wte.weight" if arch.family == "gpt2" else "model.embed_tokens.weight"


def full_name(name: str, arch: Architecture) -> str:
    """Add the prefix that a name lacks when the model was saved without its head class.

    A model with a vision encoder keeps the language model one level deeper.
    """
    prefix = embedding_name(arch).split(".")[0] + "."
    return name if name == HEAD else prefix + name.removeprefix(prefix).removeprefix("language_model.")


def with_full_names(stored: Mapping[str, np.ndarray], arch: Architecture) -> dict[str, np.ndarray]:
    return {full_name(name, arch): tensor for name, tensor in stored.items() if not name.endswith(_DERIVED)}


def drop_unused_parts(stored: dict[str, np.ndarray], arch: Architecture, source: str) -> None:
    """Remove the tensors that Qwen3.5 has beside its language model, and tell the user."""
    parts = [part for start, part in _SKIPPED.items() if any(name.startswith(start) for name in stored)]
    if parts and arch.family == "qwen3_5":
        notes.info(f"{source}: only the language model is used, without its {' and '.join(parts)}.")
        for name in [name for name in stored if name.startswith(tuple(_SKIPPED))]:
            del stored[name]


def fold_scalars(weights: Weights, config: dict[str, Any], arch: Architecture) -> float:
    """Multiply `scaled_norms` by the scalar in `config` that `Architecture` has no field for. Returns it."""
    if (scale := folded_scalar(config, arch)) != 1:
        for name in scaled_norms(arch):
            weights.data[name] = as_float32(weights.data[name]) * scale
    return scale


def scaled_norms(arch: Architecture) -> list[str]:
    """The weights that take in Gemma's scale for the scores, or Granite's for the logits."""
    if arch.family == "gemma3":
        return [f"blocks.{layer}.attention.q_norm.weight" for layer in range(arch.layers)]
    return ["norm.weight"] if arch.attention_multiplier else []


def from_transformers(stored: Mapping[str, Any], arch: Architecture, source: str) -> Weights:
    """Our weights from their arrays or tensors. No matrix is read until it is used."""
    left = {name: as_array(entry) for name, entry in entries(stored).items()}
    weights: dict[str, np.ndarray | Deferred] = {}
    for ours, group in groupby(places(arch), lambda place: place.ours):
        first, *others = group
        parts = [_take(left, place.theirs, place.shape, source) for place in (first, *others)]
        if others:
            shape = (sum(map(len, parts)), *parts[0].shape[1:])
            dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.float32)
            weights[ours] = stacked(shape, dtype, parts.copy)
        elif first.less_one:
            weights[ours] = as_float32(parts[0]) + 1  # in 16 bits the sum would be rounded
        else:
            weights[ours] = first.in_our_layout(parts[0])
    if left:
        raise InputError(
            f"{source}: the tensor {min(left)} has no place in the model that config.json describes."
        )
    return Weights(weights)


def to_transformers(
    weights: Mapping[str, "Tensor"], arch: Architecture, *, plain_norms: bool = False
) -> dict[str, "Tensor"]:
    """Views of `weights` under transformers' names. With `plain_norms`, all norms keep our values."""
    import torch

    stored: dict[str, Tensor] = {}
    for ours, theirs, shape, rows, transposed, less_one in places(arch):
        if ours.endswith(".bias") and arch.family == "gpt2" and not arch.bias:
            stored[theirs] = torch.zeros(shape)  # transformers' GPT-2 always has biases
        elif less_one and not plain_norms:
            stored[theirs] = weights[ours].float() - 1
        elif len(shape) == 3:
            stored[theirs] = weights[ours].T[:, None]
        else:
            stored[theirs] = weights[ours].T if transposed else weights[ours][rows]
    return stored


def _take(stored: dict[str, np.ndarray], name: str, shape: tuple[int, ...], source: str) -> np.ndarray:
    if name not in stored:
        raise InputError(f"{source}: the tensor {name} is missing.")
    tensor = stored.pop(name)
    if tensor.shape != shape:
        raise InputError(
            f"{source}: the tensor {name} has shape {list(tensor.shape)}, "
            f"but config.json implies {list(shape)}."
        )
    if type_name(tensor) not in FLOAT_TYPES:
        raise InputError(f"{source}: the tensor {name} is {type_name(tensor)}. Use the unquantised model.")
    return tensor


def places(arch: Architecture) -> Iterator[Place]:
    table = (arch.vocab_size, arch.width)
    yield Place("embedding.weight", embedding_name(arch), table)
    yield from _gpt2_places(arch) if arch.family == "gpt2" else _llama_places(arch)
    if not arch.tied_head:
        yield Place("head.weight", HEAD, table)


def _gpt2_places(arch: Architecture) -> Iterator[Place]:
    def layer(ours: str, theirs: str, *shape: int) -> Iterator[Place]:
        yield Place(f"{ours}.weight", f"transformer.{theirs}.weight", shape, transposed=len(shape) == 2)
        yield Place(f"{ours}.bias", f"transformer.{theirs}.bias", shape[-1:])

    width = arch.width
    yield Place("position_embedding.weight", "transformer.wpe.weight", (arch.context, width))
    for index in range(arch.layers):
        ours, theirs = f"blocks.{index}", f"h.{index}"
        yield from layer(f"{ours}.attention_norm", f"{theirs}.ln_1", width)
        yield from layer(f"{ours}.attention.qkv", f"{theirs}.attn.c_attn", width, 3 * width)
        yield from layer(f"{ours}.attention.out", f"{theirs}.attn.c_proj", width, width)
        yield from layer(f"{ours}.mlp_norm", f"{theirs}.ln_2", width)
        yield from layer(f"{ours}.mlp.up", f"{theirs}.mlp.c_fc", width, arch.mlp_width)
        yield from layer(f"{ours}.mlp.down", f"{theirs}.mlp.c_proj", arch.mlp_width, width)
    yield from layer("norm", "ln_f", width)


def _llama_places(arch: Architecture) -> Iterator[Place]:
    names = _NORM_NAMES | _FAMILY_NORM_NAMES.get(arch.family, {})

    def norm(name: str, size: int, ours: str = "", theirs: str = "model.") -> Place:
        less_one = arch.family in ("gemma3", "qwen3_5")
        return Place(f"{ours}{name}.weight", f"{theirs}{names[name]}.weight", (size,), less_one=less_one)

    def linears(part: str, mixer: str, ours: str, theirs: str) -> Iterator[Place]:
        specs = arch.mlp_linears if part == "mlp" else mixer_spec(mixer, arch).linears
        for name, spec in specs.items():
            layers = [one for one in by_mixer[mixer] if one.layer == f"{part}.{name}"]
            for kind, one in product(("weight", "bias") if spec.bias else ("weight",), layers):
                shape = (one.stop - one.start, *[one.inputs] * (kind == "weight"))
                rows = slice(one.start, one.stop)
                yield Place(f"{ours}{one.layer}.{kind}", f"{theirs}{one.name}.{kind}", shape, rows)

    by_mixer = {mixer: block_projections(arch, mixer) for mixer in set(arch.mixers)}
    for index in range(arch.layers):
        mixer, block = arch.mixer(index), (f"blocks.{index}.", f"model.layers.{index}.")
        for part, branch in ((mixer, "attention"), ("mlp", "mlp")):
            yield norm(f"{branch}_norm", arch.width, *block)
            yield from linears(part, mixer, *block)
            if arch.sandwich_norm:
                yield norm(f"{branch}_output_norm", arch.width, *block)
        for name, (shape, _) in mixer_spec(mixer, arch).other_tensors.items():
            if mixer == "attention":
                yield norm(f"attention.{name.removesuffix('.weight')}", shape[0], *block)
            else:
                ours, theirs = f"{block[0]}{mixer}.{name}", block[1] + _MIXER_TENSORS[f"{mixer}.{name}"]
                is_taps = name == "taps"
                yield Place(ours, theirs, (shape[1], 1, shape[0]) if is_taps else shape, transposed=is_taps)
    yield norm("norm", arch.width)
