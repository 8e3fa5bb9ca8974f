"""Loading a model by its name: a run, a checkpoint folder, a Hugging Face folder or id, or a GGUF model."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gptcli.checkpoint.adapters import Base, has_merged
from gptcli.checkpoint.contents import Checkpoint, weights_for
from gptcli.checkpoint.format import MANIFEST, load_checkpoint, read_manifest
from gptcli.checkpoint.moving import likely_places
from gptcli.checkpoint.reading import PICKLE_SUFFIXES, Damaged
from gptcli.checkpoint.runs import RUNS, RunFolder, newest_run
from gptcli.errors import InputError, notes
from gptcli.model import edits

if TYPE_CHECKING:
    from gptcli.checkpoint.huggingface.peft import PeftAdapter

OLLAMA = "ollama:"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def load_model(name: str, adapter: str | None = None) -> Checkpoint:
    """Load a model. A run gives its best checkpoint.

    Adapters come merged into their base. That is the model that they name, or `name` if given as `adapter`.
    """
    if adapter is None or adapter == name:
        checkpoint = _load(name)
    else:
        checkpoint = _load(adapter, onto=name)
        checkpoint.source = f"{name} with {adapter}"
    if checkpoint.edits and (difference := edits.differs_from(checkpoint.edits)):
        notes.warning(
            f"{checkpoint.source} {difference}. Its results may be wrong until you restore that code."
        )
    return checkpoint


def load_base(base: Base, source: str, *, dependents: tuple[str, ...] = ()) -> Checkpoint:
    """The model that the adapters in `source` were trained on, which must be as it was then.

    If it has moved, the result's `source` says where it was found.
    """
    dependents = (*dependents, source)
    try:
        model = _load(base.name, dependents=dependents, wanted=base)
    except InputError as error:
        if found := _find_moved(base, source, dependents):
            return found
        raise InputError(
            f"{source} needs its base model, {base.name}. {error} If the base has moved, name it: "
            "with -m BASE --adapter ADAPTER, or to resume a run with --from BASE."
        ) from error
    if base.differs_from(model.weights):
        model = _find_moved(base, source, dependents) or model
        _check_unchanged(base, model, source)
    return model


def check_exists(name: str) -> None:
    """Refuse a name that is no model's, as far as that shows without loading it or asking the Hub."""
    if name.startswith(OLLAMA):
        from gptcli.checkpoint.ollama import find_blobs

        find_blobs(name.removeprefix(OLLAMA), name)
    elif not is_own_format(name) and not (is_gguf(name) and Path(name).exists()):
        hugging_face_location(name)


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)  # noqa: PTH110 (which never raises)


def is_own_format(name: str) -> bool:
    """Whether the name is that of a run or a checkpoint folder."""
    # Unlike Path.is_file, this never raises.
    return RunFolder(Path(name)).exists() or os.path.isfile(Path(name, MANIFEST))  # noqa: PTH113


def is_gguf(name: str) -> bool:
    """Whether the name is that of a GGUF file, or of a model in Ollama's store."""
    if name.startswith(OLLAMA) or (name.lower().endswith(".gguf") and not os.path.isdir(name)):  # noqa: PTH112
        return True
    with suppress(OSError, ValueError):
        if Path(name).is_file():  # Ollama's files and the Hub's have a hash as their name
            with Path(name).open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def lasting_name(name: str) -> str:
    """A model's absolute path, or its Hub id, either of which is valid from any working directory."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110 (keeps links)


def name_or_newest(name: str | None) -> str:
    if name is None:
        name = str(newest_run().path)
        notes.info(f"Using {name}, the newest run.")
    return name


def run_of(name: str) -> RunFolder | None:
    """The run that a model is, or is a checkpoint of."""
    path = Path(name)
    if not (path / MANIFEST).is_file():
        return run if (run := RunFolder(path)).exists() else None
    run = RunFolder(path.resolve().parent.parent)
    try:
        run.read_record()
    except Damaged:  # or missing: the checkpoint stands alone
        return None
    return run


def best_step(run: RunFolder, last: int) -> int:
    """A run's best step, or else its last. The last checkpoint records it, so it cannot go stale."""
    best = (read_manifest(run.checkpoint(last)).progress or {}).get("best_step")
    return best if type(best) is int else last


def _find_moved(base: Base, source: str, dependents: tuple[str, ...]) -> Checkpoint | None:
    if base.sha256 is None or is_hub_id(base.name):
        return None
    for place in likely_places(base.name, base.sha256, source):
        with suppress(InputError):
            model = _load(place, dependents=dependents, wanted=base)
            if not base.differs_from(model.weights):
                return model
    return None


def _load(
    name: str, onto: str | None = None, dependents: tuple[str, ...] = (), wanted: Base | None = None
) -> Checkpoint:
    """Load a model of any format. `onto` names a base in place of the adapters' own.

    `dependents` are the adapters that led here, and `wanted` is the base that the last of them needs.
    """
    if lasting_name(name) in map(lasting_name, dependents):
        raise Damaged(f"{name} now holds adapters that depend on it.")
    if is_own_format(name):
        model = _load_own_format(name, onto, dependents)
    elif is_gguf(name):
        model = _load_gguf(name)
    else:
        model = _load_hugging_face(name, onto, dependents, wanted)
    if (adapters := model.adapters) is not None:
        model.adapters = replace(adapters, base=replace(adapters.base, name=lasting_name(adapters.base.name)))
    elif onto is not None:
        raise InputError(f"--adapter takes a PEFT adapter or a LoRA run, and {name} holds no adapters.")
    model.source = name
    return model


