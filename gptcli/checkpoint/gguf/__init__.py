"""Loading a model from a GGUF file, the format of llama.cpp and Ollama."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.gguf import vocabulary
from gptcli.checkpoint.gguf.architecture import read_architecture
from gptcli.checkpoint.gguf.header import Header, StoredTensor, read_header
from gptcli.checkpoint.gguf.tensors import MappedFile, read_weights
from gptcli.checkpoint.huggingface.vocabulary import joined_templates
from gptcli.checkpoint.limits import refusing_bad_tokenizer
from gptcli.checkpoint.reading import reading
from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes
from gptcli.storage.checksums import checksum_later, remembered_for_file
from gptcli.tokenizer.quick import cached_tokenizer

CHAT_TEMPLATE = "tokenizer.chat_template"
# Our keys for sampling, and the file's.
SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
OWN_SETTINGS = {key: f"gptcli.{key}" for key in ("chat", "system", "stop")}  # which llama.cpp ignores
DOCUMENTS, ANSWER_END = "gptcli.documents", "gptcli.answer_end"

_READER_VERSION = "1"  # raise it when the same file would give another summary, or other weights


def load_gguf(path: Path, source: str, stop_texts: tuple[str, ...] = ()) -> Checkpoint:
    """Load a file. Of `stop_texts`, those that are control tokens become stop tokens too.

    The weights are floats, decoded when they are read. To run them, quantization/repacking.py packs them.
    """
    with reading(path):
        checksum = checksum_later(path)
        stored = remembered_for_file("gguf", path, lambda: _summarise(path, source), _READER_VERSION)
    first_line, _, definition = stored.decode().partition("\n")
    metadata, listed, roles, stop_ids, controls = json.loads(first_line)
    tensors = {name: StoredTensor(kind, tuple(shape), *span) for name, (kind, shape, *span) in listed.items()}
    file = MappedFile(path, source)
    arch, factors = read_architecture(Header(metadata, tensors), file, source)
    weights = read_weights(file, tensors, arch, source)
    for ending, factor in factors.items():
        weights.data |= {name: w * factor for name, w in weights.data.items() if f"/{name}".endswith(ending)}
    weights.origin = lambda: f"{checksum()} {arch} {_READER_VERSION}"
    stop_ids += [controls[text] for text in stop_texts if text in controls]
    with refusing_bad_tokenizer(f"{source}: cannot use its tokenizer"):
        tokenizer = cached_tokenizer(definition, roles, stop_ids)
    templates = [metadata.get(key) for key in (f"{CHAT_TEMPLATE}.tool_use", CHAT_TEMPLATE)]
    end = metadata.get(ANSWER_END)
    checkpoint = Checkpoint(
        source,
        arch,
        weights,
        tokenizer,
        joined_templates([text for text in templates if isinstance(text, str) and text]),
        documents="line" if metadata.get(DOCUMENTS) == "line" else "file",
        imported=True,
        generate=checked_settings(metadata, SAMPLING | OWN_SETTINGS, source),
        answer_end=end if type(end) is int and end in tokenizer.stop_ids else None,
    )
    checkpoint.check()
    return checkpoint


def checked_settings(stored: Mapping[str, Any], names: dict[str, str], source: str) -> dict[str, Any]:
    """The settings for generating that are stored under these names, by our keys."""
    settings = {}
    for key, name in names.items():
        if (value := stored.get(name)) is not None:
            value = float(f"{value:.6g}") if type(value) is float else value  # 0.7, and not float32's nearest
            try:
                settings[key] = getattr(load_section(SamplingConfig, "generate", {key: value}), key)
            except InputError as error:
                notes.warning(f"{source}: in its {name}, {error} It is left unset.")
    return settings


def _summarise(path: Path, source: str) -> bytes:
    """The header in a form that loads in milliseconds: a line of JSON, and then a tokenizer.json."""
    header = read_header(path)
    arch, _ = read_architecture(header, MappedFile(path, source), source)
    with refusing_bad_tokenizer(f"{source}: cannot use its tokenizer"):
        definition = vocabulary.definition(header.metadata, arch.vocab_size)
        roles, stop_ids = vocabulary.named_tokens(header.metadata), vocabulary.stop_tokens(header.metadata)
    controls = {token["content"]: token["id"] for token in definition["added_tokens"] if token["special"]}
    metadata = {key: value for key, value in header.metadata.items() if key not in vocabulary.LISTS}
    summary = json.dumps([metadata, header.tensors, roles, stop_ids, controls])
    return f"{summary}\n{json.dumps(definition, ensure_ascii=False)}".encode()
