"""Printing a classifier's confusion matrix and reliability curve."""

from gptcli.cli.inspect.tables import (
    BLUE,
    BOLD,
    DIM,
    YELLOW,
    Styled,
    bar,
    columns,
    headings,
    show,
    table,
    width,
)
from gptcli.evaluation.class_scores import Predictions
from gptcli.inspect.confusion import ConfusionMatrix
from gptcli.inspect.labels import percent, shortened, visible

_MOST_WITH_NUMBERS = 12  # classes; with more, a cell is one character
_NARROWEST_LABEL = 12


def show_predictions(name: str, found: Predictions) -> None:
    matrix = ConfusionMatrix.of(found, max(columns() - _NARROWEST_LABEL - 6, _MOST_WITH_NUMBERS))
    show()
    show(Styled(f"Confusion matrix of {name}, on {len(found.true):,} held-out rows", BOLD))
    show(matrix.explanation)
    (_show_numbers if len(matrix.names) <= _MOST_WITH_NUMBERS else _show_map)(matrix)
    if confusions := found.score(name).confusions:
        rows = [
            [f"{each['count']:,}", _short(each["label"], 40), _short(each["predicted"], 40)]
            for each in confusions
        ]
        table([[], headings("rows", "true", "predicted"), *rows], "><")
    show()
    show(Styled("Reliability: how often the label is right, by its confidence", BOLD))
    rows = [
        [percent(sure), percent(right), f"{n:,}", bar(right, 30)] for sure, right, n in found.reliability()
    ]
    table([headings("confidence", "right", "rows"), *rows], ">>><")


def _show_numbers(matrix: ConfusionMatrix) -> None:
    rows = [headings("", "", *(str(number + 1) for number in range(len(matrix.names))))]
    for true, (name, counts) in enumerate(zip(matrix.names, matrix.counts.tolist(), strict=True)):
        cells = [_cell(f"{count:,}", count, at == true) for at, count in enumerate(counts)]
        rows.append([str(true + 1), _short(name, 30), *cells])
    table(rows, "><>")


def _show_map(matrix: ConfusionMatrix) -> None:
    count = len(matrix.names)
    room = min(max(columns() - count - 6, _NARROWEST_LABEL), 40)
    show("■ marks right rows. A digit counts wrong ones, and + is more than 9.")
    show(" " * (room + 5), Styled("".join(f"{number:>5}" for number in range(5, count + 1, 5)), BOLD))
    for true, (name, counts) in enumerate(zip(matrix.names, matrix.counts.tolist(), strict=True)):
        cells = [
            _cell("■" if at == true else "+" if n > 9 else str(n), n, at == true)
            for at, n in enumerate(counts)
        ]
        label = _short(name, room)
        show(f"{true + 1:>3} {label}{' ' * (room - width(label))} ", *cells)


def _cell(text: str, count: int, is_right: bool) -> str:
    return Styled(text, BLUE if is_right else YELLOW) if count else Styled("·", DIM)


def _short(name: str, room: int) -> str:
    """A label, escaped, in at most `room` cells of the terminal."""
    fitting = (shortened(visible(name), length) for length in range(room, 0, -1))
    return next(label for label in fitting if width(label) <= room)
