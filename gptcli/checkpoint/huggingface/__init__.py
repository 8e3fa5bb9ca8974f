"""Loading a model in the layout of the transformers library, without that library."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface import classifier, files, tensors
from gptcli.checkpoint.huggingface.config import (
    DOCUMENTS,
    architecture_from_config,
    note_unknown_options,
    text_config,
)
from gptcli.checkpoint.huggingface.generation import with_generation_config
from gptcli.checkpoint.huggingface.vocabulary import read_chat_template, read_tokenizer
from gptcli.checkpoint.weights import Weights, as_float32, entries, load_tensors
from gptcli.model.architecture import Architecture
from gptcli.storage.checksums import checksum_later


def load_huggingface(name_or_folder: str | Path) -> Checkpoint:
    """Load a local folder, given a `Path`, or a model from the Hub, given a `str`."""
    source = str(name_or_folder)
    folder = name_or_folder if isinstance(name_or_folder, Path) else files.hub_model_folder(source)
    files.needed_files(files.file_names(folder), source)
    config = text_config(files.read_json(folder / files.CONFIG))
    arch = architecture_from_config(config, source)
    note_unknown_options(config, source)
    tokenizer = read_tokenizer(folder, config, source)

    stored: dict[str, np.ndarray] = {}
    checksums = []
    for shard in files.shard_names(folder):
        stored |= tensors.with_full_names(entries(load_tensors(folder / shard)), arch)
        checksums.append(checksum_later(folder / shard))
    tensors.drop_unused_parts(stored, arch, source)
    head = stored.pop(tensors.full_name(classifier.HEAD, arch), None)
    # A classifier has no head for the next token, so its embedding stands in for one.
    arch = _settle_head(stored, arch if head is None else replace(arch, tied_head=True))
    weights = tensors.from_transformers(stored, arch, source)
    scale = tensors.fold_scalars(weights, config, arch)
    weights.origin = lambda: f"{[checksum() for checksum in checksums]} {arch} {scale}"
    template, template_file = read_chat_template(folder)
    checkpoint = Checkpoint(
        source,
        arch,
        weights,
        tokenizer,
        template,
        documents="line" if config.get(DOCUMENTS) == "line" else "file",
        imported=True,
        chat_template_file=template_file,
    )
    if head is not None:
        checkpoint.classes = classifier.read_classes(config, len(np.atleast_1d(head)), arch, source)
        checkpoint.classifier = Weights({"weight": head})
    checkpoint.check()
    return with_generation_config(checkpoint, folder, source)


def _settle_head(stored: dict[str, np.ndarray], arch: Architecture) -> Architecture:
    """Decide whether the head is tied. It may be stored under either name or both, but must not differ."""
    if not arch.tied_head or tensors.HEAD not in stored:
        return arch
    both = [stored.setdefault(tensors.embedding_name(arch), stored[tensors.HEAD]), stored[tensors.HEAD]]
    if not np.array_equal(*(both if both[0].dtype == both[1].dtype else map(as_float32, both))):
        return replace(arch, tied_head=False)
    del stored[tensors.HEAD]
    return arch
