"""Named tensors that NumPy and torch both read from the same memory, so that loading them needs no torch."""

import functools
import json
import math
import mmap
from collections import UserDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors

from gptcli.checkpoint.reading import Damaged, reading

if TYPE_CHECKING:
    from torch import Tensor

# NumPy has no bfloat16 or float8, and ml_dtypes is several times as slow to import as NumPy. So such
# an array holds the bits, in a field with torch's name for the type.
BFLOAT16 = np.dtype([("bfloat16", "u2")])
FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")

_STORED_TYPES = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    "F8_E4M3": np.dtype([("float8_e4m3fn", "u1")]),
    "F8_E5M2": np.dtype([("float8_e5m2", "u1")]),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Deferred(NamedTuple):
    """A tensor that takes work to make, such as a concatenation. The work is put off until it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[], Any]
    # What it is made of, for a reader that can do without the work:
    parts: Callable[[], list[np.ndarray]] | None = None  # the arrays whose rows it stacks
    base: Any = None  # a matrix, to which it adds B @ A
    low_rank: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None  # A and B


def stacked(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], list[np.ndarray]]) -> Deferred:
    """The concatenation of the arrays that `read` gives. If their types differ, `dtype` must be float32."""

    def parts() -> list[np.ndarray]:
        return [part if part.dtype == dtype else as_float32(part) for part in read()]

    def compute() -> np.ndarray:
        bits = [part.view(f"u{dtype.itemsize}") for part in parts()]  # faster to copy than our bfloat16
        return (np.concatenate(bits) if len(bits) > 1 else np.ascontiguousarray(bits[0])).view(dtype)

    return Deferred(shape, dtype, compute, parts)


class Weights(UserDict[str, "Tensor"]):
    """A state dict that holds arrays. Indexing it imports torch, and gives a tensor over the array's memory.

    The functions below read this or any plain state dict, and do not import torch.
    """

    data: dict[str, Any]  # arrays, `Deferred` ones, and any tensors that were put in

    def __init__(self, entries: Any = (), origin: Callable[[], str] | None = None) -> None:
        """Wrap the arrays. `origin` returns an identifier of the weights as loaded, such as a file's hash."""
        super().__init__(entries)
        self.origin = origin
        self.block_types: dict[str, list[str]] = {}  # of each tensor's parts, in a quantised GGUF file

    def __getitem__(self, name: str) -> "Tensor":
        if isinstance(entry := self.data[name], Deferred | np.ndarray):
            # The array is kept, so that a change to the tensor lasts.
            self.data[name] = np.require(as_array(entry), requirements=("C", "A"))
        return as_tensor(self.data[name])


def entries(weights: Mapping[str, "Tensor"]) -> Mapping[str, Any]:
    """A state dict's entries, unconverted. Each has a `shape`, and suits `type_name` and `as_array`."""
    return weights.data if isinstance(weights, Weights) else weights


def origin_of(weights: Mapping[str, "Tensor"]) -> Callable[[], str] | None:
    return weights.origin if isinstance(weights, Weights) else None


def block_types_of(weights: Mapping[str, "Tensor"]) -> dict[str, list[str]]:
    return weights.block_types if isinstance(weights, Weights) else {}


def type_name(entry: Any) -> str:
    """The name of an entry's type, such as "float32" or "bfloat16"."""
    return _name_of(entry.dtype)


@functools.cache  # NumPy works a name out anew each time, and a model has hundreds of tensors
def _name_of(dtype: Any) -> str:
    if isinstance(dtype, np.dtype):
        return dtype.names[0] if dtype.names else dtype.name
    return str(dtype).removeprefix("torch.")


def as_array(entry: Any) -> np.ndarray:
    if isinstance(entry, Deferred):
        entry = entry.compute()
    if isinstance(entry, np.ndarray):
        return entry
    import torch

    tensor = entry.detach().cpu()
    return (
        tensor.view(torch.uint16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def as_parts(entry: Any) -> list[np.ndarray]:
    """Arrays whose concatenation is the entry, which spares a stack its copy."""
    return entry.parts() if isinstance(entry, Deferred) and entry.parts else [as_array(entry)]


def as_tensor(entry: Any) -> "Tensor":
    import torch

    if not isinstance(entry, Deferred | np.ndarray):
        return entry
    array = np.require(as_array(entry), requirements=("C", "A"))  # some files put floats at odd addresses
    if array.dtype.names:
        return torch.from_numpy(array.view(array.dtype[0])).view(getattr(torch, type_name(array)))
    return torch.from_numpy(array)


def as_float32(entry: Any) -> np.ndarray:
    array = as_array(entry)
    if array.dtype == BFLOAT16:  # which is the upper half of a float32
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)


def load_tensors(path: Path, *, mapped: bool = True) -> Weights:
    """Load a safetensors file. Mapped tensors take memory only once read, but keep the file in use.

    The format is the length of a JSON header, that header, and the numbers. The library checks it, but
    can neither map a file for NumPy nor give it bfloat16.
    """
    with reading(path), path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # a write does not reach the file
            arrays = {name: _array(memory, file.tell(), name, header[name]) for name in sorted(header)}
        except (safetensors.SafetensorError, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise Damaged(
                f"{path} is not a readable safetensors file. It may be cut short: {reason:.200}."
            ) from error
    return Weights(arrays if mapped else {name: array.copy() for name, array in arrays.items()})


def _array(memory: mmap.mmap, start: int, name: str, entry: dict[str, Any]) -> np.ndarray:
    if (dtype := _STORED_TYPES.get(entry["dtype"])) is None:
        raise ValueError(f"{name} has the unknown type {entry['dtype']}")
    shape = entry["shape"]
    return np.frombuffer(memory, dtype, math.prod(shape), start + entry["data_offsets"][0]).reshape(shape)
