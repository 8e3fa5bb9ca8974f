"""A GGUF file's tensors as our weights. The file is mapped, and a matrix is decoded only when it is read."""

import mmap
import re
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from gptcli.checkpoint.gguf.header import StoredTensor
from gptcli.checkpoint.gguf.layout import ROPE_FACTORS, Place, places
from gptcli.checkpoint.reading import reading
from gptcli.checkpoint.weights import BFLOAT16, Weights, as_float32, stacked
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture

_FLOATS: dict[str, np.dtype] = {
    "F32": np.dtype("f4"),
    "F16": np.dtype("f2"),
    "BF16": BFLOAT16,
    "F64": np.dtype("f8"),
}
_UNDECODED = ("I8", "I16", "I32", "I64", "Q8_1", "Q8_K")  # no converter writes weights in these
# Other names that converters have given to a tensor.
_ALIASES = {"ssm_dt.bias": "ssm_dt", "token_embd_norm.weight": "output_norm.weight"}
# Layers that some converters stack into one.
_STACKED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class MappedFile:
    def __init__(self, path: Path, source: str) -> None:
        self._source = source
        with reading(path), path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def read(self, tensor: StoredTensor) -> np.ndarray:
        """The tensor's numbers. Floats keep their type and are not copied, and blocks become float32."""
        data = np.frombuffer(self._memory, np.uint8, tensor.size, tensor.start)
        if tensor.kind in _FLOATS:
            return data.view(_FLOATS[tensor.kind]).reshape(tensor.shape)
        import gguf

        try:
            with np.errstate(all="ignore"):  # whoever runs the model reports numbers that are not finite
                rows = data.reshape(*tensor.shape[:-1], -1)
                return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.kind])
        except NotImplementedError as error:
            raise InputError(
                f"{self._source} has tensors of type {tensor.kind}, which the gguf package does not decode. "
                "Get the model in another quantisation, such as Q8_0 or Q4_K_M."
            ) from error


def read_weights(
    file: MappedFile, tensors: dict[str, StoredTensor], arch: Architecture, source: str
) -> Weights:
    wanted = {place.theirs: place for place in places(arch)}
    left = _unstacked(_language_model(tensors, arch, source), wanted)
    weights, kinds = Weights(), {}
    for ours, group in groupby(wanted.values(), lambda place: place.ours):
        parts = [(place, _take(left, place, source)) for place in group]
        first, *others = kinds[ours] = sorted({tensor.kind for _, tensor in parts})
        shape = (sum(place.shape[0] for place, _ in parts), *parts[0][0].shape[1:])
        if len(shape) == 2 and not ours.endswith(".taps"):
            dtype = _FLOATS[first] if first in _FLOATS and not others else _FLOATS["F32"]
            weights.data[ours] = stacked(shape, dtype, partial(_read, file, parts, dtype))
        else:
            weights.data[ours] = np.ascontiguousarray(np.concatenate(_read(file, parts, _FLOATS["F32"])))
    if left:
        raise InputError(f"{source}: the tensor {min(left)!r:.80} has no place in the model's architecture.")
    if any(kind not in _FLOATS for each in kinds.values() for kind in each):
        weights.block_types = kinds
    return weights


def _language_model(
    tensors: dict[str, StoredTensor], arch: Architecture, source: str
) -> dict[str, StoredTensor]:
    """The tensors without those for images, or for drafts (which may be further blocks)."""

    def is_extra(name: str) -> bool:
        block = re.match(r"blk\.(\d{1,9})\.", name)
        is_draft = block is not None and arch.family == "qwen3_5" and int(block[1]) >= arch.layers
        return is_draft or name.startswith(("v.", "mm.", "mtp."))

    kept = {name: tensor for name, tensor in tensors.items() if not is_extra(name)}
    if len(kept) < len(tensors):
        notes.info(f"{source}: skipping {len(tensors) - len(kept)} tensors for images or drafts (mtp).")
    kept.pop(ROPE_FACTORS, None)  # the architecture has them
    return kept


def _unstacked(tensors: dict[str, StoredTensor], wanted: dict[str, Place]) -> dict[str, StoredTensor]:
    """The tensors, with each stack cut into its layers. A row is whole blocks, so none is decoded."""
    for name in tensors.keys() - wanted.keys():
        found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)
        parts = [found[1] + part + found[3] for part in _STACKED.get(found[2], ())] if found else []
        heights = [wanted[part].shape[0] for part in parts if part in wanted and part not in tensors]
        if len(heights) == len(parts) and sum(heights) == tensors[name].shape[0]:
            kind, (rows, *columns), start, size = tensors.pop(name)
            for part, height in zip(parts, heights, strict=True):
                tensors[part] = StoredTensor(kind, (height, *columns), start, size // rows * height)
                start += tensors[part].size
    return tensors


def _take(tensors: dict[str, StoredTensor], place: Place, source: str) -> StoredTensor:
    aliases = [place.theirs.replace(name, alias) for name, alias in _ALIASES.items()]
    name = next((name for name in (place.theirs, *aliases) if name in tensors), None)
    if name is None:
        raise InputError(f"{source}: the tensor {place.theirs} is missing.")
    tensor = tensors.pop(name)
    if tensor.shape != place.shape or tensor.kind in _UNDECODED:
        raise InputError(
            f"{source}: the tensor {name} is {tensor.kind} of shape {list(tensor.shape)}, "
            f"but the metadata implies weights of shape {list(place.shape)}."
        )
    return tensor


def _read(file: MappedFile, parts: list[tuple[Place, StoredTensor]], dtype: np.dtype) -> list[np.ndarray]:
    arrays = ((place, file.read(tensor)) for place, tensor in parts)
    return [place.from_file(array if array.dtype == dtype else as_float32(array)) for place, array in arrays]
