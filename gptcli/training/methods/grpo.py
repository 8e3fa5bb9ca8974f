"""Group relative policy optimisation (Shao et al., "DeepSeekMath", 2024): learn from a reward.

The model draws a group of replies to each prompt. A reply's advantage is its reward less the group's mean, in
standard deviations. With one update for each batch, the gradient is that of the cross-entropy of the replies,
each weighted by its advantage. As in TRL, every token of the batch counts alike (Yu et al., "DAPO", 2025).
"""

import math
import sys
from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config
from gptcli.data.batches import IGNORED, Batch
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.engines.base import Engine
from gptcli.errors import InputError, RewardError, notes
from gptcli.evaluation.rewards import Reply, Rewards, Scores
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.distributed import sharding
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.logs.events import Figures, Sampled
from gptcli.training.methods.on_policy import OnPolicy
from gptcli.training.objective import ForwardPass, Objective
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe, Workload
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start
from gptcli.training.rollouts import Rollout, RolloutBatch
from gptcli.training.state import TrainState

_SMALLEST_DEVIATION = 1e-4  # TRL's
_PROMPTS, _STEPS, _MOST_EPOCHS = 4, 100, 20
_EVALUATIONS, _STEPS_BETWEEN_EVALUATIONS = 5, (20, 50)
_RATE_SHARES = {"lora": 0.5, "full": 0.1}  # of fine-tuning's rates
_SAMPLES_TO_KEEP = 3  # of an evaluation's best, and of its worst
_GROUPS_BEFORE_GIVING_UP = 40
# The default penalty. Without one, a small model soon meets a rule by ignoring the prompt. Its reference is
# sharpened, since the model's own rare tokens are nonsense, which keeps many a rule and costs little KL.
_KL_BETA, _REFERENCE_TEMPERATURE = 0.07, 0.7
_DRIFT_COST, _MOST_DRIFT_COST = 0.2, 2.0  # in advantage: of a nat, and of a reply
_ENOUGH_PROMPTS = 10  # to tell that a model has collapsed


def advantages(rewards: np.ndarray) -> np.ndarray:
    """The advantages for (groups, replies) of rewards. A reply without a reward, which is NaN, has none."""
    found = np.zeros_like(rewards)
    for row, group in zip(found, rewards, strict=True):
        known = ~np.isnan(group)
        if len(set(scores := group[known])) > 1:
            row[known] = (scores - scores.mean()) / (scores.std(ddof=1) + _SMALLEST_DEVIATION)
    return found


def drift_costs(by_group: np.ndarray, drifts: np.ndarray) -> np.ndarray:
    """The advantage that each reply loses for having drifted further than its reward accounts for.

    A drift is a reply's log-probability less the reference's. Among the better replies, this favours those
    that the model began with, so one safe reply cannot crowd out the rest. The worse ones are on their way
    out, and their drifts would only add noise.
    """
    costs = np.zeros_like(by_group)
    for cost, group, drift in zip(costs, by_group, drifts, strict=True):
        if (better := group > 0).any():
            scores, excess = group[better] - group[better].mean(), drift[better] - drift[better].mean()
            slope = scores @ excess / (scores @ scores + _SMALLEST_DEVIATION**2)
            cost[better] = _DRIFT_COST * (excess - slope * scores)
    return costs.clip(-_MOST_DRIFT_COST, _MOST_DRIFT_COST)


class GrpoLoss(Objective):
    shares_prefixes = True

    def __init__(self, model: Transformer, temperature: float, kl_beta: float | None) -> None:
        """A `kl_beta` is that of TRL's penalty. None gives the default one."""
        super().__init__(model)
        self.has_default_penalty = kl_beta is None
        self._temperature, self._kl_beta = temperature, _penalty_weight(kl_beta)
        self._reference_temperature = temperature * (_REFERENCE_TEMPERATURE if kl_beta is None else 1)
        # The penalty's reference model is this one with the trained weights that it began with.
        trained = {name: weight for name, weight in self.tensors().items() if weight.requires_grad}
        self.first_weights = {name: each.detach().clone() for name, each in trained.items() if self._kl_beta}
        # The batch's log-probabilities under that model: of each token, and of each reply at temperature 1.
        # A drift from the sharpened reference would favour its few likeliest replies, and cause collapse.
        self.reference, self.whole_reference = torch.zeros(()), torch.zeros(())

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        """The summed loss of a `RolloutBatch`. Outside training, this fills in `reference`."""
        advantage, rows = more
        hidden = run.hidden(inputs)
        if not self.training:
            losses = run.token_losses(hidden / self._reference_temperature, targets)
            self.reference[rows, : inputs.shape[1]] = -losses
            if self.has_default_penalty:
                self.whole_reference[rows] = -run.token_losses(hidden, targets).sum(1)
            return losses.sum()
        log_probs = -run.token_losses(hidden / self._temperature, targets)  # (rows, time)
        cost = -advantage[:, None]
        if self._kl_beta:  # an estimate of the KL divergence that is never negative (Schulman, 2020)
            gap = self.reference[rows, : inputs.shape[1]] - log_probs
            cost = cost + self._kl_beta * (gap.exp() - gap - 1)
        # The ratio of a token's probability to the one that it was drawn with: 1, but it has a gradient.
        ratio = (log_probs - log_probs.detach()).exp()
        return (ratio * cost * (targets != IGNORED)).sum()

    def constants(self) -> dict[str, Tensor]:
        return self.first_weights