def _load_own_format(name: str, onto: str | None, dependents: tuple[str, ...]) -> Checkpoint:
    run = RunFolder(Path(name))
    own = _load_best(run) if run.exists() else load_checkpoint(run.path)
    if own.adapters is None or (own.weights and onto is None):
        return own
    base = load_base(own.adapters.base, name, dependents=dependents) if onto is None else _load(onto)
    adapters = replace(own.adapters, base=replace(own.adapters.base, name=base.source))
    if onto is not None:
        _check_unchanged(adapters.base, base, name)
    weights = weights_for(own.arch, base.with_adapters(adapters, name).weights)
    return replace(own, weights=weights, adapters=adapters)


def _load_gguf(name: str) -> Checkpoint:
    from gptcli.checkpoint.gguf import load_gguf

    if name.startswith(OLLAMA):
        from gptcli.checkpoint.ollama import load_ollama

        return load_ollama(name.removeprefix(OLLAMA), name)
    return load_gguf(Path(name), name)


def _load_hugging_face(
    name: str, onto: str | None, dependents: tuple[str, ...], wanted: Base | None
) -> Checkpoint:
    from gptcli.checkpoint.huggingface import files, load_huggingface
    from gptcli.checkpoint.huggingface.peft import PeftAdapter

    location = hugging_face_location(name)
    folder = location if isinstance(location, Path) else files.hub_model_folder(location)
    if files.ADAPTER_CONFIG not in (present := files.file_names(folder)):
        return load_huggingface(location)
    adapter = PeftAdapter(folder, name)
    if onto is not None:
        base = _load(onto)
        if adapter.base.differs_from(base.weights):  # such as the same model in another float type
            notes.warning(f"{onto} has other weights than the model that {name} was trained on.")
            adapter.base = Base(onto)
        return adapter.merged_into(base)
    if files.has_weights(present):
        return _load_with_bundled_model(adapter, load_huggingface(location), dependents, wanted)
    if not adapter.base.name:
        raise InputError(f"{name} does not name its base model. Name it: -m BASE --adapter {name}")
    if not (adapter.base.sha256 or (wanted and wanted.sha256)):  # otherwise the hash checks the base
        adapter.check_revision()
    return adapter.merged_into(load_base(adapter.base, name, dependents=dependents))


def _load_with_bundled_model(
    adapter: "PeftAdapter", bundled: Checkpoint, dependents: tuple[str, ...], wanted: Base | None
) -> Checkpoint:
    """Load an adapter whose folder also holds a model: its base, or one that has it merged in already."""
    on_top = adapter.merged_into(bundled, adapter.base.name)
    for expected, model in ((wanted, on_top), (adapter.base, bundled)):
        if expected and expected.sha256 and not expected.differs_from(model.weights):
            return on_top
    if adapter.base.name:
        with suppress(InputError):
            base = load_base(adapter.base, adapter.source, dependents=dependents)
            merged = adapter.merged_into(base)
            if (is_merged := has_merged(bundled.weights, base.weights, merged.weights)) is not None:
                return replace(bundled, adapters=merged.adapters) if is_merged else on_top
    raise InputError(
        f"{adapter.source} holds a model and an adapter, and there is no base to show whether the adapter is "
        "merged in already. Move the adapter_* files to a folder of their own. If it is, then name the model "
        "alone, and if not, add --adapter FOLDER."
    )


def _check_unchanged(base: Base, model: Checkpoint, source: str) -> None:
    if base.differs_from(model.weights):
        raise InputError(
            f"{base.name} has changed since {source} began to adapt it, or is another model: "
            "its weights have another hash. The adapters need the model as it was."
        )


def _load_best(run: RunFolder) -> Checkpoint:
    run.read_record()  # a newer layout is refused, not misread
    while steps := run.saved_steps():
        try:
            best = best_step(run, steps[-1])
            if best in steps:
                return load_checkpoint(run.checkpoint(best))
            if run.saved_steps() == steps:
                notes.warning(
                    f"{run.path} has lost its best checkpoint, of step {best}. Using step {steps[-1]}."
                )
                return load_checkpoint(run.checkpoint(steps[-1]))
        except (InputError, OSError, RuntimeError):
            if run.saved_steps() == steps:  # otherwise a trainer pruned it while we were reading
                raise
    raise InputError(run.why_no_checkpoint())


def hugging_face_location(name: str) -> str | Path:
    """The folder or the Hub id of a model that is not in our own format. Any other name is refused."""
    path = Path(name)
    if path.is_dir():
        if RunFolder(path).was_begun():
            raise InputError(f"{name} has no model: its run is only starting, or was stopped at its start.")
        if not any(os.path.lexists(path / file) for file in ("config.json", "adapter_config.json")):
            advice = "".join(f" Did you mean {file}?" for file in sorted(path.glob("*.gguf"))[:1])
            raise InputError(f"{name} is not a model: it has no run.json, {MANIFEST} or config.json.{advice}")
        return path
    if path.exists():
        kind = "a pickle, which gptcli never opens" if path.suffix in PICKLE_SUFFIXES else "a file"
        raise InputError(f"{name} is {kind}. A model is a folder (a run, or in safetensors) or a GGUF file.")
    if is_gguf(name):
        raise InputError(f"{name} is missing.")
    if RunFolder(RUNS / name).exists():
        raise InputError(f"There is no folder {name}. Did you mean {RUNS / name}?")
    if not _HUB_ID.fullmatch(name) or path.parts[0] == RUNS.name or Path(path.parts[0]).is_dir():
        raise InputError(f"There is no folder {name}.")
    return name
