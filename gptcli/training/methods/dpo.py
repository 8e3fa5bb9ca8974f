"""Direct preference optimisation (Rafailov et al., 2023): learn from chosen and rejected answers.

An answer's reward is beta times its log-probability, less that under the reference model. The loss is
logistic in the reward of the chosen answer less that of the rejected one, so it starts at ln 2.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.config.schema import Config, TrainConfig
from gptcli.data.batches import IGNORED, PairRows, Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import ForwardPass, Objective
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe, Workload
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start
from gptcli.training.state import TrainState

_PAIRS_AT_ONCE = 64  # for each rank, which splits them into micro-batches


class DpoLoss(Objective):
    """DPO's loss. The reference is the model before its first step, of which only log-probabilities stay."""

    def __init__(self, model: Transformer, beta: float, pairs: int, device: torch.device) -> None:
        """`pairs` counts the training pairs and the validation pairs."""
        super().__init__(model)
        self._beta = beta
        self.reference = torch.zeros(2 * pairs + 1, device=device)  # by answer; padding takes the last
        self.is_recording = False  # while set, each answer's log-probability becomes its reference

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        """The summed loss of the pairs of a `PairBatch`, in training and in validation alike."""
        (answers,) = more
        log_probs = -run.token_losses(run.hidden(inputs), targets).sum(1)
        if self.is_recording:
            self.reference[answers] = log_probs
        rewards = self._beta * (log_probs - self.reference[answers])
        is_pair = (targets[0::2] != IGNORED).any(1)  # a rank that has none gets padding
        return -(F.logsigmoid(rewards[0::2] - rewards[1::2]) * is_pair).sum()

    def constants(self) -> dict[str, Tensor]:
        return {"reference": self.reference}


class DpoRecipe(FineTuning):
    """DPO's recipe. Its rates are lower, as the loss also falls if the model forgets both answers."""

    rate_share = 0.3

    def small_batch_size(self, work: Workload) -> float:
        return 8  # pairs, each of which says only one thing however long it is

    def step_limit(self, wanted: int, affordable: float) -> int:
        """The step limit. DPO always has one, as the reference first scores all pairs that may be read."""
        return math.ceil(min(wanted, 1.5 * affordable))


class Dpo(Method):
    name, loss_name = "dpo", "DPO validation loss"

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        model, train, base = config.model, config.train, start.checkpoint
        if not Dpo(config, corpus, start).applies():
            if corpus.has_pairs:
                notes.warning(
                    "Only the chosen answers are learned. DPO learns from the rejected ones too, "
                    "and needs a trained model: name one with --from."
                )
            if train.dpo_beta != TrainConfig().dpo_beta:
                notes.warning(
                    "train.dpo_beta is ignored, as DPO needs --from, and chosen and rejected answers."
                )
            return config
        if train.teacher or train.heads_only or model.future_tokens:
            raise InputError(
                f"{corpus.name} holds preference pairs, which train by DPO alone. "
                "Leave out --teacher, train.heads_only and model.future_tokens."
            )
        if base and base.future and model.future_tokens is None:
            notes.warning(f"DPO does not train future-token heads, so those of {base.source} are left out.")
        return config.updated(model=model.fill(future_tokens=0))

    def applies(self) -> bool:
        return self.corpus.has_pairs and self.config.train.start_from is not None

    def recipe(self, dataset: Dataset) -> Recipe:
        return DpoRecipe()

    def sequences(self, dataset: Dataset, context: int) -> tuple[Sequences, Sequences]:
        return dataset.sequences(context, self.config.train.seed, pairs=True)

    def extras(self, arch: Architecture) -> Extras:
        return Extras(rows=2, cost=7 / 6)  # beside two epochs of steps, the reference takes one forward pass

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        pairs = plan.train.count + plan.val.count
        return DpoLoss(model, self.config.train.dpo_beta, pairs, plan.execution.device)

    def prepare(self, state: TrainState) -> None:
        """Record the reference for every pair that the run will read. Every rank takes a share."""
        super().prepare(state)
        if state.progress.best_step is not None:  # a resumed run has it from the trainer state
            return
        plan, loss, ranks, first = state.plan, state.objective, state.ranks, state.progress.sequences
        assert isinstance(plan.train, PairRows) and isinstance(plan.val, PairRows)
        assert isinstance(loss, DpoLoss) and plan.config.train.steps
        notes.info("Scoring the pairs with the starting model, which is DPO's reference.")
        size, numbers = _PAIRS_AT_ONCE * ranks.size, plan.config.train.steps * plan.batch_size
        training = plan.train.each_once(range(first, first + numbers), size)
        loss.is_recording = True
        for batch in itertools.chain(training, plan.val.each_once(range(plan.evaluation_sequences), size)):
            state.backend.validation_loss(plan.with_answer_end(batch))
        loss.is_recording = False
        ranks.sum(loss.reference)
