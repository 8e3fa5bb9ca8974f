"""Recipes: the defaults of a run that pretrains a model, and of one that fine-tunes it."""

import math
from dataclasses import dataclass

from gptcli.config.schema import TrainConfig
from gptcli.data.augmentation import SPLITTING_UNTIL
from gptcli.data.example_tokens import TEXT_WINDOW
from gptcli.model.architecture import Architecture
from gptcli.training.planning import sizing

_MUON_RATE = 0.025
_MOST_DECAY = 0.3  # at Muon's rate
_STEPS_TO_SETTLE, _LEAST_SPLIT = 300, 0.6  # on whole tokens after split ones; as a share of the run
_ADAMW_DECAY_SHARE = 0.2  # AdamW learns more slowly than Muon, and does worse if it forgets as fast


@dataclass(frozen=True)
class Workload:
    """The data and the budget, counted in tokens."""

    epoch: int  # in one pass over the training data
    sequence: float  # in an average sequence
    worthwhile: float  # that the sizing rule would spend on this corpus and model
    affordable: float  # in the time budget
    timed: bool
    on_gpu: bool
    shared: float = 0  # at the start of an example, in common with another


class Recipe:
    """The pretraining recipe: Muon at high rates, with more regularisation the more the text repeats."""

    least_evaluated = 8  # validation sequences in each evaluation

    def context(self, arch: Architecture) -> int:
        """The training window, for a model that exists already. Longer examples widen it."""
        return arch.context

    def tokens(self, work: Workload) -> float:
        """The number of tokens to train on, if the time allows."""
        return min(work.worthwhile, sizing.MOST_EPOCHS * work.epoch)

    def batch_size(self, work: Workload) -> float:
        tokens = min(self.tokens(work), work.affordable)
        return sizing.batch_tokens(tokens, on_gpu=work.on_gpu) / work.sequence

    def step_limit(self, wanted: int, affordable: float) -> int | None:
        """The step limit under a time budget: `wanted`, or None if the time is sure to run out first."""
        return wanted if wanted < 3 * affordable else None

    def steps_between_evaluations(self, usual: int, steps: int) -> int:
        return usual

    def dropout(self, epochs: float) -> float:
        return round(0.1 * max(_repetition(epochs) - 0.5, 0), 2)

    def hyperparameters(
        self, train: TrainConfig, arch: Architecture, steps: int, epochs: float
    ) -> TrainConfig:
        """Fill in the optimizer, its rates, the schedule and the augmentation."""
        optimizer = train.optimizer or "muon"
        narrowness = (128 / arch.width) ** 0.5
        lr = rounded(0.004 * narrowness)
        # Decay makes the weights forget in 1 / (rate * decay) steps, where the rate is that of the blocks'
        # matrices. That should happen about once in a short run, and once in three epochs of a long one.
        usual, given = (_MUON_RATE, train.muon_lr) if optimizer == "muon" else (lr, train.lr)
        rate = train.lr_scale * (given or usual)
        most = _MOST_DECAY * (_MUON_RATE / usual)  # so that at a tiny rate, decay does not outrun learning
        turnovers = max((steps / 400) ** 0.5, epochs / 3)
        share = 1 if optimizer == "muon" else _ADAMW_DECAY_SHARE
        until = round(min(max(1 - _STEPS_TO_SETTLE / steps, _LEAST_SPLIT), SPLITTING_UNTIL), 2)
        return train.fill(
            optimizer=optimizer,
            lr=lr,
            muon_lr=rounded(_MUON_RATE * min(narrowness * 1.1, 1)) if optimizer == "muon" else None,
            embedding_lr=None if arch.tied_head else 0.07,
            weight_decay=rounded(share * min(turnovers / (rate * steps), most)),
            warmup=0.01 if optimizer == "muon" else 0.05,
            cooldown=0.6,
            average=0.0,
            token_splitting=round(min(0.28 * _repetition(epochs) ** 0.5, 0.35), 2),
            splitting_until=until if arch.family == "lfm2" else None,  # others keep their seeded results
            token_noise=round(0.1 * max(_repetition(epochs) - 0.3, 0), 2),
        )


class FineTuning(Recipe):
    """AdamW in small steps for a few epochs, so that the model keeps what it knows."""

    rate_share = 1.0

    def context(self, arch: Architecture) -> int:
        return min(arch.context, TEXT_WINDOW)

    def tokens(self, work: Workload) -> float:
        return (4 if work.timed else 2) * work.epoch

    def batch_size(self, work: Workload) -> float:
        least = sizing.least_gpu_batch_tokens(min(self.tokens(work), work.affordable)) if work.on_gpu else 0
        return max(self.small_batch_size(work), least / work.sequence)

    def small_batch_size(self, work: Workload) -> float:
        """A step's examples. A long system prompt teaches nothing, so it leaves their number as it was."""
        own = work.sequence - work.shared if 2 * work.shared > work.sequence else work.sequence
        return 1024 / max(own, 64)

    def dropout(self, epochs: float) -> float:
        return 0.0

    def hyperparameters(
        self, train: TrainConfig, arch: Architecture, steps: int, epochs: float
    ) -> TrainConfig:
        optimizer = train.optimizer or "adamw"
        lr = train.lr or rounded(self.rate_share * (1e-3 if train.lora else 1e-4 * 768 / arch.width))
        return train.fill(
            optimizer=optimizer,
            lr=lr,
            muon_lr=rounded(5 * lr) if optimizer == "muon" else None,
            embedding_lr=None if arch.tied_head or train.lora else lr,
            weight_decay=0.0,
            warmup=0.05,
            cooldown=0.8,
            average=0.0,
            token_splitting=0.0,
            token_noise=0.0,
        )


def _repetition(epochs: float) -> float:
    """A measure of how often the text repeats: 0 up to three epochs, and 1 at about twenty."""
    return min(math.log(max(epochs / 3, 1), 7), 2.0)


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
