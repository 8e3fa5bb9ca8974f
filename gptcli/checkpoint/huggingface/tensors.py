"""Converting weights between our names and layout and transformers', by one table for both directions."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gptcli.checkpoint.weights import FLOAT_TYPES, Deferred, Weights, as_array, as_float32, entries, type_name
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

HEAD = "lm_head.weight"

# Older files also store the causal mask and the rotary frequencies, which follow from the config.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class Place(NamedTuple):
    """The rows that one of transformers' tensors takes in one of ours, which may stack several."""

    ours: str
    theirs: str
    shape: tuple[int, ...]  # as they store it
    rows: slice = slice(None)
    transposed: bool = False  # GPT-2 stores its matrices as (inputs, outputs)
    less_one: bool = False  # Gemma stores a norm's weights as their difference from 1


def embedding_name(arch: Architecture) -> str:
    return "transformer.wte.weight" if arch.family == "gpt2" else "model.embed_tokens.weight"


def full_name(name: str, arch: Architecture) -> str:
    """Add the prefix that a name lacks when the model was saved without its head class."""
    prefix = embedding_name(arch).split(".")[0] + "."
    return name if name == HEAD else prefix + name.removeprefix(prefix)


def with_full_names(stored: Mapping[str, np.ndarray], arch: Architecture) -> dict[str, np.ndarray]:
    return {full_name(name, arch): tensor for name, tensor in stored.items() if not name.endswith(_DERIVED)}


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
            weights[ours] = Deferred(shape, dtype, partial(_stacked, parts, dtype))
        elif first.less_one:
            weights[ours] = as_float32(parts[0]) + 1  # in 16 bits the sum would be rounded
        else:
            weights[ours] = parts[0].T if first.transposed else parts[0]
    if left:
        raise InputError(
            f"{source}: the tensor {min(left)} has no place in the model that config.json describes."
        )
    return Weights(weights)


def _stacked(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    bits = f"u{dtype.itemsize}"  # NumPy copies plain numbers faster than our bfloat16
    return np.concatenate([(p if p.dtype == dtype else as_float32(p)).view(bits) for p in parts]).view(dtype)


def to_transformers(
    weights: Mapping[str, "Tensor"], arch: Architecture, *, plain_norms: bool = False
) -> dict[str, "Tensor"]:
    """Views of `weights` under transformers' names. With `plain_norms`, Gemma's norms keep our values."""
    import torch

    stored: dict[str, Tensor] = {}
    for ours, theirs, shape, rows, transposed, less_one in places(arch):
        if ours.endswith(".bias") and arch.family == "gpt2" and not arch.bias:
            stored[theirs] = torch.zeros(shape)  # transformers' GPT-2 always has biases
        elif less_one and not plain_norms:
            stored[theirs] = weights[ours].float() - 1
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
    def norm(ours: str, theirs: str, size: int) -> Place:
        return Place(f"{ours}.weight", f"{theirs}.weight", (size,), less_one=arch.family == "gemma3")

    def linear(ours: str, theirs: str, inputs: int, **outputs: int) -> Iterator[Place]:
        has_bias = arch.bias or (arch.qkv_bias and ours.endswith("qkv"))
        for kind in ("weight", "bias") if has_bias else ("weight",):
            start, columns = 0, [inputs] if kind == "weight" else []
            for part, count in outputs.items():
                rows = slice(start, start := start + count)
                yield Place(f"{ours}.{kind}", f"{theirs}.{part}_proj.{kind}", (count, *columns), rows)

    width, hidden = arch.width, arch.mlp_width
    q, k, v = arch.qkv_widths
    for index in range(arch.layers):
        ours, theirs = f"blocks.{index}", f"model.layers.{index}"
        yield norm(f"{ours}.attention_norm", f"{theirs}.input_layernorm", width)
        yield from linear(f"{ours}.attention.qkv", f"{theirs}.self_attn", width, q=q, k=k, v=v)
        if arch.qk_norm:
            yield norm(f"{ours}.attention.q_norm", f"{theirs}.self_attn.q_norm", arch.head_dim)
            yield norm(f"{ours}.attention.k_norm", f"{theirs}.self_attn.k_norm", arch.head_dim)
        yield from linear(f"{ours}.attention.out", f"{theirs}.self_attn", q, o=width)
        if arch.sandwich_norm:
            yield norm(f"{ours}.attention_output_norm", f"{theirs}.post_attention_layernorm", width)
            yield norm(f"{ours}.mlp_norm", f"{theirs}.pre_feedforward_layernorm", width)
            yield norm(f"{ours}.mlp_output_norm", f"{theirs}.post_feedforward_layernorm", width)
        else:
            yield norm(f"{ours}.mlp_norm", f"{theirs}.post_attention_layernorm", width)
        yield from linear(f"{ours}.mlp.up", f"{theirs}.mlp", width, gate=hidden, up=hidden)
        yield from linear(f"{ours}.mlp.down", f"{theirs}.mlp", hidden, down=width)
    yield norm("norm", "model.norm", width)
