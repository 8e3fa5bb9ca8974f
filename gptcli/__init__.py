"""Train, sample, evaluate and export decoder-only transformers.

The names in `__all__` and in `gptcli.sampling` are public. Everything else is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gptcli.errors import GptcliError, InputError, RunError

if TYPE_CHECKING:
    from gptcli.api.classifying import Prediction
    from gptcli.api.model import Model, load
    from gptcli.api.rewarding import RewardedSample
    from gptcli.api.training import train
    from gptcli.evaluation.answers import AnswerScore
    from gptcli.evaluation.class_scores import ClassifierScore
    from gptcli.evaluation.comparison import Comparison
    from gptcli.evaluation.reward_scores import RewardScore
    from gptcli.evaluation.tasks import ChoiceScore, LastWordScore
    from gptcli.evaluation.text import TextScore
    from gptcli.generation.sequence import Sample
    from gptcli.training.logs.events import Evaluated, Interrupted, Sampled, Started, Stepped, Summary

__version__ = "0.2.0"
__all__ = [
    "AnswerScore",
    "ChoiceScore",
    "ClassifierScore",
    "Comparison",
    "Evaluated",
    "GptcliError",
    "InputError",
    "Interrupted",
    "LastWordScore",
    "Model",
    "Prediction",
    "RewardScore",
    "RewardedSample",
    "RunError",
    "Sample",
    "Sampled",
    "Started",
    "Stepped",
    "Summary",
    "TextScore",
    "load",
    "train",
]

# Names are imported on first use, so that `gptcli --help` does not wait for torch.
_HOMES = {
    "api.classifying": ("Prediction",),
    "api.model": ("Model", "load"),
    "api.rewarding": ("RewardedSample",),
    "api.training": ("train",),
    "evaluation.answers": ("AnswerScore",),
    "evaluation.class_scores": ("ClassifierScore",),
    "evaluation.comparison": ("Comparison",),
    "evaluation.reward_scores": ("RewardScore",),
    "evaluation.tasks": ("ChoiceScore", "LastWordScore"),
    "evaluation.text": ("TextScore",),
    "generation.sequence": ("Sample",),
    "training.logs.events": ("Evaluated", "Interrupted", "Sampled", "Started", "Stepped", "Summary"),
}


def __getattr__(name: str) -> Any:
    if name == "sampling":
        return importlib.import_module("gptcli.sampling")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gptcli.{home}"), name)
    raise AttributeError(f"module 'gptcli' has no attribute {name!r}")
