"""The user's cache: a folder for each kind of entry, in which an entry is named by the hash of its key.

An entry is a small value (`remembered`) or a folder of files (`built_once`). Either is written under another
name and renamed when whole, is checked before it is used, and is private, as it may copy a private file.
"""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from gptcli.errors import notes

PRIVATE = 0o600
PRIVATE_FOLDER = 0o700
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
LARGE_BYTES = 64 << 20  # a store beyond this takes long to build, so only its age removes it
_MANIFEST = ".checksums"
_ENTRY_NAME = re.compile("[0-9a-f]{32}")  # whatever else lies in the cache is the user's own


class CacheLimits(NamedTuple):
    """The expiry rules of one kind of entry. Beyond `entries` or `size`, the least recently used go first."""

    days: float = 7  # since a value was written, or a folder was last used
    entries: float = math.inf
    size: float = math.inf  # bytes
    largest_counted: float = math.inf  # bytes; a larger entry expires only by age


LIMITS = {  # any other kind has the defaults
    "stores": CacheLimits(30, entries=200, size=1 << 30, largest_counted=LARGE_BYTES),
    "quantized": CacheLimits(30, size=8 * 10**9),
    # These cannot be made again, and a run or an export may depend on them.
    "downloads": CacheLimits(math.inf),
    "bases": CacheLimits(math.inf),
    "timings": CacheLimits(math.inf),  # a second timing might choose another precision for the same seed
}


def cache_folder() -> Path:
    return Path(os.environ.get("GPTCLI_CACHE") or platformdirs.user_cache_dir("gptcli"))


def entry_path(kind: str, key: object) -> Path:
    """The place of an entry. Its key is a string, or any value whose `repr` says all about it."""
    text = key if isinstance(key, str) else ascii(key)
    return cache_folder() / kind / hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def remembered(kind: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """The cached result of `compute`, which `key` must determine. A failing cache only costs time."""
    entry = entry_path(kind, key)
    if (value := read_value(entry)) is None:
        write_value(entry, value := compute())
    return value


def read_value(entry: Path) -> bytes | None:
    """A small value, or None if it is missing, damaged or expired."""
    with suppress(OSError):
        stored = entry.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest() and not _has_expired(entry):
            return stored[32:]
    return None


def write_value(entry: Path, value: bytes) -> None:
    write_file(entry, hashlib.sha256(value).digest() + value)


def write_file(entry: Path, content: bytes) -> None:
    """Write a small file, if the cache can be written. Unlike a value, it has no checksum."""
    with suppress(OSError), staged(entry) as partial:
        _remove_unfinished(entry)  # a writer that still lives only loses its turn
        partial.touch(PRIVATE)
        partial.write_bytes(content)
        partial.replace(entry)


def built_once(
    kind: str, key: object, build: Callable[[Path], None], checksum: Callable[[Path], object]
) -> Path:
    """A folder of files, which `build` fills if it is missing or damaged. A failed write raises `OSError`.

    Of several processes, one builds and the others wait. `build` must close and unmap the files, or Windows
    cannot rename their folder.
    """
    entry = entry_path(kind, key)

    def manifest(folder: Path) -> bytes:
        return json.dumps({file.name: checksum(file) for file in sorted(folder.glob("[!.]*"))}).encode()

    def is_intact() -> bool:
        with suppress(OSError):  # a cache that can only be read serves as well
            os.utime(entry)
        with suppress(OSError):
            return (entry / _MANIFEST).read_bytes() == manifest(entry)
        return False

    if is_intact():
        return entry
    with locked(entry):
        if is_intact():  # the last holder of the lock has built it
            return entry
        if entry.exists():
            notes.warning(f"The cached {entry} is damaged, so it is being built again.")
            shutil.rmtree(entry)
        with staged(entry) as partial:
            partial.mkdir(PRIVATE_FOLDER)
            build(partial)
            (partial / _MANIFEST).touch()
            for file in partial.iterdir():
                _close_to_others(file)
            (partial / _MANIFEST).write_bytes(manifest(partial))
            try:
                partial.rename(entry)
            except OSError:
                if not entry.exists():  # without locks, another process may have been first
                    raise
        _prune(entry.parent)
    return entry


@contextmanager
def staged(entry: Path) -> Iterator[Path]:
    """A temporary path beside the entry, to write and then rename. Expired entries first make room."""
    _prune(private_folder(entry.parent.name))
    partial = entry.with_name(f"{entry.name}.{os.urandom(8).hex()}.partial")
    try:
        yield partial
    finally:
        _remove(partial)


@contextmanager
def locked(entry: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an entry's lock, and remove what a killed holder left. Without `wait`, may raise TimeoutError."""
    import filelock  # slow to import

    path = private_folder(entry.parent.name) / f"{entry.name}.lock"
    lock = filelock.FileLock(path, mode=PRIVATE)
    with suppress(NotImplementedError):  # a file system without locks, on which each process builds its own
        try:
            lock.acquire(timeout=5 if wait else 0)
        except filelock.Timeout:
            if not wait:
                raise
            notes.info("Another process is preparing the same data. Waiting for it.")
            lock.acquire()
        _remove_unfinished(entry)
    try:
        yield
    finally:
        _remove(path)
        lock.release()


def private_folder(kind: str) -> Path:
    """Make the folder for one kind of entry."""
    folder = cache_folder() / kind
    for path in (folder.parent, folder):
        path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    _close_to_others(folder)
    return folder


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another process has removed it meanwhile
                total += Path(parent, name).lstat().st_size
    return total


def why_unwritable(error: OSError, *, temporary: bool = False) -> str:
    """The message for a failed write to the cache, or to the `temporary` folder."""
    place = f"the temporary folder {tempfile.gettempdir()}" if temporary else f"the cache in {cache_folder()}"
    remedy = "Make room there, or set" if error.errno in DISK_FULL else "Set"
    variable = "TMPDIR" if temporary else "GPTCLI_CACHE"
    return f"Could not write to {place}: {error.strerror or error}. {remedy} {variable} to another folder."


def _prune(folder: Path) -> None:
    """Remove the entries beyond the folder's limits. A run that has one mapped keeps it until it ends."""
    limits, last_used = LIMITS.get(folder.name, CacheLimits()), {}
    for path in filter(lambda path: _ENTRY_NAME.search(path.name), folder.iterdir()):
        with suppress(OSError):  # another process holds the lock, or is removing the entry
            if path.suffix == ".lock":
                with locked(path.with_suffix(""), wait=False):
                    pass
            elif _has_expired(path):
                _remove(path)
            elif path.suffix != ".partial" and path.is_dir():
                last_used[path] = path.stat().st_mtime
    count = total = 0
    for path in sorted(last_used, key=last_used.__getitem__, reverse=True):
        if (size := disk_bytes(path)) <= limits.largest_counted:
            count, total = count + 1, total + size
            if count > limits.entries or total > limits.size:
                _remove(path)


def _remove_unfinished(entry: Path) -> None:
    for partial in entry.parent.glob(f"{entry.name}.*.partial"):
        _remove(partial)


def _has_expired(entry: Path) -> bool:
    return time.time() - entry.stat().st_mtime > LIMITS.get(entry.parent.name, CacheLimits()).days * 24 * 3600


def _close_to_others(path: Path) -> None:
    if (mode := path.stat().st_mode) & 0o077:
        with suppress(OSError):  # it is another user's, or the file system has no modes
            path.chmod(mode & 0o700)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
