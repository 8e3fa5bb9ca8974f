"""The processes of one run. Rank 0 alone sizes the run, writes, prints and reads the clock.

Importing this does not import torch. A run in one process has one rank, and never sends anything.
"""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from gptcli import runtime
from gptcli.errors import GptcliError, InputError, RunError

if TYPE_CHECKING:
    import torch
    import torch.distributed

# A rank that dies closes its sockets, and is missed at once. These are for one that hangs.
_WAIT_FOR_RANK_0 = timedelta(hours=12)  # it may be tokenizing a terabyte
_WAIT_IN_A_STEP = timedelta(minutes=10)
_LOST = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe|Timed out waiting")


class RankLost(RunError):
    """Another rank has ended. That one, or its launcher, says why."""


@dataclass
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine
    local_size: int = 1
    by_torchrun: bool = False
    group: "torch.distributed.ProcessGroup | None" = None  # for the steps, once `begin_steps` has made it

    @classmethod
    def from_environment(cls) -> "Ranks":
        """The ranks from torchrun's variables. All are needed, as ordinary shells may set WORLD_SIZE."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if not all(name in os.environ for name in names):
            return cls()
        try:
            rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
        except ValueError:
            raise InputError(f"{', '.join(names)} should be whole numbers, as torchrun sets them.") from None
        return cls(rank, size, local_rank, local_size, by_torchrun=True)

    @classmethod
    def on_this_machine(cls, size: int, rank: int = 0) -> "Ranks":
        return cls(rank, size, rank, size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def threads(self, given: int | None) -> tuple[int, int]:
        """Thread counts for this rank's steps, and for reading the data, which one rank does alone."""
        if given is not None or self.local_size == 1:
            return (given or runtime.default_threads(),) * 2
        return runtime.default_threads(self.local_size), runtime.usable_cores()

    def device(self, name: str) -> "torch.device":
        """This rank's device. Each rank takes a GPU of its own."""
        import torch

        if self.size == 1 or name == "cpu":
            return runtime.pick_device(name)
        if name not in ("auto", "cuda"):
            raise InputError(
                f"Several ranks cannot share --device {name}. Use cpu, or cuda with CUDA_VISIBLE_DEVICES."
            )
        device = runtime.pick_device(name, local_rank=self.local_rank)
        if device.type == "cuda" and self.local_size > (gpus := torch.cuda.device_count()):
            raise InputError(
                f"{self.local_size} ranks need as many GPUs, and this machine has {gpus}. "
                "Start fewer, or use --device cpu."
            )
        return device

    @contextmanager
    def joined(self, address: str = "env://") -> Iterator[None]:
        if self.size == 1:
            yield
            return
        import torch.distributed as dist

        if dist.is_initialized():
            raise InputError("gptcli.train makes its own process group. Call it before making another.")
        try:
            store = _rendezvous(address, self.rank, self.size, _WAIT_FOR_RANK_0)
            dist.init_process_group("gloo", None, _WAIT_FOR_RANK_0, self.size, self.rank, store)
            yield
        except BaseException as error:
            self.abort()
            if isinstance(error, GptcliError) or not isinstance(error, RuntimeError):
                raise
            if not (isinstance(error, dist.DistError) or _LOST.search(str(error))):
                raise
            raise RankLost(
                "Another rank has stopped or cannot be reached, so the run ends. Its last checkpoint "
                f"stands: go on with --resume. ({str(error).strip().splitlines()[0][:200]})"
            ) from error
        finally:
            self.group = None
            if dist.is_initialized():
                dist.destroy_process_group()

    def abort(self) -> None:
        """Drop the exchanges under way. gloo notices a rank that has gone, but NCCL would wait for it."""
        if (group := self.group) is not None and group.name() == "nccl":
            group.abort()

    def begin_steps(self, device: "torch.device") -> None:
        if self.size > 1:
            import torch.distributed as dist

            self.barrier()
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            self.group = dist.new_group(backend=backend, timeout=_WAIT_IN_A_STEP)

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message, however long it takes to come."""
        messages = [message]
        if self.size > 1:
            import torch.distributed as dist

            dist.broadcast_object_list(messages, src=0)
        return messages[0]

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, in order."""
        messages = [message] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(messages, message)
        return messages

    def barrier(self) -> None:
        """Wait for all ranks to get here, however long that takes."""
        if self.size > 1:
            import torch.distributed as dist

            dist.barrier()

    def sum(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """Sum the tensor over the ranks, in place."""
        if self.size > 1:
            import torch.distributed as dist

            dist.all_reduce(tensor, group=self.group)
        return tensor

    def of_rank_0(self, *numbers: float) -> list[float]:
        """The numbers that rank 0 passed."""
        return self.max(*(number if self.is_main else -float("inf") for number in numbers))

    def max(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        import torch
        import torch.distributed as dist

        tensor = torch.tensor(numbers, dtype=torch.float64)  # on the host, so no GPU is waited for
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()


def _rendezvous(address: str, rank: int, size: int, timeout: timedelta) -> "torch.distributed.Store":
    """Find the other ranks, and agree on a part of the store that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and nodes count restarts
    differently. So each worker asks under a new name, and rank 0 answers until all have arrived.
    """
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous(address, rank, size, timeout=timeout))
    store.set_timeout(timeout)
    name = uuid.uuid4().hex
    if rank:
        store.set(f"gptcli/asking/{rank}", name)
        fresh = dist.PrefixStore(store.get(f"gptcli/answer/{name}").decode(), store)
        fresh.set(f"arrived/{rank}", "yes")
        return fresh

    fresh, deadline = dist.PrefixStore(name, store), time.monotonic() + timeout.total_seconds()
    for worker in range(1, size):
        while not fresh.check([f"arrived/{worker}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Timed out waiting for rank {worker}")
            if store.check([question := f"gptcli/asking/{worker}"]):
                store.set(f"gptcli/answer/{store.get(question).decode()}", name)
            time.sleep(0.01)
    return fresh
