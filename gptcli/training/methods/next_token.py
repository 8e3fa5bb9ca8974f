"""Next-token prediction: the cross-entropy of each true token, given those before it.

This is pretraining and supervised fine-tuning alike. The other methods subclass it, and change what differs.
"""

from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ScoringConfig
from gptcli.data.augmentation import Augmentation
from gptcli.data.batches import Batch, Sequences
from gptcli.data.dataset import Dataset
from gptcli.data.examples import Example
from gptcli.engines.base import Engine
from gptcli.evaluation.preferences import score_preferences
from gptcli.evaluation.text import score_text
from gptcli.model.transformer import Transformer
from gptcli.storage.hashing import derive_seed
from gptcli.training.logs.events import Figures
from gptcli.training.methods.base import Method
from gptcli.training.objective import Objective
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Pretraining, Recipe
from gptcli.training.state import TrainState


class NextTokenPrediction(Method):
    name = "next_token"

    def applies(self) -> bool:
        return True

    def recipe(self, dataset: Dataset) -> Recipe:
        """A run fine-tunes if it adds little to what its model has learned. Otherwise it pretrains."""
        train, base = self.config.train, self.start.checkpoint
        if base is None or not (train.start_from or train.teacher_layers):  # it began from random weights
            return Pretraining()
        return FineTuning() if base.imported or dataset.has_examples or train.lora else Pretraining()

    def sequences(self, dataset: Dataset, context: int) -> tuple[Sequences, Sequences]:
        return dataset.sequences(context, self.config.train.seed)

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return Objective(model)

    def prepare(self, state: TrainState) -> None:
        plan, train = state.plan, state.plan.config.train
        self._augmentation = Augmentation(plan.tokenizer, train.token_splitting or 0, train.token_noise or 0)
        self._validation = plan.with_answer_end(plan.val.batch(range(plan.evaluation_sequences)))

    def next_batch(self, state: TrainState) -> Batch:
        plan, first = state.plan, state.progress.sequences
        plain = plan.train.batch(range(first, first + plan.batch_size))
        seed = derive_seed(self.config.train.seed, "variation", first)  # stored runs depend on this label
        return plan.with_answer_end(self._augmentation.apply(plain, seed, state.progress.fraction))

    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        return state.backend.validation_loss(self._validation), {}

    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        """The scores that `gptcli eval` gives the validation data."""
        options, encoder = ScoringConfig(), plan.dataset.encoder
        documents = ([item] if isinstance(item, str) else item for item in plan.validation_documents())
        text = score_text(engine, checkpoint, documents, options, encoder=encoder)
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
