"""Cross-entropy at the model's head, computed in chunks so that all the logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.data.batches import IGNORED

# How many logits exist at once. A GPU needs large chunks to stay busy.
_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
_LOGITS_AT_ONCE_ELSEWHERE = 2**25
_VOCAB_MULTIPLE = {"cuda": 64}  # the fast matrix kernels need aligned rows, and GPT-2 has 50,257 logits


@dataclass(frozen=True)
class SoftTargets:
    """Targets that mix a teacher's distribution with the true token. Its logits are made when needed."""

    states: Tensor  # (..., the teacher's width), one for each target
    logits: Callable[[Tensor], Tensor]
    share: float  # the teacher's part of the mix
    reverse: bool = False  # the loss is KL(model || teacher), and a target only says that its row counts

    def select(self, index: Any) -> "SoftTargets":
        return replace(self, states=self.states[index])

    def probabilities(self, targets: Tensor) -> Tensor:
        """The target distributions, (rows, vocab), with zeros in the rows that are ignored."""
        counted = (targets != IGNORED)[:, None]
        columns = targets[:, None].where(counted, 0)
        mix = self.logits(self.states).softmax(-1, dtype=torch.float32).mul_(self.share)
        return mix.scatter_add_(1, columns, mix.new_full(columns.shape, 1 - self.share)).mul_(counted)

    def log_probabilities(self) -> Tensor:
        """The teacher's own, (rows, vocab)."""
        return self.logits(self.states).log_softmax(-1, dtype=torch.float32)


def scored_rows(
    hidden: Tensor, targets: Tensor, soft: SoftTargets | None
) -> tuple[Tensor, Tensor, SoftTargets | None]:
    """Flatten (batch, time) into rows, and on a CPU drop the rows whose target is ignored."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    soft = soft and replace(soft, states=soft.states.flatten(0, -2))
    # On a GPU, counting the rows would make the host wait for the device.
    if hidden.is_cpu and not (counted := targets != IGNORED).all():
        return hidden[counted], targets[counted], soft and soft.select(counted)
    return hidden, targets, soft


def cross_entropy(logits: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> Tensor:
    """The summed loss of (rows, vocab) logits. This is the definition; the rest is a way to save memory."""
    if soft is None:
        return F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
    with torch.no_grad():
        wanted = soft.log_probabilities() if soft.reverse else soft.probabilities(targets)
    if not soft.reverse:
        return F.cross_entropy(logits.float(), wanted, reduction="sum")
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    return (log_probs.exp() * (log_probs - wanted)).sum(-1).where(targets != IGNORED, 0).sum()


def loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient by the logits: the probabilities, less 1 at each target."""
    counted = (targets != IGNORED)[:, None]
    columns = targets[:, None].where(counted, 0)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    picked = log_probs.gather(1, columns)
    gradient = log_probs.exp_().to(logits.dtype).mul_(counted)  # in this order, a compiler makes it one pass
    gradient.scatter_(1, columns, picked.expm1().where(counted, 0).to(logits.dtype))
    return -picked.where(counted, 0).sum(), gradient


def _soft_loss_and_gradient(logits: Tensor, targets: Tensor, soft: SoftTargets) -> tuple[Tensor, Tensor]:
    """`loss_and_gradient` for soft targets: the gradient is the model's probabilities less theirs."""
    wanted = soft.probabilities(targets)
    vocab = wanted.shape[1]  # the logits may be padded
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    loss = -torch.linalg.vecdot(wanted, log_probs[:, :vocab]).sum()
    gradient = log_probs.exp_().mul_((targets != IGNORED)[:, None])
    gradient[:, :vocab] -= wanted
    return loss, gradient.to(logits.dtype)


def _reverse_loss_and_gradient(logits: Tensor, targets: Tensor, soft: SoftTargets) -> tuple[Tensor, Tensor]:
    """`loss_and_gradient` for KL(p || q), where q is the teacher: the gradient is p (log p/q - KL)."""
    log_ratios = soft.log_probabilities().neg_()
    vocab = log_ratios.shape[1]  # the logits may be padded
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    log_ratios += log_probs[:, :vocab]
    gradient = log_probs.exp_().mul_((targets != IGNORED)[:, None])
    terms = log_ratios.mul_(gradient[:, :vocab])
    divergences = terms.sum(-1, keepdim=True)
    gradient.mul_(-divergences)[:, :vocab] += terms
    return divergences.sum(), gradient.to(logits.dtype)


@dataclass(frozen=True)
class ChunkedCrossEntropy:
    """`cross_entropy(hidden @ weight.T, ...)`, a chunk of rows at a time (Hsu et al., "Liger", 2024)."""

    logits_at_once: int
    vocab_multiple: int = 1  # the logits are padded to this
    of_chunk: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = loss_and_gradient

    @classmethod
    def for_device(cls, device: torch.device) -> "ChunkedCrossEntropy":
        at_once = _LOGITS_AT_ONCE.get(device.type, _LOGITS_AT_ONCE_ELSEWHERE)
        return cls(at_once, _VOCAB_MULTIPLE.get(device.type, 1))

    def __call__(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, soft: SoftTargets | None = None
    ) -> Tensor:
        return _ChunkedLoss.apply(hidden, weight, targets, soft, self, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """Finds each chunk's gradients in the forward pass, so that its logits can be dropped at once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        soft: SoftTargets | None,
        chunking: ChunkedCrossEntropy,
        with_grad: bool,
    ) -> Tensor:
        device = hidden.device.type
        autocasting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        narrow = torch.get_autocast_dtype(device) if autocasting else weight.dtype
        wide = torch.promote_types(weight.dtype, torch.float32)
        d_hidden = torch.empty_like(hidden, dtype=wide) if with_grad and hidden.requires_grad else None
        d_weight = torch.zeros_like(weight, dtype=wide) if with_grad and weight.requires_grad else None
        hidden, weight, vocab = hidden.to(narrow), weight.to(narrow), len(weight)
        if padding := -vocab % chunking.vocab_multiple:
            weight = F.pad(weight, (0, 0, 0, padding))

        total = hidden.new_zeros((), dtype=wide)
        rows = max(1, chunking.logits_at_once // len(weight))
        rows = 1 << rows.bit_length() - 1  # a power of two suits the matrix kernels
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = hidden[chunk] @ weight.T
            logits[:, vocab:] = -torch.inf
            if soft is None:
                loss, d_logits = chunking.of_chunk(logits, targets[chunk])
            else:
                of_chunk = _reverse_loss_and_gradient if soft.reverse else _soft_loss_and_gradient
                loss, d_logits = of_chunk(logits, targets[chunk], soft.select(chunk))
            total += loss
            if d_hidden is not None:
                d_hidden[chunk] = d_logits @ weight
            if d_weight is not None:
                d_weight += (d_logits.T @ hidden[chunk])[:vocab]
        ctx.save_for_backward(d_hidden, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None
