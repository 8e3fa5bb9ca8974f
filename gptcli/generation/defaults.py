"""The sampling settings that a checkpoint stores. They override the defaults, and yield to the user's."""

from typing import Any, TypeVar

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes

OptionsT = TypeVar("OptionsT", bound=SamplingConfig)

_SAMPLER_KEYS = ("temperature", "top_k", "top_p", "min_p")
# Other keys could name a file or another model, which a downloaded model must not choose.
_ALLOWED_KEYS = ("chat", "system", *_SAMPLER_KEYS, "repetition_penalty", "stop")


class ModelDefaults:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings: dict[str, Any] = {}
        self._announced: set[str] = set()
        for name, value in checkpoint.generate.items():
            try:
                checked = _checked(name, value, checkpoint)
            except InputError as error:
                notes.warning(f"{checkpoint.source} has a setting that is skipped. {error}")
            else:
                if checked != SamplingConfig.model_fields[name].default:
                    self._settings[name] = checked

    def under(self, options: OptionsT) -> OptionsT:
        """The options, with the model's value for each key that they leave unset."""
        own = {name: value for name, value in self._settings.items() if name not in options.model_fields_set}
        if options.beams > 1:  # a search draws nothing
            own = {name: value for name, value in own.items() if name not in _SAMPLER_KEYS}
        if not own.get("chat", options.chat):
            own.pop("system", None)
        if (
            own
            and (listed := ", ".join(_described(*setting) for setting in own.items())) not in self._announced
        ):
            self._announced.add(listed)
            notes.info(f"Using the model's own settings: {listed}.")
        return options.model_copy(update=own)


def _checked(name: str, value: Any, checkpoint: Checkpoint) -> Any:
    if name not in _ALLOWED_KEYS:
        raise InputError(f"A model may set only {', '.join(_ALLOWED_KEYS)}, not {name!r:.80}.")
    if name in ("chat", "system") and value and checkpoint.chat_template is None:
        raise InputError(f"{name} needs a chat template, and it has none.")
    return getattr(load_section(SamplingConfig, "generate", {name: value}), name)


def _described(name: str, value: Any) -> str:
    if name == "chat":
        return "chat (--no-chat gives raw text)"
    return "its system message" if name == "system" else f"{name} {value}"