def record_reference(state: TrainState, batch: RolloutBatch, rollouts: int) -> np.ndarray:
    """Score the batch with the first weights swapped in, and return each rollout's log-probability.

    Each rank scores the rows that it will train on.
    """
    loss = state.objective
    assert isinstance(loss, GrpoLoss)
    if not loss.reference.ndim:  # once, as a CUDA graph keeps its address. Padding takes the last row.
        shape = rollouts + 1, state.plan.arch.context
        loss.reference = torch.zeros(shape, device=state.plan.execution.device)
        loss.whole_reference = loss.reference[:, 0].clone()
    with torch.no_grad():
        loss.whole_reference.zero_()
        current = {name: sharding.local(weight).clone() for name, weight in state.trained.items()}
        sharding.load(state.trained, loss.first_weights)
        state.backend.validation_loss(batch)
        for name, weight in state.trained.items():
            sharding.local(weight).copy_(current[name])
    return np.sum(state.ranks.gather(loss.whole_reference[:-1].cpu().numpy()), axis=0)


class GrpoRecipe(FineTuning):
    """GRPO's recipe. Its rates are low, as a reward says little, and the model must keep all else."""

    least_evaluated = 128

    def __init__(self, has_adapters: bool) -> None:
        self.rate_share = _RATE_SHARES["lora" if has_adapters else "full"]

    def tokens(self, work: Workload) -> float:
        usual = _STEPS * _PROMPTS * work.sequence
        return max(usual, _MOST_EPOCHS * work.epoch) if work.timed else usual

    def batch_size(self, work: Workload) -> float:
        return _PROMPTS

    def steps_between_evaluations(self, usual: int, steps: int) -> int:
        return int(np.clip(math.ceil(steps / _EVALUATIONS), *_STEPS_BETWEEN_EVALUATIONS))


