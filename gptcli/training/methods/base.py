"""The interface of a training method: the questions that the planner, the loop and the summary ask of it."""

from abc import ABC, abstractmethod
from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config, ModelConfig
from gptcli.data.batches import Batch, Sequences
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.engines.base import Engine
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.logs.events import Figures
from gptcli.training.objective import Objective
from gptcli.training.planning import sizing
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import Recipe
from gptcli.training.planning.start import Start
from gptcli.training.state import TrainState


class Method(ABC):
    """The members stand in the order in which a run uses them. Every rank has a method of its own."""

    name: str
    loss_name = "validation loss"
    maximises: str | None = None  # the figure of `evaluate` that picks the best step. None: the lowest loss.
    writes_text = True  # otherwise the run draws no samples
    needs_whole_model = False  # `objective` runs the model, so FSDP cannot build that in shards

    def __init__(self, config: Config, corpus: Corpus, start: Start) -> None:
        """`config` has every method's own keys settled. The planner derives the rest, in `Plan.config`."""
        self.config, self.corpus, self.start = config, corpus, start

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        """Refuse, warn of or fill in this method's own keys. Every run calls it, whichever method it has."""
        return config

    @abstractmethod
    def applies(self) -> bool:
        """Whether this is the run's method. A resume asks again, with the config that the run stored."""

    def size_model(self, compute: float) -> ModelConfig:
        """The shape of a new model, for a budget of this many operations."""
        fixed = bool(self.config.train.steps or self.config.train.epochs)
        return sizing.size_model(self.config.model, compute, self.corpus.train_bytes, fixed_steps=fixed)

    def window(self, derived: int) -> int:
        """The training window, where `model.context` is unset and the planner has derived this one."""
        return derived

    @abstractmethod
    def recipe(self, dataset: Dataset) -> Recipe: ...

    @abstractmethod
    def sequences(self, dataset: Dataset, context: int) -> tuple[Sequences, Sequences]:
        """The training and the validation data, which become `Plan.train` and `Plan.val`."""

    def extras(self, arch: Architecture) -> sizing.Extras:
        return sizing.Extras()

    def describe(self) -> dict[str, str]:
        """Lines for the printed plan, by label. The text for "model" goes after the parameter count."""
        return {}

    @abstractmethod
    def objective(self, model: Transformer, plan: Plan) -> Objective: ...

    @abstractmethod
    def prepare(self, state: TrainState) -> None:
        """Do the work that comes before the first evaluation or step, in a new run and in a resumed one."""

    @abstractmethod
    def next_batch(self, state: TrainState) -> Batch:
        """The whole batch of the coming step, the same on every rank.

        For a resume to be exact, it may depend only on the seed, `state.progress` and the weights,
        which `Policy(state)` runs. The first one is asked for twice, as the backend warms up on it.
        """

    def step_figures(self) -> Figures:
        """Figures of the last batch, to log and show beside its loss."""
        return {}

    @abstractmethod
    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        """A quick validation loss, and any further figures to log. Every rank must find the same."""

    @abstractmethod
    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        """The final scores of the best checkpoint, as fields of the `Summary`."""
