"""Decoding a file as text with LF line ends. A byte order mark is obeyed, and no encoding is guessed."""

import io
import json
import math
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


def changed(source: Source) -> InputError:
    return InputError(f"{source.name} changed while it was being read. Try again when nothing writes to it.")


@contextmanager
def open_text(source: Source, named: str | None, checked_bytes: float = math.inf) -> Iterator[TextIO]:
    """The file as text. `named` is `data.encoding`, which is tried on the first `checked_bytes`."""
    with reading(source), open_bytes(source) as file:
        encoding = _encoding_of(source, file.read(_BLOCK_SIZE), named, checked_bytes)
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeError as error:
                offset = 0  # where UTF-16 lacks its mark
                if isinstance(error, UnicodeDecodeError):
                    offset = file.tell() - len(error.object) + error.start
                advice = "Name its encoding with --set data.encoding=NAME"
                raise UnreadableError(
                    f"{source.name} is not valid {encoding.upper()}: see byte offset {offset}. "
                    f"{'Save it again' if encoding in _MARKED and encoding != named else advice}."
                ) from None


def text_blocks(source: Source, named: str | None) -> Iterator[str]:
    """The text in blocks of bounded size, which end with a line unless that is very long."""
    with open_text(source, named) as file:
        yield from iter(lambda: file.read(_BLOCK_SIZE) + file.readline(_BLOCK_SIZE), "")


def read_start(source: Source, named: str | None) -> str:
    """The first characters: enough to tell what kind of text it is, without a pass over the rest."""
    with open_text(source, named, checked_bytes=16 * _BLOCK_SIZE) as file:
        return file.read(_BLOCK_SIZE)


def is_seven_bit(encoding: str) -> bool:
    """Whether an encoding spells all characters in ASCII, as ISO-2022-JP does, and so passes for UTF-8."""
    spelled = "é日한".encode(encoding, errors="ignore")
    return bool(spelled) and spelled.isascii()


def _encoding_of(source: Source, head: bytes, named: str | None, checked_bytes: float) -> str:
    """The byte order mark's encoding, or UTF-8. A `named` one is tried too, as a folder may mix the two."""
    if (marked := json.detect_encoding(head)) in _MARKED:
        return marked
    many_nuls = head.count(0) > 1 + len(head) // 100  # text may have a stray one, and UTF-16 has many
    encodings = ["utf-8", named] if named else ["utf-8"]
    if named and (many_nuls or is_seven_bit(named)):
        encodings.reverse()
    if not head.startswith(_BINARY_STARTS) and (not many_nuls or 0 in "a".encode(encodings[0])):
        if (named or 0 in head) and _decodes(source, encodings[0], checked_bytes):
            return encodings[0]
        if 0 not in head:
            return encodings[-1]
    problem = "is a binary file, not text. Unpack it, or convert it to plain text."
    if source.suffix in SPREADSHEETS:
        problem = "is a spreadsheet, which gptcli does not read. Open it, and save it as CSV."
    raise NotTextError("binary", f"{source.name} {problem}")


def _decodes(source: Source, encoding: str, checked_bytes: float) -> bool:
    with io.TextIOWrapper(open_bytes(source), encoding) as file, suppress(UnicodeError):
        while file.read(_BLOCK_SIZE) and file.buffer.tell() <= checked_bytes:
            pass
        return True
    return False
