"""The user's cache folder, which only they can read, and what keeps the stores in it from piling up."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from gptcli.errors import notes

PRIVATE, PRIVATE_FOLDER = (
    0o600,
    0o700,
)  # the modes of all that is cached, as any of it may copy a private file
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
LARGE_BYTES = 64 << 20  # a store beyond this takes long enough to build that it is only removed by age
_SMALL_STORES_BYTES = 1 << 30
_UNUSED_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    return Path(os.environ.get("GPTCLI_CACHE") or platformdirs.user_cache_dir("gptcli"))


def stores_folder() -> Path:
    return cache_folder() / "stores"


def unversioned_download(address: str) -> Path:
    """Where gptcli 0.1 kept its one copy of a URL. Its runs name no version, and need that copy."""
    return cache_folder() / "downloads" / hashlib.sha256(os.fsencode(address)).hexdigest()


def private_folder(kind: str) -> Path:
    """Make the cache's folder for one kind of entry. One that others could read is closed to them."""
    folder = cache_folder() / kind
    for path in (folder.parent, folder):
        path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    if (mode := folder.stat().st_mode) & 0o077:
        with suppress(OSError):  # it is another user's, or the file system has no modes
            folder.chmod(mode & PRIVATE_FOLDER)
    return folder


def write_private(entry: Path, content: bytes) -> None:
    """Write a small entry of the cache, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=private_folder(entry.parent.name)) as staging:
        partial = Path(staging, entry.name)
        partial.touch(PRIVATE)
        partial.write_bytes(content)
        partial.replace(entry)


def why_unwritable(error: OSError, *, temporary: bool = False) -> str:
    """The message for a failed write to the cache, or to the `temporary` folder."""
    place = f"the temporary folder {tempfile.gettempdir()}" if temporary else f"the cache in {cache_folder()}"
    remedy = "Make room there, or set" if error.errno in DISK_FULL else "Set"
    variable = "TMPDIR" if temporary else "GPTCLI_CACHE"
    return f"Could not write to {place}: {error.strerror or error}. {remedy} {variable} to another folder."


@contextmanager
def building(store: Path, *, wait: bool) -> Iterator[None]:
    """Only one process at a time changes a store. Without `wait`, this may raise TimeoutError."""
    import filelock  # slow to import

    path = store.with_suffix(".lock")
    lock = filelock.FileLock(path, mode=PRIVATE)
    try:
        lock.acquire(timeout=5 if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise
        notes.info("Another process is preparing the same data. Waiting for it.")
        lock.acquire()
    except NotImplementedError:  # a file system without locks, on which each process builds its own
        if not wait:
            raise TimeoutError from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def prune(most_small_stores: int = 200, large_bytes: int = LARGE_BYTES) -> None:
    """Remove what killed builds left, and the stores that are least likely to be wanted again."""
    for path in stores_folder().iterdir():
        if path.suffix in (".partial", ".lock"):
            _remove(path)
    small_stores = small_bytes = 0
    for used, size, path in sorted(_stores(), reverse=True):
        if size <= large_bytes:
            small_stores += 1
            small_bytes += size
        no_room = small_stores > most_small_stores or small_bytes > _SMALL_STORES_BYTES
        if time.time() - used > _UNUSED_SECONDS or (no_room and size <= large_bytes):
            _remove(path)


def bytes_stored() -> int:
    return sum(size for _, size, _ in _stores())


def _stores() -> Iterator[tuple[float, int, Path]]:
    """When each was last used, and its size."""
    for path in stores_folder().iterdir():
        if not path.suffix and path.name.startswith(("text-", "tokens-", "rows-")):
            with suppress(OSError):  # another process is removing it
                yield path.stat().st_mtime, sum(file.stat().st_size for file in path.iterdir()), path


def _remove(path: Path) -> None:
    """A run that has the files mapped keeps them until it ends."""
    with suppress(OSError), building(path.with_name(path.name.partition(".")[0]), wait=False):
        shutil.rmtree(path, ignore_errors=True)
