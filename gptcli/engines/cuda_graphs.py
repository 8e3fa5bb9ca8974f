"""CUDA graphs: record the kernels of a piece of work once, and replay them with one launch.

A small model's step is thousands of tiny kernels, and launching them one by one takes many times as long as
running them. Recorded work must keep its shapes and its tensors' addresses, and read no value back.
"""

import functools
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from gptcli.errors import notes

_RECORDING = threading.Lock()  # a server's models share the stream


class Graphs:
    """Graphs by key. They share their memory, so a result holds only until the next run of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._can_record = device, True
        self._recorded: dict[Hashable, tuple[list[Tensor], Callable[[], Tensor]] | None] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def run(self, key: Hashable, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`work(*inputs)`, with the inputs on the device. Work that has the same key must be the same.

        It is recorded the second time, as libraries set themselves up in the first. A rare shape never is.
        """
        key = key, *(each.shape for each in inputs)
        if key in self._recorded and not self._recorded[key] and self._can_record and self.has_room():
            fixed = [torch.empty_like(each, device=self._device) for each in inputs]
            try:
                self._recorded[key] = fixed, self.record(lambda: work(*fixed))
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                notes.warning(f"A CUDA graph could not be captured, so each step is slower: {reason}")
                self._can_record = False
        if (recorded := self._recorded.setdefault(key, None)) is None:
            return work(*(each.to(self._device, non_blocking=True) for each in inputs))
        for place, each in zip(recorded[0], inputs, strict=True):
            place.copy_(each, non_blocking=True)
        return recorded[1]()

    def has_room(self) -> bool:
        """Whether the card can spare the memory of another graph. One without gradients needs little."""
        return True

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that replays the work. Recording computes nothing."""
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the caches each time.
        with _RECORDING, torch.cuda.stream(_recording_stream(self._device)):
            # Or this graph would use cuBLAS's workspace in the memory of another, which may be freed first.
            torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001
            if not self._graphs:  # nothing can be freed while recording, not even the memory of dead graphs
                torch.cuda.empty_cache()
            graph.capture_begin(self._graphs[0].pool() if self._graphs else None, "relaxed")
            try:
                output = work()
            finally:
                graph.capture_end()
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@functools.cache  # graphs share memory only if they are recorded on one stream
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
