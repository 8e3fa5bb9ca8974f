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

Work = Callable[[], Tensor]

_RECORDING = threading.Lock()  # a server's models share the stream


class Graphs:
    """Graphs by key. They share their memory, so a result holds only until the next run of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._can_record = device, True
        self._replays: dict[Hashable, Work | None] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def run(self, key: Hashable, work: Work, may_record: Callable[[], bool] = lambda: True) -> Tensor:
        """Do the work, which must be the same whenever the key is.

        It is recorded the second time, as libraries set themselves up in the first, and a key may not recur.
        """
        if key in self._replays and not self._replays[key] and self._can_record and may_record():
            try:
                self._replays[key] = self.record(work)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                notes.warning(f"A CUDA graph could not be captured, so each step is slower: {reason}")
                self._can_record = False
        return (self._replays.setdefault(key, None) or work)()

    def record(self, work: Work) -> Work:
        """A function that replays the work. Recording computes nothing."""
        graph = torch.cuda.CUDAGraph()
        if not self._graphs:  # nothing can be freed while recording, not even the memory of dead graphs
            torch.cuda.empty_cache()
        # Not `torch.cuda.graph`, which waits for the device and empties the caches each time.
        with _RECORDING, torch.cuda.stream(_recording_stream(self._device)):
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


@functools.cache  # cuBLAS keeps a workspace for each stream
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
