"""Results that are built once, kept in the cache under a hash of their inputs, and mapped into memory.

A store is a folder of flat files with a manifest of their checksums. It is built under another name
and renamed when it is whole.
"""

import errno
import hashlib
import io
import json
import mmap
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from gptcli.errors import RunError, notes
from gptcli.storage import cache

# Part of every key. Raise it when the same inputs would give other contents: a change of layout, or of how
# files are read, split or tokenized.
FORMAT_VERSION = 8
_MANIFEST = "store.json"
_BUFFER_BYTES = 1 << 18

Buffer = bytes | mmap.mmap
Facts = dict[str, Any]  # what a build found out, as JSON


class Store(NamedTuple):
    files: dict[str, Buffer]
    facts: Facts


class Workspace(ExitStack):
    """Where a build writes: in a folder, or without one in memory."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}

    def create(self, name: str) -> IO[bytes]:
        file: IO[bytes] = io.BytesIO()
        if self._folder is not None:
            (self._folder / name).touch(cache.PRIVATE)
            file = (self._folder / name).open("w+b", _BUFFER_BYTES)
        self._files[name] = self.enter_context(file)
        return file

    def scratch(self) -> IO[bytes]:
        """A file that is no part of the result. It lies beside the folder, as it may stay mapped."""
        if self._folder is None:
            return io.BytesIO()
        return self.enter_context(tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=self._folder.parent))

    def result(self, facts: Facts) -> Store:
        """What has been written. In a folder, it can be read until the workspace is closed."""
        files = {name: mapped(file) for name, file in self._files.items()}
        for content in files.values():
            if isinstance(content, mmap.mmap):
                self.callback(_unmap, content)
        return Store(files, facts)


Build = Callable[[Workspace], Facts]


def mapped(file: IO[bytes]) -> Buffer:
    """The contents, which stay readable when the file is closed or deleted."""
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def _unmap(content: mmap.mmap) -> None:
    with suppress(BufferError):  # a failed build's traceback may still hold a view of it
        content.close()


def stored(kind: str, inputs: object, build: Build, *, input_bytes: int) -> Store:
    """What `build` makes. `inputs` is all that this depends on, as JSON."""
    path = _path_of(kind, inputs)
    store = _open(path)
    try:
        store = store or _build_once(path, build, announce=input_bytes > cache.LARGE_BYTES)
    except OSError as error:
        if input_bytes > cache.LARGE_BYTES:
            raise RunError(cache.why_unwritable(error)) from error
        notes.warning(f"{cache.why_unwritable(error)} This run keeps its {kind} in memory.")
        return _build_in_memory(build)
    with suppress(OSError):  # a cache that we can only read serves as well
        os.utime(path)
    return store


def _path_of(kind: str, inputs: object) -> Path:
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, inputs], sort_keys=True).encode()).hexdigest()
    return cache.stores_folder() / f"{kind}-{key[:32]}"


def _build_once(path: Path, build: Build, *, announce: bool) -> Store:
    cache.private_folder(path.parent.name)
    cache.prune()
    with cache.building(path, wait=True):
        if store := _open(path):  # whoever had the lock has built it
            return store
        if path.exists():
            notes.warning(f"The cached {path} is damaged, so it is being built again.")
            shutil.rmtree(path)
        if announce:
            notes.info(f"Preparing the {path.name.partition('-')[0]}. Later runs will find it in the cache.")
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            partial.mkdir(cache.PRIVATE_FOLDER)
            _write(build, partial)
            with suppress(OSError):  # without locks, another process may have been first
                partial.rename(path)
            if (store := _open(path, check=False)) is None:
                raise OSError(errno.EIO, "what was written there cannot be read back")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if sum(map(len, store.files.values())) > cache.LARGE_BYTES:
        notes.info(f"{path.parent} now holds {cache.bytes_stored() / 1e9:.1f} GB. It is safe to delete.")
    return store


def _write(build: Build, folder: Path) -> None:
    """Nothing stays open or mapped, since Windows could not rename the folder then."""
    with Workspace(folder) as workspace:
        store = workspace.result(build(workspace))
        # No fsync is needed: whatever a power cut loses, the checksums find.
        manifest = {"format_version": FORMAT_VERSION, "facts": store.facts, "crc32": _checksums(store)}
        (folder / _MANIFEST).touch(cache.PRIVATE)
        (folder / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _build_in_memory(build: Build) -> Store:
    with Workspace(None) as workspace:
        return workspace.result(build(workspace))


def _open(path: Path, *, check: bool = True) -> Store | None:
    """None unless it is there and every byte is as it was written."""
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        store = Store({}, manifest["facts"])
        for name in manifest["crc32"].keys() - {_MANIFEST}:
            with (path / name).open("rb") as file:
                store.files[name] = mapped(file)
        return store if not check or _checksums(store) == manifest["crc32"] else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _checksums(store: Store) -> dict[str, list[int]]:
    contents = store.files | {_MANIFEST: json.dumps([sorted(store.files), store.facts]).encode()}
    return {name: [len(content), zlib.crc32(content)] for name, content in contents.items()}
