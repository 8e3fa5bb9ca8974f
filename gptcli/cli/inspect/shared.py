"""What the subcommands share: reading the text, checking --out, and printing or saving the result."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gptcli.cli import terminal
from gptcli.cli.inspect.tables import Line, show
from gptcli.cli.options import option
from gptcli.errors import notes

if TYPE_CHECKING:
    from gptcli.config.schema import Config

Out = Annotated[str | None, option("FILE", "Also write a page (.html) or a picture (.png, .svg).", "--out")]
_warnings: list[str] = []


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Keep a command's warnings for its page or plot, whose reader does not see the terminal."""

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in _warnings:
            _warnings.append(record.getMessage())
        return True

    notes.addFilter(keep)
    try:
        yield
    finally:
        notes.removeFilter(keep)
        _warnings.clear()


def checked(out: str | None) -> Path | None:
    if out is None:
        return None
    from gptcli.inspect.destination import check_destination

    check_destination(Path(out))
    return Path(out)


def text_of(argument: str | None, config: "Config") -> str:
    """The text to inspect: stdin for -, and otherwise `generate.prompt`, which the argument sets."""
    if argument != "-":
        return config.generate.prompt or ""
    from gptcli.data.prompts import read_stdin_prompt

    return read_stdin_prompt(config.data)


def deliver(
    subject: str, findings: Any, lines: Callable[[Any], Iterable[Line]], out: Path | None, as_json: bool
) -> None:
    if out is not None:  # first, since a closed pipe ends the program
        from gptcli.inspect.destination import save

        save(out, subject, findings, _warnings)
    if as_json:
        for record in findings.to_json():
            terminal.result_json(record)
    else:
        show(lines(findings))
    if out is not None:
        terminal.note(f"Wrote {out}")
