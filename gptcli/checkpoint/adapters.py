"""Stored LoRA adapters: the base model that they belong to, and merging them into it."""

import hashlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gptcli.checkpoint.weights import (
    FLOAT_TYPES,
    Deferred,
    Weights,
    as_array,
    as_float32,
    as_tensor,
    entries,
    origin_of,
    type_name,
)
from gptcli.errors import InputError
from gptcli.model.lora_targets import AdapterSpec
from gptcli.storage.checksums import remembered_hash

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_MATRICES = 4
_ROUNDING = 0.01  # of a matrix's norm; saving it in bfloat16 moves it by about a fifth of this


@dataclass(frozen=True)
class Base:
    """The model that adapters were trained on."""

    name: str  # a folder or a Hub id
    sha256: str | None = None  # its `weights_sha256`. PEFT records none.
    has_adapters: bool = False  # it is itself a base with adapters merged in

    def differs_from(self, weights: Mapping[str, "Tensor"]) -> bool:
        """Whether `weights`, which must be unchanged since loading, belong to another model."""
        return self.sha256 is not None and self.sha256 != loaded_sha256(weights)


@dataclass(frozen=True)
class Adapters:
    base: Base
    specs: dict[str, AdapterSpec]
    weights: MutableMapping[str, "Tensor"]  # NAME.a and NAME.b, for each name in `specs`
    dropout: float = 0.0  # in training
    is_plain: bool = True  # False for a PEFT adapter that `specs` cannot describe, which then lists nothing

    def merged(self, base: Mapping[str, "Tensor"]) -> Iterator[tuple[str, "Tensor"]]:
        """The base's weights with the adapters merged in, one at a time, to save a writer memory."""
        return ((name, as_tensor(entry)) for name, entry in self.merged_later(base).data.items())

    def merged_later(self, base: Mapping[str, "Tensor"]) -> Weights:
        """The base's weights with the adapters merged in, each matrix only when it is read."""
        merged = dict(entries(base))
        for layer in {spec.layer for spec in self.specs.values()}:
            matrix = merged[name := f"{layer}.weight"]
            merge, joined = partial(self._merge, matrix, layer), partial(self.joined, layer, matrix.shape[0])
            merged[name] = Deferred(matrix.shape, np.dtype(np.float32), merge, base=matrix, low_rank=joined)
        origin = origin_of(base)
        return Weights(merged, origin and (lambda: f"{origin()} {self.specs} {weights_sha256(self.weights)}"))

    def joined(self, layer: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A and B of a layer's adapters as one of their joint rank, with the scales in B."""
        own, all_a, all_b = entries(self.weights), [], []
        for name, spec in self.specs.items():
            if spec.layer == layer:
                all_a.append(as_float32(own[f"{name}.a"]))
                all_b.append(np.zeros((rows, len(all_a[-1])), np.float32))
                all_b[-1][spec.start : spec.stop] = as_float32(own[f"{name}.b"]) * spec.scale
        return np.concatenate(all_a), np.concatenate(all_b, axis=1)

    def check_fit(self, base: Mapping[str, "Tensor"], source: str) -> None:
        """Refuse adapters that do not fit the matrices of `base`. `source` names them."""
        if self.weights.keys() != {f"{name}.{part}" for name in self.specs for part in "ab"}:
            raise InputError(f"{source}: the adapters' tensors are not those that its manifest lists.")
        own, matrices = entries(self.weights), entries(base)
        for name, spec in self.specs.items():
            a, b, matrix = own[f"{name}.a"], own[f"{name}.b"], matrices.get(f"{spec.layer}.weight")
            if not (
                matrix is not None
                and len(matrix.shape) == a.ndim == 2
                and 0 <= spec.start < spec.stop <= matrix.shape[0]
                and a.shape[1] == matrix.shape[1]
                and b.shape == (spec.stop - spec.start, len(a))
                and type_name(a) in FLOAT_TYPES
                and type_name(b) in FLOAT_TYPES
            ):
                raise InputError(
                    f"{source}: the adapter {name}, with A of shape {list(a.shape)} and B of shape "
                    f"{list(b.shape)}, does not fit {self.base.name}. Was it made for another model?"
                )

    @np.errstate(all="ignore")  # whoever runs or exports the model reports numbers that are not finite
    def _merge(self, entry: object, layer: str) -> np.ndarray:
        """One merged matrix. It is always made in NumPy, as stacked adapters have hashed its exact bits."""
        matrix, own = as_float32(entry), entries(self.weights)
        if type_name(entry) == "float32":  # any other type has just been copied
            matrix = matrix.copy()
        for name, spec in self.specs.items():
            if spec.layer == layer:
                spec.merge(matrix, as_float32(own[f"{name}.a"]), as_float32(own[f"{name}.b"]))
        return matrix


def has_merged(
    weights: Mapping[str, "Tensor"], base: Mapping[str, "Tensor"], merged: Mapping[str, "Tensor"]
) -> bool | None:
    """Whether `weights` are nearer to `merged` than to `base`, or None if they are far from both."""
    own, before, after = map(entries, (weights, base, merged))
    changed = [
        name
        for name in before.keys() & own.keys()
        if after[name] is not before[name] and after[name].shape == before[name].shape == own[name].shape
    ]
    if not changed:
        return None
    found, *others = (
        np.concatenate([as_float32(each[name]).ravel() for name in sorted(changed)[:_COMPARED_MATRICES]])
        for each in (own, before, after)
    )
    from_base, from_merged = (np.linalg.norm(found - other) for other in others)
    is_near = min(from_base, from_merged) <= _ROUNDING * np.linalg.norm(found)
    return bool(from_merged < from_base) if is_near else None


def loaded_sha256(weights: Mapping[str, "Tensor"]) -> str:
    """`weights_sha256` of weights that are unchanged since loading, which the cache remembers."""
    origin, compute = origin_of(weights), partial(weights_sha256, weights)
    return remembered_hash(f"weights {origin()}", compute) if origin else compute()


def weights_sha256(weights: Mapping[str, "Tensor"]) -> str:
    """A hash of the tensors themselves, so it is the same however files and shards hold them."""
    digest = hashlib.sha256()
    for name, weight in sorted(entries(weights).items()):
        digest.update(f"{name} torch.{type_name(weight)} {list(weight.shape)}\n".encode())
        digest.update(as_array(weight).ravel().view(np.uint8).data)
    return digest.hexdigest()
