"""Printing tables and bars. Text is escaped before it is measured, so columns stay straight."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Self

from gptcli.cli import terminal
from gptcli.inspect.labels import visible

BOLD, DIM, GREEN, YELLOW, BLUE = 1, 2, 32, 33, 34

_EIGHTHS = " ▏▎▍▌▋▊▉"
_SHADES = "·░▒▓█"


class Styled(str):
    """A text with the ANSI code of its colour or weight."""

    style: int

    def __new__(cls, text: str, style: int) -> Self:
        styled = super().__new__(cls, text)
        styled.style = style
        return styled


def show(*parts: str) -> None:
    """Print one line."""
    texts = [(visible(part), getattr(part, "style", 0)) for part in parts]
    if terminal.is_colourful(sys.stdout):  # past `terminal.result`, which would escape these codes too
        print("".join(f"\x1b[{style}m{text}\x1b[0m" if style else text for text, style in texts).rstrip())
    else:
        terminal.result("".join(text for text, _ in texts).rstrip())


def table(rows: Iterable[Sequence[str]], align: str) -> None:
    """Print a table. `align` has < or > for each column, its last for all the rest. A row may be short."""
    cells = [[(cell, width(visible(cell))) for cell in row] for row in rows]
    count = max(map(len, cells), default=0)
    widths = [max(row[column][1] for row in cells if column < len(row)) for column in range(count)]
    for row in cells:
        line = []
        for (cell, size), room, side in zip(row, widths, align.ljust(count, align[-1]), strict=False):
            before = room - size if side == ">" else 0
            line += [" " * before, cell, " " * (room - size - before + 2)]
        show(*line)


def headings(*names: str) -> list[str]:
    return [Styled(name, BOLD) for name in names]


def bar(share: float, length: int, style: int = BLUE) -> str:
    whole, eighths = divmod(round(min(share, 1) * length * 8), 8)
    return Styled(("█" * whole + _EIGHTHS[eighths].strip()).ljust(length), style)


def shade(share: float) -> str:
    return _SHADES[max(min(int(share * len(_SHADES)), len(_SHADES) - 1), 0)]


def columns() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def width(text: str) -> int:
    """The width of a text in terminal cells: two for a Chinese character or an emoji, none for an accent."""
    from wcwidth import wcswidth  # slow to import

    return wcswidth(text)
