"""Shuffling documents on disk, by an external merge sort on their hashes.

Hash order is a shuffle that is the same on every machine, and whatever the files are called. A sorted
list of names needs one. It also puts the copies of a document side by side.
"""

import hashlib
import heapq
import itertools
import struct
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import IO

from gptcli.data.corpus.stores import mapped

RUN_BYTES = 16 << 20  # how much is sorted in memory at once
GROUP_BYTES = 12
_ENTRY_BYTES = 200  # what Python spends on a document, beyond its text
_LONG_BYTES = 1 << 20
_HEADER = struct.Struct("32sQQQ")  # the hash, the size, the characters, and the length of what follows

# The hash, the bytes of its text, its characters, and its UTF-8. Not a class, as there may be billions.
Entry = tuple[bytes, int, int, memoryview]


class SortedDocuments:
    """Documents in hash order. Add them all, call `finish`, and then iterate as often as needed."""

    def __init__(self, scratch: IO[bytes], run_bytes: int = RUN_BYTES) -> None:
        self.count = 0
        self.size = 0
        self._file, self._run_bytes = scratch, run_bytes
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._run_ends = [0]

    def add(self, content: str, size: int | None = None, group: str | None = None) -> None:
        """Add a document. `size` is the bytes of its text, where `content` also holds JSON around that.

        Documents of one `group` come to stand together, as their hashes share the first `GROUP_BYTES`.
        """
        encoded = content.encode()
        size = len(encoded) if size is None else size
        digest = hashlib.sha256(encoded).digest()
        if group is not None:
            digest = hashlib.sha256(group.encode()).digest()[:GROUP_BYTES] + digest[GROUP_BYTES:]
        header = _HEADER.pack(digest, size, len(content), len(encoded))
        self._waiting.append(header + encoded)
        self._waiting_bytes += len(encoded) + _ENTRY_BYTES
        self.count += 1
        self.size += size
        if self._waiting_bytes >= self._run_bytes:
            self._write_run()

    def add_chunks(self, chunks: Iterable[str]) -> None:
        rest = iter(chunks)
        opening, length = [], 0
        for chunk in rest:
            opening.append(chunk)
            length += len(chunk)
            if length > _LONG_BYTES:
                self._write_long(itertools.chain(opening, rest))
                return
        self.add("".join(opening))

    def finish(self) -> None:
        self._write_run()
        self._runs = memoryview(mapped(self._file))

    def __iter__(self) -> Iterator[Entry]:
        runs = itertools.starmap(self._read_run, itertools.pairwise(self._run_ends))
        return iter(heapq.merge(*runs, key=itemgetter(0)))

    def _write_run(self) -> None:
        self._waiting.sort()
        self._file.writelines(self._waiting)
        self._run_ends.append(self._file.tell())
        self._waiting, self._waiting_bytes = [], 0

    def _write_long(self, chunks: Iterable[str]) -> None:
        """Write a long document as a sorted run of its own, so that it is never in memory."""
        self._file.write(bytes(_HEADER.size))
        digest, size, characters = hashlib.sha256(), 0, 0
        for chunk in chunks:
            digest.update(encoded := chunk.encode())
            size += self._file.write(encoded)
            characters += len(chunk)
        end = self._file.tell()
        self._file.seek(self._run_ends[-1])
        self._file.write(_HEADER.pack(digest.digest(), size, characters, size))
        self._file.seek(end)
        self._run_ends.append(end)
        self.count += 1
        self.size += size

    def _read_run(self, position: int, end: int) -> Iterator[Entry]:
        runs, unpack, header_bytes = self._runs, _HEADER.unpack_from, _HEADER.size
        while position < end:
            digest, size, characters, length = unpack(runs, position)
            position += header_bytes + length
            yield digest, size, characters, runs[position - length : position]
