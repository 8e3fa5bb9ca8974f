"""Loading a model's tokenizer, chat template and architecture, without reading or fetching its weights."""

from pathlib import Path
from typing import NamedTuple

from gptcli.checkpoint.format import load_tokenizer, read_manifest
from gptcli.checkpoint.huggingface import files
from gptcli.checkpoint.huggingface.config import architecture_from_config, text_config
from gptcli.checkpoint.huggingface.peft import PeftAdapter
from gptcli.checkpoint.huggingface.vocabulary import read_chat_template, read_tokenizer
from gptcli.checkpoint.locating import (
    hugging_face_location,
    is_gguf,
    is_hub_id,
    is_own_format,
    load_base,
    load_model,
)
from gptcli.checkpoint.reading import read_json
from gptcli.checkpoint.runs import RunFolder
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.tokenizer.base import Tokenizer

_MOST_STACKED = 8  # adapters on adapters; more of them must name one another in a circle


class ModelWithoutWeights(NamedTuple):
    """The parts of a model that decide how it reads a text. Without `arch`, there is only a tokenizer."""

    tokenizer: Tokenizer
    chat_template: str | None
    arch: Architecture | None

    @property
    def context(self) -> int | None:
        return self.arch.context if self.arch else None


def load_without_weights(name: str, *, adapters_above: int = 0) -> ModelWithoutWeights:
    """Find a model by its name, as `load_model` does."""
    if is_own_format(name):
        folder = Path(name)
        if (run := RunFolder(folder)).exists():
            if not (steps := run.saved_steps()):
                raise InputError(run.why_no_checkpoint())
            folder = run.checkpoint(steps[-1])
        manifest = read_manifest(folder)
        return ModelWithoutWeights(
            load_tokenizer(folder, manifest), manifest.chat_template, manifest.architecture
        )
    if is_gguf(name):  # whose weights are read only when they are used
        model = load_model(name)
        return ModelWithoutWeights(model.tokenizer, model.chat_template, model.arch)
    location = hugging_face_location(name)
    folder = location if isinstance(location, Path) else files.hub_model_folder(location, with_weights=False)
    if (folder / files.CONFIG).is_file() or not (folder / files.ADAPTER_CONFIG).is_file():
        config = text_config(read_json(folder / files.CONFIG))
        arch = architecture_from_config(config, name)
        return ModelWithoutWeights(read_tokenizer(folder, config, name), read_chat_template(folder)[0], arch)
    adapter = PeftAdapter(folder, name)
    if not (base_name := adapter.base.name) or adapters_above > _MOST_STACKED:
        raise InputError(f"{name} is an adapter that names no base model. Name that model instead.")
    if adapter.base.sha256 and not is_hub_id(base_name):  # it may have moved, and only its weights can tell
        base_name = load_base(adapter.base, name).source
    base = load_without_weights(base_name, adapters_above=adapters_above + 1)
    assert base.arch is not None
    arch, template = adapter.architecture(base.arch), read_chat_template(folder)[0] or base.chat_template
    return ModelWithoutWeights(adapter.tokenizer(base.tokenizer, arch), template, arch)
