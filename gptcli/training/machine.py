"""The machine under a run: its clock, speed, backend and random state. torch is imported only on use."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from gptcli.config.schema import TrainConfig
from gptcli.storage.hashing import derive_seed

if TYPE_CHECKING:
    import torch

    from gptcli.training.backends.base import Backend, Execution
    from gptcli.training.objective import Objective


class Machine:
    """The clock, the speed and the backend. A subclass can stand for a slow machine, or a failing one."""

    def now(self) -> float:
        return time.monotonic()

    def flops(self, device: "torch.device", train: TrainConfig, ranks: int) -> float:
        from gptcli.training.planning.speed import measure_flops

        return measure_flops(device, train, ranks)

    def backend(self, objective: "Objective", execution: "Execution") -> "Backend":
        from gptcli.training.backends.choosing import open_backend

        return open_backend(objective, execution)


def seed_device(device: "torch.device", seed: int) -> None:
    """Seed one device. `torch.manual_seed` would seed all the others as well."""
    import torch

    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def current_device(device: "torch.device") -> Iterator[None]:
    """Make the device the current one, and leave the caller's random state as it was."""
    import torch

    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([]))
        else:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Seed torch's global generator, from which any layer that an edit adds draws its first weights."""
    import torch

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "added layers"))
        yield
