"""Muon for the matrices in the blocks and AdamW for the rest, or AdamW alone.

Building a `torch.optim` optimizer imports the compiler, which takes longer than a short run can spare.
"""

from collections import defaultdict
from typing import Literal

import torch
from torch import Tensor

from gptcli.errors import InputError
from gptcli.model.transformer import Transformer
from gptcli.training.fused import FusedMuon

# Each row (a, b, c) maps every singular value s to as + bs³ + cs⁵. Each is the closest fit to 1 over
# what the row before leaves (Amsel et al., "The Polar Express", 2025), with a margin for rounding.
# Together they take all of [0.002, 1] to within 0.35 of 1, and Muon needs no more.
NEWTON_SCHULZ = (
    (8.2039, -23.0637, 16.6128),
    (4.0322, -2.8810, 0.5274),
    (3.7048, -2.7172, 0.5195),
    (2.8089, -2.0614, 0.4481),
)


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


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class _Muon:
    """Momentum, then a step of equal size in each of its directions (Jordan et al., 2024)."""

    def __init__(self, named: dict[str, Tensor], lr: float, weight_decay: float, momentum: float) -> None:
        self.parameters = list(named.values())
        self.lr, self.weight_decay, self.momentum = lr, weight_decay, momentum
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.state = {f"{name}.velocity": v for name, v in zip(named, self.velocities, strict=True)}
        self.fused = FusedMuon.if_suited(self.parameters, self.velocities, NEWTON_SCHULZ)

    def step(self, rate_scale: float) -> None:
        rate = self.lr * rate_scale
        gradients = [_gradient(parameter) for parameter in self.parameters]
        if self.fused is not None:
            self.fused.step(gradients, rate, self.weight_decay, self.momentum)
            return

        torch._foreach_lerp_(self.velocities, gradients, 1 - self.momentum)
        ahead = torch._foreach_lerp(gradients, self.velocities, self.momentum)  # Nesterov's look ahead
        torch._foreach_mul_(self.parameters, 1 - rate * self.weight_decay)
        for shape in {parameter.shape for parameter in self.parameters}:  # one batch for each shape
            alike = [i for i, parameter in enumerate(self.parameters) if parameter.shape == shape]
            updates = orthogonalize(torch.stack([ahead[i] for i in alike])).contiguous()
            stretch = max(1, shape[0] / shape[1]) ** 0.5
            torch._foreach_add_([self.parameters[i] for i in alike], updates.unbind(), alpha=-rate * stretch)


class _AdamW:
    """Divides each weight's mean gradient by its root mean square (Loshchilov and Hutter, 2019)."""

    def __init__(
        self, named: dict[str, Tensor], lr: float, weight_decay: float, betas: tuple[float, float]
    ) -> None:
        self.parameters = list(named.values())
        self.lr, self.weight_decay, self.betas = lr, weight_decay, betas
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.steps = torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        self.state = {f"{next(iter(named))}.steps": self.steps}
        for name, mean, square in zip(named, self.means, self.squares, strict=True):
            self.state |= {f"{name}.mean": mean, f"{name}.square": square}

    def step(self, rate_scale: float) -> None:
        self.steps += 1
        torch._fused_adamw_(
            self.parameters,
            [_gradient(parameter) for parameter in self.parameters],
            self.means,
            self.squares,
            [],
            [self.steps] * len(self.parameters),
            lr=self.lr * rate_scale,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class Optimizer:
    """Updates the parameters that require gradients. Build it once the module is on its device."""

    def __init__(
        self,
        module: Transformer,
        *,
        kind: Literal["muon", "adamw"],
        lr: float,
        muon_lr: float,
        embedding_lr: float,
        weight_decay: float,
        muon_momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.95),
    ) -> None:
        named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        for_muon: dict[str, Tensor] = {}
        by_rate_and_decay: dict[tuple[float, float], dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in named.items():
            is_matrix = parameter.ndim == 2
            if kind == "muon" and is_matrix and name.startswith("blocks."):
                for_muon[name] = parameter
            elif name.endswith("embedding.weight") and not module.arch.tied_head:
                by_rate_and_decay[embedding_lr, 0.0][name] = parameter
            else:  # a tied embedding is the head, and positions added to it start as small as it does
                decays = is_matrix and not name.startswith("position_embedding.")
                by_rate_and_decay[lr, weight_decay if decays else 0.0][name] = parameter

        self._parameters = list(named.values())
        self._groups: list[_Muon | _AdamW] = [
            _AdamW(group, rate, decay, betas) for (rate, decay), group in by_rate_and_decay.items()
        ]
        if for_muon:
            self._groups.append(_Muon(for_muon, muon_lr, weight_decay, muon_momentum))

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        """Shrink the gradients to a norm of at most `max_norm` (0: any). Returns the norm they had."""
        gradients = [_gradient(parameter) for parameter in self._parameters]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        if max_norm and not (norm.is_cpu and norm <= max_norm):  # only on the CPU is looking free
            torch._foreach_mul_(gradients, (max_norm / norm).clamp(max=1.0))
        return norm

    @torch.no_grad()
    def step(self, rate_scale: float) -> None:
        """Update the weights, with every learning rate times `rate_scale`, and clear the gradients."""
        for group in self._groups:
            group.step(rate_scale)
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the state, on the CPU."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._state().items()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        state = self._state()
        if {name: t.shape for name, t in saved.items()} != {name: t.shape for name, t in state.items()}:
            raise InputError("The saved optimizer state belongs to another model or another optimizer.")
        for name, tensor in state.items():
            tensor.copy_(saved[name])

    def _state(self) -> dict[str, Tensor]:
        return {name: tensor for group in self._groups for name, tensor in group.state.items()}
