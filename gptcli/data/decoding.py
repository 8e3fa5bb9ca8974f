"""From a file's bytes to text with LF line ends, or a refusal. The encoding is never guessed."""

import codecs
from typing import TextIO

from gptcli.data.sources import Source
from gptcli.errors import InputError

_BLOCK_BYTES = 1 << 16
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff", b"\x28\xb5\x2f\xfd")


class NotTextError(InputError):
    """A file with nothing to read. In a folder it is skipped, and counted under `reason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def open_text(source: Source, fallback_encoding: str | None) -> TextIO:
    try:
        return source.path.open(encoding=_encoding_of(source, fallback_encoding))
    except OSError as error:
        raise InputError(f"Cannot read {source.name}: {error.strerror}.") from error


def _encoding_of(source: Source, fallback: str | None) -> str:
    with source.path.open("rb") as file:
        head = file.read(_BLOCK_BYTES)
    binary = NotTextError(
        "binary", f"{source.name} is a binary file, not text. Unpack it, or convert it to plain text."
    )
    if head.startswith(_BINARY_STARTS):
        raise binary

    if marked := next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None):
        candidates = [marked]
    elif head.count(0) > 1 + len(head) // 100:  # text may have a stray NUL, but not many
        if fallback is None or b"\0" not in "a".encode(fallback):  # UTF-16 has many
            raise binary
        candidates = [fallback]
    else:
        candidates = ["utf-8", fallback] if fallback else ["utf-8"]

    for encoding in candidates:
        offset = _first_bad_byte(source, encoding)
        if offset is None:
            return encoding
        if b"\0" in head and not marked:
            raise binary
    advice = "Save it again" if marked else "Name its encoding, as in --set data.encoding=cp1252"
    raise InputError(
        f"{source.name} is not valid {' or '.join(candidates).upper()}: see byte offset {offset}. {advice}."
    )


def _first_bad_byte(source: Source, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    with source.path.open("rb") as file:
        try:
            while block := file.read(_BLOCK_BYTES):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return file.tell() - len(error.object) + error.start
        except UnicodeError:  # UTF-16 with no mark
            return 0
    return None
