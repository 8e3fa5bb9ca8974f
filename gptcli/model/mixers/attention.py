"""Masked multi-head attention: softmax(QKᵀ/√d + mask)V."""

from contextlib import nullcontext
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptcli.model.architecture import Architecture
from gptcli.model.cache import Placement
from gptcli.model.layers import Linear
from gptcli.model.mixers.base import Mixer
from gptcli.model.positions import RotaryEmbedding

QUERIES_AT_ONCE = 1024
# Not cuDNN's kernel, which torch prefers on an H100, and which makes a slow plan for each new shape.
_KERNELS_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention: each query takes a weighted mean of the values. With no mask, it is causal.

    Several query heads may share one key and value head (Ainslie et al., "GQA", 2023).
    """
    if mask is not None and q.shape[2] == 1 and not (k.is_cpu or torch.is_grad_enabled()):
        return attend_from_one_token(q, k, v, mask)
    if mask is not None and q.shape[1] != k.shape[1] and not k.is_cpu:
        return attend_by_group(q, k, v, mask)
    # `sdpa_kernel` sets flags for the whole process, so a CPU, which has no cuDNN, leaves them alone.
    any_kernel = k.is_cpu or _is_compiled_for_one_length(k)
    with nullcontext() if any_kernel else sdpa_kernel(_KERNELS_FOR_ANY_SHAPE):
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
        )


def attend_from_one_token(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The formula as it is written. For one query, a fused kernel leaves most of a GPU idle.

    It is only for inference, as torch has no gradient for a product with a wider result.
    """
    queries = q.type_as(k).reshape(len(k) * k.shape[1], -1, k.shape[3])  # (batch * kv_heads, group, head_dim)
    keys = k.flatten(0, 1).mT
    scores = torch.bmm(queries, keys, torch.float32) if k.is_cuda else queries @ keys
    scores = scores.unflatten(0, k.shape[:2]) * k.shape[3] ** -0.5
    return (scores.masked_fill_(~mask, -torch.inf).softmax(-1).type_as(v) @ v).view(q.shape)


