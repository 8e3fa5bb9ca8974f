"""The plot of a run's report: its charts, without the samples and the config."""

import math
import textwrap

from matplotlib.figure import Figure

from gptcli.errors import InputError
from gptcli.inspect.curves import charts, tick_label
from gptcli.inspect.plots.fonts import drawable
from gptcli.inspect.report import RunReport

_HEADING_CHARACTERS = 105


def plot(report: RunReport) -> Figure:
    if not (all_charts := charts(report.runs)):
        raise InputError("There is nothing to draw: no steps have been logged yet.")
    rows = 1 + math.ceil((len(all_charts) - 1) / 2)
    figure = Figure(figsize=(9, 1 + 2.5 * rows))
    heading = report.verdict.text if report.verdict else report.runs[0].name
    figure.suptitle(textwrap.fill(drawable(heading), _HEADING_CHARACTERS))
    named: set[int] = set()  # the colours that a legend has explained
    grid = figure.add_gridspec(rows, 2, height_ratios=[1.5] + [1] * (rows - 1))
    for index, chart in enumerate(all_charts):
        axes = figure.add_subplot(grid[index + 1] if index else grid[0, :])
        lines = []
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
    return figure
