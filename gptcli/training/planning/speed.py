"""Timing the device, which a time budget needs in order to size the run."""

import time
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch

from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.data.batches import Batch
from gptcli.model.transformer import Transformer
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import open_backend, with_engine
from gptcli.training.objective import Objective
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
    model = Transformer(arch)
    model.initialize(seed=0)
    engine: Literal["torch", "auto"] = "torch" if train.engine == "torch" else "auto"
    execution = Execution(device=device, micro_batch_size=batch_size)
    execution = with_engine(execution, engine, train.precision, arch, quiet=True)
    backend = open_backend(Objective(model), execution)
    tokens = np.arange(batch_size * context).reshape(batch_size, context) % arch.vocab_size
    times = []
    for _ in range(3):  # the first also pays for warming up
        start = clock()
        backend.loss_and_gradients(Batch(tokens, tokens)).item()  # waits for the device
        times.append(clock() - start)
    speed = _SHARE_FOR_PASSES * tokens.size * sizing.flops_per_token(arch, context) / min(times)
    return speed if ranks == 1 else speed * ranks * _SHARE_LEFT_BY_COMMUNICATION
