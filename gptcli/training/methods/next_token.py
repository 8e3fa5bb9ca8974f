"""Next-token prediction: the cross-entropy of each true token, given those before it.

This is pretraining and supervised fine-tuning alike. It is also the base class of every other method.
"""

import math
from typing import Any

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config, ModelConfig, ScoringConfig
from gptcli.data.augmentation import Augmentation
from gptcli.data.batches import Batch, Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.data.examples import Example
from gptcli.engines.base import Engine
from gptcli.evaluation.preferences import score_preferences
from gptcli.evaluation.text import score_text
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.storage.hashing import derive_seed
from gptcli.training.logs.events import Figures, Sampled
from gptcli.training.objective import Objective
from gptcli.training.planning import sizing
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe
from gptcli.training.planning.start import Start
from gptcli.training.state import TrainState


class Method:
    """A training method. The members stand in the order in which a run uses them, on every rank.

    As it is, this class predicts the next token. Another method overrides only what differs.
    """

    name, loss_name = "next_token", "validation loss"
    maximises: str | None = None  # the figure of `evaluate` that picks the best step. None: the lowest loss.
    writes_text = True  # otherwise the run draws no samples
    evaluates_start = True  # a run with `--from` may keep the model that it began with
    warms_up = True  # the backend may take the first batch twice
    needs_whole_model = False  # `objective` runs the model, so FSDP cannot build that in shards

    def __init__(self, config: Config, corpus: Corpus, start: Start) -> None:
        """`config` has every method's own keys settled. The planner derives the rest, in `Plan.config`."""
        self.config, self.corpus, self.start = config, corpus, start

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        """Refuse, warn of or fill in this method's own keys. Every run calls it, whichever method it has."""
        return config

    def applies(self) -> bool:
        """Whether this is the run's method. A resume asks again, with the config that the run stored."""
        return True

    def check_before_starting(self) -> None:
        """Load and check what only rank 0 needs, before anything is written. A dry run does not call this."""

    def size_model(self, compute: float) -> ModelConfig:
        """The shape of a new model, for a budget of this many operations."""
        fixed = bool(self.config.train.steps or self.config.train.epochs)
        return sizing.size_model(self.config.model, compute, self.corpus.train_bytes, fixed_steps=fixed)

    def adapt_start(self, device: torch.device, affordable: float = math.inf) -> Config:
        """Reshape `start.checkpoint`, for a time budget of this many operations.

        The config that it returns must hold any choice, so that a resume and the other ranks make none.
        """
        return self.config

    def window(self, derived: int) -> int:
        """The training window, where `model.context` is unset and the planner has derived this one."""
        return derived

    def recipe(self, dataset: Dataset) -> Recipe:
        """Fine-tuning for a trained model that is imported or gets examples or LoRA, else pretraining."""
        train, base = self.config.train, self.start.checkpoint
        if base is None or not (train.start_from or train.teacher_layers):  # it began from random weights
            return Recipe()
        return FineTuning() if base.imported or dataset.has_examples or train.lora else Recipe()

    def sequences(self, dataset: Dataset, context: int) -> tuple[Sequences, Sequences]:
        """The training and the validation data, which become `Plan.train` and `Plan.val`."""
        return dataset.sequences(context, self.config.train.seed)

    def extras(self, arch: Architecture) -> sizing.Extras:
        return sizing.Extras()

    def describe(self) -> dict[str, str]:
        """Lines for the printed plan, by label. The text for "model" goes after the parameter count."""
        return {}

    def read_start(self, plan: Plan) -> None:
        """Take what is needed of the starting weights, before the model takes them over."""

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return Objective(model)

    def prepare(self, state: TrainState) -> None:
        """Do the work that comes before the first evaluation or step, in a new run and in a resumed one."""
        plan, train = state.plan, state.plan.config.train
        splitting, noise = train.token_splitting or 0, train.token_noise or 0
        self._augmentation = Augmentation(plan.tokenizer, splitting, noise, train.splitting_until)
        self._validation = plan.with_answer_end(plan.val.batch(range(plan.evaluation_sequences)))

    def next_batch(self, state: TrainState) -> Batch:
        """The whole batch of the coming step, the same on every rank.

        For a resume to be exact, it may depend only on the seed, `state.progress` and the weights,
        which `Policy(state)` runs. The first one is asked for twice, as the backend warms up on it.
        """
        plan, first = state.plan, state.progress.sequences
        plain = plan.train.batch(range(first, first + plan.batch_size))
        seed = derive_seed(self.config.train.seed, "variation", first)  # stored runs depend on this label
        return plan.with_answer_end(self._augmentation.apply(plain, seed, state.progress.fraction))

    def step_figures(self) -> Figures:
        """Figures of the last batch, to log and show beside its loss."""
        return {}

    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        """A quick validation loss, and any further figures to log. Every rank must find the same."""
        return state.backend.validation_loss(self._validation), {}

    def evaluation_samples(self) -> list[Sampled]:
        """Samples that the last evaluation drew, to log with it."""
        return []

    def badness(self, loss: float, figures: Figures, state: TrainState) -> float:
        """The best step is the one whose evaluation makes this lowest."""
        return -figures[self.maximises] if self.maximises else loss

    def checkpoint(self, state: TrainState) -> Checkpoint:
        """The model to save."""
        return state.checkpoint()

    def finish_steps(self) -> None:
        """Let go of what only the steps needed."""

    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        """The best checkpoint's final scores, as fields of the `Summary`. These are `gptcli eval`'s."""
        options, encoder = ScoringConfig(), plan.dataset.encoder
        documents = ([item] if isinstance(item, str) else item for item in plan.validation_documents())
        text = score_text(engine, checkpoint, documents, options, encoder=encoder, compress=False)
        scores: dict[str, Any] = {
            "val_loss": text.loss,
            "val_bits_per_byte": text.bits_per_byte,
            "val_future_losses": text.future_losses,
        }
        if self.corpus.has_pairs:  # also where only the chosen answers were learned
            pairs = {n: one for n, one in enumerate(plan.validation_documents()) if isinstance(one, Example)}
            graded = score_preferences(engine, checkpoint, pairs, options, encoder=encoder)
            scores["val_preference_accuracy"] = graded.score.accuracy
        return scores
