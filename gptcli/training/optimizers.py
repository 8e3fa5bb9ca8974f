"""The optimizer: Muon for the matrices in the blocks and AdamW for the rest, or AdamW alone.

Building a `torch.optim` optimizer imports the compiler, which takes longer than a short run can spare.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gptcli.kernels import training as kernels
from gptcli.training.distributed import sharding

# Each row (a, b, c) maps every singular value s to as + bs³ + cs⁵. Each is the closest fit to 1 over
# what the row before leaves (Amsel et al., "The Polar Express", 2025), with a margin for rounding.
# Together they take all of [0.002, 1] to within 0.35 of 1, and Muon needs no more.
NEWTON_SCHULZ = (
    (8.2039, -23.0637, 16.6128),
    (4.0322, -2.8810, 0.5274),
    (3.7048, -2.7172, 0.5195),
    (2.8089, -2.0614, 0.4481),
)
_MUON_MOMENTUM, _ADAMW_BETAS, _ADAMW_EPS = 0.9, (0.9, 0.95), 1e-8


def orthogonalize(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of each of (count, rows, columns) and take its singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the short side is the cheaper one
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.type_as(matrices)


@dataclass
class _Slot:
    """A parameter, its settings, and the moving averages of its gradient."""

    parameter: Tensor
    lr: float
    weight_decay: float
    mean: Tensor
    square: Tensor | None  # AdamW keeps one, Muon does not

    @property
    def gradient(self) -> Tensor:
        return torch.zeros_like(self.parameter) if self.parameter.grad is None else self.parameter.grad


def _own_rows(slots: list[_Slot]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    return (
        [sharding.local(slot.parameter) for slot in slots],
        [sharding.local(slot.gradient) for slot in slots],
        [sharding.local(slot.mean) for slot in slots],
    )


def _muon_step(slots: list[_Slot], rate_scale: float) -> None:
    """Muon: momentum, then a step of equal size in each of its directions (Jordan et al., 2024).

    The slots have one shape and the same settings.
    """
    parameters, gradients, means = _own_rows(slots)
    first = slots[0].parameter
    rate, (rows, columns) = slots[0].lr * rate_scale, first.shape
    torch._foreach_lerp_(means, gradients, 1 - _MUON_MOMENTUM)
    ahead = torch._foreach_lerp(gradients, means, _MUON_MOMENTUM)  # Nesterov's look ahead
    # Singular vectors belong to a whole matrix, so under FSDP its rows have to meet.
    matrices = torch.stack([sharding.whole(sharding.like(part, first)) for part in ahead])
    updates = [sharding.own_rows(update, first) for update in orthogonalize(matrices).contiguous()]
    torch._foreach_mul_(parameters, 1 - rate * slots[0].weight_decay)
    torch._foreach_add_(parameters, updates, alpha=-rate * max(1, rows / columns) ** 0.5)


def _adamw_step(slots: list[_Slot], rate_scale: float, steps: int) -> None:
    """AdamW: each weight moves by its mean gradient over its root mean square (Loshchilov, 2019).

    The slots have the same settings.
    """
    parameters, gradients, means = _own_rows(slots)
    count = torch.full((), steps, dtype=torch.float32, device=slots[0].parameter.device)
    torch._fused_adamw_(
        parameters,
        gradients,
        means,
        [sharding.local(slot.square) for slot in slots if slot.square is not None],
        [],
        [count] * len(slots),
        lr=slots[0].lr * rate_scale,
        beta1=_ADAMW_BETAS[0],
        beta2=_ADAMW_BETAS[1],
        weight_decay=slots[0].weight_decay,
        eps=_ADAMW_EPS,
        amsgrad=False,
        maximize=False,
    )


class Optimizer:
    """Holds the moments of every trained parameter. Build it once the parameters are on their device."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        *,
        tied_head: bool,
        kind: Literal["muon", "adamw"],
        lr: float,
        muon_lr: float,
        embedding_lr: float,
        weight_decay: float,
        muon_prefixes: tuple[str, ...] = ("blocks.",),
        rates: Mapping[str, float] | None = None,
        native: bool = True,
        native_precision: str = "fp32",
    ) -> None:
        self._steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self.state = {"steps": self._steps}  # the tensors that the trainer state saves
        self._slots: list[_Slot] = []
        for name, parameter in parameters.items():
            slot = _Slot(parameter, lr, 0.0, torch.zeros_like(parameter), None)
            self.state[f"{name}.mean"] = slot.mean
            is_matrix = parameter.ndim == 2 and not name.endswith(".taps")  # a convolution's are vectors
            # A tied embedding is the head, and positions added to it start as small as it does.
            if name.endswith("embedding.weight") and not tied_head:
                slot.lr = embedding_lr
            elif is_matrix and not name.startswith("position_embedding."):
                slot.weight_decay = weight_decay
            if kind == "muon" and is_matrix and name.startswith(muon_prefixes):
                slot.lr = muon_lr
            else:
                slot.square = self.state[f"{name}.square"] = torch.zeros_like(parameter)
            slot.lr = (rates or {}).get(name, slot.lr)
            self._slots.append(slot)

        self._native = None
        if native and all(not sharding.is_sharded(w) and kernels.can_use(w) for w in parameters.values()):
            self._native = kernels.NativeOptimizer(
                NEWTON_SCHULZ, _MUON_MOMENTUM, _ADAMW_BETAS, _ADAMW_EPS, native_precision
            )

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        """Shrink the gradients to a norm of at most `max_norm` (0: any). Returns the norm they had."""
        gradients = [slot.gradient for slot in self._slots]
        if self._native is not None:
            size = kernels.norm(gradients)
            if 0 < max_norm < size:
                kernels.scale(gradients, max_norm / size)
            return torch.scalar_tensor(size)

        norm = sharding.norm(gradients)
        if max_norm:  # an `if` on the norm would make the host wait for the device
            torch._foreach_mul_([*map(sharding.local, gradients)], (max_norm / norm).clamp(max=1.0))
        return norm

    @torch.no_grad()
    def step(self, rate_scale: float) -> None:
        """Update the weights, with every learning rate times `rate_scale`, and clear the gradients."""
        steps = int(self._steps.add_(1))
        if self._native is not None:
            updates = [
                kernels.Update(s.parameter, s.gradient, s.mean, s.square, s.lr * rate_scale, s.weight_decay)
                for s in self._slots
            ]
            self._native.step(updates, steps)
        else:
            for batch in self._batches():
                if batch[0].square is None:
                    _muon_step(batch, rate_scale)
                else:
                    _adamw_step(batch, rate_scale, steps)
        for slot in self._slots:
            slot.parameter.grad = None

    def _batches(self) -> list[list[_Slot]]:
        """Groups of slots that one call can update together."""
        alike = defaultdict(list)
        for slot in self._slots:
            # Whole copies of many matrices at once would undo what FSDP saves.
            shape = id(slot) if sharding.is_sharded(slot.parameter) else slot.parameter.shape
            alike[shape if slot.square is None else None, slot.lr, slot.weight_decay].append(slot)
        return list(alike.values())
