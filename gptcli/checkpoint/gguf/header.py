"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader trusts every count in the file, and takes seconds over a large vocabulary.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gptcli.checkpoint.reading import LARGEST_FILE, Damaged, reading
from gptcli.errors import InputError

MAGIC = b"GGUF"
MOST_ENTRIES = 1 << 16  # keys, and also tensors
MOST_ITEMS = 1 << 22  # in all lists together; Gemma's vocabulary has 800,000

# struct's code for each type of value, by its number in the file.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9


class StoredTensor(NamedTuple):
    kind: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # rows first, as NumPy has it
    start: int  # in bytes from the start of the file
    size: int  # bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    with reading(path), path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise Damaged(f"{path} is not a GGUF file: it does not begin with {MAGIC.decode()}.")
        try:
            return _Parser(file).header(path.stat().st_size)
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        except ValueError as error:
            raise Damaged(f"{path} is damaged or cut short: {error}. Get the file again.") from error


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._bytes_left, self._items_left = LARGEST_FILE, MOST_ITEMS

    def header(self, file_size: int) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise InputError(f"it has version {version} of GGUF. gptcli reads 2 and 3, in little-endian.")
        if max(tensor_count, key_count) > MOST_ENTRIES:
            raise ValueError(f"it lists more than the limit of {MOST_ENTRIES:,} keys or tensors")
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(key_count)}
        tensors = {self._text(): self._tensor() for _ in range(tensor_count)}
        if (len(metadata), len(tensors)) != (key_count, tensor_count):
            raise ValueError("a name occurs twice")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("general.alignment is not a positive whole number")
        first = end = self._file.tell() + -self._file.tell() % alignment
        for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].start):
            tensors[name] = tensor = tensor._replace(start=first + tensor.start)
            if not end <= tensor.start <= file_size - tensor.size:
                raise ValueError(f"the tensor {name!r:.80} overlaps another, or goes past the file's end")
            end = tensor.start + tensor.size
        return Header(metadata, tensors)

    def _tensor(self) -> StoredTensor:
        import gguf

        (dimensions,) = self._numbers("I")
        if not 1 <= dimensions <= 4:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        *shape, number, start = self._numbers(f"{dimensions}QIQ")
        if number not in gguf.GGML_QUANT_SIZES:
            raise InputError(f"the gguf package knows no tensor type {number}. Try: pip install -U gguf")
        weights, size = gguf.GGML_QUANT_SIZES[number]
        if shape[0] % weights or not all(shape):
            raise ValueError("a tensor is empty, or its rows are not whole blocks")
        kind = gguf.GGMLQuantizationType(number).name
        return StoredTensor(kind, tuple(reversed(shape)), start, math.prod(shape) // weights * size)

    def _value(self, kind: int) -> Any:
        if kind != _LIST:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its lists have more than the limit of {MOST_ITEMS:,} items")
        if kind == _TEXT:
            return [self._text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        return list(self._numbers(f"{count}{_NUMBERS[kind]}"))

    def _text(self) -> str:
        (length,) = struct.unpack("<Q", self._read(8))
        return self._read(length).decode(errors="replace")

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._read(struct.calcsize(f"<{codes}")))

    def _read(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ValueError(f"its header is larger than the limit of {LARGEST_FILE >> 20} MiB")
        if len(data := self._file.read(size)) < size:
            raise ValueError("it ends within its header")
        return data
