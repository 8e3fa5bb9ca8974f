"""Settings that older checkpoints did not store, recovered from the run that they are part of."""

import itertools
import json
from pathlib import Path
from typing import Any

from gptcli.checkpoint.runs import RunFolder
from gptcli.errors import InputError, notes


def chat_settings(checkpoint: Path) -> dict[str, Any]:
    """`chat` and `system` for format versions 1 and 2, from the run's validation examples."""
    run = RunFolder(checkpoint.resolve().parent.parent)
    if not (run.exists() and run.validation.is_file()):
        return {}
    try:
        with run.verified_validation().open(encoding="utf-8") as lines:
            examples = itertools.takewhile(lambda record: "text" not in record, map(json.loads, lines))
            prompts = (record.get("messages") or record.get("prompt") for record in examples)
            openings = [prompt[0] for prompt in prompts if prompt and isinstance(prompt, list)]
        systems = {first["content"] if first["role"] == "system" else None for first in openings}
    except (InputError, ValueError, LookupError, TypeError, AttributeError):  # the model itself is whole
        notes.warning(
            f"Cannot tell whether {run.path} was trained on chats, as {run.validation} is damaged. "
            "If it was, add --chat."
        )
        return {}
    if len(systems) == 1 and None not in systems:
        return {"chat": True, "system": systems.pop()}
    return {"chat": True} if systems else {}
