"""Planning how a run is computed: its parallelism, its micro-batches, its engine, and whether to compile."""

import math
from typing import Literal

import torch

from gptcli.config.schema import Config, TrainConfig
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.planning import memory, sizing
from gptcli.training.progress import Progress

_DDP_SHARE_OF_MEMORY = 0.7  # beyond it, too little is left for a micro-batch of any size
# Rough on purpose, and not timed: without a time budget, the clock must decide nothing.
_SECONDS_THAT_REPAY_COMPILING = 240
_GPU_FLOPS = 1e14
_SECONDS_TO_LAUNCH_A_BLOCK = 1e-3


class ExecutionPlanner:
    def __init__(
        self,
        config: Config,
        arch: Architecture,
        extras: sizing.Extras,
        ranks: Ranks,
        device: torch.device | None = None,
    ) -> None:
        self._model, self._arch, self._extras, self._ranks = config.model, arch, extras, ranks
        self.train, self._device = config.train, device or ranks.device(config.train.device)
        self._as_written = config.train.engine == "torch" or edits.find_edit(arch) is not None
        if ranks.size > 1:  # DDP if the whole model fits on each rank, and otherwise FSDP
            room = _DDP_SHARE_OF_MEMORY * memory.device_memory(self._device, ranks)
            parallel: Literal["ddp", "fsdp"] = "ddp" if self.footprint().fixed < room else "fsdp"
            self.train = self.train.fill(parallel=parallel)

    def footprint(self) -> memory.Footprint:
        return memory.footprint_on(
            self._device,
            self._arch,
            self._model,
            self.train,
            self._ranks.size,
            self._extras,
            self._as_written,
        )

    def longest_window(self) -> int:
        """The model's context, or as much of it as one example can have in memory, if no window is set."""
        return memory.longest_sequence(self.footprint(), self._device, self._ranks)

    def plan(self, batch_size: int, steps: int, length: float, uneven: bool, progress: Progress) -> Execution:
        """`length` is that of an average example, and `uneven` says whether the lengths differ."""
        train, arch, ranks, device = self.train, self._arch, self._ranks, self._device
        share = math.ceil(batch_size / ranks.size)
        step_flops = share * length * sizing.flops_per_token(arch, sizing.usual_context(self._model, length))
        execution = Execution(
            device=device,
            quantize=train.quantize,
            narrow_base=memory.has_narrow_base(device, train, ranks.size, as_written=self._as_written),
            compile=should_compile(train, device, steps, step_flops, arch.layers),
            uneven=uneven,
            activation_checkpointing=train.activation_checkpointing,
            parallel=train.parallel or "ddp",
            ranks=ranks,
        )
        execution = memory.size_passes(execution, self.footprint(), train, share, length)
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
