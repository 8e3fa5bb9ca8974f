"""Checksums of large files, which the cache remembers while the files stay as they are.

One is trusted for only a week, since a failing disk changes a file and not its times.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gptcli.storage.cache import remembered
from gptcli.storage.hashing import file_sha256

SMALLEST_REMEMBERED = 4 << 20  # bytes; a smaller file is hashed in a few milliseconds


def checksum(path: Path) -> str:
    """The file's SHA-256."""
    return remembered_for_file("checksums", path, lambda: file_sha256(path).encode()).decode()


def remembered_for_file(kind: str, path: Path, compute: Callable[[], bytes], version: str = "") -> bytes:
    """A value that a file decides. As in Git, a file is unchanged if its inode, size and times are."""
    status = path.stat()
    # A second write within one tick of the file system's clock leaves the times as they were.
    tick = 0.05 if status.st_mtime_ns % 10**9 else 2  # seconds; FAT's is the coarsest
    if status.st_size < SMALLEST_REMEMBERED or time.time() - max(status.st_mtime, status.st_ctime) < tick:
        return compute()
    return remembered(kind, f"{path.resolve()!r} {_stamp(status)}{version}", compute)


def checksum_later(path: Path) -> Callable[[], str]:
    """A function that gives the file's present checksum, or a random one if it has changed by then."""
    path, stamp = path.absolute(), _stamp(path.stat())

    def compute() -> str:
        with suppress(OSError):
            digest = checksum(path)
            if _stamp(path.stat()) == stamp:
                return digest
        return os.urandom(32).hex()

    return compute


def remembered_hash(key: str, compute: Callable[[], str]) -> str:
    return remembered("checksums", key, lambda: compute().encode()).decode()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # A program can set the modification time back, but not the change time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
