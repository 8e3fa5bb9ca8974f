"""Quantise a model once: the result is kept in the user's cache, under a hash of all that decides it."""

import dataclasses
import errno
import functools
from collections.abc import Callable
from pathlib import Path

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import MAY_MAP, WEIGHTS, save_tensors
from gptcli.checkpoint.weights import block_types_of, entries, load_tensors, origin_of
from gptcli.errors import notes
from gptcli.model.edits import find_edit
from gptcli.model.shapes import Quantization
from gptcli.quantization.options import calibration_reader, repacked_kind
from gptcli.storage import cache
from gptcli.storage.atomic import fsync
from gptcli.storage.checksums import checksum
from gptcli.storage.hashing import file_sha256

_KIND = "quantized"


def quantize_once(
    checkpoint: Checkpoint, kind: Quantization, threads: int, calibration: str | None = None
) -> Checkpoint:
    """Quantise a model as it was loaded, or read the result from the cache, which imports no torch."""
    if checkpoint.quantization == kind and calibration is None:
        return checkpoint

    def quantize() -> Checkpoint:
        from gptcli.quantization.quantize import quantize_checkpoint

        with runtime.torch_threads(threads):
            return quantize_checkpoint(checkpoint, kind, calibration)

    origin = origin_of(checkpoint.weights)
    # Calibration runs the module, so under an edit the files do not decide the result.
    if origin is None or checkpoint.quantization is not None or find_edit(checkpoint.arch):
        return quantize()
    return _cached(checkpoint, kind, _key(checkpoint, origin(), kind, calibration), functools.cache(quantize))


def repack_once(checkpoint: Checkpoint, threads: int) -> Checkpoint:
    """A quantised GGUF file's model in our layout, from the cache if it is there. Another stays as it is."""
    types, origin = block_types_of(checkpoint.weights), origin_of(checkpoint.weights)
    if not types or origin is None:
        return checkpoint

    @functools.cache
    def repack() -> Checkpoint:
        from gptcli.quantization import repacking

        with runtime.torch_threads(threads):
            return repacking.repack(checkpoint)

    return _cached(checkpoint, repacked_kind(types), ascii(["repacked", origin(), _code()]), repack)


def _cached(
    checkpoint: Checkpoint, kind: Quantization, key: str, quantize: Callable[[], Checkpoint]
) -> Checkpoint:
    room = cache.LIMITS[_KIND].size

    def write(folder: Path) -> None:
        weights = quantize().weights
        if sum(tensor.nbytes for tensor in entries(weights).values()) > room:
            raise OSError(errno.EFBIG, "it is too large for the cache")
        save_tensors(folder / WEIGHTS, weights)
        fsync(folder / WEIGHTS)  # its checksum is remembered, so it would not show what a power cut loses

    try:
        path = cache.built_once(_KIND, key, write, checksum) / WEIGHTS
    except OSError as error:
        quantized = quantize()
        notes.warning(
            f"{checkpoint.source} will be quantised again at each start, as it cannot be written to "
            f"{cache.cache_folder()}: {error.strerror or error}. GPTCLI_CACHE moves the cache, and this "
            f"stores the model: gptcli export --format gptcli --quantize {kind} --out FOLDER"
        )
        return quantized
    return dataclasses.replace(checkpoint, weights=load_tensors(path, mapped=MAY_MAP), quantization=kind)


def _key(checkpoint: Checkpoint, origin: str, kind: Quantization, calibration: str | None) -> str:
    settings = [origin, checkpoint.arch, kind, _code(), checkpoint.chat_template, checkpoint.documents]
    if calibration is not None:
        reader = calibration_reader(calibration)
        settings += [reader.checksums(), reader.settings()]
    # A tokenizer's definition is megabytes of text, whose `repr` would delay the first token.
    return "\n".join([ascii(settings), *map(str, checkpoint.tokenizer.to_json().values())])


def _code() -> list[str]:
    """The hashes of the quantiser's code, for a cache key, so that an experiment with that takes effect."""
    here = Path(__file__).parent
    return [file_sha256(path) for path in (*sorted(here.glob("*.py")), here.parent / "model/quantized.py")]
