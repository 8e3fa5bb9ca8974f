"""A classifier's scores: accuracy, macro-F1, calibration, and the figures of each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gptcli.data.classes import Label
from gptcli.data.tables import cell_text
from gptcli.evaluation.tasks import TaskScore, accuracy_and_error

_BINS = 15  # of equal width, as in Guo et al., "On Calibration of Modern Neural Networks"
_CONFUSIONS = 10
_PRECISIONS = (0.95, 0.99)


@dataclass(frozen=True)
class ClassifierScore(TaskScore):
    macro_f1: float  # over the labels that are true or predicted of some row, as in scikit-learn
    calibration_error: float  # the mean gap between confidence and accuracy
    classes: dict[str, dict[str, Any]]  # by label: its precision, recall, f1 and count
    confusions: list[dict[str, Any]]  # the commonest: a label, what was predicted, and the count
    coverage: list[dict[str, Any]]  # for a precision: the rows that can be taken, and their least confidence
    unseen_labels: list[str]  # which the classifier does not have, so their rows count as wrong
    blank_labels: int  # rows that were left out


@dataclass(frozen=True)
class Predictions:
    """The true and the predicted class of each row, as indices of `names`."""

    names: list[str]  # the classifier's labels, and then any that only the rows have
    known: int  # how many of them are the classifier's
    true: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[Label], probabilities: np.ndarray, truth: Sequence[Label]) -> "Predictions":
        """`probabilities` is (rows, labels), and `truth` has each row's own label."""
        indices = {cell_text(label): index for index, label in enumerate(labels)}
        true = np.array([indices.setdefault(cell_text(label), len(indices)) for label in truth])
        return cls(list(indices), len(labels), true, probabilities.argmax(1), probabilities.max(1))

    @property
    def right(self) -> np.ndarray:
        return self.true == self.predicted

    def reliability(self) -> list[tuple[float, float, int]]:
        """The mean confidence, the accuracy and the number of rows of each bin that has any."""
        bins = np.ceil(self.confidence * _BINS)
        return [
            (float(self.confidence[rows].mean()), float(self.right[rows].mean()), int(rows.sum()))
            for rows in (bins == each for each in np.unique(bins))
        ]

    def score(self, model: str, blank_labels: int = 0) -> ClassifierScore:
        rows, classes = len(self.true), self._classes()
        wrong = Counter(
            zip(self.true[~self.right].tolist(), self.predicted[~self.right].tolist(), strict=True)
        )
        return ClassifierScore(
            model,
            *accuracy_and_error(self.right.tolist()),
            examples=rows,
            macro_f1=sum(figures["f1"] for figures in classes.values()) / len(classes),
            calibration_error=sum(abs(sure - right) * n for sure, right, n in self.reliability()) / rows,
            classes=classes,
            confusions=[
                {"label": self.names[true], "predicted": self.names[predicted], "count": count}
                for (true, predicted), count in wrong.most_common(_CONFUSIONS)
            ],
            coverage=[self._coverage(precision) for precision in _PRECISIONS],
            unseen_labels=self.names[self.known :],
            blank_labels=blank_labels,
        )

    def _classes(self) -> dict[str, dict[str, Any]]:
        tallies = (self.true, self.predicted, self.true[self.right])
        counts = (np.bincount(each, minlength=len(self.names)).tolist() for each in tallies)
        return {
            name: {
                "precision": hits / max(predicted, 1),
                "recall": hits / max(true, 1),
                "f1": 2 * hits / (true + predicted),
                "count": true,
            }
            for name, true, predicted, hits in zip(self.names, *counts, strict=True)
            if true or predicted
        }

    def _coverage(self, precision: float) -> dict[str, Any]:
        """The most rows that a threshold on the confidence can take, with this share of them right."""
        order = np.argsort(-self.confidence)
        confidence, taken = self.confidence[order], np.arange(1, len(order) + 1)
        ends_tie = np.diff(confidence, append=-1) < 0  # a threshold takes all rows of one confidence, or none
        rows = int(taken[ends_tie & (self.right[order].cumsum() / taken >= precision)].max(initial=0))
        threshold = float(confidence[rows - 1]) if rows else None
        return {"precision": precision, "rows": rows, "share": rows / len(order), "threshold": threshold}
