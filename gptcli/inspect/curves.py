"""The charts of one or several runs, as numbers. A page and a plot draw the same ones."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gptcli.inspect.history import (
    CLASS_LOSS,
    DPO_LOSS,
    ENTROPY,
    HEADS_LOSS,
    NEXT_TOKEN_LOSS,
    TEACHER_KL,
    History,
)

_POINTS = 240  # on a curve, however long the run
_TRAINING_LOSS = "Training loss includes any dropout, noise, teacher or future-token heads."
_TRAINING_TITLES = {
    NEXT_TOKEN_LOSS: "Training loss",
    DPO_LOSS: "DPO training loss",
    HEADS_LOSS: "Heads' training loss",
    CLASS_LOSS: "Labels' training loss",
    TEACHER_KL: "Training KL to the teacher",
}
_UNITS = {DPO_LOSS: "nats a pair", CLASS_LOSS: "nats a row"}


@dataclass(frozen=True)
class Curve:
    name: str
    colour: int
    x: np.ndarray
    y: np.ndarray
    style: Literal["line", "dots"] = "line"
    best: int | None = None  # the index of the point to ring

    @property
    def has_dots(self) -> bool:
        return len(self.x) <= (60 if self.style == "dots" else 1)


@dataclass(frozen=True)
class Chart:
    title: str
    explanation: str
    x_label: str
    y_label: str
    curves: list[Curve]
    from_zero: bool = True

    @property
    def x_end(self) -> float:
        return max(1.0, *(float(curve.x.max()) for curve in self.curves))

    @property
    def x_ticks(self) -> list[float]:
        return [x for x in _ticks(0, 0.85 * self.x_end, smallest_step=1) if x <= self.x_end]

    @property
    def y_ticks(self) -> list[float]:
        if self.from_zero:
            return _ticks(0, max(float(curve.y.max()) for curve in self.curves))
        # The plunge of the first steps runs off the top, or it would flatten all that follows.
        shown = [c.y if c.style == "dots" else c.y[len(c.y) // 25 :] for c in self.curves]
        return _ticks(min(float(curve.y.min()) for curve in self.curves), max(float(y.max()) for y in shown))


def charts(histories: list[History]) -> list[Chart]:
    runs = list(enumerate(histories))
    rates = [Curve(run.name, colour, *_means(run.steps["step"], run.steps["lr"])) for colour, run in runs]
    speeds = [Curve(run.name, colour, *_speeds(run)) for colour, run in runs]
    copies = [Curve(run.name, colour, *_copied(run), "dots") for colour, run in runs]
    # Each kind of loss has charts of its own, since only losses of one kind can share an axis.
    kinds = dict.fromkeys(run.logged_loss for run in histories if run.logged_loss != ENTROPY)
    if len(histories) == 1 and kinds:
        wanted = [_losses_of_one(histories[0])]
    else:
        wanted = [chart for kind in kinds for chart in _losses_of_a_kind(kind, histories)]
    wanted += _rewards(histories) + _reliability(histories)
    wanted += [
        Chart("Learning rate", "AdamW's. The other rates follow the same schedule.", "step", "rate", rates),
        Chart("Speed", "Of the training steps, without evaluating and saving.", "step", "tokens/s", speeds),
    ]
    if any(len(curve.x) > 1 and curve.y.any() for curve in copies):
        advice = "A rising share means that the model is learning its text by heart."
        wanted.append(Chart("Copied from the training text", advice, "step", "% of words", copies))
    for chart in wanted:
        chart.curves[:] = [curve for curve in chart.curves if len(curve.x)]
    return [chart for chart in wanted if chart.curves]


def tick_label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def _losses_of_one(run: History) -> Chart:
    explanation = (
        "Lower is better. If validation loss rises while training loss falls, the model is overfitting. "
        f"The ring marks the best step. {_TRAINING_LOSS}"
    )
    curves = [_training(run, "training loss", 0, 1), _validation(run, f"{run.logged_loss} (sample)", 1, 1)]
    unit = _UNITS.get(run.logged_loss, "nats a token")
    return Chart("Loss", explanation, "step", unit, curves, from_zero=False)


def _losses_of_a_kind(kind: str, histories: list[History]) -> list[Chart]:
    own = {colour: run for colour, run in enumerate(histories) if run.logged_loss == kind}
    if kind == DPO_LOSS:
        unit, scales = "nats a pair", dict.fromkeys(own, 1.0)
        explanation = "Each run is measured against its own reference model, so a lower curve is no better."
    elif kind in (CLASS_LOSS, TEACHER_KL):
        unit, scales, explanation = (
            _UNITS.get(kind, "nats a token"),
            dict.fromkeys(own, 1.0),
            "Lower is better.",
        )
    else:
        unit = "bits per byte"
        scales = {colour: scale for colour, run in own.items() if (scale := run.bits_per_byte_per_nat)}
        explanation = "In bits per byte, which compares runs with different tokenizers."
    if unknown := [run.name for colour, run in own.items() if colour not in scales]:
        explanation += f" Left out, for want of a checkpoint or a validation text: {', '.join(unknown)}."
    if len({run.folder.validation_hash() for run in own.values()} - {None}) > 1:
        explanation += " These runs have different validation texts, so the curves cannot be compared."
    explanation = f"On a fixed sample of the validation text. {explanation} Rings mark the best steps."
    runs = [(own[colour], own[colour].name, colour, scale) for colour, scale in scales.items()]
    by_step = [_validation(*run) for run in runs]
    by_time = [
        replace(curve, x=np.interp(curve.x, steps["step"], steps["seconds"]))
        for curve in by_step
        if len((steps := own[curve.colour].steps)["step"])
    ]
    title, training = kind[0].upper() + kind[1:], [_training(*run) for run in runs]
    return [
        Chart(title, explanation, "step", unit, by_step, False),
        Chart(f"{title} against time", "Steps differ in cost.", "seconds", unit, by_time, False),
        Chart(_TRAINING_TITLES[kind], _TRAINING_LOSS, "step", unit, training, False),
    ]


def _rewards(histories: list[History]) -> list[Chart]:
    """The charts of the runs that learn from a reward. Their training loss says nothing."""
    runs = [(colour, run) for colour, run in enumerate(histories) if run.has_reward]

    def of_steps(column: str, name: str = "") -> list[Curve]:
        logged = [(colour, run) for colour, run in runs if column in run.steps]
        return [Curve(name or r.name, c, *_means(r.steps["step"], r.steps[column])) for c, r in logged]

    if len(histories) == 1:
        rewards = [_validation(run, "held-out reward", 1, 1, "val_reward") for _, run in runs]
        rewards = of_steps("reward", "training reward") + rewards
    else:
        rewards = [_validation(run, run.name, colour, 1, "val_reward") for colour, run in runs]
    entropies = [_validation(run, run.name, colour, 1) for colour, run in runs]
    useful = "The share of prompts whose replies differ in reward. Only these teach anything."
    collapse = "Of held-out replies. Near 0, the model may be giving one reply to every prompt."
    return [
        Chart("Reward", "Higher is better. The ring marks the best step.", "step", "reward", rewards, False),
        Chart("Length", "Of the replies in training.", "step", "tokens", of_steps("length")),
        Chart("Useful groups", useful, "step", "share", of_steps("useful_groups")),
        Chart("Entropy", collapse, "step", "nats a token", entropies),
    ]


def _reliability(histories: list[History]) -> list[Chart]:
    curves = [
        Curve(run.name, colour, percents[:, 0], percents[:, 1], "dots")
        for colour, run in enumerate(histories)
        if run.predictions
        for percents in [100 * np.array(run.predictions.reliability())]
    ]
    ends = np.array([0.0, 100.0])
    diagonal = Curve("calibrated", 7, ends, ends)
    explanation = "Held-out rows, grouped by confidence. Below the diagonal, the model is too sure of itself."
    return [Chart("Reliability", explanation, "confidence, %", "% right", [diagonal, *curves])] * bool(curves)


def _training(run: History, name: str, colour: int, scale: float) -> Curve:
    return Curve(name, colour, *_means(run.steps["step"], run.steps["train_loss"] * scale))


def _validation(run: History, name: str, colour: int, scale: float, column: str = "val_loss") -> Curve:
    steps, losses = run.evaluations["step"], run.evaluations[column] * scale
    is_best = steps == run.figures["best_step"]
    kept = is_best.copy()
    kept[np.linspace(0, len(steps) - 1, min(len(steps), _POINTS)).astype(int)] = True
    best = int(is_best[kept].argmax()) if is_best.any() else None
    return Curve(name, colour, steps[kept], losses[kept], "dots", best)


def _means(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Downsample columns by averaging neighbouring steps, which also smooths a loss."""
    edges = _edges(len(columns[0]))
    x, y = (np.array([column[a:b].mean() for a, b in itertools.pairwise(edges)]) for column in columns)
    return x, y


def _speeds(run: History) -> tuple[np.ndarray, np.ndarray]:
    """Tokens per second in each stretch of steps. The metrics' running mean would hide a slow one."""
    ends = _edges(len(run.steps["step"]))[1:] - 1
    steps, tokens, so_far = (run.steps[name][ends] for name in ("step", "tokens", "tokens_per_second"))
    seconds = np.diff(tokens / np.maximum(so_far, 1e-9), prepend=0)
    timed = seconds > 0
    return steps[timed], np.diff(tokens, prepend=0)[timed] / seconds[timed]


def _copied(run: History) -> tuple[np.ndarray, np.ndarray]:
    points = [(s.step, 100 * s.copied) for s in run.samples if s.copied is not None and not s.final]
    return _means(*np.array(points, np.float64).reshape(-1, 2).T)


def _edges(count: int) -> np.ndarray:
    return np.linspace(0, count, min(count, _POINTS) + 1).round().astype(int)


def _ticks(low: float, high: float, smallest_step: float = 0.0) -> list[float]:
    """About five round numbers that reach from below `low` to above `high`."""
    high = high if high - low > 1e-9 * abs(high) else low + 1
    rough = max((high - low) / 6, smallest_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]
