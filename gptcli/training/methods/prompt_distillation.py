"""On-policy distillation (Agarwal et al., 2024): a teacher corrects the student's own replies to prompts.

The student answers, and at each of its tokens learns the teacher's distribution. So it learns to recover from
its own mistakes, which a teacher's text never shows. The loss is the reverse KL divergence, as in TRL: a
small model cannot cover all that a large one may say, and this asks only that it say nothing else.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config, TrainConfig
from gptcli.data.batches import Batch
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.engines.base import Engine
from gptcli.errors import notes
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.logs.events import Figures, Sampled
from gptcli.training.methods.distillation import Distillation, DistillationLoss
from gptcli.training.methods.on_policy import OnPolicy, held_out
from gptcli.training.objective import ForwardPass, Objective
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe, Workload
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start
from gptcli.training.rollouts import Rollout, RolloutBatch, draw_rollouts
from gptcli.training.state import TrainState

_PROMPTS_ON_CPU, _PROMPTS_ON_GPU = 8, 32
_LEAST_STEPS, _MOST_EPOCHS = 100, 20
_EVALUATIONS, _STEPS_BETWEEN_EVALUATIONS = 4, (20, 200)
_SAMPLES_TO_KEEP = 2  # of each evaluation


class ReverseKlLoss(DistillationLoss):
    """KL(student || teacher) at each token of the replies, with both at the temperature of their drawing."""

    shares_prefixes = True

    def __init__(self, student: Transformer, teacher: Transformer, temperature: float) -> None:
        super().__init__(student, teacher, 1.0)
        self._temperature = temperature

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        soft = self.soft_targets(inputs)
        soft = replace(soft, states=soft.states / self._temperature, reverse=True)  # the heads are linear
        return run.head_loss(run.hidden(inputs) / self._temperature, targets, soft)


class PromptDistillationRecipe(FineTuning):
    """Fine-tuning's rates. A prompt gets a new reply each time, so a timed run may read it many times."""

    least_evaluated = 32

    def tokens(self, work: Workload) -> float:
        epochs = _MOST_EPOCHS if work.timed else 1
        return max(_LEAST_STEPS * self.batch_size(work) * work.sequence, epochs * work.epoch)

    def batch_size(self, work: Workload) -> float:
        return _PROMPTS_ON_GPU if work.on_gpu else _PROMPTS_ON_CPU

    def steps_between_evaluations(self, usual: int, steps: int) -> int:
        return int(np.clip(math.ceil(steps / _EVALUATIONS), *_STEPS_BETWEEN_EVALUATIONS))


class PromptDistillation(OnPolicy, Distillation):
    name, loss_name = "prompt_distillation", "held-out KL"
    group_size = 1  # every token teaches, so replies need not be compared

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        if corpus.prompts and start.teacher and config.train.teacher_share != TrainConfig().teacher_share:
            notes.warning("train.teacher_share is ignored, as prompts have no true tokens.")
        return config

    def applies(self) -> bool:
        return self.start.teacher is not None and self.corpus.prompts is not None

    def recipe(self, dataset: Dataset) -> Recipe:
        return PromptDistillationRecipe()

    def extras(self, arch: Architecture) -> Extras:
        return replace(super().extras(arch), teacher=self.teacher.arch, has_final_score=False)

    def describe(self) -> dict[str, str]:
        return super().describe() | Distillation.describe(self)

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return ReverseKlLoss(model, self.build_teacher(plan), self.config.train.temperature or 1.0)

    def next_batch(self, state: TrainState) -> Batch:
        rollouts = self.draw_step(state)
        self._figures = {"length": _mean_length(rollouts)}
        return RolloutBatch.of(rollouts)

    def step_figures(self) -> Figures:
        return self._figures

    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        """The mean divergence for a token of the student's replies to held-out prompts."""
        rollouts, progress = self.draw_validation(state), state.progress
        divergence = state.backend.validation_loss(RolloutBatch.of(rollouts))
        self._samples = [
            Sampled(progress.step, one.text, one.record.text) for one in rollouts[:_SAMPLES_TO_KEEP]
        ]
        if not progress.step:
            progress.figures["start_val_kl"] = divergence
        return divergence, {"val_length": _mean_length(rollouts)}

    def evaluation_samples(self) -> list[Sampled]:
        return self._samples

    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        """The best evaluation's divergence, since the teacher has left the memory by now, and one reply."""
        progress, options = plan.start.progress, self._options(1, self.config.train.seed)
        (reply,) = draw_rollouts(engine, checkpoint, held_out(plan)[:1], options)
        return {
            "val_kl": progress.best_loss,
            "start_val_kl": progress.figures.get("start_val_kl"),
            "sample": f"{reply.record.text}\n\n{reply.text}",
        }


def _mean_length(rollouts: list[Rollout]) -> float:
    return sum(len(rollout.token_ids) for rollout in rollouts) / len(rollouts)
