"""Planning how a run is computed: its micro-batches, its engine, and whether to compile."""

import math

import torch

from gptcli.config.schema import TrainConfig
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from gptcli.training.planning import sizing
from gptcli.training.planning.memory import Footprint
from gptcli.training.progress import Progress

# Rough on purpose, and not timed: without a time budget, the clock must decide nothing.
_SECONDS_THAT_REPAY_COMPILING = 240
_GPU_FLOPS = 1e14
_SECONDS_TO_LAUNCH_A_BLOCK = 1e-3


def plan_execution(
    needs: Footprint, batch_size: int, steps: int, length: float, uneven: bool, progress: Progress
) -> Execution:
    """Plan the execution. `length` is an average example's, and `uneven` says whether lengths differ."""
    model, train, arch = needs.config.model, needs.config.train, needs.arch
    share = math.ceil(batch_size / needs.ranks.size)
    step_flops = share * length * sizing.flops_per_token(arch, sizing.usual_context(model, length))
    execution = Execution(
        device=needs.device,
        quantize=train.quantize,
        narrow_base=needs.has_narrow_base,
        compile=should_compile(train, needs.device, steps, step_flops, arch.layers),
        uneven=uneven,
        activation_checkpointing=train.activation_checkpointing,
        parallel=train.parallel or "ddp",
        ranks=needs.ranks,
    )
    execution = needs.size_passes(execution, share, length)
    return with_engine(execution, train.engine, train.precision, arch, began_with=progress.computed_with)


def should_compile(
    train: TrainConfig, device: torch.device, steps: int, step_flops: float, layers: int
) -> bool:
    """Unless the config says, compile on CUDA, in a run that is long enough to repay the wait."""
    if train.compile != "auto":
        return train.compile
    seconds = steps * max(step_flops / _GPU_FLOPS, layers * _SECONDS_TO_LAUNCH_A_BLOCK)
    if train.time is not None:
        seconds = train.time if train.steps is None else min(seconds, train.time)
    return device.type == "cuda" and seconds >= _SECONDS_THAT_REPAY_COMPILING
