"""The plot of attention: a heat map for each head, or the three steps of one head."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from gptcli.inspect.attention import AttentionMaps
from gptcli.inspect.labels import shortened
from gptcli.inspect.plots.fonts import drawable, title

_LABEL_INCHES = 0.115  # from one token's label to the next
_LARGEST_INCHES = 24
_MOST_TOKENS_WITH_NUMBERS = 12


def plot(maps: AttentionMaps) -> Figure:
    maps = maps.for_a_file()
    return _steps(maps) if maps.is_one_head else _overview(maps)


def _steps(maps: AttentionMaps) -> Figure:
    count, layer, head = len(maps.tokens), maps.layers[0], maps.heads[0]
    side = min(max(0.32 * min(count, 12), _LABEL_INCHES * count, 2.8), _LARGEST_INCHES / 3)
    figure = Figure(figsize=(3 * side + (1.2 if count <= _MOST_TOKENS_WITH_NUMBERS else 3), side + 1.2))
    figure.suptitle(f"{title(maps.model, maps.prompt)}, layer {layer}, head {head}")
    steps = maps.steps(layer, head)
    limit = float(steps.scores.abs().max()) or 1.0
    red_to_blue = matplotlib.colormaps["RdBu"].with_extremes(bad="#d9dce1")
    signed: dict[str, Any] = {"cmap": red_to_blue, "vmin": -limit, "vmax": limit}
    panels = [
        ("1. Scores: QKᵀ/√d", steps.scores, signed),
        ("2. Mask: −∞ for later tokens", steps.masked, signed),
        ("3. Softmax: each row sums to 1", steps.weights, {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1)}),
    ]
    for axes, (name, values, colours) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        image = axes.imshow(values.numpy(), aspect="auto", **colours)
        axes.set_title(name)
        _label(axes, maps, side, [0], [0])
        if count > _MOST_TOKENS_WITH_NUMBERS:
            figure.colorbar(image, shrink=0.6)
            continue
        is_weights = values is steps.weights
        for (row, column), value in np.ndenumerate(values.numpy()):
            text = "−∞" if math.isinf(value) else f"{value:.{2 if is_weights else int(limit < 100)}f}"
            is_dark = value > 0.4 if is_weights else 0.6 * limit < abs(value) < math.inf
            axes.text(column, row, text, ha="center", va="center", size=7, color="w" if is_dark else "k")
    return figure


def _overview(maps: AttentionMaps) -> Figure:
    """Draw all the maps as one image, since matplotlib is slow with hundreds of axes."""
    count, pairs = len(maps.tokens), [(layer, head) for layer in maps.layers for head in maps.heads]
    is_grid = len(maps.layers) > 1 and len(maps.heads) > 1
    columns = len(maps.heads) if is_grid else min(len(pairs), 4)
    rows = math.ceil(len(pairs) / columns)
    side = min(max(_LABEL_INCHES * count, 1.3), max(_LARGEST_INCHES / max(rows, columns), 0.9))
    pitch = count + math.ceil(0.2 * count / side)  # the gap holds a map's name
    mosaic = np.full((rows * pitch, columns * pitch), np.nan, np.float32)
    inches = side * pitch / count
    figure = Figure(figsize=(max(columns * inches + 1.6, 6), rows * inches + 1.1))
    figure.suptitle(title(maps.model, maps.prompt, 40))
    axes = figure.subplots()
    for index, (layer, head) in enumerate(pairs):
        top, left = index // columns * pitch + pitch - count, index % columns * pitch
        mosaic[top : top + count, left : left + count] = maps.steps(layer, head).weights.numpy()
        axes.text(left - 0.5, top - 0.5, f"layer {layer}, head {head}", size=7, va="bottom", in_layout=False)
    image = axes.imshow(mosaic, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none", aspect="auto")
    figure.colorbar(image, shrink=min(2 / (rows * inches), 0.8), pad=0.01, label="weight that a row gives")
    tops, lefts = range(pitch - count, rows * pitch, pitch), range(0, columns * pitch, pitch)
    _label(axes, maps, side, list(tops), list(lefts))
    return figure


def _label(axes: Axes, maps: AttentionMaps, side: float, tops: list[int], lefts: list[int]) -> None:
    """Label the axes with every token, or with every few where the labels would overlap."""
    places = range(0, len(maps.tokens), math.ceil(len(maps.tokens) * _LABEL_INCHES / side - 1e-6))
    labels = [drawable(shortened(maps.tokens[place].label, 13)) for place in places]
    axes.set_yticks([top + place for top in tops for place in places], labels * len(tops))
    axes.set_xticks([left + place for left in lefts for place in places], labels * len(lefts), rotation=90)
    axes.tick_params(length=0, labelsize=7)
    axes.spines[:].set_visible(False)
