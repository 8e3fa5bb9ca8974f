"""A run's starting point: random weights, its own last checkpoint, `--from`, or layers of its teacher."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from gptcli.checkpoint.adapters import Base, loaded_sha256
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import load_checkpoint, read_manifest
from gptcli.checkpoint.locating import lasting_name, load_base, load_model, run_of
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.schema import Config
from gptcli.data.corpus import Corpus, find_corpus, read_corpus
from gptcli.errors import InputError, notes
from gptcli.model import edits
from gptcli.shell import quoted
from gptcli.training.planning.request import Request, read_resumed_corpus
from gptcli.training.planning.sizing import ARCHITECTURE_KEYS
from gptcli.training.progress import Progress


@dataclass
class Start:
    checkpoint: Checkpoint | None = None  # None: random weights
    teacher: Checkpoint | None = None
    progress: Progress = field(default_factory=Progress)
    resumes: Path | None = None  # the folder of `checkpoint`, if that is the run's own
    is_legacy: bool = False  # the run to resume began under 0.1.0, whose run.json has format version 1
    # In a LoRA run `checkpoint` has the weights of this base, also on a resume, until the model is built.
    base: Base | None = None
    base_weights: Mapping[str, Tensor] = field(default_factory=dict)  # after that, if the run needs them
    kept_base: Mapping[str, Tensor] = field(default_factory=dict)  # if it may be gone by the time to merge
    # Format version 1 has no hash of the base. Its merged weights show whether that has changed.
    merged: Mapping[str, Tensor] = field(default_factory=dict)


def load_start(config: Config, resumes: Path | None = None) -> Start:
    """Load the models that a run begins with. `resumes` is its own last checkpoint, if it has one."""
    teacher = None if config.train.teacher is None else load_model(config.train.teacher)
    if teacher is not None:
        teacher.check()
    if resumes is not None:
        own = load_checkpoint(resumes)
        if difference := edits.differs_from(own.edits):
            notes.warning(f"{resumes.parent.parent} {difference}. The run goes on with this code.")
        start = Start(own, teacher, _progress_of(resumes), resumes)
        if config.train.lora and config.train.start_from and start.progress.stop_reason is None:
            return _resumed_from_base(start, config.train.start_from)
        return start
    if teacher is not None and config.train.teacher_layers:
        return Start(with_only_layers(teacher, config.train.teacher_layers), teacher)
    if (name := config.train.start_from) is None:
        return Start(None, teacher)
    checkpoint = load_model(name)
    if checkpoint.quantization:
        raise InputError(f"{name} is quantised, and cannot be trained. Name the model that it came from.")
    checkpoint.check()
    if not config.train.lora:
        return Start(checkpoint, teacher)
    run = run_of(name)
    may_be_pruned = run is not None and run.read_record().summary is None
    kept = checkpoint.weights if may_be_pruned else {}
    return Start(checkpoint, teacher, base=_as_base(name, checkpoint), kept_base=kept)


def _resumed_from_base(start: Start, name: str) -> Start:
    """The start of a resumed LoRA run: its base's weights. Its adapters are in its trainer state."""
    own, base = start.checkpoint, Base(lasting_name(name))
    assert own is not None and start.resumes is not None
    if own.adapters is not None:
        base = dataclasses.replace(own.adapters.base, name=base.name)
    model = load_base(base, str(start.resumes.parent.parent))
    if own.adapters is None and model.arch != own.arch:
        raise InputError(f"{name} has changed since this run began to adapt it.")
    return dataclasses.replace(
        start,
        checkpoint=dataclasses.replace(own, weights=model.weights),
        base=base if own.adapters else _as_base(name, model),
        merged={} if own.adapters else own.weights,
    )


def _as_base(name: str, model: Checkpoint) -> Base:
    return Base(lasting_name(name), loaded_sha256(model.weights), model.adapters is not None)


