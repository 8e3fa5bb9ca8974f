"""The checkpoint folder: safetensors and JSON, with a format version and a hash of every file."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic

from gptcli.checkpoint import migrations
from gptcli.checkpoint.adapters import Adapters, Base
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.limits import check_architecture, refusing_bad_tokenizer
from gptcli.checkpoint.reading import Damaged, read_json, reading
from gptcli.checkpoint.runs import recovery_advice
from gptcli.checkpoint.versioned import dump_versioned, read_versioned
from gptcli.checkpoint.weights import Weights, entries, load_tensors
from gptcli.data.classes import Classes
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.lora_targets import AdapterSpec
from gptcli.model.shapes import Quantization
from gptcli.storage.atomic import atomically, write_text
from gptcli.storage.checksums import checksum
from gptcli.storage.hashing import file_sha256
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.storage import tokenizer_from_json

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3  # migrations.py describes the earlier ones
MANIFEST = "checkpoint.json"
WEIGHTS = "model.safetensors"  # a LoRA run writes it only at its end
ADAPTERS = "adapters.safetensors"
FUTURE_HEADS = "future.safetensors"  # only if the model has them
CLASSIFIER = "classifier.safetensors"  # a classifier's head
VOCABULARY = "vocabulary.json"
TRAINER_STATE = "trainer.safetensors"  # only resuming reads it
# The fields that a `Checkpoint` and its `Manifest` share.
_SETTINGS = (
    "chat_template",
    "documents",
    "quantization",
    "imported",
    "edits",
    "generate",
    "answer_end",
    "classes",
)
# Windows cannot rename or delete a mapped file, so a run could not prune a checkpoint that is loaded.
MAY_MAP = os.name != "nt"


class Lora(pydantic.BaseModel, extra="forbid", defer_build=True):
    """The settings of a checkpoint's adapters, whose tensors are in a file of their own."""

    base: Base
    adapters: dict[str, AdapterSpec]
    dropout: float


class Manifest(pydantic.BaseModel, extra="forbid", defer_build=True):
    format_version: int = FORMAT_VERSION
    architecture: Annotated[
        Architecture,
        pydantic.AfterValidator(check_architecture),
        pydantic.PlainSerializer(Architecture.to_json),
    ]
    chat_template: str | None = None
    documents: Literal["file", "line"] = "file"
    quantization: Quantization | None = None
    imported: bool = False
    lora: Lora | None = None
    edits: dict[str, str] = {}  # to the model's code, when it was trained; see model/edits.py
    generate: dict[str, Any] = {}
    answer_end: int | None = None
    classes: Classes | None = None
    progress: dict[str, Any] | None = None  # how far training had come
    sha256: dict[str, str]

    @property
    def has_only_adapters(self) -> bool:
        return self.lora is not None and WEIGHTS not in self.sha256


def save_checkpoint(
    folder: Path,
    checkpoint: Checkpoint,
    progress: dict[str, Any] | None = None,
    trainer_state: Mapping[str, "Tensor"] | None = None,
) -> None:
    adapters = checkpoint.adapters
    lora = None
    if adapters is not None:
        lora = Lora(base=adapters.base, adapters=adapters.specs, dropout=adapters.dropout)
    with atomically(folder) as partial:
        partial.mkdir()
        (partial / VOCABULARY).write_text(json.dumps(checkpoint.tokenizer.to_json()), encoding="utf-8")
        if checkpoint.weights:
            save_tensors(partial / WEIGHTS, checkpoint.weights)
        if adapters is not None:
            save_tensors(partial / ADAPTERS, adapters.weights)
        if checkpoint.future:
            save_tensors(partial / FUTURE_HEADS, checkpoint.future)
        if checkpoint.classifier:
            save_tensors(partial / CLASSIFIER, checkpoint.classifier)
        if trainer_state is not None:
            save_tensors(partial / TRAINER_STATE, trainer_state)
        manifest = Manifest(
            architecture=checkpoint.arch,
            lora=lora,
            progress=progress,
            sha256={file.name: file_sha256(file) for file in sorted(partial.iterdir())},
            **{name: getattr(checkpoint, name) for name in _SETTINGS},
        )
        (partial / MANIFEST).write_text(dump_versioned(manifest), encoding="utf-8")


