"""Rounding a matrix to small integers: the scale of each group, and GPTQ's compensation of errors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.model.shapes import GROUP

# A few thousand tokens overstate how far one input predicts another, so variances are raised by this share.
_DAMPING = 0.15
_COLUMNS_AT_ONCE = 64


class Hessian(NamedTuple):
    """The second moments H of a layer's inputs, factorised. An error e in a row costs e·H·e in its output."""

    order: Tensor  # in which the columns are rounded
    feedback: Tensor  # [j, k] is how much of the k-th rounded column's error the j-th can make up for
    spread: Tensor  # of the part of each input that no later one predicts, by column

    @classmethod
    def of(cls, covariance: Tensor, column_sizes: Tensor, mean: Tensor | None = None) -> "Hessian":
        """Damp and factorise a covariance. `mean` is for a layer that does not centre its inputs."""
        variances = covariance.diagonal()
        moments = covariance + (_DAMPING * variances + 0.01 * variances.mean() + 1e-20).diag()
        if mean is not None:
            moments += mean.outer(mean) + (1e-3 * mean.square()).diag()
        # The columns that matter most go first, while the most others are left to make up for them.
        backwards = (moments.diagonal() * column_sizes.square()).argsort(stable=True)
        factor = torch.linalg.cholesky(moments[backwards][:, backwards]).flip(0, 1)
        order, spread = backwards.flip(0), factor.diagonal()
        return cls(order, (factor / spread).T.contiguous(), spread[order.argsort()])


def round_with_feedback(matrix: Tensor, steps: Tensor, hessian: Hessian, bits: int) -> Tensor:
    """GPTQ: the integers for which `integers * steps` acts most like `matrix` on the inputs.

    It rounds a column at a time, and moves the later columns to cancel what they can of the error
    (Frantar et al., "GPTQ", 2022, in the form of LDLQ from Chee et al., "QuIP", 2023).
    """
    columns, steps = (tensor.T.contiguous()[hessian.order] for tensor in (matrix, steps))
    inverses, errors, integers = _inverse(steps), torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        # The errors of all earlier batches arrive in one product, which is most of the arithmetic.
        targets = torch.addmm(columns[batch], hessian.feedback[batch, :start], errors[:start])
        for j, target in enumerate(targets, start):
            target.addmv_(errors[start:j].T, hessian.feedback[j, start:j])
            integers[j] = rounded = _nearest(target.mul_(inverses[j]), bits)
            torch.addcmul(columns[j], rounded, steps[j], value=-1, out=errors[j])
    return integers[hessian.order.argsort()].T.contiguous()


def round_to_nearest(values: Tensor, steps: Tensor, bits: int) -> Tensor:
    return _nearest(values * _inverse(steps), bits)


def choose_scales(groups: Tensor, importance: Tensor, bits: int) -> Tensor:
    """Each group's scale: (rows, groups, GROUP) -> (rows, groups, 1). `importance` weighs each column."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Codes reach one further below zero than above it, so a scale's sign puts the extreme there.
    fitting = torch.where(-low > high, low, high) / -(2 ** (bits - 1))
    if bits > 4:
        return fitting
    weighted = groups * importance
    best, best_gain = fitting, torch.zeros_like(fitting)
    for shrink in (0.9, 1.0, 1.1):  # clipping the extreme can serve the rest better
        integers = round_to_nearest(groups, fitting * shrink, bits)
        agreement = (integers * weighted).sum(-1, keepdim=True)
        scale = agreement / integers.square_().mul_(importance).sum(-1, keepdim=True)  # by least squares
        gain = scale * agreement  # how much of the squared error that removes
        best, best_gain = torch.where(gain > best_gain, scale, best), torch.fmax(gain, best_gain)
    return best


def in_groups(matrix: Tensor) -> Tensor:
    """The matrix as (rows, groups, GROUP), padded with zeros to whole groups."""
    padding = -matrix.shape[1] % GROUP
    return (F.pad(matrix, (0, padding)) if padding else matrix).unflatten(1, (-1, GROUP))


def _nearest(values: Tensor, bits: int) -> Tensor:
    return values.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _inverse(steps: Tensor) -> Tensor:
    return steps.reciprocal().nan_to_num_(0, 0, 0)  # a group of zeros has the scale 0