def load_start_and_corpus(request: Request) -> tuple[Config, Start, Corpus]:
    """Load a run that resumes, or has `--from` or a teacher. It takes their data unless it names its own."""
    config = request.config
    if request.folder is not None and request.resumes is not None:
        corpus = read_resumed_corpus(request)
        start = load_start(config, _last_checkpoint(request.folder))
        return config, dataclasses.replace(start, is_legacy=request.resumes.format_version == 1), corpus

    start = load_start(config)
    if start.checkpoint is not None:
        _refuse_shape_changes(config, start.checkpoint, ("model", "tokenizer"))
    elif start.teacher is not None:
        _refuse_shape_changes(config, start.teacher, ("tokenizer",))

    name = config.train.start_from or config.train.teacher or ""
    run = run_of(name)
    if config.data.path:
        corpus = read_corpus(config.data, may_be_prompts=start.teacher is not None)
        if corpus.prompts is not None:
            config = config.updated(data=config.data.updated(prompts_only=True))
        if config.train.start_from is not None:
            corpus.check_is_not_labelled()
    else:
        config, corpus = _inherit_data(config, name, run)
    last = _last_checkpoint(run) if start.checkpoint and run and run.saved_steps() else None
    if run and last and corpus.fingerprint == run.read_record().data_fingerprint:
        start.progress.sequences = _progress_of(last).sequences  # go on to text that it has not seen
    return config, start, corpus


def _inherit_data(config: Config, name: str, run: RunFolder | None) -> tuple[Config, Corpus]:
    flag = "--from" if config.train.start_from else "--teacher"
    if run is None:
        raise InputError(f"Name the text to train on: gptcli train TEXT {flag} {quoted(name)}")
    data = run.read_config().data.model_copy(update=config.data.model_dump(exclude_unset=True))
    fingerprint = run.read_record().data_fingerprint
    corpus = find_corpus(data, fingerprint)  # with the same split, so that none of it leaks
    if not config.data.model_fields_set and corpus.fingerprint != fingerprint:
        raise InputError(
            f"{corpus.name} has changed since {name} was trained, so its validation text may be in the "
            "training text now. To train on it all the same, name it: "
            f"gptcli train TEXT {flag} {quoted(name)}"
        )
    return config.model_copy(update={"data": data}), corpus


def with_only_layers(teacher: Checkpoint, layers: Sequence[int]) -> Checkpoint:
    """A shallower copy of a teacher, to start a student from (Sanh et al., "DistilBERT", 2019)."""
    if teacher.quantization:
        raise InputError(f"{teacher.source} is quantised, so a student cannot start from its layers.")
    if list(layers) != sorted(set(layers)) or layers[-1] >= teacher.arch.layers:
        raise InputError(
            f"train.teacher_layers should rise, from 0 to at most {teacher.arch.layers - 1} "
            f"for {teacher.source}, not {list(layers)}."
        )
    weights = {name: weight for name, weight in teacher.weights.items() if not name.startswith("blocks.")}
    for new, old in enumerate(layers):
        weights |= {
            name.replace(f"blocks.{old}.", f"blocks.{new}."): weight
            for name, weight in teacher.weights.items()
            if name.startswith(f"blocks.{old}.")
        }
    arch = teacher.arch.with_only_layers(layers)
    if teacher.arch.layers_with("attention") and not arch.layers_with("attention"):
        first = teacher.arch.mixers.index("attention")
        notes.warning(
            f"None of these layers of {teacher.source} has attention, so other programs cannot run the "
            f"student. To keep some, add layer {first} to --teacher-layers."
        )
    source = f"The student cut from {teacher.source}"
    return dataclasses.replace(teacher, source=source, arch=arch, weights=weights, future={})


def _last_checkpoint(run: RunFolder) -> Path:
    return run.checkpoint(run.saved_steps()[-1])


def _progress_of(folder: Path) -> Progress:
    stored = read_manifest(folder).progress
    try:
        return Progress.model_validate(stored)
    except ValueError:
        raise InputError(f"{folder} does not say how far training had come, so it cannot go on.") from None


def _refuse_shape_changes(config: Config, checkpoint: Checkpoint, sections: tuple[str, ...]) -> None:
    arch, tokenizer = checkpoint.arch, checkpoint.tokenizer
    fixed = {f"model.{name}": getattr(arch, name) for name in ARCHITECTURE_KEYS - {"context"} | {"family"}}
    fixed["model.mixers"] = list(arch.mixers)
    fixed |= {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
    if config.data.label_field or checkpoint.classes:
        del fixed["model.layers"]  # a classifier keeps only that many
    settings = config.flat()
    for key, value in sorted(fixed.items()):
        if key.startswith(sections) and settings[key] not in (None, value):
            raise InputError(
                f"{key} cannot become {settings[key]}: {checkpoint.source} has {value}, and keeps it."
            )
    if (config.model.context or 0) > arch.context:
        raise InputError(f"model.context can be at most {arch.context}, the context of {checkpoint.source}.")
