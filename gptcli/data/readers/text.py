"""From a file's bytes to text with LF line ends, or a refusal. The encoding is never guessed."""

import codecs
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from gptcli.data.readers.compression import open_bytes
from gptcli.data.readers.sources import Source
from gptcli.errors import InputError

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_BLOCK_BYTES = 1 << 16
_START_CHARS = 1 << 16
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = (
    b"%PDF-",
    b"PK\x03\x04",
    b"\x1f\x8b",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"\x28\xb5\x2f\xfd",
    b"\xfd7zXZ",
)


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
    except UnicodeError as error:  # all of it could be decoded a moment ago
        raise changed(source) from error


def changed(source: Source) -> InputError:
    return InputError(f"{source.name} changed while it was being read. Try again when nothing writes to it.")


@contextmanager
def open_text(
    source: Source, fallback_encoding: str | None, checked_bytes: float = math.inf
) -> Iterator[TextIO]:
    with reading(source):
        encoding = _encoding_of(source, fallback_encoding, checked_bytes)
        with io.TextIOWrapper(open_bytes(source), encoding) as file:
            yield file


def read_start(source: Source, fallback_encoding: str | None) -> str:
    """The first characters: enough to tell what kind of text it is, without a pass over the rest."""
    with open_text(source, fallback_encoding, checked_bytes=16 * _START_CHARS) as file:
        return file.read(_START_CHARS)


def is_seven_bit(encoding: str) -> bool:
    """Whether it spells all characters in ASCII, as ISO-2022-JP does. Its files are valid UTF-8 too."""
    spelled = "é日한".encode(encoding, errors="ignore")
    return bool(spelled) and spelled.isascii()


def _encoding_of(source: Source, fallback: str | None, checked_bytes: float) -> str:
    with open_bytes(source) as file:
        head = file.read(_BLOCK_BYTES)
    problem = "is a binary file, not text. Unpack it, or convert it to plain text."
    if source.suffix in SPREADSHEETS:
        problem = "is a spreadsheet, which gptcli does not read. Open it, and save it as CSV."
    binary = NotTextError("binary", f"{source.name} {problem}")
    if head.startswith(_BINARY_STARTS):
        raise binary

    if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        candidates = [marked]
    elif head.count(0) > 1 + len(head) // 100:  # text may have a stray NUL, but not many
        if fallback is None or b"\0" not in "a".encode(fallback):  # UTF-16 has many
            raise binary
        candidates = [fallback]
    elif fallback and is_seven_bit(fallback):
        candidates = [fallback, "utf-8"]
    else:
        candidates = ["utf-8", fallback] if fallback else ["utf-8"]

    for encoding in candidates:
        offset = _first_bad_byte(source, encoding, checked_bytes)
        if offset is None:
            return encoding
        if b"\0" in head and not marked:
            raise binary
    advice = "Save it again" if marked else "Name its encoding with --set data.encoding=NAME"
    raise InputError(
        f"{source.name} is not valid {' or '.join(candidates).upper()}: see byte offset {offset}. {advice}."
    )


def _first_bad_byte(source: Source, encoding: str, checked_bytes: float) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    with open_bytes(source) as file:
        try:
            while block := file.read(_BLOCK_BYTES):
                decoder.decode(block)
                if file.tell() > checked_bytes:
                    return None
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return file.tell() - len(error.object) + error.start
        except UnicodeError:  # UTF-16 with no mark
            return 0
    return None
