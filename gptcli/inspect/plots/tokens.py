"""The plot of per-token loss: a bar for each token, in rows that read like lines of text."""

from matplotlib.figure import Figure

from gptcli.errors import notes
from gptcli.inspect.labels import shortened
from gptcli.inspect.plots.fonts import drawable
from gptcli.inspect.token_losses import TokenLosses

_IN_A_ROW = 60
_MOST_ROWS = 10


def plot(found: TokenLosses) -> Figure:
    losses = found.losses[: _IN_A_ROW * _MOST_ROWS]
    if len(losses) < len(found.losses):
        notes.warning(f"The plot shows the first {len(losses)} tokens. An .html page has all.")
    rows = [losses[start : start + _IN_A_ROW] for start in range(0, len(losses), _IN_A_ROW)]
    figure = Figure(figsize=(max(1 + 0.18 * len(rows[0]), 7), 0.9 + 2.1 * len(rows)))
    figure.suptitle(f"{drawable(found.model)}\n{found.summary}", size=10)
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        axes.bar(range(len(row)), [entry.bits or 0 for entry in row], color="C1")
        labels = [drawable(shortened(entry.token.label, 13)) for entry in row]
        axes.set_xticks(range(len(row)), labels, rotation=90, size=8)
        axes.set(ylabel="loss, bits", xlim=(-0.7, len(rows[0]) - 0.3), ylim=(0, found.most_bits))
        axes.grid(axis="y")
    return figure
