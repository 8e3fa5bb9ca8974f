"""Converting between transformers' generation_config.json and a checkpoint's `generate` settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface import files
from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")  # transformers reads these only with `do_sample`
# Our keys, and their names in the file. transformers has no place for the last two, and ignores them.
_NAMES = {key: key for key in (*_SAMPLING, "repetition_penalty")} | {
    "stop": "stop_strings",
    "chat": "gptcli_chat",
    "system": "gptcli_system",
}
_ANSWER_END = "gptcli_answer_end"


def with_generation_config(model: Checkpoint, folder: Path, source: str) -> Checkpoint:
    """The model with the settings in `folder`. A file that has only token ids leaves it as it is."""
    stored = files.read_json(folder / files.GENERATION_CONFIG)
    settings = {}
    for key, name in _NAMES.items():
        if stored.get(name) is not None:
            try:
                settings[key] = getattr(load_section(SamplingConfig, "generate", {key: stored[name]}), key)
            except InputError as error:  # such as vLLM's top_k of -1, which means none
                notes.warning(f"{source}: in {files.GENERATION_CONFIG}, {error} It is left unset.")
    if stored.get("do_sample"):
        settings = {"temperature": 1.0} | settings
    elif stored.get("do_sample") is not None or settings.keys() & _SAMPLING:
        settings = {"temperature": 0.0} | {key: settings[key] for key in settings if key not in _SAMPLING}
    if type(end := stored.get(_ANSWER_END)) is int and end in model.tokenizer.stop_ids:
        model = replace(model, answer_end=end)
    return replace(model, generate=settings or model.generate)


def generation_config(model: Checkpoint) -> dict[str, Any]:
    """The contents of generation_config.json, without its token ids."""
    stored = {name: model.generate[key] for key, name in _NAMES.items() if key in model.generate}
    if stored.get("temperature") == 0:  # transformers refuses that, and warns of the filters beside it
        stored = {name: stored[name] for name in stored if name not in _SAMPLING} | {"do_sample": False}
    elif stored.keys() & _SAMPLING:
        stored["do_sample"] = True
    return stored if model.answer_end is None else stored | {_ANSWER_END: model.answer_end}
