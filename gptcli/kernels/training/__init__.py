"""The C++ that trains on the CPU, behind calls that take tensors. Ask `can_use` first."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptcli.errors import InputError


@functools.cache
def extension() -> Any:
    """The compiled module, or None where the package has none that gives right results on this CPU."""
    try:
        module = importlib.import_module("gptcli.kernels.training._training")
    except ImportError:
        return None
    return module if module.instruction_sets() else None


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. GPTCLI_TRAINING_KERNELS may name the best one to use."""
    found: list[str] = extension().instruction_sets()
    limit = os.environ.get("GPTCLI_TRAINING_KERNELS") or found[0]
    if limit not in found:
        raise InputError(f"GPTCLI_TRAINING_KERNELS: this CPU runs {', '.join(found)}, not {limit}.")
    return found[found.index(limit) :]


def instruction_set(*formats: str) -> str | None:
    """The best one that multiplies in all these formats (fp32, bf16, int16, int8), if this CPU has any."""
    able = (name for name in instruction_sets() if set(formats) <= set(extension().formats(name)))
    return next(able, None)


def can_use(tensor: Tensor) -> bool:
    """Whether the kernels are there and can work on this tensor's memory."""
    plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return plain and tensor.ndim in (1, 2) and extension() is not None


def shared(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory. NumPy has no bfloat16, so that goes as its bits."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Update(NamedTuple):
    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor | None  # AdamW with one, Muon without
    rate: float
    weight_decay: float


class Optimizer:
    def __init__(
        self,
        newton_schulz: Sequence[Sequence[float]],
        momentum: float,
        betas: Sequence[float],
        eps: float,
        precision: str = "fp32",
    ) -> None:
        self._native = extension().Optimizer(
            newton_schulz, momentum, betas, eps, instruction_set(precision), precision
        )

    def step(self, updates: list[Update], count: int) -> None:
        """`count` is 1 at the first step."""
        arrays = [
            (
                *(None if t is None else shared(t) for t in update[:4]),
                float(update.rate),
                float(update.weight_decay),
            )
            for update in updates
        ]
        self._native.step(arrays, count, torch.get_num_threads())


def norm(tensors: list[Tensor]) -> float:
    """The length of all their numbers, taken as one vector."""
    return extension().norm(
        [shared(tensor) for tensor in tensors], instruction_set(), torch.get_num_threads()
    )


def scale(tensors: list[Tensor], factor: float) -> None:
    extension().scale(
        [shared(tensor) for tensor in tensors], factor, instruction_set(), torch.get_num_threads()
    )
