"""The plot of a model summary: parameters by part, memory, and the position encoding."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptcli.inspect.model_summary import ModelSummary
from gptcli.inspect.plots.fonts import drawable


def plot(found: ModelSummary) -> Figure:
    figure = Figure(figsize=(11, 7))
    figure.suptitle(drawable(f"{found.model}: {found.arch.family}, {found.parameters:,} parameters"))
    upper, lower = figure.subfigures(2, squeeze=False, height_ratios=[2, 3])[:, 0]
    parts, memory = upper.subplots(1, 2)
    counts = [f"{part.parameters:,}" if part.tensors else "the token embedding again" for part in found.parts]
    _bars(parts, "Parameters", {part.name: part.parameters for part in found.parts}, counts, "C0")
    sizes = [f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB" for _, size in found.memory]
    _bars(memory, "Memory", dict(found.memory), sizes, "C2")

    picture = found.positions
    values, similarity = lower.subplots(1, 2, width_ratios=[3, 2])
    image = values.imshow(
        picture.values.numpy(), cmap="RdBu", vmin=-picture.limit, vmax=picture.limit, aspect="auto"
    )
    values.set(title="Position encoding", xlabel="position", ylabel="number")
    lower.colorbar(image)
    lower.colorbar(similarity.imshow(picture.similarity.numpy(), cmap="RdBu", vmin=-1, vmax=1, aspect="auto"))
    similarity.set(title="How alike two positions are (cosine)", xlabel="position", ylabel="position")
    lower.supxlabel(textwrap.fill(picture.explanation, 140), size=9)
    return figure


def _bars(axes: Axes, title: str, values: dict[str, int], texts: list[str], colour: str) -> None:
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colour), texts, padding=3, fontsize=8)
    axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(values.values())))
    axes.invert_yaxis()
