"""Rounding a matrix to small integers: the scale of each group, and GPTQ's compensation of errors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.model.quantized import cubed
from gptcli.model.shapes import GROUP

# A few thousand tokens overstate how far one input predicts another, so variances are raised by this share.
_DAMPING = 0.4
# A wide matrix is rounded a few columns at a time, which cannot make up for each other, in this many steps.
_FEWEST_STEPS = 96
_STEPS_AT_ONCE = 8


class Hessian(NamedTuple):
    """The second moments H of a layer's inputs, factorised. An error e in a row costs e·H·e in its output."""

    order: Tensor  # in which the columns are rounded
    feedback: Tensor  # [j, k] is how much of the k-th rounded column's error the j-th can make up for
    spread: Tensor  # of the part of each input that no later one predicts, by column

    @classmethod
    def of(cls, covariance: Tensor, column_sizes: Tensor, mean: Tensor | None = None) -> "Hessian":
        """Damp and factorise a covariance. `mean` is for a layer that does not centre its inputs."""
        variances = covariance.diagonal()
        damping = _DAMPING * variances + 0.01 * variances.mean() + 1e-20
        if mean is not None:
            covariance, damping = covariance + mean.outer(mean), damping + 1e-3 * mean.square()
        # The columns that matter most go first, while the most others are left to make up for them.
        backwards = ((covariance.diagonal() + damping) * column_sizes.square()).argsort(stable=True)
        moments = covariance.index_select(0, backwards).gather(1, backwards.expand_as(covariance))
        moments.diagonal().add_(damping[backwards])
        factor = torch.linalg.cholesky(moments, upper=True).flip(0, 1).contiguous()
        order, width = backwards.flip(0), _columns_per_step(len(factor))
        bands = factor.view(-1, width, len(factor))
        corners = bands.unflatten(2, (-1, width)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        inverses = torch.linalg.solve_triangular(corners, torch.eye(width, dtype=factor.dtype), upper=False)
        return cls(order, (inverses @ bands).view_as(factor), factor.diagonal()[order.argsort()])


def round_with_feedback(matrix: Tensor, steps: Tensor, hessian: Hessian, bits: int) -> Tensor:
    """GPTQ: the integers for which `integers * steps` acts most like `matrix` on the inputs.

    It rounds a few columns at a time, and moves the later columns to cancel what they can of the error
    (Frantar et al., "GPTQ", 2022, in the form of BlockLDLQ from Tseng et al., "QuIP#", 2024).
    """
    columns, steps = (tensor.T.contiguous().index_select(0, hessian.order) for tensor in (matrix, steps))
    width, integers = _columns_per_step(len(columns)), torch.empty_like(columns, dtype=torch.int16)
    errors = columns  # which take the place of each column once it is rounded
    for start in range(0, len(columns), width * _STEPS_AT_ONCE):
        batch = slice(start, start + width * _STEPS_AT_ONCE)
        # The errors of all earlier batches arrive in one product, which is most of the arithmetic.
        targets = torch.addmm(columns[batch], hessian.feedback[batch, :start], errors[:start])
        for step, target in enumerate(targets.split(width)):
            done = slice(start, start + step * width)
            now = slice(done.stop, done.stop + width)
            target.addmm_(hessian.feedback[now, done], errors[done])
            integers[now] = rounded = round_to_nearest(target, steps[now], bits)
            errors[now].addcmul_(rounded, steps[now], value=-1)
    return integers.index_select(0, hessian.order.argsort()).T.contiguous()


def round_to_nearest(values: Tensor, steps: Tensor, bits: int) -> Tensor:
    inverses = steps.reciprocal().nan_to_num_(0, 0, 0)  # a group of zeros has the scale 0
    return (values * inverses).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def fitting_scales(groups: Tensor, bits: int) -> Tensor:
    """The scale at which each group just fits: (rows, groups, GROUP) -> (rows, groups, 1)."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Codes reach one further below zero than above it, so a scale's sign puts the extreme there.
    return torch.where(-low > high, low, high) / -(2 ** (bits - 1))


def choose_roots(groups: Tensor, importance: Tensor, bits: int) -> Tensor:
    """Each group's scale as a byte for `cubed`: the nearest to a fit, or a neighbour that rounds better."""
    fitting = fitting_scales(groups, bits)
    nearest = (fitting.abs().pow(1 / 3).copysign(fitting) * 128).round() + 128
    candidates = torch.stack((nearest, nearest - 1, nearest + 1)).clamp_(0, 255)
    errors = torch.stack(
        [rounding_errors(groups, cubed(roots), bits, importance) for roots in candidates], -1
    )
    return candidates.gather(0, errors.argmin(-1)[None])[0]


def rounding_errors(groups: Tensor, scales: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    """Each group's squared error. `importance` weighs each column."""
    squares = round_to_nearest(groups, scales, bits).mul_(scales).sub_(groups).square_()
    return (squares if importance is None else squares.mul_(importance)).sum(-1, keepdim=True)


def choose_scales(groups: Tensor, importance: Tensor, bits: int) -> Tensor:
    """Each group's scale as a float, for the least error near a fit."""
    fitting = fitting_scales(groups, bits)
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


def _columns_per_step(columns: int) -> int:
    return math.gcd(columns, 2 ** (columns // (2 * _FEWEST_STEPS)).bit_length())
