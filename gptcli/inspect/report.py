"""The report on one or several runs: a table of figures, a verdict, and the settings that differ."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from gptcli.config.schema import KEYS
from gptcli.inspect.confusion import ConfusionMatrix
from gptcli.inspect.history import CLASS_LOSS, DPO_LOSS, ENTROPY, HEADS_LOSS, TEACHER_KL, History
from gptcli.inspect.labels import percent
from gptcli.shell import quoted

if TYPE_CHECKING:
    from gptcli.evaluation.class_scores import Predictions

_PROGRESS = {"steps": "steps", "best_step": "best step"}
_COSTS = {
    "parameters": "parameters",
    "tokens": "tokens",
    "seconds": "seconds",
    "tokens_per_second": "tokens/s",
}

_CLASSIFIER = {
    "val_accuracy": "accuracy",
    "val_macro_f1": "macro-F1",
    "val_calibration_error": "calibration error",
}
_UNITS = {DPO_LOSS: "nats/pair", CLASS_LOSS: "nats/row", ENTROPY: "nats/token", TEACHER_KL: "nats/token"}
_REWARD = {"start_val_reward": "held-out reward at first", "val_reward": "held-out reward"}

Row = tuple[str, list[str]]  # a name, and a cell for each run


class Verdict(NamedTuple):
    text: str
    best: History | None = None


@dataclass(frozen=True)
class RunReport:
    runs: list[History]

    @cached_property
    def validation_texts(self) -> list[str | None]:
        """A label for each run's validation text. Runs with the same text have the same label."""
        hashes = [run.folder.validation_hash() for run in self.runs]
        distinct = list(dict.fromkeys(filter(None, hashes)))
        return [f"#{distinct.index(each) + 1}" if each else None for each in hashes]

    @property
    def warning(self) -> str | None:
        if len(set(self.validation_texts) - {None}) < 2:
            return None
        return (
            "These runs have different validation texts, so their losses cannot be compared. "
            f"Score them on one text: {self._eval_command}"
        )

    @cached_property
    def verdict(self) -> Verdict | None:
        """The run with the lowest bits per byte, or the reason why the runs cannot be ranked."""
        if len(self.runs) < 2:
            return None
        if reason := self._why_unranked():
            return Verdict(f"No run can be called better, as {reason}")
        if self.has_classifier:
            return self._most_accurate()
        is_final = None not in (losses := self._figures("val_bits_per_byte"))
        if not is_final:
            losses = [run.sampled_bits_per_byte for run in self.runs]
        if None in losses:
            unscored = self.runs[losses.index(None)]
            return Verdict(f"No run can be called better, as {unscored.name} has no score.")
        ranked = sorted(zip(losses, self.runs, strict=True), key=lambda pair: pair[0] or 0)
        (lowest, best), (second, other) = ((f"{loss:.4f}", run) for loss, run in ranked[:2])
        covered = "the whole validation text" if is_final else "a sample of the validation text"
        if lowest == second:
            return Verdict(f"{best.name} and {other.name} tie, at {lowest} bits/byte on {covered}.")
        standing = "is ahead so far" if not is_final else "is better" if len(ranked) == 2 else "is the best"
        scores = f"{lowest} bits/byte on {covered}, against {second} for {other.name}"
        return Verdict(f"{best.name} {standing}, with {scores}.", best)

    @property
    def has_classifier(self) -> bool:
        return any(run.logged_loss == CLASS_LOSS for run in self.runs)

    @cached_property
    def confusions(self) -> dict[str, ConfusionMatrix]:
        """The confusion matrix of each classifier, by its run's name."""
        return {run.name: ConfusionMatrix.of(run.predictions) for run in self.runs if run.predictions}

    def _most_accurate(self) -> Verdict:
        if unscored := [run.name for run in self.runs if run.figures["val_accuracy"] is None]:
            return Verdict(f"No run can be called better, as {unscored[0]} has no accuracy.")
        best, other, *_ = sorted(self.runs, key=lambda run: -run.figures["val_accuracy"])
        highest, second = (f"{run.figures['val_accuracy']:.4f}" for run in (best, other))
        if highest == second:
            return Verdict(
                f"{best.name} and {other.name} tie, at an accuracy of {highest} on the held-out rows."
            )
        scores = f"an accuracy of {highest} on the held-out rows, against {second} for {other.name}"
        return Verdict(f"{best.name} is ahead, with {scores}.", best)

    def _why_unranked(self) -> str | None:
        kinds = {run.logged_loss for run in self.runs}
        if DPO_LOSS in kinds:
            return (
                "DPO's loss is relative to each run's own reference model, and DPO does not aim to lower "
                f"bits/byte. Score them on the same pairs: {self._eval_command}"
            )
        if kinds & {ENTROPY, TEACHER_KL}:
            return f"each has its own reward or teacher. Score them by one: {self._eval_command}"
        if HEADS_LOSS in kinds:
            return "training the future-token heads alone leaves the model as it was."
        if None in self.validation_texts:
            return f"the validation text of {self.runs[self.validation_texts.index(None)].name} is missing."
        return "their validation texts differ." if self.warning else None

    @property
    def _eval_command(self) -> str:
        task = " --task preference" * any(run.logged_loss == DPO_LOSS for run in self.runs)
        task += " --reward FILE.py:NAME" * any(run.logged_loss in (ENTROPY, TEACHER_KL) for run in self.runs)
        return f"gptcli eval FILE{task} " + " ".join(quoted("-m", run.name) for run in self.runs)

    @property
    def rows(self) -> list[Row]:
        """The summary, without the rows that no run has a figure for."""
        rows = [("status", [run.status for run in self.runs]), *self._counts(_PROGRESS)]
        if self.warning:
            rows.append(("validation text (differs)", [label or "-" for label in self.validation_texts]))
        rows += [(name, _cells(self._figures(key), "{:.4f}".format)) for key, name in _REWARD.items()]
        rows += [(name, _cells(losses, "{:.4f}".format)) for name, losses in self._losses()]
        rows += [(name, _cells(self._figures(key), "{:.4f}".format)) for key, name in _CLASSIFIER.items()]
        rows += [
            ("preference accuracy", _cells(self._figures("val_preference_accuracy"), percent)),
            *self._counts(_COSTS),
            ("copied in samples", _cells((run.copied for run in self.runs), percent)),
            ("copied in held-out text", _cells((run.held_out.copied for run in self.runs), percent)),
        ]
        return [(name, cells) for name, cells in rows if set(cells) != {"-"}]

    def _figures(self, key: str) -> list[float | None]:
        return [run.figures.get(key) for run in self.runs]

    def _counts(self, names: dict[str, str]) -> list[Row]:
        return [(name, _cells(self._figures(key), "{:,.0f}".format)) for key, name in names.items()]

    def _losses(self) -> Iterator[tuple[str, list[float | None]]]:
        """A row for each kind of logged loss, and the final score.

        Several runs get no loss in nats a token, which favours the run with the smaller vocabulary.
        """
        if len(self.runs) == 1:
            (run,) = self.runs
            yield f"{run.logged_loss} (sample)", [run.sampled_loss]
            yield "validation loss (whole text)", [run.figures["val_loss"] if run.is_scored else None]
            yield "bits/byte", self._figures("val_bits_per_byte")
            return
        for kind in dict.fromkeys(run.logged_loss for run in self.runs):
            unit = _UNITS.get(kind, "bits/byte")
            loss = attrgetter("sampled_bits_per_byte" if unit == "bits/byte" else "sampled_loss")
            losses = [loss(run) if run.logged_loss == kind else None for run in self.runs]
            yield f"{kind} (sample), {unit}", losses
        yield "validation loss (whole text), bits/byte", self._figures("val_bits_per_byte")

    @property
    def settings(self) -> dict[str, list[str]]:
        """Each config key that any run has, with its value in each. Edits to the model count as a key."""
        settings = [run.settings for run in self.runs]
        keys = [key for key in KEYS if any(key in run for run in settings)]
        values = {key: [_spelled(run.get(key)) for run in settings] for key in keys}
        if any(run.edits for run in self.runs):
            values["edits"] = [_spelled_edits(run.edits) for run in self.runs]
        return values

    @property
    def differences(self) -> dict[str, list[str]]:
        known = [index for index, run in enumerate(self.runs) if run.config]
        return {key: values for key, values in self.settings.items() if len({values[i] for i in known}) > 1}

    def to_json(self) -> Iterator[dict[str, Any]]:
        differences = list(self.differences)
        verdict, best = self.verdict or (None, None)
        for run in self.runs:
            yield {
                "run": run.name,
                "finished": run.record.summary is not None,
                "stop_reason": (run.record.summary or {}).get("stop_reason"),
                **run.figures,
                "sample_loss": run.sampled_loss,
                "sample_bits_per_byte": run.sampled_bits_per_byte,
                "best": run is best if best else None,
                "verdict": verdict,
                "copied": run.copied,
                "held_out_copied": run.held_out.copied,
                "copying_unknown": run.why_unmeasured,
                "samples": [
                    {"step": sample.step, "final": sample.final, "text": sample.text, "copied": sample.copied}
                    for sample in run.samples
                ],
                "config": run.settings,
                "edits": run.edits,
                "differences": differences,
                "validation_texts_differ": self.warning is not None,
                **({"replies": [reply._asdict() for reply in run.kept_replies]} if run.has_reward else {}),
            } | (_classifier_json(run.predictions) if run.predictions else {})


def _classifier_json(found: "Predictions") -> dict[str, Any]:
    matrix = ConfusionMatrix.of(found, len(found.names))
    fields = ("confidence", "accuracy", "rows")
    return {
        "confusion": {"labels": matrix.names, "counts": matrix.counts.tolist()},
        "reliability": [dict(zip(fields, each, strict=True)) for each in found.reliability()],
    }


def _cells(values: Iterable[float | None], spell: Callable[[float], str]) -> list[str]:
    return ["-" if value is None else spell(value) for value in values]


def _spelled_edits(edits: dict[str, str] | None) -> str:
    if edits is None:
        return "-"
    return ", ".join(f"{name} {code[:8]}".strip() for name, code in edits.items()) or "none"


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
