"""The plot of a run's report: its charts, without the samples and the config."""

import math
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gptcli.errors import InputError
from gptcli.inspect.confusion import ConfusionMatrix
from gptcli.inspect.curves import charts, tick_label
from gptcli.inspect.labels import shortened, visible
from gptcli.inspect.plots.fonts import drawable
from gptcli.inspect.report import RunReport

_HEADING_CHARACTERS = 105


def plot(report: RunReport) -> Figure:
    if not (all_charts := charts(report.runs)):
        raise InputError("There is nothing to draw: no steps have been logged yet.")
    rows = 1 + math.ceil((len(all_charts) - 1) / 2)
    sides = [min(2.5 + 0.3 * len(matrix.names), 12) for matrix in report.confusions.values()]
    heights = [1 + 2.5 * rows, *sides]
    whole = Figure(figsize=(max(9, 1.1 * max(sides, default=0)), sum(heights)))
    figure, *below = (
        whole.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0] if sides else [whole]
    )
    for part, (name, matrix) in zip(below, report.confusions.items(), strict=True):
        _draw_confusions(part.add_subplot(), name, matrix)
    heading = report.verdict.text if report.verdict else report.runs[0].name
    figure.suptitle(textwrap.fill(drawable(heading), _HEADING_CHARACTERS))
    named: set[int] = set()  # the colours that a legend has explained
    grid = figure.add_gridspec(rows, 2, height_ratios=[1.5] + [1] * (rows - 1))
    for index, chart in enumerate(all_charts):
        axes = figure.add_subplot(grid[index + 1] if index else grid[0, :])
        lines: list[Line2D] = []
        for curve in chart.curves:
            colour = f"C{curve.colour}"
            lines += axes.plot(curve.x, curve.y, "o-" if curve.has_dots else "-", color=colour, markersize=3)
            if (best := curve.best) is not None:
                axes.plot(curve.x[best], curve.y[best], "o", color=colour, markersize=10, fillstyle="none")
        xs, ys = chart.x_ticks, chart.y_ticks
        axes.set_xticks(xs, [tick_label(x) for x in xs])
        axes.set_yticks(ys, [tick_label(y) for y in ys])
        axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label, ylim=(ys[0], ys[-1]))
        axes.grid(axis="y")
        if not named.issuperset(colours := [curve.colour for curve in chart.curves]):
            axes.legend(lines, [drawable(curve.name) for curve in chart.curves])
            named.update(colours)
    return whole


def _draw_confusions(axes: Axes, name: str, matrix: ConfusionMatrix) -> None:
    """Right rows are blue and wrong ones orange, each as strong as its share of the true class."""
    count = len(matrix.names)
    size = 9 if count <= 40 else 6.5
    colours = np.where(np.eye(count, dtype=bool)[..., None], to_rgba("C0"), to_rgba("C1"))
    colours[..., 3] = (matrix.counts > 0) * (0.2 + 0.5 * matrix.shares)
    axes.imshow(colours, interpolation="nearest", aspect="auto")
    for true, predicted in np.argwhere(matrix.counts):
        axes.text(
            predicted, true, str(matrix.counts[true, predicted]), ha="center", va="center_baseline", size=size
        )
    names = [
        f"{drawable(shortened(visible(label), 36))}  {number}" for number, label in enumerate(matrix.names, 1)
    ]
    axes.set_yticks(range(count), names, size=size)
    axes.set_xticks(range(count), map(str, range(1, count + 1)), size=size, rotation=90 * (count > 25))
    for edge in np.arange(4.5, count - 1, 5) if count > 10 else ():  # to lead the eye along a row
        axes.axhline(edge, color="#e2e4e8", linewidth=0.6)
        axes.axvline(edge, color="#e2e4e8", linewidth=0.6)
    axes.set(title=f"Confusion matrix of {drawable(name)}", xlabel=textwrap.fill(matrix.explanation, 90))
