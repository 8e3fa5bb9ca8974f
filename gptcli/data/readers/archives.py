"""The files inside tar and zip archives, one at a time. A member's name is a label, never a path on disk."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from gptcli.data.readers.compression import BOMB_BYTES, damaged, is_compressed, open_bytes
from gptcli.data.readers.sources import Source, suffix_of
from gptcli.errors import InputError, RunError
from gptcli.storage.cache import DISK_FULL, why_unwritable

MOST_MEMBERS = 250_000
DEEPEST_NESTING = 2  # an archive in an archive
LARGEST_RATIO = 100  # of all that is unpacked to the archive's size, once that is over `BOMB_BYTES`
_IN_MEMORY_BYTES = 1 << 20  # a larger member goes to a temporary file, as readers pass over it twice


def archive_kind(source: Source) -> str | None:
    """The kind of archive: "tar", "zip" or "epub". An Office document is a zip file too, but is none."""
    with open_bytes(source) as file:
        start = file.read(tarfile.BLOCKSIZE)
    if start[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC) or (source.suffix == ".tar" and 0 in start):
        return "tar"
    if not start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or is_compressed(source):
        return None
    if source.suffix == ".epub" or b"mimetypeapplication/epub+zip" in start:
        return "epub"
    is_document = start[30:].startswith((b"[Content_Types].xml", b"_rels/", b"mimetype"))
    return "zip" if source.suffix == ".zip" or not (source.suffix or is_document) else None


@dataclass
class UnpackingLimit:
    """The limits on the members and bytes that a file may unpack to, with all the archives inside it."""

    source: Source
    members: int = 0
    size: int = 0

    def add(self, size: int, members: int = 0) -> None:
        self.members += members
        self.size += size
        if self.members > MOST_MEMBERS:
            raise self.refusal(f"has over {MOST_MEMBERS:,} members")
        if self.size > BOMB_BYTES and self.size > LARGEST_RATIO * self.source.path.stat().st_size:
            raise self.refusal(f"unpacks to over {LARGEST_RATIO} times its size, which no ordinary text does")

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.source.name} {problem}. If you trust it, unpack it first.")


class Archive:
    def __init__(self, source: Source, kind: str, limit: UnpackingLimit) -> None:
        if source.depth >= DEEPEST_NESTING:
            raise limit.refusal(f"has archives nested over {DEEPEST_NESTING} deep")
        self._source, self._kind, self._limit = source, kind, limit

    def names(self) -> list[tuple[str, bool]]:
        """The name of each member but folders, and whether it is a regular file. This checks the limits."""
        found = []
        with self._named_errors():
            for name, size, file in self._entries():
                self._limit.add(size + len(name), members=1)
                if not name.endswith("/"):
                    found.append((name, file is not None))
        return found

    def members(self, chosen: dict[str, bool] | None, head: int | None = None) -> Iterator[Source]:
        """The members that `splits.choose` has `chosen`, or all. Each lasts until the next is asked for.

        With `head`, only about that many bytes of the archive are looked at.
        """
        with self._named_errors(), tempfile.TemporaryDirectory(prefix="gptcli-") as folder:
            for name, size, file in self._entries():
                if file is not None and (chosen is None or name in chosen):
                    member = replace(
                        self._source,
                        name=f"{self._source.name}/{name}",
                        suffix=suffix_of(name),
                        in_folder=True,
                        held_out=self._source.held_out or bool(chosen and chosen[name]),
                        depth=self._source.depth + 1,
                    )
                    member = _with_content(member, file, Path(folder, "member"), head)
                    if head is None and is_compressed(member):  # it counts at its unpacked size
                        with open_bytes(member) as unpacked:
                            while block := unpacked.read(_IN_MEMORY_BYTES):
                                self._limit.add(len(block))
                    yield member
                if head is not None and (head := head - size - tarfile.BLOCKSIZE) <= 0:
                    return

    def _entries(self) -> Iterator[tuple[str, int, IO[bytes] | None]]:
        """Each entry's name, size, and content if it is a regular file. A folder's name ends in a slash."""
        with open_bytes(self._source) as file:
            yield from _tar_entries(file) if self._kind == "tar" else self._zip_entries(file)

    def _zip_entries(self, file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | None]]:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                name = info.filename.replace("\\", "/")
                if info.flag_bits & 1:
                    raise InputError(f"{self._source.name} needs a password. Unpack it first.")
                if name.endswith("/") or info.external_attr >> 28 == 0xA:  # a link
                    yield name, 0, None
                else:
                    with archive.open(info) as content:
                        yield name, info.file_size, content

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # tarfile, zipfile and each codec have classes of their own
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise RunError(why_unwritable(error, temporary=True)) from None
            if isinstance(error, NotImplementedError) or getattr(error, "errno", None):
                raise InputError(f"Cannot unpack {self._source.name}: {error}. Unpack it first.") from None
            raise damaged(self._source.name, error) from None


def _with_content(member: Source, file: IO[bytes], path: Path, head: int | None) -> Source:
    """The member with its content in memory, or if that is large, copied to `path`."""
    start = file.read(head or _IN_MEMORY_BYTES)
    if head or len(start) < _IN_MEMORY_BYTES:
        return replace(member, content=start)
    with path.open("wb") as copy:
        copy.write(start)
        shutil.copyfileobj(file, copy)
    return replace(member, path=path, content=None)


class _StrictHeader(tarfile.TarInfo):
    """A header that raises if it is damaged or missing, which tarfile would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # a block of zeros
                raise
            raise tarfile.ReadError(str(error)) from None


def _tar_entries(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_StrictHeader, errors="replace") as archive:
        while info := archive.next():
            name = info.name.removeprefix("./") + "/" * info.isdir()
            yield name, max(info.size, 0), archive.extractfile(info) if info.isreg() else None
            archive.members.clear()  # type: ignore[attr-defined]  # or they would pile up
    # Reading on to the end checks the compressed stream's checksum.
    if file.read(_IN_MEMORY_BYTES).strip(b"\0"):
        raise tarfile.ReadError("there is more after its end")
