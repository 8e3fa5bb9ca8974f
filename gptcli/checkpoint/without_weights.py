"""A model's tokenizer, chat template and architecture, without reading or downloading its weights."""

from pathlib import Path
from typing import NamedTuple

from gptcli.checkpoint.adapters import Base
from gptcli.checkpoint.format import MANIFEST, VOCABULARY, read_manifest
from gptcli.checkpoint.huggingface import files
from gptcli.checkpoint.huggingface.config import architecture_from_config
from gptcli.checkpoint.huggingface.peft import PeftAdapter
from gptcli.checkpoint.huggingface.vocabulary import read_chat_template, read_tokenizer
from gptcli.checkpoint.limits import refusing_bad_tokenizer
from gptcli.checkpoint.locating import is_hub_id, load_base
from gptcli.checkpoint.reading import read_json
from gptcli.checkpoint.runs import RUNS, RunFolder
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.tokenizer import hub
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.storage import tokenizer_from_json

_MOST_STACKED = 8  # adapters on adapters; more of them must name one another in a circle


class TextSide(NamedTuple):
    """All of a model that decides how it sees a text."""

    tokenizer: Tokenizer
    chat_template: str | None
    context: int | None
    arch: Architecture | None = None


def load_text_side(name: str, *, adapters_above: int = 0) -> TextSide:
    """`name` is as for `load_model`."""
    folder = Path(name)
    if (run := RunFolder(folder)).exists():
        if not (steps := run.saved_steps()):
            raise InputError(run.why_no_checkpoint())
        folder = run.checkpoint(steps[-1])
    if (folder / MANIFEST).is_file():
        manifest = read_manifest(folder)
        stored = read_json(folder / VOCABULARY)
        with refusing_bad_tokenizer(f"{folder / VOCABULARY} does not describe a tokenizer"):
            tokenizer = tokenizer_from_json(stored)
        return TextSide(
            tokenizer, manifest.chat_template, manifest.architecture.context, manifest.architecture
        )
    if not folder.is_dir():
        if folder.exists() or folder.parts[0] == RUNS.name or Path(folder.parts[0]).is_dir():
            raise InputError(f"There is no folder {name}.")
        folder = _from_hub(name)
    if (folder / files.ADAPTER_CONFIG).is_file() and not (folder / files.CONFIG).is_file():
        adapter = PeftAdapter(folder, name)
        base = adapter.base
        if not base.name or adapters_above > _MOST_STACKED:
            raise InputError(f"{name} is an adapter that names no base model. Name that model instead.")
        if base.sha256 and not is_hub_id(base.name):  # it may have moved, and only its weights can tell
            base = Base(load_base(base, name).source)
        side = load_text_side(base.name, adapters_above=adapters_above + 1)
        assert side.arch is not None
        arch = adapter.architecture(side.arch)
        return side._replace(
            tokenizer=adapter.tokenizer(side.tokenizer, arch),
            chat_template=read_chat_template(folder)[0] or side.chat_template,
            arch=arch,
        )
    if not (folder / files.CONFIG).is_file():
        raise InputError(f"{name} is not a model: it has no run.json, {MANIFEST} or {files.CONFIG}.")
    config = files.read_json(folder / files.CONFIG)
    arch = architecture_from_config(config, name)
    return TextSide(read_tokenizer(folder, config, name), read_chat_template(folder)[0], arch.context, arch)


def _from_hub(model_id: str) -> Path:
    folder = hub.cached_folder(model_id)
    if folder is not None and (folder / files.CONFIG).is_file() and (folder / files.TOKENIZER).is_file():
        return folder
    if folder is not None and (folder / files.ADAPTER_WEIGHTS).is_file():
        return folder
    offered = hub.list_files(model_id)
    if files.ADAPTER_CONFIG in offered and not files.has_weights(offered):
        return files.hub_model_folder(model_id)  # which is small
    files.needed_files(offered, model_id)
    # The tokenizer comes last, so that having it means having the rest.
    tokenizer = (files.TOKENIZER,) if files.TOKENIZER in offered else files.OLD_TOKENIZER
    return hub.download(
        model_id, [name for name in (files.CONFIG, *files.OPTIONAL, *tokenizer) if name in offered]
    )
