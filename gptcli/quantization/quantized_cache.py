"""Quantise a model once: the result is kept in the user's cache, under a hash of all that decides it."""

import dataclasses
import errno
import functools
from pathlib import Path

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import MAY_MAP, WEIGHTS, save_tensors
from gptcli.checkpoint.weights import entries, load_tensors, origin_of
from gptcli.errors import notes
from gptcli.model.edits import find_edit
from gptcli.model.shapes import Quantization
from gptcli.quantization.options import calibration_reader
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

    @functools.cache
    def quantize() -> Checkpoint:
        from gptcli.quantization.quantize import quantize_checkpoint

        with runtime.torch_threads(threads):
            return quantize_checkpoint(checkpoint, kind, calibration)

    origin = origin_of(checkpoint.weights)
    # Calibration runs the module, so under an edit the files do not decide the result.
    if origin is None or checkpoint.quantization is not None or find_edit():
        return quantize()
    key, room = _key(checkpoint, origin(), kind, calibration), cache.LIMITS[_KIND].size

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
    """The cache key. It includes the quantiser's code, so that an experiment with that takes effect."""
    code = [file_sha256(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = [origin, checkpoint.arch, kind, code, checkpoint.chat_template, checkpoint.documents]
    if calibration is not None:
        reader = calibration_reader(calibration)
        settings += [reader.checksums(), reader.settings()]
    # A tokenizer's definition is megabytes of text, whose `repr` would delay the first token.
    return "\n".join([ascii(settings), *map(str, checkpoint.tokenizer.to_json().values())])
