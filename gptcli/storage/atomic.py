"""Atomic writes: a kill, a full disk or a second writer leaves the old state or a whole new one."""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gptcli.errors import InputError, RunError

# .NAME.RANDOM.partial, or .NAME.partial from an earlier version.
_STAGING_NAME = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.partial")
_LOCK = ".lock"
_SECONDS_TO_LOCK = 60  # a younger folder that is empty may have a writer that is about to lock it


class AlreadyExists(InputError):
    """Another writer took the name first. What it wrote is whole, and stays."""


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or flat folder, then fsync it and rename it to `path`.

    Of two writers at once, the first to finish wins and the other gets `AlreadyExists`. A folder that
    holds anything is never overwritten. Close and unmap the files inside the block, or Windows cannot
    rename them.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        before = _inode_and_mtime(path)
        _remove_abandoned(path)
        with _staging_folder(path) as staging:
            partial = staging / path.name
            yield partial
            for written in [*(partial.iterdir() if partial.is_dir() else ()), partial]:
                fsync(written)
            _publish(partial, path, before)
            fsync(path.parent)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from error


def check_parents(out: Path) -> None:
    """Refuse an --out below a file, before any work is done for it."""
    nearest = next((parent for parent in out.parents if os.path.lexists(parent)), None)
    if nearest is not None and not os.path.isdir(nearest):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
        raise InputError(f"Cannot write {out}: {nearest} is not a folder. Give --out another name.")


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder never has its real name."""
    shutil.rmtree(path.rename(_staging_name(path)), ignore_errors=True)


def staged_name(path: Path) -> str | None:
    """The name that an unfinished write was meant to get, or None if `path` is no such write."""
    return match[1] if (match := _STAGING_NAME.fullmatch(path.name)) else None


def _inode_and_mtime(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_ino, status.st_mtime_ns
    return None


def _staging_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


@contextmanager
def _staging_folder(path: Path) -> Iterator[Path]:
    """A folder for one writer. Its lock, which the system frees at a kill, says that the writer lives."""
    import filelock  # slow to import

    staging = _staging_name(path)
    staging.mkdir()
    lock = filelock.FileLock(staging / _LOCK)
    try:
        with suppress(NotImplementedError):  # a file system without locks
            lock.acquire()
        yield staging
    finally:
        lock.release()
        shutil.rmtree(staging, ignore_errors=True)


def _remove_abandoned(path: Path) -> None:
    """Free the disk space that killed writers of `path` took."""
    import filelock

    for staging in path.parent.glob(".*.partial"):
        with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
            is_old = time.time() - staging.stat().st_mtime > _SECONDS_TO_LOCK
            if staged_name(staging) == path.name and (is_old or (staging / path.name).exists()):
                with filelock.FileLock(staging / _LOCK, blocking=False):
                    pass
                shutil.rmtree(staging)


def _publish(partial: Path, path: Path, before: tuple[int, int] | None) -> None:
    """Give the file or folder its name, unless another writer has taken that since `before`."""
    if before is None and partial.is_file():
        with suppress(OSError):  # unlike a rename, a link fails if the name is taken; FAT has no links
            path.hardlink_to(partial)
            return
    try:
        if _inode_and_mtime(path) in (before, None):
            partial.replace(path)
            return
    except OSError:
        if not (partial.is_dir() and os.path.lexists(path)):
            raise
    raise AlreadyExists(f"{path} exists already: another process wrote it first. It was left as it is.")


def fsync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some shared file systems have no fsync
            raise
    finally:
        os.close(descriptor)
