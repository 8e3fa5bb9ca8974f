"""Printing: results go to stdout and the rest to stderr, with control characters escaped on a terminal."""

import dataclasses
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from gptcli.errors import notes

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNPRINTABLE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates are bytes of a file name
_RED, _YELLOW = 31, 33
_in_mid_line = False  # a streamed sample has left the terminal's cursor there
warnings: list[str] = []  # those that this command has shown, for its page or plot to repeat


def use_utf8() -> None:
    """Use UTF-8 on the standard streams whatever the locale, so that printing a sample cannot fail."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def is_colourful(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def result(text: str, end: str = "\n") -> None:
    global _in_mid_line
    if text + end:
        _in_mid_line = not (text + end).endswith("\n") and sys.stdout.isatty()
    try:
        sys.stdout.write(_escaped(text, sys.stdout) + end)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has all that it wants
        _silence(sys.stdout)
        raise SystemExit(0) from None


def result_json(record: Any) -> None:
    fields = record if isinstance(record, dict) else dataclasses.asdict(record)
    result(json.dumps(fields, allow_nan=False))


def note(text: str, label: str = "", colour: int = 0) -> None:
    global _in_mid_line
    if colour and is_colourful(sys.stderr):
        label = f"\x1b[{colour}m{label}\x1b[0m"
    line = label + _escaped(_UNPRINTABLE.sub("\ufffd", text), sys.stderr)
    if _in_mid_line and sys.stderr.isatty():
        line, _in_mid_line = "\n" + line.removeprefix("\n"), False
    try:
        if "tqdm" in sys.modules and sys.stderr.isatty():
            sys.modules["tqdm"].tqdm.write(line, file=sys.stderr)  # above a bar, not through it
        else:
            print(line, file=sys.stderr, flush=True)
    except OSError:  # losing the log is no reason to lose the run
        _silence(sys.stderr)


def error(text: str) -> None:
    note(text, "error: ", _RED)


@contextmanager
def showing_notes() -> Iterator[None]:
    handler, level = _NoteHandler(), notes.level
    notes.addHandler(handler)
    notes.setLevel(logging.INFO)
    try:
        yield
    finally:
        notes.removeHandler(handler)
        notes.setLevel(level)
        warnings.clear()


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            note(message)
        elif message not in warnings:  # once, not for each prompt of a batch
            warnings.append(message)
            note(message, "warning: ", _YELLOW)


def _escaped(text: str, stream: TextIO) -> str:
    """Escape control characters for a terminal, since a model can write them. A pipe gets them raw."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text) if stream.isatty() else text


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
