"""Stores: memory-mapped files of text or tokens, built once and cached under a hash of their inputs."""

import io
import json
import mmap
import os
import tempfile
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from gptcli.errors import RunError, notes
from gptcli.storage import cache

# Part of every key. Raise it when the same inputs would give other contents: a change of layout, or of how
# files are read, split or tokenized.
FORMAT_VERSION = 10
_FACTS = "facts.json"
_BUFFER_BYTES = 1 << 18
_SECONDS_BETWEEN_NOTES = 15

Buffer = bytes | mmap.mmap
Facts = dict[str, Any]  # what a build found out, as JSON


class Store(NamedTuple):
    files: dict[str, Buffer]
    facts: Facts


class Workspace(ExitStack):
    """The files that a build writes. They lie in a folder or, without one, in memory."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._scratch_files: list[IO[bytes]] = []

    def create(self, name: str) -> IO[bytes]:
        file = io.BytesIO() if self._folder is None else (self._folder / name).open("w+b", _BUFFER_BYTES)
        self._files[name] = self.enter_context(file)
        return file

    def scratch(self) -> IO[bytes]:
        """A file that is no part of the result. It lies beside the folder, as it may stay mapped."""
        if self._folder is None:
            return io.BytesIO()
        file = tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=self._folder.parent)  # noqa: SIM115
        self._scratch_files.append(file)
        return self.enter_context(file)

    def report_progress(self, activity: str) -> None:
        """Say now and then how much has been written, until the workspace is closed."""
        closed = threading.Event()
        self.callback(closed.set)

        def report() -> None:
            with suppress(OSError, ValueError):  # the files are being closed
                while not closed.wait(_SECONDS_BETWEEN_NOTES):
                    size = sum(file.tell() for file in [*self._files.values(), *self._scratch_files])
                    notes.info(f"{activity}: {size / 1e9:.2f} GB written so far.")

        threading.Thread(target=report, daemon=True).start()

    def result(self, facts: Facts) -> Store:
        """The store as written so far. In a folder, it can be read until the workspace is closed."""
        files = {name: mapped(file) for name, file in self._files.items()}
        for content in files.values():
            if isinstance(content, mmap.mmap):
                self.callback(_unmap, content)
        return Store(files, facts)


Build = Callable[[Workspace], Facts]


def mapped(file: IO[bytes]) -> Buffer:
    """A file's contents, which stay readable when the file is closed or deleted."""
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def _unmap(content: mmap.mmap) -> None:
    with suppress(BufferError):  # a failed build's traceback may still hold a view of it
        content.close()


def stored(name: str, inputs: object, build: Build, *, input_bytes: int) -> Store:
    """The store that `build` makes. `inputs` is all that its contents depend on, as JSON."""
    is_large = input_bytes > cache.LARGE_BYTES

    def write(folder: Path) -> None:
        if is_large:
            notes.info(f"Preparing the {name}. Later runs will find it in the cache.")
        # No fsync is needed: whatever a power cut loses, the checksums find.
        with Workspace(folder) as workspace:
            workspace.report_progress(f"Preparing the {name}")
            (folder / _FACTS).write_text(json.dumps(build(workspace)), encoding="utf-8")
        if cache.disk_bytes(folder) > cache.LARGE_BYTES:
            total = cache.disk_bytes(folder.parent)
            notes.info(f"{folder.parent} now holds {total / 1e9:.1f} GB. It is safe to delete.")

    try:
        key = json.dumps([FORMAT_VERSION, name, inputs], sort_keys=True)
        folder = cache.built_once("stores", key, write, _crc32)
        facts = json.loads((folder / _FACTS).read_bytes())
        return Store({path.name: _map(path) for path in folder.glob("[!.]*") if path.name != _FACTS}, facts)
    except OSError as error:
        if is_large:
            raise RunError(cache.why_unwritable(error)) from error
        notes.warning(f"{cache.why_unwritable(error)} This run keeps its {name} in memory.")
    with Workspace(None) as workspace:
        return workspace.result(build(workspace))


def _map(path: Path) -> Buffer:
    with path.open("rb") as file:
        return mapped(file)


def _crc32(path: Path) -> tuple[int, int]:
    """The size and the CRC-32, which is quick enough to check gigabytes at every start."""
    content = _map(path)
    return len(content), zlib.crc32(content)