class Grpo(OnPolicy):
    name, loss_name, maximises = "grpo", "entropy", "val_reward"
    needs_whole_model = True
    _rewards: Rewards | None = None  # only rank 0 runs the user's code

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        train = config.train
        if train.reward and train.group_size == 1:
            raise InputError("train.group_size must be at least 2, as replies are compared within a group.")
        if train.kl_beta is not None and not train.reward:
            notes.warning("train.kl_beta is ignored, as there is no --reward.")
        return config

    def applies(self) -> bool:
        return bool(self.config.train.reward)

    @property
    def _kl_beta(self) -> float:
        return _penalty_weight(self.config.train.kl_beta)

    def check_before_starting(self) -> None:
        assert self.corpus.prompts is not None
        self._rewards = Rewards(self.config.train)
        self._rewards.check(self.corpus.prompts.training)

    def recipe(self, dataset: Dataset) -> Recipe:
        return GrpoRecipe(bool(self.config.train.lora))

    def extras(self, arch: Architecture) -> Extras:
        return replace(super().extras(arch), weight_copies=2 * bool(self._kl_beta))  # see `record_reference`

    def describe(self) -> dict[str, str]:
        train = self.config.train
        penalty = f", less {self._kl_beta:g} times the KL divergence" * bool(self._kl_beta)
        return super().describe() | {"reward": " + ".join(train.reward) + penalty}

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        train = self.config.train
        return GrpoLoss(model, train.temperature or 1.0, train.kl_beta)

    def next_batch(self, state: TrainState) -> Batch:
        rollouts, plan, progress = self.draw_step(state), state.plan, state.progress
        scores = self._score(rollouts, plan, progress.step - 1, state.ranks)
        by_group = advantages(scores.totals.reshape(plan.batch_size, -1))
        useful = by_group.any(axis=1)
        self._figures = _figures(rollouts, scores) | {"useful_groups": float(useful.mean())}
        self._figures |= {f"logged_{name}": value for name, value in scores.metrics.items()}
        self._give_up_without_signal(state, int(useful.sum()), scores)

        batch = RolloutBatch.of(rollouts, by_group.ravel())
        if not self.config.train.kl_beta:  # one that is set covers every group, as in TRL
            batch = batch.select(batch.weights != 0)  # the others have nothing to teach
        if self._kl_beta:
            reference = record_reference(state, batch, len(rollouts))
        if self.config.train.kl_beta is None:
            drifts = np.array([rollout.log_prob for rollout in rollouts]) - reference
            costs = drift_costs(by_group, drifts.reshape(by_group.shape))
            batch.weights[:] -= costs.ravel()[batch.numbers]
        return batch

    def step_figures(self) -> Figures:
        return self._figures

    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        """The held-out reward. The loss is the replies' entropy, which nears 0 if the model collapses."""
        rollouts, progress = self.draw_validation(state), state.progress
        scores = self._score(rollouts, state.plan, progress.step, state.ranks)
        figures = {f"val_{name}": value for name, value in _figures(rollouts, scores).items()}
        ranked = _ranked(rollouts, scores)
        extremes = ranked[:_SAMPLES_TO_KEEP] + ranked[_SAMPLES_TO_KEEP:][-_SAMPLES_TO_KEEP:]
        self._samples = [Sampled(progress.step, one.text, one.record.text, score) for one, score in extremes]
        if not progress.step:
            progress.figures["start_val_reward"] = figures["val_reward"]
        tokens = sum(len(rollout.token_ids) for rollout in rollouts)
        return -sum(rollout.log_prob for rollout in rollouts) / tokens, figures

    def badness(self, loss: float, figures: Figures, state: TrainState) -> float:
        """An evaluation in which no reply got a reward is the worst, though its mean is shown as 0."""
        return super().badness(loss, figures, state) if self._samples else sys.float_info.max

    def evaluation_samples(self) -> list[Sampled]:
        return self._samples

    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        rollouts, progress = self.draw_final(engine, checkpoint, plan), plan.start.progress
        scores = self._score(rollouts, plan, progress.kept_step, Ranks())
        _warn_of_collapse(rollouts)
        if np.isnan(scores.totals).all():
            notes.warning("The reward gave only None for the held-out prompts, so no step counts as better.")
        first, figures = rollouts[0], _figures(rollouts, scores)
        return {
            "val_reward": figures.pop("reward"),
            "start_val_reward": progress.figures.get("start_val_reward"),
            "figures": {f"val_{name}": value for name, value in figures.items()},
            "sample": f"{first.record.text}\n\n{first.text}",
        }

    def _score(self, rollouts: list[Rollout], plan: Plan, steps_done: int, ranks: Ranks) -> Scores:
        """The rewards, from rank 0. If they fail, every rank raises the error."""
        found: Scores | RewardError | None = None
        if self._rewards is not None:
            replies = [Reply(each.record, each.text, each.token_ids) for each in rollouts]
            epoch, most = steps_done * plan.batch_size / plan.train.count, plan.expected_steps
            try:
                found = self._rewards.score(replies, global_step=steps_done, max_steps=most, epoch=epoch)
            except RewardError as error:
                found = error
        if isinstance(message := ranks.broadcast(found), RewardError):
            raise found if isinstance(found, RewardError) else message
        return message

    def _give_up_without_signal(self, state: TrainState, useful: int, scores: Scores) -> None:
        progress = state.progress
        progress.figures["useful_groups"] = progress.figures.get("useful_groups", 0) + useful
        groups = progress.step * state.plan.batch_size
        is_over = groups >= _GROUPS_BEFORE_GIVING_UP or progress.step == state.plan.config.train.steps
        if is_over and not progress.figures["useful_groups"]:
            progress.stop_reason = "early_stop"
            last = "None" if np.isnan(scores.totals).all() else f"{_mean(scores.totals):g}"
            notes.warning(
                f"In each of {groups:,} groups all replies scored alike (lately {last}), so there is "
                "nothing to learn. Check that the reward reads the replies as you expect. If it is too hard, "
                "give partial credit, ask for it in the prompts, raise train.group_size or train.max_tokens, "
                "or first fine-tune on a few examples. If the model meets it already, it needs no training."
            )


def _penalty_weight(kl_beta: float | None) -> float:
    return _KL_BETA if kl_beta is None else kl_beta


def _warn_of_collapse(rollouts: list[Rollout]) -> None:
    ((text, count),) = Counter(rollout.text.strip() for rollout in rollouts).most_common(1)
    if len({rollout.record.text for rollout in rollouts}) >= _ENOUGH_PROMPTS and count > 0.75 * len(rollouts):
        notes.warning(
            f"The model replies {text!r:.60} to {count:,} of {len(rollouts):,} held-out prompts, so it may "
            "have found a loophole. Tighten the checker, or train again with --set train.kl_beta=0.3"
        )


def _figures(rollouts: list[Rollout], scores: Scores) -> Figures:
    """The mean reward, that of each reward if there are several, and the mean length in tokens."""
    parts = {f"reward_{name}": _mean(part) for name, part in scores.parts.items() if len(scores.parts) > 1}
    return {"reward": _mean(scores.totals), **parts, "length": fmean(len(r.token_ids) for r in rollouts)}


def _mean(scores: np.ndarray) -> float:
    return 0.0 if np.isnan(scores).all() else float(np.nanmean(scores))


def _ranked(rollouts: list[Rollout], scores: Scores) -> list[tuple[Rollout, float]]:
    """The rollouts that have a reward, the best first."""
    pairs = zip(rollouts, scores.totals.tolist(), strict=True)
    return sorted((pair for pair in pairs if not math.isnan(pair[1])), key=lambda pair: -pair[1])
