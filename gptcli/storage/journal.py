"""An append-only file of JSON values. A line that a kill or a full disk has torn is dropped with the rest."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(line[9:]) for line in self._whole_lines())

    def extend(self, values: Iterable[Any]) -> None:
        """Add the values after the last whole line, each as soon as it comes."""
        end = sum(map(len, self._whole_lines()))
        with self.path.open("ab") as file:
            file.truncate(end)
            for value in values:
                file.write(_with_checksum(json.dumps(value).encode() + b"\n"))
                file.flush()

    def _whole_lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                if line != _with_checksum(line[9:]) or not line.endswith(b"\n"):
                    return
                yield line


def _with_checksum(content: bytes) -> bytes:
    return b"%08x " % zlib.crc32(content) + content
