"""A classifier's labels in transformers' config.json, for its `...ForSequenceClassification` models."""

import dataclasses
import json
from typing import Any

import pydantic

from gptcli.data.classes import Classes
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture

HEAD = "score.weight"
_CLASSES = "gptcli_classes"  # our own key, for what transformers has no place for
_SINGLE_LABEL = "single_label_classification"


def classifier_config(classes: Classes, model_class: str) -> dict[str, Any]:
    """The keys that turn the config of a language model of this class into a classifier's."""
    names = [label if isinstance(label, str) else json.dumps(label) for label in classes.labels]
    family = model_class.removesuffix("LMHeadModel").removesuffix("ForCausalLM")
    family += "Text" * (family in ("Gemma3", "Qwen3_5"))
    return {
        "architectures": [f"{family}ForSequenceClassification"],
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": _SINGLE_LABEL,
        _CLASSES: dataclasses.asdict(classes),
    }


def read_classes(config: dict[str, Any], count: int, arch: Architecture, source: str) -> Classes:
    """The classes of a head with `count` rows."""
    if count < 2 or config.get("problem_type") not in (None, _SINGLE_LABEL):
        raise InputError(f"{source} gives a number or several labels for a text, which is not implemented.")
    try:
        if _CLASSES in config:
            return pydantic.TypeAdapter(Classes).validate_python(config[_CLASSES])
        names = pydantic.TypeAdapter(dict[int, str]).validate_python(config.get("id2label", {}))
    except pydantic.ValidationError as error:
        raise InputError(f"{source}: the labels in config.json are damaged.") from error
    labels = tuple(names.get(index, f"LABEL_{index}") for index in range(count))
    return Classes(labels, "label", "{text}", arch.context)
