"""Reading gzip, bzip2, xz and Zstandard files through xopen, with a limit on decompression bombs."""

import io
from typing import IO, Any

from gptcli.data.readers.sources import Source
from gptcli.errors import InputError

# A file that unpacks to more than both of these is taken for a decompression bomb.
BOMB_BYTES = 1 << 30
BOMB_RATIO = 1000
_BLOCK_BYTES = 1 << 16


class UnreadableError(InputError):
    """A file that cannot be unpacked or decoded. It may hold data, so even in a folder it is refused."""


def is_compressed(source: Source) -> bool:
    with source.open() as file:
        return _decompressed(file) is not file


def open_bytes(source: Source) -> IO[bytes]:
    """The file's bytes, decompressed if need be. `seek(0)` goes back to their start."""
    file = source.open()
    if _decompressed(file) is file:
        return file
    return io.BufferedReader(_GuardedStream(file, source), _BLOCK_BYTES)


def damaged(name: str, error: Exception) -> InputError:
    problem = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
    return UnreadableError(f"{name} is {problem}. Copy or download it again.")


def _decompressed(file: Any) -> IO[bytes]:
    """A stream from the start of the file: the file itself, if it is not compressed."""
    from xopen import xopen

    file.seek(0)
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"BZh") and start[4:] not in (b"1AY&SY", b"\x17rE8P\x90"):  # a text, and not bzip2
        return file
    is_pzstd = start[1:4] == b"\x2a\x4d\x18"  # a frame to skip, which xopen does not recognise
    getattr(file, "raw", file).name = None  # or xopen goes by .gz, which a browser keeps when it unpacks
    return xopen(file, "rb", threads=0, format="zst" if is_pzstd else None)


class _GuardedStream(io.RawIOBase):
    """A decompressed stream that refuses bombs, and whose errors name the file."""

    def __init__(self, file: IO[bytes], source: Source) -> None:
        self._file, self._name = file, source.name
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset, whence) != (0, io.SEEK_SET):
            raise io.UnsupportedOperation("a compressed file can only be read again from its start")
        self._stream: Any = _decompressed(self._file)
        self._position = 0
        return 0

    def readinto(self, target: Any) -> int:
        try:
            count = self._stream.readinto(target)
        except Exception as error:  # each codec has a class of its own
            if getattr(error, "errno", None) or isinstance(error, MemoryError):  # not the file's fault
                raise
            raise damaged(self._name, error) from None
        self._position += count
        if self._position > BOMB_BYTES and self._position > BOMB_RATIO * self._file.tell():
            raise UnreadableError(
                f"{self._name} unpacks to over {BOMB_RATIO:,} times its size, which no ordinary text does. "
                "If you trust it, unpack it first."
            )
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
