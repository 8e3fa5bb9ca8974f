"""The files that make up a Hugging Face model or adapter, and downloading them from the Hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gptcli.checkpoint import reading
from gptcli.checkpoint.huggingface.config import architecture_from_config
from gptcli.errors import InputError, notes
from gptcli.storage import hub

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OLD_TOKENIZER = ("vocab.json", "merges.txt")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# TOOL_TEMPLATE is never the last of a download, whose folder is taken for the model's.
OPTIONAL = (TOOL_TEMPLATE, GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE)

_SHARD_NAME = re.compile(r"[^/\\:\0\ud800-\udfff]+\.safetensors")


def hub_model_folder(model_id: str, *, with_weights: bool = True) -> Path:
    """The folder of a Hub model, adapter or both. A complete cached one is used without the network."""
    folder = hub.cached_folder(model_id)
    if folder is not None and _is_complete(folder, with_weights):
        return folder
    offered = hub.list_files(model_id)
    if ADAPTER_CONFIG not in offered or (has_weights(offered) and not with_weights):
        return _download_model(model_id, offered, with_weights)
    require(offered, [ADAPTER_WEIGHTS], model_id)
    hub.download(model_id, [ADAPTER_CONFIG, *(name for name in (*OPTIONAL, TOKENIZER) if name in offered)])
    if has_weights(offered):
        _download_model(model_id, offered, with_weights)
    return hub.download(model_id, [ADAPTER_WEIGHTS])


def _download_model(model_id: str, offered: list[str], with_weights: bool) -> Path:
    config, *tokenizer, weights = needed_files(offered, model_id)
    folder = hub.download(model_id, [config])
    architecture_from_config(read_json(folder / config), model_id)  # refuse before the large files
    # The tokenizer and then the weights come last, so that having either means having all before it.
    folder = hub.download(model_id, [name for name in OPTIONAL if name in offered] + tokenizer)
    if not with_weights:
        return folder
    notes.info(f"Downloading {model_id} from the Hugging Face Hub.")
    folder = hub.download(model_id, [weights])
    return hub.download(model_id, shard_names(folder)) if weights == WEIGHTS_INDEX else folder


def needed_files(offered: Collection[str], source: str) -> list[str]:
    """The offered files that hold the config, the tokenizer and the weights."""
    is_sharded = WEIGHTS_INDEX in offered or any(re.match(r"model-.*\.safetensors", name) for name in offered)
    weights = WEIGHTS_INDEX if is_sharded and WEIGHTS not in offered else WEIGHTS
    is_old = TOKENIZER not in offered and all(name in offered for name in OLD_TOKENIZER)
    tokenizer = OLD_TOKENIZER if is_old else [TOKENIZER]
    require(offered, [CONFIG, weights, *tokenizer], source)
    return [CONFIG, *tokenizer, weights]


def require(offered: Collection[str], names: list[str], source: str) -> None:
    """Refuse a model or an adapter that lacks one of these files."""
    if missing := next((name for name in names if name not in offered), None):
        pickles = [name for name in offered if name.endswith(reading.PICKLE_SUFFIXES)]
        if pickles and missing.endswith(".safetensors"):
            raise InputError(
                f"{source} has no {missing}, and {min(pickles)} is a pickle, which can run code when it is "
                "opened. If you trust it, convert it to safetensors first."
            )
        if gguf := [name for name in offered if name.lower().endswith(".gguf")]:
            raise InputError(
                f"{source} has no {missing}, but it has {min(gguf)}. "
                "To use a GGUF file, download it if it is on the Hub, and give its own path."
            )
        raise InputError(f"{source} has no {missing}, which `save_pretrained` writes.")


def has_weights(offered: Collection[str]) -> bool:
    return WEIGHTS in offered or WEIGHTS_INDEX in offered


def file_names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def shard_names(folder: Path) -> list[str]:
    if os.path.lexists(folder / WEIGHTS):
        return [WEIGHTS]
    index = folder / WEIGHTS_INDEX
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict):
        raise InputError(f"{index} is damaged: it has no weight_map.")
    for name in places.values():
        if not (isinstance(name, str) and _SHARD_NAME.fullmatch(name)):
            raise InputError(f"{index} names {name!r:.80}, which is not a safetensors file beside it.")
    return sorted(set(places.values()))


def read_json(path: Path) -> dict[str, Any]:
    """The settings in a JSON file, or none if the file is missing. A broken link is refused."""
    return reading.read_json(path) if os.path.lexists(path) else {}


def _is_complete(folder: Path, with_weights: bool) -> bool:
    try:
        present = [name for name in file_names(folder) if (folder / name).is_file()]
        if not with_weights and CONFIG in present and TOKENIZER in present:
            return True
        if ADAPTER_CONFIG in present:
            return ADAPTER_WEIGHTS in present
        needed_files(present, str(folder))
        return all(name in present for name in shard_names(folder))
    except InputError:
        return False
