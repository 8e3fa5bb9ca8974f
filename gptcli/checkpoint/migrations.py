"""Migrations: what earlier releases stored is brought up to date as it loads.

- A checkpoint of format version 2 has no `generate` or `answer_end`. Version 1 also lacks adapters,
  `imported`, and some switches of the architecture, whose defaults suit it.
- A run of format version 1, from gptcli 0.1, has no `place`, and its URLs have their secrets and no pins.
  It resumes under the data rules of its time, which are in `data/legacy.py`.
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gptcli.checkpoint.reading import read_json
from gptcli.config.urls import Url, concealed
from gptcli.errors import InputError, notes
from gptcli.storage.cache import entry_path
from gptcli.storage.checksums import checksum
from gptcli.storage.hashing import file_sha256

_VERSION_1_LORA_NAMES = {"reduce": "adapters.0.a", "expand": "adapters.0.b"}

Tensor = TypeVar("Tensor")


def missing_settings(folder: Path, version: int, tokenizer_kind: str, has_template: bool) -> dict[str, Any]:
    """The fields of a `Checkpoint` that its format version did not store."""
    settings: dict[str, Any] = {}
    if version < 2:
        settings["imported"] = tokenizer_kind == "huggingface"
    if version < 3 and has_template:
        settings["generate"] = _chat_settings(folder.resolve())
    return settings


def upgrade_trainer_state(state: dict[str, Tensor], version: int, step: object) -> dict[str, Tensor]:
    """Version 1 had other names for LoRA's matrices, and saved the optimizer even before the first step."""
    if version > 1:
        return state
    return {
        ".".join(_VERSION_1_LORA_NAMES.get(part, part) for part in name.split(".")): tensor
        for name, tensor in state.items()
        if step or not name.startswith(("optimizer.", "trained.", "average."))
    }


def without_secrets(requested: dict[str, Any]) -> dict[str, Any]:
    """A run's requested settings, with the secrets of their URLs hidden."""
    lists = (key for key in ("data.path", "data.val") if isinstance(requested.get(key), list))
    return requested | {key: [str(concealed(str(path))) for path in requested[key]] for key in lists}


def with_pin(url: Url) -> Url:
    """Pin a run's URL, if it has no pin, to the one copy that gptcli 0.1 kept in the cache."""
    if not url.pin:
        with suppress(OSError):
            url.pin = f"sha256={checksum(entry_path('downloads', url.address))}"
    return url


def guessed_places(stored: str, run: Path) -> Iterator[str]:
    """Where a file may have moved with a run that has no `place`, if that is PROJECT/[runs/]NAME."""
    parts = Path(stored).parts
    for start in range(1, len(parts)):
        yield from (str(project.joinpath(*parts[start:])) for project in run.parents[:-1][:2])


def _chat_settings(checkpoint: Path) -> dict[str, Any]:
    """`chat` and `system`, recovered from the validation examples of the checkpoint's run."""
    run = checkpoint.parent.parent
    validation = run / "validation.jsonl"
    if not (checkpoint.parent.name == "checkpoints" and validation.is_file()):
        return {}
    try:
        if read_json(run / "run.json").get("validation_sha256") not in (None, file_sha256(validation)):
            raise ValueError("the checksum differs")
        with validation.open(encoding="utf-8") as lines:
            examples = itertools.takewhile(lambda record: "text" not in record, map(json.loads, lines))
            prompts = (record.get("messages") or record.get("prompt") for record in examples)
            openings = [prompt[0] for prompt in prompts if prompt and isinstance(prompt, list)]
        systems = {first["content"] if first["role"] == "system" else None for first in openings}
    except (InputError, OSError, ValueError, LookupError, TypeError, AttributeError):  # the model is whole
        notes.warning(
            f"Cannot tell whether {run} was trained on chats, as {validation} is damaged. "
            "If it was, add --chat."
        )
        return {}
    if len(systems) == 1 and None not in systems:
        return {"chat": True, "system": systems.pop()}
    return {"chat": True} if systems else {}
