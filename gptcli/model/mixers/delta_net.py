"""Qwen3.5's mixer: Gated DeltaNet (Yang et al., "Gated Delta Networks", 2025).

Each head keeps a matrix that maps keys to values. A token lets that memory decay, corrects what it holds
for the token's key, and reads it with the token's query. So the state does not grow with the text.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.layers import Linear, convolve, reset_taps
from gptcli.model.mixers.base import RecurrentMixer

CHUNK = 64
_FORGOTTEN = -30.0  # a log decay below this counts as total, since a CPU is very slow on denormal numbers


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule for one token. Returns the outputs and the new memory.

    q and k are (heads, time, key_dim), and v is (heads, time, value_dim). `strength` and `log_decay`
    are (heads, time, 1), and `memory` is (heads, key_dim, value_dim).
    """
    memory = memory * log_decay.exp()
    memory = memory + k.mT * (strength * (v - k @ memory))
    return q @ memory, memory


def delta_chunks(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """`delta_step` over many tokens, as matrix products with one update of the memory for each chunk.

    A token's correction depends linearly on those before it in its chunk, so one triangular system
    gives them all (Yang et al., "Parallelizing Linear Transformers with the Delta Rule", 2024).
    """
    time = q.shape[1]
    size = min(CHUNK, time)
    # Each is now (heads, chunks, size, ...). The padding neither writes to the memory nor decays it.
    q, k, v, strength, log_decay = (
        F.pad(part, (0, 0, 0, -time % size)).unflatten(1, (-1, size))
        for part in (q, k, v, strength, log_decay)
    )
    # Each span has its own sum, as a difference of two large sums would lose the small decays.
    between = _decay(log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(2)).tril()  # [i, j]: from j to i
    from_start, to_end = _decay(log_decay.cumsum(2)), between[:, :, -1:].mT

    # The decays factor out of the system. The solver reads only what lies below the diagonal.
    overlaps, strengths = strength * (k @ k.mT), strength[..., 0].diag_embed()
    solved = torch.linalg.solve_triangular(overlaps, strengths, upper=False, unitriangular=True)
    wanted, recall = (solved * between) @ v, (solved * from_start) @ k
    parts = (wanted, recall, q * from_start, (q @ k.mT) * between, (k * to_end).mT, from_start[:, :, -1:])

    outputs = []
    for values, keys, queries, scores, writes, decay in zip(*(part.unbind(1) for part in parts), strict=True):
        corrections = torch.baddbmm(values, keys, memory, alpha=-1)
        outputs.append(torch.baddbmm(scores @ corrections, queries, memory))
        memory = torch.baddbmm(memory * decay, writes, corrections)
    return torch.cat(outputs, dim=1)[:, :time], memory


def _decay(logs: Tensor) -> Tensor:
    return logs.masked_fill(logs < _FORGOTTEN, -math.inf).exp()


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class DeltaNet(RecurrentMixer):
    """The DeltaNet layer. delta_net_spec.py states its shapes and costs again, for use without torch."""

    state_dtype = torch.float32  # rounding would build up from token to token

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        self.sizes = sizes = arch.delta
        convolved, values = sizes.input_widths[:2]
        # The convolution's last inputs, and each head's memory.
        self.state_widths = ((arch.conv_size - 1) * convolved, sizes.key_dim * values)
        self.state_shape = (sum(self.state_widths),)
        self.input = Linear(arch.width, sum(sizes.input_widths), bias=False)
        self.taps = nn.Parameter(torch.empty(arch.conv_size, convolved))
        self.a_log = nn.Parameter(torch.empty(sizes.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(sizes.value_heads))
        self.norm = nn.RMSNorm(sizes.value_dim, eps=arch.norm_eps)
        self.out = Linear(values, arch.width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_taps(self.taps)
        nn.init.uniform_(self.a_log, -6, 0)  # the heads then remember for about 1 to 600 tokens
        nn.init.zeros_(self.dt_bias)

    def scan(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        qkv, gate, strength, step = self.input(x).split(self.sizes.input_widths, dim=-1)
        earlier, memory = state.split(self.state_widths, dim=-1)
        qkv, earlier = convolve(qkv, self.taps, earlier.unflatten(1, (len(self.taps) - 1, qkv.shape[-1])))
        log_decay = -self.a_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        with torch.autocast(x.device.type, enabled=False):
            mixed, memory = self.mix(F.silu(qkv.float()), strength.float().sigmoid(), log_decay, memory)
        mixed = self.norm(mixed.type_as(self.norm.weight)).flatten(2)
        return self.out(mixed * F.silu(gate)), torch.cat((earlier.flatten(1), memory), dim=1)

    def mix(self, qkv: Tensor, strength: Tensor, log_decay: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's outputs, as (batch, time, heads, value_dim), and the memory after them."""
        sizes, (batch, time, _) = self.sizes, qkv.shape
        keys, group = sizes.key_heads * sizes.key_dim, sizes.value_heads // sizes.key_heads
        qk, v = qkv.split((2 * keys, sizes.input_widths[1]), dim=-1)
        qk = _unit_length(qk.unflatten(-1, (-1, sizes.key_dim)))
        q, k = (qk.repeat_interleave(group, dim=2) if group > 1 else qk).chunk(2, dim=2)
        v = v.unflatten(-1, (-1, sizes.value_dim))
        by_head = (q * sizes.key_dim**-0.5, k, v, strength[..., None], log_decay[..., None])
        q, k, v, strength, log_decay = (part.transpose(1, 2).flatten(0, 1) for part in by_head)
        rule = delta_step if time == 1 else delta_chunks
        mixed, memory = rule(q, k, v, strength, log_decay, memory.reshape(-1, sizes.key_dim, sizes.value_dim))
        return mixed.unflatten(0, (batch, -1)).transpose(1, 2), memory.reshape(batch, -1)
