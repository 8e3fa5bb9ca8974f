"""Running a trained classifier: the probability of each class, for texts."""

from collections.abc import Sequence

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import as_float32, entries
from gptcli.engines.base import Engine
from gptcli.engines.row_reader import RowReader
from gptcli.errors import InputError, RunError, notes


def softmax(logits: np.ndarray) -> np.ndarray:
    """The probabilities of each row of class logits, in float64."""
    if not np.isfinite(logits).all():
        raise RunError("The logits hold NaN or infinity, so there is no label. The weights are broken.")
    weights = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(1, keepdims=True)


class Classifier:
    """A checkpoint's classifier head, on an engine that runs its layers."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint, batch_size: int | None = None) -> None:
        assert checkpoint.classes is not None
        self.classes, self.labels = checkpoint.classes, checkpoint.classes.labels
        self._tokenizer = checkpoint.tokenizer
        self._weight = as_float32(entries(checkpoint.classifier)["weight"])  # (classes, width)
        self._reader = RowReader(engine, batch_size)
        self._has_warned = False

    def encode(self, text: str) -> list[int]:
        if not text.strip():
            raise InputError("The text is empty, so there is nothing to classify.")
        return self.classes.tokens(self._tokenizer, text, self._warn_of_cut)

    def _warn_of_cut(self) -> None:
        if not self._has_warned:
            notes.warning(f"This classifier reads only {self.classes.window:,} tokens of a long text.")
        self._has_warned = True

    def logits(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The logits of encoded texts, (rows, classes)."""
        # Not BLAS, whose threads would compete with the engine's, and whose bits depend on the batch.
        return np.einsum("rw,cw->rc", self._reader.last_states(rows), self._weight)

    def probabilities(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The probabilities of encoded texts, (rows, classes)."""
        return softmax(self.logits(rows))
