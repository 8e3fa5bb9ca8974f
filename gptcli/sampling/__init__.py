"""Sampling a token from logits. The processors (processors.py) run first, then the sampler (sampler.py).

The public functions here take tensors of any device and batch shape, or arrays, and return the same kind.
Only `probabilities` always returns a tensor. None of them changes its input.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gptcli.errors import InputError
from gptcli.sampling.processors import ArrayT, penalized
from gptcli.sampling.sampler import Sampler, inverse_cdf

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["choose", "draw", "penalize", "probabilities"]


def penalize(logits: ArrayT, seen: ArrayT, penalty: float) -> ArrayT:
    """The repetition penalty: make the `seen` tokens less likely."""
    if isinstance(logits, np.ndarray):
        return np.where(seen, penalized(logits, penalty), logits)
    return penalized(logits, penalty).where(seen, logits)


def probabilities(
    logits: ArrayT, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> "Tensor":
    """The distribution to draw from, over the last dimension. A logit of -inf is never drawn."""
    import torch

    sampler, tensor = Sampler(temperature, top_k, top_p, min_p), torch.as_tensor(logits)
    rows = _rows(tensor)
    result = np.array([sampler.distribution(row) for row in rows], rows.dtype)
    return _of_same_kind(tensor, result.reshape(tensor.shape))


def draw(distribution: ArrayT, uniform: ArrayT) -> ArrayT:
    """One id for each row, given a number in [0, 1) for each row.

    The caller owns the randomness, so a sample depends on its own seed and not on its batch.
    """
    drawn = []
    for row, number in zip(_rows(distribution), uniform.flatten().tolist(), strict=True):
        (ids,) = (row > 0).nonzero()
        drawn.append(ids[inverse_cdf(row[ids], number)])
    return _of_same_kind(distribution, np.array(drawn, np.int64).reshape(distribution.shape[:-1]))


def choose(
    logits: ArrayT,
    uniform: Sequence[float],
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> list[int]:
    """Sample one id for each row. It equals `draw(probabilities(...))`, but skips the filtered tokens."""
    sampler, rows = Sampler(temperature, top_k, top_p, min_p), _rows(logits)
    if len(rows) != len(uniform):
        raise InputError(f"{len(rows)} rows of logits need as many random numbers, not {len(uniform)}.")
    return [sampler.choose(row, number)[0] for row, number in zip(rows, uniform, strict=True)]


def _rows(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, perhaps in a format that NumPy lacks
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    array = np.asarray(values)
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float32)
    return array.reshape(-1, array.shape[-1])


def _of_same_kind(given: Any, result: np.ndarray) -> Any:
    if isinstance(given, np.ndarray):
        return result
    import torch

    return torch.from_numpy(result).to(getattr(given, "device", "cpu"))
