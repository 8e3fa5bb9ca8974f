"""The one sampler: from logits to a token, for any device and batch shape.

The order is repetition penalty, temperature, top-k, top-p, min-p, renormalise, draw.
Nothing here changes its input.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gptcli.errors import InputError, RunError

__all__ = ["draw", "penalize", "probabilities"]


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make the tokens where `seen` is True less likely (Keskar et al., "CTRL", 2019)."""
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def probabilities(
    logits: Tensor, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Tensor:
    """The distribution to draw from, over the last dimension. A logit of -inf is never drawn."""
    _check_settings(temperature, top_k, top_p, min_p)
    logits = torch.as_tensor(logits)
    if logits.dtype != torch.float64:
        logits = logits.float()
    largest = logits.amax(-1, keepdim=True)  # NaN if any logit is
    if not largest.isfinite().all():
        raise RunError("The logits hold NaN or infinity, so no token can be chosen. The weights are broken.")
    if temperature < _SMALLEST_TEMPERATURE:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)

    # With the largest logit at 0 nothing overflows, and the likeliest token has weight 1.
    weights = ((logits - largest) / min(temperature, 1 / _SMALLEST_TEMPERATURE)).exp_()
    top_k = top_k if top_k < logits.shape[-1] else 0
    if top_k or top_p < 1:
        weights *= _among_likeliest(logits, largest, temperature, top_k, top_p)
    if min_p:
        weights *= weights >= min_p
    return weights / weights.sum(-1, keepdim=True)


def draw(distribution: Tensor, uniform: Tensor) -> Tensor:
    """One id for each row, given a number in [0, 1) for each row.

    The caller owns the randomness, so a sample depends on its own seed and not on its batch.
    """
    cumulative = distribution.cumsum(-1, dtype=_widest_float(distribution))
    total = cumulative[..., -1:]
    # Aiming at (0, total] from the left can never land on a token of probability 0.
    aim = (1 - uniform.double()).to(cumulative)[..., None] * total
    return torch.searchsorted(cumulative, aim)[..., 0]


_SMALLEST_TEMPERATURE = 1e-20  # below it, only rounding could tell the result from the argmax


def _among_likeliest(logits: Tensor, largest: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """True for the tokens that top-k and then top-p keep."""
    ranked = _descending(logits)[..., : top_k or None]
    count = torch.full_like(largest, ranked.shape[-1], dtype=torch.int64)
    if top_p < 1:
        weights = ((ranked - largest) / min(temperature, 1 / _SMALLEST_TEMPERATURE)).exp_()
        cumulative = weights.cumsum(-1, dtype=_widest_float(logits))
        count = torch.searchsorted(cumulative, top_p * cumulative[..., -1:]) + 1  # with the one that crosses
    last = ranked.gather(-1, count - 1)
    above, tied = logits > last, logits == last
    return above | tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdim=True))  # lower ids win ties


def _descending(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy's vectorised sort is many times faster than torch's on a CPU
        return torch.from_numpy(np.sort(values.detach().numpy())).flip(-1)
    return values.sort(descending=True).values


def _widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


def _check_settings(temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    if top_k < 0:
        raise InputError(f"top_k must be 0 (off) or more, not {top_k}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1 (off), not {top_p}.")
    if not 0 <= min_p <= 1:
        raise InputError(f"min_p must be between 0 (off) and 1, not {min_p}.")
