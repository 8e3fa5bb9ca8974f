"""Multi-token prediction (Gloeckle et al., 2024): light heads learn the tokens after the next one."""

from dataclasses import replace

import torch
from torch import Tensor

from gptcli.config.schema import Config, TrainConfig
from gptcli.data.batches import Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.future import FutureHeads
from gptcli.model.transformer import Transformer
from gptcli.training.cross_entropy import SoftTargets
from gptcli.training.methods.distillation import Distillation
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import ForwardPass, Objective, TeacherRunner
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe
from gptcli.training.planning.sizing import Extras
from gptcli.training.planning.start import Start

_WEIGHT_OF_HEADS = 0.3  # of their mean loss, beside the next token's, as in DeepSeek-V3
_TOKENS_TO_MEASURE_STATES = 512


class FutureTokensLoss(Objective):
    """Trains the heads together with the model, on the same kind of targets as `main` does."""

    muon_prefixes = ("blocks.", "future.")

    def __init__(self, main: Objective, heads: FutureHeads) -> None:
        super().__init__(main.model)
        self.future = heads
        self._main = (main,)  # in a tuple it is no submodule, which would hold the model a second time

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        if not self.training:  # the next token alone picks the best checkpoint
            return run.loss(inputs, targets)
        hidden, soft = run.hidden(inputs), self._main[0].soft_targets(inputs)
        heads = self.heads_loss(run, hidden, inputs, targets, soft)
        return run.head_loss(hidden, targets, soft) + _WEIGHT_OF_HEADS * heads

    def heads_loss(
        self, run: ForwardPass, hidden: Tensor, inputs: Tensor, targets: Tensor, soft: SoftTargets | None
    ) -> Tensor:
        """The mean over the heads. Head k predicts the targets k positions further on."""
        losses = [
            run.head_loss(states, targets[:, ahead:], soft and soft.select((slice(None), slice(ahead, None))))
            for ahead, states in enumerate(self.future.along(hidden, self.model.embedding(inputs)), 1)
        ]
        return torch.stack(losses).mean()

    def run_teacher_with(self, runner: TeacherRunner) -> None:
        self._main[0].run_teacher_with(runner)

    def checksums(self) -> dict[str, Tensor]:
        return self._main[0].checksums()


class HeadsOnlyLoss(FutureTokensLoss):
    """The loss of heads on a frozen model. They are for drafting, so they learn the model's distribution."""

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        hidden = run.hidden(inputs)
        soft = SoftTargets(hidden, self.model.logits, 1.0) if self.training else None
        return self.heads_loss(run, hidden, inputs, targets, soft)


class HeadsOnlyRecipe(Recipe):
    """New heads learn at pretraining's rates, but without its regularisation."""

    def dropout(self, epochs: float) -> float:
        return 0.0

    def hyperparameters(
        self, train: TrainConfig, arch: Architecture, steps: int, epochs: float
    ) -> TrainConfig:
        plain = train.fill(token_splitting=0.0, token_noise=0.0)  # the heads see text as the model will
        return Recipe().hyperparameters(plain, arch, steps, epochs)


class ShortHeadsOnlyRecipe(HeadsOnlyRecipe, FineTuning):
    """The same rates for the heads of a model that would be fine-tuned, in a run as short as that."""


class FutureTokens(Method):
    name = "future_tokens"

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        """Settle the keys: a run keeps its model's heads, and by default trains any new heads alone."""
        model, train, base = config.model, config.train, start.checkpoint
        if train.heads_only and (train.start_from is None or train.lora or train.teacher):
            raise InputError(
                "train.heads_only freezes a trained model. It needs --from, and no --lora or --teacher."
            )
        if base is None:
            return config
        model = model.fill(future_tokens=base.future_tokens)
        adds_heads = (model.future_tokens or 0) > base.future_tokens
        train = train.fill(heads_only=adds_heads and not (train.lora or train.teacher))
        if train.heads_only and not model.future_tokens:
            raise InputError("train.heads_only leaves nothing to train. Add --set model.future_tokens=2")
        return config.updated(model=model, train=train)

    def __init__(self, config: Config, corpus: Corpus, start: Start) -> None:
        super().__init__(config, corpus, start)
        self._count = config.model.future_tokens or 0
        # A trained model's first heads are scaled to a sample of its hidden states.
        self.needs_whole_model = start.checkpoint is not None and not start.checkpoint.future

    def applies(self) -> bool:
        return self._count > 0 and super().applies()

    def sequences(self, dataset: Dataset, context: int) -> tuple[Sequences, Sequences]:
        if self._count >= context:
            raise InputError(
                f"model.future_tokens ({self._count}) must be less than the context of {context}."
            )
        return super().sequences(dataset, context)

    def extras(self, arch: Architecture) -> Extras:
        parameters = self._count * arch.future_head_parameters
        return replace(super().extras(arch), heads=self._count, head_parameters=parameters)

    def describe(self) -> dict[str, str]:
        return super().describe() | {
            "model": f" and {self._count} future-token head{'s' * (self._count > 1)}"
        }

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return FutureTokensLoss(super().objective(model, plan), self._build_heads(model, plan))

    def _build_heads(self, model: Transformer, plan: Plan) -> FutureHeads:
        heads, states = FutureHeads(plan.arch, self._count), None
        if self.needs_whole_model:
            count = max(_TOKENS_TO_MEASURE_STATES // round(plan.sequence_length + 1), 1)
            inputs = torch.from_numpy(plan.train.batch(range(min(count, plan.train.count))).inputs)
            with torch.no_grad():
                states = model.eval().hidden(inputs).flatten(0, 1)
        heads.initialize(self.config.train.seed, states)
        if self.start.checkpoint is not None:  # there may now be more heads than it has, or fewer
            heads.load_state_dict(self.start.checkpoint.future, strict=False)
        return heads


class DistilledFutureTokens(FutureTokens, Distillation):
    """A student with heads, all of which learn the teacher's distributions."""


class HeadsOnly(FutureTokens):
    name, loss_name = "heads_only", "heads' validation loss"

    def applies(self) -> bool:
        return bool(self.config.train.heads_only)

    def recipe(self, dataset: Dataset) -> Recipe:
        fine_tunes = isinstance(super().recipe(dataset), FineTuning)
        return ShortHeadsOnlyRecipe() if fine_tunes else HeadsOnlyRecipe()

    def extras(self, arch: Architecture) -> Extras:
        return replace(super().extras(arch), freezes_model=True)

    def describe(self) -> dict[str, str]:
        return {"model": super().describe()["model"] + " (only they train)"}

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return HeadsOnlyLoss(Objective(model.requires_grad_(False)), self._build_heads(model, plan))
