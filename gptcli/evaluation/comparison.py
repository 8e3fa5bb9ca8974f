"""`--baseline`: a model's score beside another's on the same data, and whether they differ beyond noise.

Both get the same hard and easy parts, so the interval comes from their differences part by part. It is far
narrower than the two scores' own intervals would suggest.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from gptcli.evaluation.answers import AnswerScore
from gptcli.evaluation.class_scores import ClassifierScore
from gptcli.evaluation.reward_scores import RewardScore
from gptcli.evaluation.statistics import (
    LossCells,
    accuracy_difference_interval,
    loss_difference_interval,
    mean_difference_interval,
)
from gptcli.evaluation.tasks import ChoiceScore, Graded, LastWordScore
from gptcli.evaluation.text import TextScore

Verdict = Literal["better", "worse", "within noise", "unknown"]


@dataclass(frozen=True)
class Comparison:
    """The fields that a score gains from a baseline."""

    baseline: Any  # its score, of the same kind
    difference: float  # the model's accuracy, reward or bits per byte, minus the baseline's
    difference_ci95: tuple[float, float] | None  # None if the text is too short
    verdict: Verdict  # on the model


@dataclass(frozen=True)
class TextComparison(Comparison, TextScore): ...


@dataclass(frozen=True)
class LastWordComparison(Comparison, LastWordScore): ...


@dataclass(frozen=True)
class ChoiceComparison(Comparison, ChoiceScore): ...


@dataclass(frozen=True)
class AnswerComparison(Comparison, AnswerScore): ...


@dataclass(frozen=True)
class ClassifierComparison(Comparison, ClassifierScore): ...


@dataclass(frozen=True)
class RewardComparison(Comparison, RewardScore): ...


def compare_texts(score: TextScore, cells: LossCells, baseline: TextScore, baseline_cells: LossCells) -> Any:
    difference = score.bits_per_byte - baseline.bits_per_byte
    return _compared(score, baseline, difference, loss_difference_interval(cells, baseline_cells), gain=-1)


def compare_tasks(graded: Graded, baseline: Graded) -> Any:
    difference = graded.score.accuracy - baseline.score.accuracy
    interval = accuracy_difference_interval(graded.right, baseline.right)
    return _compared(graded.score, baseline.score, difference, interval, gain=1)


def compare_rewards(graded: Graded, baseline: Graded) -> Any:
    """Compare on the prompts for which both models' replies got a reward."""
    both = zip(graded.records, baseline.records, strict=True)
    pairs = [pair for own, other in both if None not in (pair := (own["reward"], other["reward"]))]
    difference = fmean(a - b for a, b in pairs) if pairs else graded.score.reward - baseline.score.reward
    return _compared(graded.score, baseline.score, difference, mean_difference_interval(pairs), gain=1)


def _compared(
    score: Any, baseline: Any, difference: float, interval: tuple[float, float] | None, gain: int
) -> Any:
    """The score with its baseline and a verdict. `gain` is the sign of a difference that is good."""
    verdict: Verdict = "unknown"
    if interval is not None:
        is_noise = interval[0] <= 0 <= interval[1]
        verdict = "within noise" if is_noise else "better" if difference * gain > 0 else "worse"
    kind = next(kind for kind in Comparison.__subclasses__() if issubclass(kind, type(score)))
    return kind(
        **vars(score), baseline=baseline, difference=difference, difference_ci95=interval, verdict=verdict
    )
