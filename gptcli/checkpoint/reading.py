"""Reading a model's text and JSON files, within limits, since anyone may have written them."""

import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gptcli.errors import InputError

LARGEST_FILE = 128 << 20  # bytes
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Damaged(InputError):
    """A file is not as it was written. One that is only too new, or not ours to read, is not damaged."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Refuse a pipe, a device or a Git LFS pointer, and turn a failed read into a clear message."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise Damaged(f"{path} is not a regular file.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Damaged(f"{path} is only a Git LFS pointer. `git lfs pull` fetches the file itself.")
        yield
    except FileNotFoundError as error:
        link = f": it is a broken link to {path.readlink()}" if path.is_symlink() else ""
        raise Damaged(f"{path} is missing{link}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is too large: such a file may have up to {LARGEST_FILE >> 20} MiB.")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise Damaged(f"{path} is damaged: it is not UTF-8.") from error
    if text.endswith("\0"):
        raise Damaged(f"{path} is damaged: it ends in zero bytes, as after a copy that was cut short.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged or cut short: it is not JSON ({error}).") from error
    if not isinstance(stored, dict):
        raise Damaged(f"{path} is damaged: it is not a JSON object.")
    return stored
