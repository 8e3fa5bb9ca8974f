"""The plot of the sampler's stages: the candidates as bars, in a panel for each stage or temperature."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gptcli.inspect.labels import percent
from gptcli.inspect.plots.fonts import drawable, title
from gptcli.inspect.stages import NextToken, Outcome, Stage


def plot(choice: NextToken) -> Figure:
    heading = title(choice.model, choice.prompt, 40) or "The sampler, on given logits"
    first = choice.outcomes[0]
    if len(choice.outcomes) == 1:
        panels = [(stage.title, stage, first) for stage in first.stages]
    else:
        panels = [(outcome.title, outcome.final, outcome) for outcome in choice.outcomes]
        shared = [s.title for s in first.stages if s.setting not in ("", "off") and s.name != "temperature"]
        heading = ", ".join([heading, *shared])
    row_height = 0.3 if choice.draws else 0.22
    heights = [1 + row_height * rows for rows in (len(choice.labels), len(choice.ngrams)) if rows]
    figure = Figure(figsize=(max(1.6 + 1.9 * len(panels), 7), sum(heights) + 0.3))
    figure.suptitle(heading)
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    numbers, *row = parts[0].subplots(1, 1 + len(panels), sharey=True, width_ratios=[1] + [3.3] * len(panels))
    for place, logit in enumerate(choice.logit_labels):
        numbers.text(0.9, place, logit, ha="right", va="center", size=8)
    numbers.set_title("logit", loc="right")
    numbers.set(xticks=[], frame_on=False)
    numbers.tick_params(length=0)
    for axes, (name, stage, outcome) in zip(row, panels, strict=True):
        axes.set_title(name)
        _bars(axes, choice, stage, outcome)
    row[0].set_yticks(range(len(choice.labels)), [drawable(label) for label in choice.labels])
    row[0].set_ylim(len(choice.labels) - 0.4, -0.6)
    longest = max(axes.dataLim.x1 for axes in row)
    for axes in row:
        axes.set_xlim(0, 1.4 * longest)
    if choice.draws:
        parts[0].legend(*row[-1].get_legend_handles_labels(), loc="outside lower right", ncols=2)

    if choice.ngrams:
        axes = parts[1].subplots()
        shares = [ngram.probability for ngram in choice.ngrams]
        bars = axes.barh(range(len(shares)), shares, color="C2")
        axes.bar_label(bars, [f"{100 * share:.3g}%" for share in shares], padding=3, fontsize=8)
        labels = [" | ".join(token.short_label for token in ngram.tokens) for ngram in choice.ngrams]
        axes.set_yticks(range(len(shares)), [drawable(label) for label in labels])
        axes.set(title="The likeliest runs of tokens, before any sampler setting", xticks=[])
        axes.invert_yaxis()
    return figure


def _bars(axes: Axes, choice: NextToken, stage: Stage, outcome: Outcome) -> None:
    shares = choice.column(stage.probabilities)
    drawn = outcome.drawn if stage is outcome.final else None
    places, thickness = np.arange(len(shares)) - 0.14 * (drawn is not None), 0.75 if drawn is None else 0.55
    colours = ["C0" if row < len(choice.candidates) else "#a9c1f5" for row in range(len(shares))]
    bars = axes.barh(places, shares, thickness, color=colours, label="probability")
    if drawn is not None:
        axes.barh(places + 0.42, choice.column(drawn), 0.24, color="C1", label=f"{choice.draws:,} draws")
    texts = axes.bar_label(bars, [percent(share) if share else "cut" for share in shares], padding=3, size=8)
    for text, share in zip(texts, shares, strict=True):
        text.set_color("black" if share else "#8a93a1")
    cut = f"cut {stage.cut:,}, holding {percent(stage.cut_probability)}" if stage.cut else ""
    axes.set_xlabel(f"{stage.left:,} left, entropy {stage.entropy_bits:.2f} bits\n{cut}", size=8, loc="left")
    axes.set_xticks([])
    axes.tick_params(length=0)
