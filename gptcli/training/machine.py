"""The machine under a run: its clock, its speed and its backend. torch is imported only on use."""

import time
from typing import TYPE_CHECKING

from gptcli.config.schema import TrainConfig

if TYPE_CHECKING:
    import torch

    from gptcli.training.backends.base import Backend, Execution
    from gptcli.training.objective import Objective


class Machine:
    """A run's clock, measured speed and backend. A subclass can simulate a slow or failing machine."""

    def now(self) -> float:
        return time.monotonic()

    def flops(self, device: "torch.device", train: TrainConfig, ranks: int) -> float:
        from gptcli.training.planning.speed import measure_flops

        return measure_flops(device, train, ranks)

    def backend(self, objective: "Objective", execution: "Execution") -> "Backend":
        from gptcli.training.backends.choosing import open_backend

        return open_backend(objective, execution)
