"""A run's progress. With the weights and the optimizer's state, this is all that resuming needs."""

import math
from typing import Any

import pydantic

from gptcli.training.backends.base import EngineName
from gptcli.training.logs.events import StopReason
from gptcli.training.precision import Precision


class Progress(pydantic.BaseModel, extra="forbid"):
    step: int = 0
    fraction: float = 0.0  # of the budget
    sequences: int = 0  # the next one to train on; a run that continues another starts where that ended
    tokens: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0  # in training steps alone
    train_loss: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    # Patience ignores the starting point, since raising the rate again makes a model worse for a while.
    lowest_trained_loss: float | None = None
    evaluations_since_lowest: int = 0
    early_cooldown: tuple[int, int] | None = None  # once patience has run out: that step, and the last one
    stop_reason: StopReason | None = None  # set once there is nothing left to train
    computed_with: tuple[EngineName, Precision] | None = None  # a resume on another CPU keeps to it
    figures: dict[str, float] = {}  # that a method keeps over the whole run
    owes_evaluation: bool = False  # a reward failed in that of this step

    def to_json(self) -> dict[str, Any]:
        """The stored form. Only a run with a reward has the last two fields."""
        return self.model_dump(
            exclude={name for name in ("figures", "owes_evaluation") if not getattr(self, name)}
        )

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.step_seconds if self.step_seconds else 0.0

    @property
    def kept_step(self) -> int:
        """The step whose checkpoint stands for the run: the best, or the last if none was evaluated."""
        return self.step if self.best_step is None else self.best_step

    def record_evaluation(self, loss: float) -> None:
        """Record a validation loss. Lower is better, so a figure to maximise is given as its negative."""
        if self.best_loss is None or loss < self.best_loss:
            self.best_step, self.best_loss = self.step, loss
        if self.step:
            lowest = math.inf if self.lowest_trained_loss is None else self.lowest_trained_loss
            self.evaluations_since_lowest = 0 if loss < lowest else self.evaluations_since_lowest + 1
            self.lowest_trained_loss = min(loss, lowest)
