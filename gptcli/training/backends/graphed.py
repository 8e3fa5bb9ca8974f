"""The PyTorch backend on an NVIDIA GPU, where a forward and backward pass is replayed as one CUDA graph."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from gptcli.data.batches import Batch
from gptcli.engines.cuda_graphs import Graphs
from gptcli.errors import notes
from gptcli.training.backends.base import Execution
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.objective import Objective

# Tokens times a block's weights. Beyond it, a multiprocessor's work outlasts the launching of the kernels.
_LAUNCH_BOUND_WORK = 5e8


class _TrainingGraphs(Graphs):
    def has_room(self) -> bool:
        """A graph keeps the memory of its activations, and evaluations and samples need theirs beside it."""
        return torch.cuda.mem_get_info(self._device)[0] > 2 * torch.cuda.max_memory_allocated(self._device)


class GraphedBackend(TorchBackend):
    """A graph has one shape, so uneven batches are padded to a few. Gradients stay at fixed addresses."""

    def __init__(self, objective: Objective, execution: Execution) -> None:
        super().__init__(objective, execution)
        self._graphs: Graphs | None = _TrainingGraphs(execution.device)
        self._gradients = {w: torch.zeros_like(w) for w in objective.parameters() if w.requires_grad}

    @staticmethod
    def suits(execution: Execution) -> bool:
        """Whether a pass can be recorded. Other ranks, edits and recomputing all need Python in mid-pass."""
        needs_python = execution.ranks.size > 1 or execution.as_written or execution.activation_checkpointing
        return execution.device.type == "cuda" and not needs_python

    def warm_up(self, batch: Batch) -> None:
        super().warm_up(batch)
        self.loss_and_gradients(batch).item()  # which records
        self.objective.zero_grad()

    def _accumulate(self, batch: Batch) -> Tensor:
        if self._graphs is not None:
            with suppress(torch.OutOfMemoryError):  # the plan counts neither the graphs nor their padding
                self._attach_gradients()
                return super()._accumulate(batch)
            notes.info("Out of memory, so training goes on without CUDA graphs.")
            self._graphs, self._gradients = None, {}
            self.objective.zero_grad()
        return super()._accumulate(batch)

    def _attach_gradients(self) -> None:
        if cleared := [weight for weight in self._gradients if weight.grad is None]:
            torch._foreach_zero_([self._gradients[weight] for weight in cleared])
        for weight in cleared:
            weight.grad = self._gradients[weight]

    def _pass(self, part: Batch, terms: int) -> Tensor:
        rows, time = part.inputs.shape
        longest = int(min(self._longest_kept, self.model.arch.context))
        if self._graphs is None or time > longest:
            return super()._pass(part, terms)
        if self.execution.uneven:
            if rows * time > self._launch_bound_tokens():  # padding would cost more than the graph saves
                return super()._pass(part, terms)
            rows, time = _rounded_up(rows), min(_rounded_up(max(time, 32)), longest)
        inputs = torch.tensor(float(terms)), *self._on_device(_padded(part, rows, time))
        return self._graphs.run("pass", lambda count, *arrays: self._backward(arrays, count), *inputs)

    def _launch_bound_tokens(self) -> float:
        card, arch = torch.cuda.get_device_properties(self.execution.device), self.model.arch
        return _LAUNCH_BOUND_WORK * card.multi_processor_count * arch.layers / arch.block_parameters


def _rounded_up(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max(size.bit_length() - 2, 0)
    return size + -size % step


def _padded(batch: Batch, rows: int, time: int) -> list[np.ndarray]:
    """The batch's arrays in a larger shape, filled up as its own `padding` is."""
    arrays = []
    for array, filler in zip(batch, batch.padding(), strict=True):
        arrays.append(np.full((rows, time)[: array.ndim], filler.flat[0], array.dtype))
        arrays[-1][tuple(map(slice, array.shape))] = array
    return arrays
