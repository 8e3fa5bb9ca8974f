"""Merging a PEFT adapter that is more than plain LoRA on the blocks.

It may have whole layers, a resized embedding, trained biases or tokens, LoRA on the embedding or the head,
and DoRA (Liu et al., 2024). Each only changes tensors that the base has, so the result is an ordinary model.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gptcli.checkpoint.adapters import weights_sha256
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface import tensors
from gptcli.checkpoint.weights import (
    FLOAT_TYPES,
    Deferred,
    Weights,
    as_float32,
    entries,
    origin_of,
    type_name,
)
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture

_VOCABULARY_MATRICES = ("embedding.weight", "head.weight")


@dataclass
class Change:
    """An adapter's change to one of transformers' tensors.

    The parts are "base" (the frozen tensor), "whole" (a trained copy), "tokens" (trained rows), LoRA's "a"
    and "b", DoRA's "magnitude", and "shift" (the bias of B).
    """

    parts: dict[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    tokens: list[int] = field(default_factory=list)  # which rows are trained

    def apply(self, rows: np.ndarray, place: tensors.Place) -> None:
        """Change the float32 `rows` of our tensor, in place."""
        parts = {name: as_float32(part) for name, part in self.parts.items()}
        if (whole := parts.get("whole", parts.get("base"))) is not None:
            rows[:] = place.in_our_layout(whole) + place.less_one
        if "tokens" in parts:
            rows[self.tokens] = parts["tokens"]
        if "shift" in parts:
            rows += self.scale * parts["shift"]
        matrix = rows.T if _is_embedding(place) else rows  # (outputs, inputs)
        if "a" in parts:
            matrix += (parts["b"] * self.scale) @ parts["a"]
        if "magnitude" in parts:  # DoRA takes each output's direction from LoRA, and learns its length apart
            matrix *= (parts["magnitude"] / np.linalg.norm(matrix, axis=1))[:, None]

    def fits(self, place: tensors.Place) -> bool:
        ours = place.shape[::-1] if place.transposed else place.shape
        outputs, *inputs = ours[::-1] if _is_embedding(place) else ours
        rank = self.parts["a"].shape[:1] if "a" in self.parts else ()
        shapes = {"base": place.shape, "whole": place.shape, "tokens": (len(self.tokens), *ours[1:])}
        shapes |= {"a": (*rank, *inputs), "b": (outputs, *rank), "magnitude": (outputs,), "shift": ours}
        return (
            all(part.shape == shapes[n] and type_name(part) in FLOAT_TYPES for n, part in self.parts.items())
            and (len(ours) == 2 or not self.parts.keys() & {"a", "magnitude", "tokens"})
            and all(0 <= token < ours[0] for token in self.tokens)
        )


def resized(arch: Architecture, changes: dict[str, Change]) -> Architecture:
    """The architecture with as many tokens as the adapter's own embedding or head has, if it stores one."""
    for name in (tensors.embedding_name(arch), tensors.HEAD):
        parts = changes.get(name, Change()).parts
        if (table := parts.get("whole", parts.get("base"))) is not None and table.shape[1:] == (arch.width,):
            return replace(arch, vocab_size=len(table))
    return arch


def merged(base: Checkpoint, changes: dict[str, Change], source: str) -> Checkpoint:
    """The base with the changes, which go by transformers' names. A matrix is merged when it is read."""
    arch, weights = replace(resized(base.arch, changes), tied_head=False), dict(entries(base.weights))
    if base.arch.tied_head:
        changes = _untied(changes, tensors.embedding_name(arch))
        weights["head.weight"] = weights["embedding.weight"]
    if arch.vocab_size != base.arch.vocab_size:
        weights |= {name: _resized_table(weights[name], arch.vocab_size) for name in _VOCABULARY_MATRICES}
    places = {place.theirs: place for place in tensors.places(arch)}
    by_tensor: dict[str, list[tuple[tensors.Place, Change]]] = {}
    for name, change in changes.items():
        place = places.get(name)
        # The scalar that was folded into some norms is not kept, so they cannot be replaced.
        if not place or place.ours not in weights or place.ours in tensors.scaled_norms(arch):
            raise InputError(f"{source} trains the tensor {name:.200}, which has no place in {base.source}.")
        if not change.fits(place):
            raise InputError(
                f"{source}: what it stores for {name} does not fit {base.source}. "
                "Was it made for another model?"
            )
        by_tensor.setdefault(place.ours, []).append((place, change))
    for ours, edits in by_tensor.items():
        original = weights[ours]
        weights[ours] = Deferred(original.shape, np.dtype(np.float32), partial(_changed, original, edits))
    tables = [weights[name] for name in _VOCABULARY_MATRICES]
    if base.arch.tied_head and (
        tables[0] is tables[1] or np.array_equal(as_float32(tables[0]), as_float32(tables[1]))
    ):
        arch = replace(arch, tied_head=True)
        del weights["head.weight"]
    origin = origin_of(base.weights)
    return replace(base, arch=arch, weights=Weights(weights, origin and (lambda: origin() + _hash(changes))))


def _untied(changes: dict[str, Change], embedding: str) -> dict[str, Change]:
    """The changes for a separate head. It shares the frozen embedding and its trained tokens, no more."""
    first, head = (changes.get(name, Change()) for name in (embedding, tensors.HEAD))
    frozen = {part: tensor for part, tensor in (head.parts | first.parts).items() if part == "base"}
    if "tokens" in first.parts and not head.tokens:
        head = replace(head, parts=head.parts | {"tokens": first.parts["tokens"]}, tokens=first.tokens)
    both = {embedding: replace(first, parts=frozen | first.parts)}
    both[tensors.HEAD] = replace(head, parts=frozen | head.parts)
    return changes | {name: change for name, change in both.items() if change.parts}


def _resized_table(table: object, count: int) -> np.ndarray:
    """An embedding resized as transformers does it: a new row is the mean of the others."""
    rows = as_float32(table)
    return np.vstack([rows[:count], np.tile(rows.mean(0), (max(count - len(rows), 0), 1))])


@np.errstate(all="ignore")  # whoever runs or exports the model reports numbers that are not finite
def _changed(original: object, edits: list[tuple[tensors.Place, Change]]) -> np.ndarray:
    tensor = as_float32(original).copy()
    for place, change in edits:
        change.apply(tensor[place.rows], place)
    return tensor


def _is_embedding(place: tensors.Place) -> bool:
    return place.ours.endswith("embedding.weight")


def _hash(changes: dict[str, Change]) -> str:
    return weights_sha256(
        {
            f"{name} {part} {change.scale} {change.tokens}": tensor
            for name, change in changes.items()
            for part, tensor in change.parts.items()
        }
    )
