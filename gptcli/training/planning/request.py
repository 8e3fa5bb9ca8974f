"""The user's request, checked against the run folder: a new run, or one to resume."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptcli.checkpoint.locating import run_of
from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.config.loading import load_config
from gptcli.config.schema import RESUMABLE_KEYS, Config
from gptcli.config.urls import Url
from gptcli.config.values import Setting, function_name
from gptcli.data.corpus import Corpus, find_corpus
from gptcli.errors import InputError, notes
from gptcli.shell import quoted
from gptcli.training.logs.events import Summary

SECTIONS = ("data", "tokenizer", "model", "train")


@dataclass(frozen=True)
class Request:
    config: Config
    folder: RunFolder | None  # None: a new one under ./runs
    resumes: RunRecord | None = None
    may_restart: bool = False  # the folder may hold a run that never got as far as a checkpoint
    names_data: bool = False  # the command says what to read, and does not leave it to the run

    @property
    def is_from_scratch(self) -> bool:
        """Whether the run needs a new tokenizer, as it has no model to take one from."""
        train = self.config.train
        return self.resumes is None and train.start_from is None and train.teacher is None


def make_request(given: Config, out: Path | None, resume: Path | None, resume_if_exists: bool) -> Request:
    if resume is not None:
        if out is not None and out.resolve() != resume.resolve():
            raise InputError(
                "--resume goes on in the run's own folder. For a new one, use --from with --out."
            )
        folder = RunFolder(resume)
        if not folder.exists():
            raise InputError(f"There is no run to resume in {resume}. Start one with --out {quoted(resume)}.")
        if not folder.saved_steps():
            raise InputError(
                f"{resume} has no checkpoint to resume. Start it again with its first command line "
                f"and --out {quoted(resume)} --resume-if-exists."
            )
        return _resume_request(given, folder)

    if resume_if_exists and out is None:
        raise InputError("--resume-if-exists needs --out, to know where to look.")
    if out is None:
        return Request(_checked_new_config(given), None)
    folder = RunFolder(out)
    if not (resume_if_exists and folder.exists()):
        folder.check_unused()
    elif folder.saved_steps():
        return _resume_request(given, folder)
    elif folder.read_record().summary is not None:
        raise InputError(f"{out} holds a finished run whose checkpoints are gone. Choose another --out.")
    return Request(_checked_new_config(given), folder, may_restart=resume_if_exists)


def finished_summary(request: Request) -> Summary | None:
    """The summary of the run to resume, if that has finished already."""
    folder, record = request.folder, request.resumes
    if folder is None or record is None or record.summary is None:
        return None
    if request.names_data:
        read_resumed_corpus(request)  # the summary of a run on other text is no answer
    try:
        summary = Summary(**record.summary)
    except TypeError:
        raise InputError(f"The summary in {folder.path / 'run.json'} is damaged. Copy it again.") from None
    folder.tidy()
    further = f"gptcli train --from {quoted(folder.path)}{_reward_flags(request.config.train.reward)}"
    notes.info(f"{folder.path} has finished already. To train it further: {further}")
    return replace(summary, run=str(folder.path))


def read_resumed_corpus(request: Request) -> Corpus:
    assert request.folder is not None and request.resumes is not None
    run = request.folder.path
    try:
        corpus = find_corpus(request.config.data, request.resumes.data_fingerprint)
    except InputError as error:
        if request.names_data:
            raise
        raise InputError(
            f"{error} If the text has moved, name it: gptcli train TEXT --resume {quoted(run)}"
        ) from error
    if corpus.fingerprint != request.resumes.data_fingerprint:
        raise InputError(
            f"{corpus.name} is not the text that {run} was training on, so it cannot resume. "
            f"Bring that back, or train on this as a new run with --from {quoted(run)}."
        )
    return corpus


def resume_command(run: Path | str, rewards: list[str]) -> str:
    return f"gptcli train --resume {quoted(run)}{_reward_flags(rewards)}"


def _reward_flags(rewards: list[str]) -> str:
    return "".join(f" --reward {quoted(name)}" for name in rewards)


def training_settings(config: Config) -> dict[str, Any]:
    """The config keys that were set and bear on training."""
    return {key: value for key, value in config.flat(only_set=True).items() if key.startswith(SECTIONS)}


def default_name(config: Config) -> str:
    if not config.data.path:
        if config.train.start_from is None and config.train.teacher is not None:
            return _slug(Path(config.train.teacher).name) + "-student"
        return "python" if config.train.start_from is None else _slug(Path(config.train.start_from).name)
    first = config.data.path[0]
    return "stdin" if first == "-" else _slug(Path(re.split("[#?]", first)[0]).resolve().stem)


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name)[:40].strip("-") or "run"


def _checked_new_config(config: Config) -> Config:
    train = config.train
    if train.reward:
        if train.start_from is None or not (config.data.path or _learned_from_prompts(train.start_from)):
            raise InputError(
                "--reward improves a trained model's replies to prompts. Name both: "
                "gptcli train PROMPTS --from MODEL --reward FILE.py:NAME"
            )
        if config.data.label_field or train.teacher or config.data.prompts_only is False:
            raise InputError(
                "--reward learns from prompts and their scores alone. Leave out --label and --teacher."
            )
        if config.data.path:  # otherwise the run's own data settings say so
            config = config.updated(data=config.data.updated(prompts_only=True))
    if config.data.prompts_only and train.start_from is None:
        raise InputError("Only a trained model can answer prompts. Name one with --from.")
    if config.data.label_field and train.start_from is None and train.teacher is None:
        raise InputError(
            "--label builds a classifier on a pretrained model. Name one, such as: "
            "--from HuggingFaceTB/SmolLM2-135M"
        )
    if train.lora is not None and train.start_from is None:
        raise InputError("--lora adapts a trained model. Name one with --from.")
    for key in ("lora_alpha", "lora_targets", "lora_dropout"):
        if train.lora is None and getattr(train, key):
            raise InputError(f"train.{key} is for a run with adapters. Give their rank with --lora.")
    if train.quantize and train.lora is None:
        raise InputError(
            "--quantize rounds frozen weights, so it needs --lora. To round a model: gptcli export"
        )
    if train.teacher_layers and (train.teacher is None or train.start_from is not None):
        raise InputError(
            "--teacher-layers starts a student from its teacher. It needs --teacher, and no --from."
        )
    if config.data.val and not config.data.path and train.start_from is None and train.teacher is None:
        raise InputError("--val needs training text to go with it: gptcli train TEXT --val OTHER")
    return config


def _learned_from_prompts(model: str) -> bool:
    run = run_of(model)
    return run is not None and bool(run.read_config().data.prompts_only)


def _resume_request(given: Config, folder: RunFolder) -> Request:
    record = folder.read_record()
    stored = folder.read_config()
    resolved = stored.flat()
    changes, may_move_base = [], stored.train.lora is not None and record.summary is None
    if stored.train.reward and record.summary is None and not given.train.reward:
        raise InputError(
            f"{folder.path} learns from a reward, whose code runs only if you name it. "
            f"Read it, and go on with: {resume_command(folder.path, stored.train.reward)}"
        )
    for key, value in training_settings(given).items():
        # The data and the base of adapters may move, and are checked by their content.
        if key in RESUMABLE_KEYS or key.startswith("data.") or (key == "train.from" and may_move_base):
            changes.append(Setting(key, value, "--resume"))
        elif key == "train.reward" and [*map(function_name, value)] == [*map(function_name, resolved[key])]:
            changes.append(Setting(key, given.train.reward, "--resume"))  # its file may be mended, or move
        elif value == resolved[key] or (value == record.requested.get(key) and key != "train.reward"):
            continue  # which keeps the stored value, and a stored reward must never run unnamed
        elif key == "train.teacher" and resolved[key] and record.summary is None:  # so may a teacher
            changes.append(Setting(key, value, "--resume"))
        else:
            had = "does not set it" if resolved[key] is None else f"has {resolved[key]}"
            raise InputError(
                f"{key} cannot become {value} on a resume: {folder.path} {had}. Leave it out, "
                f"or train the run further as a new one with --from {quoted(folder.path)}."
            )
    names_data = any(setting.key.startswith("data.") for setting in changes)
    if record.summary is None:
        _pin_urls(given.data.path, stored.data.path)
        _pin_urls(given.data.val, stored.data.val)
    return Request(load_config(stored, changes), folder, resumes=record, names_data=names_data)


def _pin_urls(given: list[str], stored: list[str]) -> None:
    """Pin a URL that is named again, perhaps with a new signature, to what it held when the run began."""
    for new, old in zip(given, stored, strict=False):
        if isinstance(new, Url) and isinstance(old, Url) and new.name == old.name and old.pin and not new.pin:
            notes.info(f"Reading {new.name} as it was when the run began.")
            new.pin = old.pin
