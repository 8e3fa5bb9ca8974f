"""Progress: a bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from typing import Any, Self

from gptcli.cli import terminal

_SECONDS_BETWEEN_LINES = 15


class Meter:
    def __init__(self) -> None:
        self._bar: Any = None
        self._first: tuple[float, float] | None = None  # the time and the fraction of the first report
        self._shown = time.monotonic()
        self._on_terminal = sys.stderr.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, fraction: float, status: str) -> None:
        now = time.monotonic()
        self._first = self._first or (now, fraction)
        if now - self._shown < (0.1 if self._on_terminal else _SECONDS_BETWEEN_LINES):
            return
        self._shown = now
        fraction = min(fraction, 1.0)
        if (gained := fraction - self._first[1]) > 0:
            status += f", {duration((1 - fraction) * (now - self._first[0]) / gained)} left"
        if not self._on_terminal:
            terminal.note(f"{fraction:4.0%} {status}")
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                total=1.0, bar_format="{percentage:3.0f}% |{bar}| {desc}", leave=False, dynamic_ncols=True
            )
        self._bar.n = fraction
        self._bar.set_description_str(status)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 100:
        return f"{hours / 24:,.0f} days"
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"
