"""Quantise a model once: the result is kept in the user's cache, under a hash of all that decides it."""

import dataclasses
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import MAY_MAP, WEIGHTS, save_tensors
from gptcli.checkpoint.weights import entries, load_tensors, origin_of
from gptcli.errors import InputError, RunError, notes
from gptcli.model.edits import find_edit
from gptcli.model.shapes import Quantization
from gptcli.quantization.quantize_key import quantizer_key
from gptcli.storage.atomic import AlreadyExists, atomically, remove_folder, staged_name
from gptcli.storage.cache import PRIVATE, PRIVATE_FOLDER, building, cache_folder, private_folder
from gptcli.storage.checksums import checksum
from gptcli.storage.hashing import file_sha256

MOST_BYTES = 8 * 10**9
_UNUSED_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 3600  # since an unfinished write began
_CHECKSUM = "sha256"
_QUANTIZER = ("quantize.py", "calibration*.py", "rounding*.py")


def quantize_once(
    checkpoint: Checkpoint,
    kind: Quantization,
    threads: int,
    calibration: str | None = None,
    *,
    most_bytes: int = MOST_BYTES,
    fill_cache: Callable[[], None] | None = None,
) -> Checkpoint:
    """`quantize_checkpoint` for a model as it was loaded. Only the first time imports torch.

    `fill_cache` has another process make a missing entry, which spares this one even that.
    """
    if checkpoint.quantization == kind and calibration is None:
        return checkpoint

    def quantize() -> Checkpoint:
        from gptcli.quantization.quantize import quantize_checkpoint

        with runtime.torch_threads(threads):
            return quantize_checkpoint(checkpoint, kind, calibration)

    origin = origin_of(checkpoint.weights)
    # Calibration runs the module, so under an edit the files do not decide the result.
    if origin is None or checkpoint.quantization is not None or find_edit():
        return quantize()
    folder = cache_folder() / "quantized" / _key(checkpoint, origin, quantizer_key(kind, calibration))
    if kept := _read(folder, checkpoint, kind):
        return kept
    with ExitStack() as held:
        with suppress(OSError):  # a cache that cannot be locked cannot be written either, which `_write` says
            private_folder(folder.parent.name)
            fits = 1.1 * checkpoint.arch.matrix_parameters < most_bytes  # at 8 bits, with the scales
            if fill_cache and fits and os.access(folder.parent, os.W_OK):
                fill_cache()
            held.enter_context(building(folder, wait=True))
        if kept := _read(folder, checkpoint, kind):  # from another process
            return kept
        quantized = quantize()
        _write(folder, quantized, most_bytes)
    return quantized


def _key(checkpoint: Checkpoint, origin: Callable[[], str], quantizer: str) -> str:
    tokenizer = checkpoint.tokenizer
    # These shape the calibration's text: its tokens, and how a document or a conversation begins.
    text = (tokenizer.fingerprint(), checkpoint.chat_template, checkpoint.documents)
    # The quantiser's code counts too, so that an experiment with it is not answered from the cache.
    code = [
        file_sha256(path) for pattern in _QUANTIZER for path in sorted(Path(__file__).parent.glob(pattern))
    ]
    return hashlib.sha256(ascii((origin(), checkpoint.arch, quantizer, code, text)).encode()).hexdigest()[:32]


def _read(folder: Path, checkpoint: Checkpoint, kind: Quantization) -> Checkpoint | None:
    """None if the entry is missing or damaged, or another process is just removing it."""
    try:
        if checksum(folder / WEIGHTS).encode() != (folder / _CHECKSUM).read_bytes():
            return None
        weights = load_tensors(folder / WEIGHTS, mapped=MAY_MAP)
    except (OSError, InputError):
        return None
    with suppress(OSError):
        os.utime(folder)  # its last use
    return dataclasses.replace(checkpoint, weights=weights, quantization=kind)


def _write(folder: Path, quantized: Checkpoint, most_bytes: int) -> None:
    size = sum(tensor.nbytes for tensor in entries(quantized.weights).values())
    again = f"{quantized.source} will be quantised again at each start"
    if size > most_bytes:
        notes.warning(
            f"{again}, as it is too large for the cache. To store it: "
            f"gptcli export --format gptcli --quantize {quantized.quantization} --out FOLDER"
        )
        return
    try:
        if folder.exists():  # and is damaged
            remove_folder(folder)
        _prune(private_folder(folder.parent.name), most_bytes - size)
        with atomically(folder) as partial:
            partial.mkdir(PRIVATE_FOLDER)
            for name in (WEIGHTS, _CHECKSUM):
                (partial / name).touch(PRIVATE)
            save_tensors(partial / WEIGHTS, quantized.weights)
            (partial / _CHECKSUM).write_text(file_sha256(partial / WEIGHTS), "ascii")
        checksum(folder / WEIGHTS)  # so that the next start finds it remembered
    except AlreadyExists:  # on a file system without locks, another process was quicker
        pass
    except (OSError, RunError) as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or error.__cause__ or error
        notes.warning(
            f"{again}, as {folder.parent} cannot be written: {reason}. GPTCLI_CACHE moves the cache."
        )


def _prune(root: Path, most_bytes: int) -> None:
    """Keep the entries that were used last, within `most_bytes`. One that is mapped stays readable."""
    found = []
    for path in root.iterdir():
        with suppress(OSError):  # it is a lock, or another process is removing it
            unused = time.time() - path.stat().st_mtime
            if staged_name(path) is None:
                found.append((unused, sum(file.stat().st_size for file in path.iterdir()), path))
            elif unused > _ABANDONED_SECONDS:
                shutil.rmtree(path)
    total = 0
    for unused, size, path in sorted(found):
        total += size
        if total > most_bytes or unused > _UNUSED_SECONDS:
            with suppress(OSError):
                remove_folder(path)