def load_checkpoint(folder: Path, *, mapped: bool = MAY_MAP) -> Checkpoint:
    """Load and verify a checkpoint folder. If it holds only adapters, `load_model` merges them."""
    manifest, weights, future, adapters = read_manifest(folder), Weights(), Weights(), None
    tokenizer = load_tokenizer(folder, manifest)
    if not manifest.has_only_adapters:
        weights = _verified_tensors(folder / WEIGHTS, manifest, mapped)
        weights.origin = lambda: manifest.sha256[WEIGHTS]
    if (lora := manifest.lora) is not None:
        tensors = _verified_tensors(folder / ADAPTERS, manifest, mapped)
        adapters = Adapters(lora.base, lora.adapters, tensors, lora.dropout)
    if FUTURE_HEADS in manifest.sha256:
        future = _verified_tensors(folder / FUTURE_HEADS, manifest, mapped)
    settings = {name: getattr(manifest, name) for name in _SETTINGS}
    if CLASSIFIER in manifest.sha256:
        settings["classifier"] = _verified_tensors(folder / CLASSIFIER, manifest, mapped)
    version, has_template = manifest.format_version, manifest.chat_template is not None
    settings |= migrations.missing_settings(folder, version, tokenizer.kind, has_template)
    arch = manifest.architecture
    return Checkpoint(str(folder), arch, weights, tokenizer, future=future, adapters=adapters, **settings)


def load_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    with _with_recovery_advice(folder):
        stored = read_json(_verified(folder / VOCABULARY, manifest))
    with refusing_bad_tokenizer(f"{folder / VOCABULARY} does not describe a tokenizer"):
        return tokenizer_from_json(stored)


def add_merged_weights(folder: Path, adapters: Adapters, base: Mapping[str, "Tensor"]) -> None:
    """Give a checkpoint of adapters its whole model, so that it loads without their base.

    The library that writes safetensors wants all tensors at once, which would double the memory of a LoRA
    run. The format is the length of a JSON header, that header, and the numbers.
    """
    from concurrent.futures import ThreadPoolExecutor

    manifest, digest = read_manifest(folder), hashlib.sha256()
    shapes = {name: weight.shape for name, weight in entries(base).items()}
    offsets = itertools.pairwise(itertools.accumulate((4 * math.prod(s) for s in shapes.values()), initial=0))
    described = {
        name: {"dtype": "F32", "shape": shape, "data_offsets": span}
        for (name, shape), span in zip(shapes.items(), offsets, strict=True)
    }
    header = json.dumps(described).encode()
    header += b" " * (-(8 + len(header)) % 64)  # so that the tensors are aligned when they are mapped
    pieces = (part for _, weight in adapters.merged(base) for part in weight.flatten().split(2**20))
    numbers = (piece.float().numpy().data for piece in pieces)
    with atomically(folder / WEIGHTS) as partial, partial.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        hashed = hasher.submit(digest.update, b"")
        for data in itertools.chain([len(header).to_bytes(8, "little"), header], numbers):
            hashed.result()  # so that only one piece waits in memory
            hashed = hasher.submit(digest.update, data)
            file.write(data)
    manifest.sha256[WEIGHTS] = digest.hexdigest()
    write_text(folder / MANIFEST, dump_versioned(manifest))


def load_trainer_state(folder: Path, *, mapped: bool = MAY_MAP) -> dict[str, "Tensor"]:
    manifest = read_manifest(folder)
    state = dict(_verified_tensors(folder / TRAINER_STATE, manifest, mapped))
    step = (manifest.progress or {}).get("step")
    return migrations.upgrade_trainer_state(state, manifest.format_version, step)


def read_manifest(folder: Path) -> Manifest:
    with _with_recovery_advice(folder):
        return read_versioned(folder / MANIFEST, Manifest, FORMAT_VERSION)


def save_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    import safetensors.torch

    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private, whatever the umask
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(plain, path, metadata)
    except safetensors.SafetensorError as error:  # it gives a failed write only as text
        number = re.search(r"\(os error (\d+)\)", str(error))
        raise OSError(os.strerror(int(number[1])) if number and os.name == "posix" else str(error)) from error
    path.chmod(mode)


def _verified_tensors(path: Path, manifest: Manifest, mapped: bool) -> Weights:
    with _with_recovery_advice(path.parent):
        return load_tensors(_verified(path, manifest), mapped=mapped)


def _verified(path: Path, manifest: Manifest) -> Path:
    with reading(path):
        if checksum(path) != manifest.sha256.get(path.name):
            raise Damaged(f"{path} is truncated or altered: its checksum is not the one in {MANIFEST}.")
    return path


@contextmanager
def _with_recovery_advice(folder: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        if not folder.exists():
            raise InputError(
                f"{folder} is gone. A run that is training prunes its checkpoints, so name the run itself."
            ) from error
        raise Damaged(f"{error} {recovery_advice(folder)}") from error
