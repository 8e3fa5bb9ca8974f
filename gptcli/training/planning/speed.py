"""Timing the device, which a time budget needs in order to size the run."""

import time
import timeit
from collections.abc import Callable
from typing import Literal

import torch

from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from gptcli.training.backends.timing import trial_pass
from gptcli.training.planning import sizing

_SHARE_FOR_PASSES = 0.8  # of a run; the optimizer and evaluation take the rest
_SHARE_LEFT_BY_COMMUNICATION = 0.9  # with several ranks


def measure_flops(
    device: torch.device, train: TrainConfig, ranks: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Useful operations a second over all ranks, from a few passes through a model typical of this device."""
    width, context, batch_size = (512, 256, 32) if device.type == "cuda" else (128, 64, 16)
    shape = sizing.size_model(ModelConfig(layers=2, width=width, context=context), 1.0, 1)
    arch = sizing.architecture_of(shape, vocab_size=8 * width)
    engine: Literal["torch", "auto"] = "torch" if train.engine == "torch" else "auto"
    execution = Execution(device=device, micro_batch_size=batch_size)
    trial = trial_pass(arch, with_engine(execution, engine, train.precision, arch, quiet=True))
    seconds = min(timeit.repeat(trial, timer=clock, repeat=3, number=1))  # the first also pays for warming up
    speed = _SHARE_FOR_PASSES * batch_size * context * sizing.flops_per_token(arch, context) / seconds
    return speed if ranks == 1 else speed * ranks * _SHARE_LEFT_BY_COMMUNICATION
