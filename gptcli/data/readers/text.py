"""Decoding a file as text with LF line ends. A byte order mark is obeyed, and no encoding is guessed."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from gptcli.data.readers.compression import UnreadableError, open_bytes
from gptcli.data.readers.sources import Source
from gptcli.errors import InputError

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_BLOCK_SIZE = 1 << 16
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the codecs that read a byte order mark
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff")  # PDF, zip, PNG and JPEG


class NotTextError(InputError):
    """A file with nothing to read. In a folder it is skipped, and counted under `reason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Refuse, by name, a file that fails while it is read."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {source.name}: {error.strerror}.") from error


@contextmanager
def open_text(source: Source, named: str | None, newline: str | None = None) -> Iterator[TextIO]:
    """The file as text. `named` is `data.encoding`, and `newline` is as for `open`."""
    with reading(source), open_bytes(source) as file:
        encoding = _encoding_of(source, file.read(_BLOCK_SIZE), named)
        file.seek(0)
        with io.TextIOWrapper(file, encoding, newline=newline) as text:
            try:
                yield text
            except UnicodeError as error:
                start = getattr(error, "start", 0) - len(getattr(error, "object", b""))
                raise UnreadableError(
                    f"{source.name} is not valid {encoding.upper()}: see byte offset {file.tell() + start}. "
                    "Save it as UTF-8, or name its encoding with --set data.encoding=NAME."
                ) from None


def text_blocks(source: Source, named: str | None) -> Iterator[str]:
    """The text in blocks of bounded size, which end with a line unless that is very long."""
    with open_text(source, named) as file:
        yield from iter(lambda: file.read(_BLOCK_SIZE) + file.readline(_BLOCK_SIZE), "")


def read_start(source: Source, named: str | None) -> str:
    """The first characters: enough to tell what kind of text it is."""
    with open_text(source, named) as file:
        return file.read(_BLOCK_SIZE)


def is_seven_bit(encoding: str) -> bool:
    """Whether an encoding spells all characters in ASCII, as ISO-2022-JP does, and so passes for UTF-8."""
    spelled = "é日한".encode(encoding, errors="ignore")
    return bool(spelled) and spelled.isascii()


def _encoding_of(source: Source, head: bytes, named: str | None) -> str:
    """The byte order mark's encoding, else the `named` one, else UTF-8, which a folder may mix with that."""
    if (marked := json.detect_encoding(head)) in _MARKED:
        return marked
    many_nuls = head.count(0) > 1 + len(head) // 100  # text may have a stray one
    if many_nuls and named and 0 in "a".encode(named):  # UTF-16 or UTF-32
        return named
    if many_nuls or head.startswith(_BINARY_STARTS) or (0 in head and not _is_utf8(source)):
        advice = "save it as CSV" if source.suffix in SPREADSHEETS else "convert it to plain text"
        raise NotTextError("binary", f"{source.name} is a binary file, not text. Open it, and {advice}.")
    return named if named and ((is_seven_bit(named) and head.isascii()) or not _is_utf8(source)) else "utf-8"


def _is_utf8(source: Source) -> bool:
    with io.TextIOWrapper(open_bytes(source), "utf-8") as file, suppress(UnicodeError):
        while file.read(_BLOCK_SIZE):
            pass
        return True
    return False
