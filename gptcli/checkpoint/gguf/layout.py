"""llama.cpp's names and orders for our tensors, in one table for both directions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gptcli.model.architecture import Architecture
from gptcli.model.shapes import model_tensors

# llama.cpp's name for each family.
ARCHITECTURES = {
    "gpt2": "gpt2",
    "llama": "llama",
    "qwen2": "qwen2",
    "modern": "qwen3",
    "gemma3": "gemma3",
    "granite": "granite",
    "granite4": "granite",
    "lfm2": "lfm2",
    "qwen3_5": "qwen35",
}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_FACTORS = "rope_freqs.weight"  # how much Llama 3 slows each frequency

# Our layers, or whole tensors, that are one of theirs. Those in a block have no prefix here.
_NAMES = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "attention.qkv": "attn_qkv",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "attention.out": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
    "short_conv.input": "shortconv.in_proj",
    "short_conv.taps": "shortconv.conv.weight",
    "short_conv.out": "shortconv.out_proj",
    "delta_net.taps": "ssm_conv1d.weight",
    "delta_net.a_log": "ssm_a",
    "delta_net.dt_bias": "ssm_dt.bias",
    "delta_net.norm": "ssm_norm",
    "delta_net.out": "ssm_out",
}
_RENAMED = {"lfm2": {"norm": "token_embd_norm"}, "qwen3_5": {"mlp_norm": "post_attention_norm"}}


class Place(NamedTuple):
    """The rows that one of llama.cpp's tensors takes in one of ours, which may stack several."""

    ours: str
    theirs: str
    shape: tuple[int, ...]  # as they store it
    rows: slice
    order: np.ndarray | None  # for each of their equal slices along `axis`, which of ours it is
    axis: int

    def to_file(self, whole: np.ndarray) -> np.ndarray:
        part = whole.T if self.ours.endswith(".taps") else whole[self.rows]
        if self.ours.endswith(".a_log"):
            part = -np.exp(part)
        return part if self.order is None else _reordered(part, self.order, self.axis)

    @np.errstate(all="ignore")  # whoever runs the model reports numbers that are not finite
    def from_file(self, part: np.ndarray) -> np.ndarray:
        if self.order is not None:
            part = _reordered(part, self.order.argsort(), self.axis)
        if self.ours.endswith(".a_log"):
            return np.log(-part)
        return part.T if self.ours.endswith(".taps") else part


def places(arch: Architecture) -> Iterator[Place]:
    names, stacks, orders = _NAMES | _RENAMED.get(arch.family, {}), _stacks(arch), _orders(arch)
    for ours, spec in model_tensors(arch).items():
        name, block = ours, ""
        if ours.startswith("blocks."):
            _, layer, name = ours.split(".", 2)
            block = f"blk.{layer}."
        layer = name.removesuffix(".weight").removesuffix(".bias")
        start, (height, *columns) = 0, spec.shape[::-1] if layer.endswith(".taps") else spec.shape
        for part, count in (stacks.get(layer) or {names[layer]: height}).items():
            rows, theirs = slice(start, start := start + count), block + part + name.removeprefix(layer)
            yield Place(ours, theirs, (count, *columns), rows, orders.get(part), int(part == "ssm_out"))


def _stacks(arch: Architecture) -> dict[str, dict[str, int]]:
    """Our layers that stack several of theirs, with the number of rows of each."""
    if arch.family == "gpt2":
        return {}
    delta_inputs = ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
    return {
        "attention.qkv": dict(zip(("attn_q", "attn_k", "attn_v"), arch.qkv_widths, strict=True)),
        "mlp.up": {"ffn_gate": arch.mlp_width, "ffn_up": arch.mlp_width},
        "delta_net.input": dict(zip(delta_inputs, arch.delta.input_widths, strict=True)),
    }


def _orders(arch: Architecture) -> dict[str, np.ndarray]:
    """The layers whose rows they order otherwise. For `ssm_out` it is the columns."""
    if ARCHITECTURES.get(arch.family) in ("llama", "granite"):  # their RoPE pairs neighbours, and ours halves
        return {
            name: np.arange(heads * arch.head_dim).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
            for name, heads in (("attn_q", arch.heads), ("attn_k", arch.kv_heads))
        }
    delta = arch.delta
    if not arch.layers_with("delta_net") or delta.key_heads == delta.value_heads:
        return {}
    # Our value heads of one key head are neighbours. Theirs go through the key heads in turn.
    heads = np.arange(delta.value_heads).reshape(delta.key_heads, -1).T.ravel()
    first = 2 * delta.key_heads * delta.key_dim
    values = first + heads[:, None] * delta.value_dim + np.arange(delta.value_dim)
    channels = np.concatenate((np.arange(first), values.ravel()))
    by_head = ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt.bias", "ssm_out")
    return dict.fromkeys(by_head, heads) | {"attn_qkv": channels, "ssm_conv1d.weight": channels}


def _reordered(array: np.ndarray, order: np.ndarray, axis: int) -> np.ndarray:
    slices = array.reshape(*array.shape[:axis], len(order), -1)
    return slices.take(order, axis).reshape(array.shape)