def attend_by_group(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Treat a group's heads as more queries of one head, since no fast GPU kernel masks grouped heads."""
    group = q.shape[1] // k.shape[1]
    queries = q.unflatten(1, (-1, group)).flatten(2, 3)  # (batch, kv_heads, group * time, head_dim)
    return attend(queries, k, v, mask.repeat(1, 1, group, 1)).unflatten(2, (group, -1)).flatten(1, 2)


def _is_compiled_for_one_length(keys: Tensor) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # a slow import

    return has_static_value(keys.shape[2])


def sliding_mask(window: int, keys: Tensor, positions: Tensor) -> Tensor:
    """(batch or 1, 1, time, keys): each query sees itself and the `window - 1` tokens before it."""
    key_positions = torch.arange(keys.shape[2], device=keys.device)
    distance = positions.clamp(max=keys.shape[2] - 1)[:, None, :, None] - key_positions  # clamps the padding
    return (distance >= 0) & (distance < window)


def attend_in_window(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Sliding attention over whole sequences, a block of queries at a time, so that no mask is time²."""
    mixed = []
    for number, queries in enumerate(q.split(QUERIES_AT_ONCE, dim=2)):
        start = number * QUERIES_AT_ONCE
        oldest, end = max(start + 1 - window, 0), start + queries.shape[2]
        keys, values = k[:, :, oldest:end], v[:, :, oldest:end]
        positions = torch.arange(start - oldest, end - oldest, device=q.device)[None]
        mixed.append(attend(queries, keys, values, sliding_mask(window, keys, positions)))
    return torch.cat(mixed, dim=2)


class KVCache:
    """The keys and values of earlier tokens, each (layers, slots, kv_heads, positions, head_dim)."""

    can_rewind = True

    def __init__(self, shape: tuple[int, ...], like: Tensor) -> None:
        self.keys, self.values = like.new_zeros(shape), like.new_zeros(shape)

    def copy(self, source: int, target: int, length: int, start: int) -> None:
        for stored in (self.keys, self.values):
            stored[:, target, :, start:length] = stored[:, source, :, start:length]

    def extend(self, index: int, placement: Placement, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store one layer's new keys and values, and return all that the new tokens may attend to."""
        stored_keys, stored_values = self.keys[index], self.values[index]
        for stored, new in ((stored_keys, keys), (stored_values, values)):
            stored[placement.slots[:, None], :, placement.positions] = new.transpose(1, 2).to(stored.dtype)
        if placement.mask is None:
            return keys, values
        visible = placement.mask.shape[-1]
        return stored_keys[placement.rows, :, :visible], stored_values[placement.rows, :, :visible]


class Attention(Mixer):
    """The attention layer. attention_spec.py states its shapes and costs again, for use without torch."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        self.head_dim = arch.head_dim
        self.head_counts = tuple(width // arch.head_dim for width in arch.qkv_widths)
        self.is_gated = arch.attention_gate
        self.query_scale = arch.attention_scale / arch.head_dim**-0.5  # `attend` does the rest
        self.window = arch.window(layer)
        self.in_fp32 = False  # even under autocast; see biases.py
        self.rope_table = int(self.window is not None and arch.sliding_rope_theta is not None)
        self.qkv = Linear(arch.width, sum(arch.qkv_widths), bias=arch.bias or arch.qkv_bias)
        self.out = Linear(arch.query_width, arch.width, bias=arch.bias)
        # Normalised queries and keys bound the scores, which lets training take larger steps.
        self.q_norm = nn.RMSNorm(arch.head_dim, eps=arch.norm_eps) if arch.qk_norm else None
        self.k_norm = nn.RMSNorm(arch.head_dim, eps=arch.norm_eps) if arch.qk_norm else None

    def new_states(self, layers: int, slots: int, capacity: int, like: Tensor) -> KVCache:
        # One spare position at the end takes the writes of padding tokens.
        return KVCache((layers, slots, self.head_counts[1], capacity + 1, self.head_dim), like)

    def project(
        self, x: Tensor, rotary: RotaryEmbedding | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys and values, each (batch, heads, time, head_dim), and any gates, like the queries."""
        heads = self.qkv(x).unflatten(-1, (-1, self.head_dim))  # (batch, time, all heads, head_dim)
        q, k, v = heads.split(self.head_counts, dim=2)
        gates = None
        if self.is_gated:  # Qiu et al., "Gated Attention for Large Language Models" (2025)
            q, gates = q.unflatten(2, (-1, 2)).unbind(3)
            gates = gates.sigmoid().transpose(1, 2)
        if self.q_norm is not None and self.k_norm is not None:
            # Under autocast the projection is narrower than the norms' weights.
            q = self.q_norm(q.type_as(self.q_norm.weight)).type_as(v)
            k = self.k_norm(k.type_as(self.k_norm.weight)).type_as(v)
        if rotary is not None:
            rotary = rotary.table(self.rope_table)
            q, k = rotary.apply(q), rotary.apply(k)
        if self.query_scale != 1:
            q = q * self.query_scale
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), gates

    def forward(self, x: Tensor, rotary: RotaryEmbedding | None, placement: Placement | None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False) if self.in_fp32 else nullcontext():
            q, k, v, gates = self.project(x, rotary)
            mixed = self.mix(q, k, v, placement)  # (batch, heads, time, head_dim)
        if gates is not None:
            mixed = mixed * gates
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, placement: Placement | None) -> Tensor:
        if placement is not None:
            k, v = cast(KVCache, placement.cache.states[self.name]).extend(self.cache_index, placement, k, v)
        if self.in_fp32:  # with grouped heads in fp32, a GPU would keep the whole matrix of scores
            k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1) for shared in (k, v))
        if self.window is None or k.shape[2] <= self.window:
            return attend(q, k, v, None if placement is None else placement.mask)
        if placement is None:
            return attend_in_window(q, k, v, self.window)
        return attend(q, k, v, sliding_mask(self.window, k, placement.positions))
