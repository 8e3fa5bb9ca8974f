"""What a run starts from, if not from nothing: its own last checkpoint, or the model of `--from`."""

from dataclasses import dataclass
from pathlib import Path

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import load_checkpoint, read_manifest
from gptcli.checkpoint.locating import load_model, run_of
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.loading import load_config
from gptcli.config.schema import Config, ModelConfig
from gptcli.data.corpus import Corpus, read_corpus
from gptcli.errors import InputError
from gptcli.training.progress import Progress
from gptcli.training.request import Request, read_resumed_corpus


@dataclass
class Origin:
    config: Config
    corpus: Corpus
    checkpoint: Checkpoint
    progress: Progress


def resumed(request: Request) -> Origin:
    assert request.folder is not None
    corpus = read_resumed_corpus(request)
    latest = _latest(request.folder)
    return Origin(request.config, corpus, load_checkpoint(latest), _progress_of(latest))


def continued(config: Config, name: str) -> Origin:
    checkpoint = load_model(name)
    if checkpoint.quantization:
        raise InputError(f"{name} is quantised, and cannot be trained. Name the model that it came from.")
    checkpoint.check()
    _refuse_changes(config, checkpoint)
    run = run_of(name)
    if not config.data.path:
        if run is None:
            raise InputError(f"Name the text to train {name} on: gptcli train TEXT --from {name}")
        data = load_config(run.config).data.model_copy(update=config.data.model_dump(exclude_unset=True))
        corpus = read_corpus(data)
        if not config.data.model_fields_set and corpus.fingerprint != run.read_record().data_fingerprint:
            raise InputError(
                f"{corpus.name} has changed since {name} was trained, so its validation text may be in the "
                f"training text now. To train on it all the same, name it: gptcli train TEXT --from {name}"
            )
        config = config.model_copy(update={"data": data})
    else:
        corpus = read_corpus(config.data)

    progress = Progress()
    if run is not None and run.saved_steps() and corpus.fingerprint == run.read_record().data_fingerprint:
        progress.sequences = _progress_of(_latest(run)).sequences  # go on to text that it has not seen yet
    return Origin(config, corpus, checkpoint, progress)


def _latest(run: RunFolder) -> Path:
    return run.checkpoint(run.saved_steps()[-1])


def _progress_of(folder: Path) -> Progress:
    try:
        return Progress.model_validate(read_manifest(folder).progress)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{folder} does not say how far training had come, so it cannot go on.") from None


def _refuse_changes(config: Config, checkpoint: Checkpoint) -> None:
    arch, tokenizer = checkpoint.arch, checkpoint.tokenizer
    fixed = {
        f"model.{name}": getattr(arch, name)
        for name in ModelConfig.model_fields.keys() - {"context", "dropout"}
    }
    fixed |= {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
    settings = config.flat()
    for key, value in sorted(fixed.items()):
        if settings[key] not in (None, value):
            raise InputError(
                f"{key} cannot become {settings[key]}: {checkpoint.source} has {value}, and keeps it."
            )
    if (config.model.context or 0) > arch.context:
        raise InputError(f"model.context can be at most {arch.context}, the context of {checkpoint.source}.")
