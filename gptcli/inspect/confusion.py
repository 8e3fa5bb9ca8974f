"""A classifier's predictions for its run's held-out rows, and their confusion matrix."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from gptcli.config.schema import WithModel
from gptcli.errors import GptcliError, notes
from gptcli.inspect.history import CLASS_LOSS, History

if TYPE_CHECKING:
    from gptcli.evaluation.class_scores import Predictions

MOST_DRAWN = 100  # classes, in a page or a picture


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: np.ndarray  # (true, predicted)
    totals: np.ndarray  # the rows of each true class, also those predicted as a class that is not shown
    classes: int  # how many the classifier has

    @classmethod
    def of(cls, found: "Predictions", most: int = MOST_DRAWN) -> Self:
        """The matrix of all the classes or, if there are more than `most`, of those in the most mistakes."""
        count = len(found.names)
        mistakes = np.bincount(
            np.r_[found.true[~found.right], found.predicted[~found.right]], minlength=count
        )
        shown = np.sort(np.argsort(-mistakes, kind="stable")[:most])
        places = np.full(count, len(shown))  # the others go to a last row and column, which is cut off
        places[shown] = np.arange(len(shown))
        counts = np.zeros((len(shown) + 1, len(shown) + 1), np.int64)
        np.add.at(counts, (places[found.true], places[found.predicted]), 1)
        return cls([found.names[index] for index in shown], counts[:-1, :-1], counts[:-1].sum(1), count)

    @property
    def shares(self) -> np.ndarray:
        """Each count as a share of its true class."""
        return self.counts / np.maximum(self.totals, 1)[:, None]

    @property
    def explanation(self) -> str:
        text = "Each row is a true class, and each column a predicted one, by its number."
        if len(self.names) < self.classes:
            text += f" These are the {len(self.names)} of {self.classes:,} classes with the most mistakes."
        return text


def predict_held_out(histories: list[History], placement: WithModel) -> None:
    """Give each classifier's history the predictions of its best checkpoint."""
    for history in (each for each in histories if each.logged_loss == CLASS_LOSS):
        from gptcli.api.evaluating_classes import HELD_OUT, predict, read_rows
        from gptcli.api.loaded import LoadedModel

        try:
            model = LoadedModel(placement.updated(model=history.name, adapter=None))
            assert model.checkpoint.classes is not None
            path = str(history.folder.verified_validation())
            rows = [row for (row,) in read_rows([path], HELD_OUT, [model.checkpoint.classes])[0].values()]
            history.predictions = predict(model, [row.text for row in rows], [row.name for row in rows])
        except (GptcliError, OSError) as error:
            notes.warning(f"{history.name} gets no confusion matrix. {error}")
