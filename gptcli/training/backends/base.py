"""The base class of backends: micro-batches, gradient accumulation, and sharing a batch among ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gptcli.data.batches import IGNORED, Batch, PairBatch
from gptcli.errors import notes
from gptcli.model.architecture import Architecture
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.objective import ForwardPass, Objective
from gptcli.training.precision import LossScale, Precision, autocast

SHORT_SEQUENCE = 512  # tokens; up to here, sequences of any lengths may be padded to share a pass

EngineName = Literal["torch", "native"]
Distributed = tuple[Callable[..., Tensor], Callable[[], AbstractContextManager[object]]]


@dataclass(frozen=True, kw_only=True)
class Execution:
    """The settings for how a run is computed. They change what it learns only by rounding."""

    engine: EngineName = "torch"
    as_written: bool = False  # call only the module's own methods, with no shortcut in place of any
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Precision = "fp32"
    timings: dict[str, float] = field(default_factory=dict, compare=False)  # of each candidate for `auto`
    quantize: Literal["int8"] | None = None  # the frozen matrices of a LoRA run
    narrow_base: bool = False  # on the torch engine, a LoRA run holds those matrices in `precision`
    micro_batch_size: int = 1
    # Above 0, the size was derived for sequences of this length. It then takes more of shorter ones and
    # fewer of longer ones, and shrinks if memory runs out.
    derived_for_length: int = 0
    compile: bool = False
    uneven: bool = False  # the sequences differ in length, so the shape of a pass keeps changing
    activation_checkpointing: bool = False  # in every pass
    longest_kept: float = math.inf  # a longer sequence gets a pass of its own, with activation checkpointing
    parallel: Literal["ddp", "fsdp"] = "ddp"
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def is_sharded(self) -> bool:
        return self.parallel == "fsdp" and self.ranks.size > 1


class Backend(ForwardPass):
    """Computes an objective's loss and gradients. A subclass supplies the `ForwardPass` for that.

    With several ranks, all of them have to make the same calls.
    """

    def __init__(self, objective: Objective, execution: Execution) -> None:
        self.objective, self.model, self.execution = objective.train(), objective.model, execution
        self.loss_scale = LossScale(execution.device) if execution.precision == "fp16" else None
        self._micro_batch_size, self._longest_kept = execution.micro_batch_size, execution.longest_kept
        self._current_part: Batch | None = None  # the micro-batch whose gradients are being computed
        execution.ranks.begin_steps(execution.device)
        self._distributed, self._no_sync = self._distribute()

    @staticmethod
    def supports(arch: Architecture) -> bool:
        """Whether the backend computes such a model. PyTorch trains those that the kernels do not."""
        return True

    def warm_up(self, batch: Batch) -> None:
        """Do any work that only the first step needs, so that no step is timed with it."""

    def loss_and_gradients(self, batch: Batch) -> Tensor:
        """Return the batch's mean loss, and leave its gradients in the weights' `grad`."""
        # One of several ranks cannot try again while the others go on.
        may_shrink = self.execution.derived_for_length and self.execution.ranks.size == 1
        while True:
            try:
                return self._accumulate(batch)
            except torch.OutOfMemoryError:
                if not (may_shrink and self._reduce_memory()):
                    raise
            self.objective.zero_grad()

    @torch.no_grad()
    def validation_loss(self, batch: Batch) -> float:
        """The batch's mean validation loss, with dropout off."""
        total = torch.zeros((), device=self.execution.device)
        self.objective.eval()
        try:
            with autocast(self.execution.device, self.execution.precision):
                for part in self._micro_batches(batch):
                    total += self.objective(self, *self._on_device(part))
        finally:
            self.objective.train()
        return float(self.execution.ranks.sum(total)) / batch.terms

    def _reduce_memory(self) -> bool:
        """Make the pass that ran out of memory take less. Returns whether that was possible."""
        if (part := self._current_part) is None:
            return False
        rows, time = part.inputs.shape
        if rows <= _rows_per_example(part):  # smaller micro-batches would only slow the other examples
            if time > self._longest_kept or self.execution.activation_checkpointing:
                return False
            self._longest_kept = time - 1
            notes.info(f"Out of memory, so activations are now recomputed from {time:,} tokens on.")
        elif self._micro_batch_size > 1:
            self._micro_batch_size = math.ceil(self._micro_batch_size / 2)
            notes.info(f"Out of memory, so the micro-batch is now {self._micro_batch_size}.")
        else:
            return False
        return True

    def _accumulate(self, batch: Batch) -> Tensor:
        mean = torch.zeros((), device=self.execution.device)
        parts, terms = self._micro_batches(batch), batch.terms
        for number, part in enumerate(parts, 1):
            self._current_part = part
            with self._no_sync() if number < len(parts) else nullcontext():
                mean += self._pass(part, terms)
        return self.execution.ranks.sum(mean)

    def _pass(self, part: Batch, terms: int) -> Tensor:
        """Add a micro-batch's gradients, and return its part of the mean loss of a batch of `terms`."""
        return self._backward(self._on_device(part), terms)

    def _backward(self, arrays: Sequence[Tensor], terms: int | Tensor) -> Tensor:
        with autocast(self.execution.device, self.execution.precision):
            # Dividing by the whole batch's count weighs every token alike, however they are split.
            loss = self._distributed(self, *arrays) / terms
        # DDP and FSDP average the ranks' gradients, and it is their sum that we want.
        scale = self.execution.ranks.size * (1 if self.loss_scale is None else self.loss_scale.value)
        (loss * scale).backward()
        return loss.detach()

    def _distribute(self) -> Distributed:
        """Put the objective on its devices. Returns what to call, and a context that defers averaging.

        With DDP each rank holds the whole model, and the gradients are averaged once a step. With FSDP
        each holds some rows of every weight, gradient and moment, and fetches a block only while it needs it.
        """
        objective, group, device = self.objective, self.execution.ranks.group, self.execution.device
        if group is None:
            return objective.to(device), nullcontext
        if self.execution.parallel == "fsdp":
            from torch.distributed.device_mesh import DeviceMesh
            from torch.distributed.fsdp import fully_shard

            mesh = DeviceMesh.from_group(group, device.type)
            for part in (*objective.model.blocks, objective):  # each reaches the device as it is sharded
                fully_shard(part, mesh=mesh, reshard_after_forward=True)
            return objective, nullcontext  # to defer it, a rank would have to hold whole gradients

        from torch.nn.parallel import DistributedDataParallel

        replicated = DistributedDataParallel(objective.to(device), process_group=group)
        return replicated, replicated.no_sync

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        room, ranks = self.execution.derived_for_length, self.execution.ranks
        return micro_batches(batch, self._micro_batch_size, room, ranks, self._longest_kept)

    def _on_device(self, batch: Iterable[np.ndarray]) -> list[Tensor]:
        device = self.execution.device
        tensors = [torch.from_numpy(ids).contiguous() for ids in batch]
        if device.type == "cuda":  # a copy from ordinary memory would wait for all that the GPU has queued
            return [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
        return [tensor.to(device) for tensor in tensors]


def micro_batches(
    batch: Batch, size: int, room: int, ranks: Ranks, longest_kept: float = math.inf
) -> list[Batch]:
    """This rank's share of a batch. All ranks get as many parts, as each pass may wait for the others'."""
    shares = [
        list(_split(batch.share(rank, ranks.size), size, room, longest_kept)) for rank in range(ranks.size)
    ]
    own = shares[ranks.rank]
    return own + [batch.padding()] * (max(map(len, shares)) - len(own))


def _split(batch: Batch, size: int, room: int, longest_kept: float) -> Iterator[Batch]:
    """`Batch.split`, by bands of length, so that a long sequence at most doubles another by padding."""
    if batch.inputs.shape[1] <= min(SHORT_SEQUENCE, longest_kept, room or math.inf):  # there is one band
        yield from batch.split(size, room)
        return
    ends = ((batch.targets != IGNORED) * np.arange(1, batch.targets.shape[1] + 1)).max(axis=1)
    rows = _rows_per_example(batch)
    lengths = ends.reshape(-1, rows).max(axis=1).repeat(rows)
    bands = np.ceil(np.log2(np.maximum(lengths / SHORT_SEQUENCE, 1)))
    bands[lengths > longest_kept] = math.inf
    for band in np.unique(bands)[::-1]:
        longest = lengths[bands == band].max()
        fitting = max(size * room // longest, 1) if 0 < room < longest else size
        part = batch.select(bands == band)
        yield from part.split(1) if longest > longest_kept else part.split(fitting, room)


def _rows_per_example(batch: Batch) -> int:
    return 2 if isinstance(batch, PairBatch) else 1
