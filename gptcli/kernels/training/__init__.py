"""Python wrappers that pass tensors to the C++ training kernels. Ask `can_use` first."""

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
    """The instruction sets that this CPU runs, best first. GPTCLI_TRAINING_KERNELS may cap them."""
    found: list[str] = extension().instruction_sets()
    limit = os.environ.get("GPTCLI_TRAINING_KERNELS") or found[0]
    if limit not in found:
        raise InputError(f"GPTCLI_TRAINING_KERNELS: this CPU runs {', '.join(found)}, not {limit}.")
    return found[found.index(limit) :]


def instruction_set(*formats: str) -> str | None:
    """This CPU's best instruction set that has all these formats (fp32, bf16, int16, int8), or None."""
    able = (name for name in instruction_sets() if set(formats) <= set(extension().formats(name)))
    return next(able, None)


def fast_formats() -> set[str]:
    """The formats of the best instruction set. Beside AMX, the vector instruction for bf16 is slow."""
    slow = {"bf16"} if torch.cpu.get_capabilities().get("amx_bf16") else set()
    return set(extension().formats(instruction_sets()[0])) - slow


def can_use(tensor: Tensor) -> bool:
    """Whether the kernels are there and can work on this tensor's memory."""
    plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return plain and tensor.ndim in (1, 2) and extension() is not None


def shared(tensor: Tensor) -> np.ndarray:
    """An array on the tensor's own memory. bfloat16 goes as its bits, in int16."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Update(NamedTuple):
    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor | None  # the mean square of AdamW, or None for Muon
    rate: float
    weight_decay: float


class NativeOptimizer:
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
        """Update the weights in place. `count` is the number of the step, from 1."""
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
    """The Euclidean norm of all the tensors, taken as one vector."""
    return extension().norm(
        [shared(tensor) for tensor in tensors], instruction_set(), torch.get_num_threads()
    )


def scale(tensors: list[Tensor], factor: float) -> None:
    extension().scale(
        [shared(tensor) for tensor in tensors], factor, instruction_set(), torch.get_num_threads()
    )
