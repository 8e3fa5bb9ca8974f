"""Columns and bars for a terminal. Text is spelled out before it is measured, so columns stay straight."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gptcli.cli import terminal

BOLD, DIM, GREEN, YELLOW, BLUE = 1, 2, 32, 33, 34

_EIGHTHS = " ▏▎▍▌▋▊▉"
_SHADES = "·░▒▓█"


class Styled(NamedTuple):
    text: str
    style: int = 0


Cell = str | Styled
Line = Cell | list[Styled]


def show(lines: Iterable[Line]) -> None:
    colourful = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in lines:
        parts = [_styled(cell) for cell in (line if isinstance(line, list) else [line])]
        if colourful:  # past `terminal.result`, which would spell out these codes too
            print("".join(f"\x1b[{style}m{text}\x1b[0m" if style else text for text, style in parts).rstrip())
        else:
            terminal.result("".join(part.text for part in parts).rstrip())


def table(rows: Iterable[Sequence[Cell]], align: str, gap: int = 2) -> Iterator[Line]:
    """`align` has < or > for each column, and its last goes for the rest. A row may be short."""
    cells = [[_styled(cell) for cell in row] for row in rows]
    count = max(map(len, cells), default=0)
    widths = [max(width(row[column].text) for row in cells if column < len(row)) for column in range(count)]
    for row in cells:
        line = []
        for cell, room, side in zip(row, widths, align.ljust(count, align[-1]), strict=False):
            spare = room - width(cell.text)
            before = spare if side == ">" else 0
            line += [Styled(" " * before), cell, Styled(" " * (spare - before + gap))]
        yield line


def headings(*names: str) -> list[Cell]:
    return [Styled(name, BOLD) for name in names]


def bar(share: float, length: int, style: int = BLUE) -> Styled:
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


def _styled(cell: Cell) -> Styled:
    from gptcli.inspect.labels import visible

    return Styled(visible(cell)) if isinstance(cell, str) else Styled(visible(cell.text), cell.style)
