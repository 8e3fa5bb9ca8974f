"""The run folder: its record, its checkpoints, and the lock that keeps it to one trainer.

Importing this does not import torch, so a folder that cannot be used is refused at once.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import pydantic

from gptcli.checkpoint import migrations
from gptcli.checkpoint.moving import relocated
from gptcli.checkpoint.reading import LARGEST_FILE, Damaged, reading
from gptcli.checkpoint.versioned import dump_versioned, read_versioned
from gptcli.config.loading import load_config
from gptcli.config.schema import MODEL_KEYS, PATH_KEYS, Config
from gptcli.config.urls import Url, is_url
from gptcli.data.readers.sources import CHECKPOINT_MANIFEST, RUN_RECORD
from gptcli.errors import InputError, notes
from gptcli.shell import quoted
from gptcli.storage.atomic import remove_folder, staged_name, write_text
from gptcli.storage.hashing import file_sha256

FORMAT_VERSION = 2  # migrations.py describes the earlier one
RUNS = Path("runs")

_LOCK = ".lock"
_CHECKPOINT_NAME = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})")
_FILE_NAME = re.compile(r"run\.json|config\.yaml|validation\.jsonl|piped(-[0-9]+)?")  # written atomically


class RunRecord(pydantic.BaseModel, extra="forbid", defer_build=True):
    format_version: int = FORMAT_VERSION
    updated: float  # Unix time of the start, then of the finish; the highest is the newest run
    # The settings that the user gave, before any was derived.
    requested: Annotated[dict[str, Any], pydantic.AfterValidator(migrations.without_secrets)]
    data_fingerprint: str
    place: str | None = None  # the folder's absolute path at the start, to find what has moved with it
    # These two show whether config.yaml and validation.jsonl are still as they were written.
    resolved: dict[str, Any] | None = None
    validation_sha256: str | None = None
    timings: dict[str, float] = {}  # seconds a trial pass, for each engine and precision that `auto` timed
    summary: dict[str, Any] | None = None  # once the run has finished


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.validation = path / "validation.jsonl"
        self._record = path / RUN_RECORD
        self._checkpoints = path / "checkpoints"

    def exists(self) -> bool:
        """Whether this is a run. One that has lost its record counts, so that reading it can say so."""
        manifests = (self.checkpoint(step) / CHECKPOINT_MANIFEST for step in self.saved_steps())
        # Unlike Path.is_file, this never raises.
        return os.path.isfile(self._record) or any(map(os.path.isfile, manifests))  # noqa: PTH113

    def was_begun(self) -> bool:
        """Whether the folder holds only what training writes first: the lock, or an unfinished record."""
        files = list(self.path.glob("*"))
        return bool(files) and all(file.name == _LOCK or staged_name(file) == RUN_RECORD for file in files)

    def why_no_checkpoint(self) -> str:
        if self.read_record().summary is not None:
            return f"{self.path} has finished, but its checkpoints are missing from {self._checkpoints}."
        if self.is_training():
            return f"{self.path} has no checkpoint yet. Let it train for longer."
        return (
            f"{self.path} has no checkpoint: its training crashed or was stopped before the first save. "
            f"Start it again with its first command line and --out {quoted(self.path)} --resume-if-exists."
        )

    def is_training(self) -> bool:
        import filelock

        try:
            if (self.path / _LOCK).exists():
                with filelock.FileLock(self.path / _LOCK, blocking=False):
                    pass
        except (OSError, NotImplementedError) as error:
            return isinstance(error, filelock.Timeout)
        return False

    def read_record(self) -> RunRecord:
        try:
            return read_versioned(self._record, RunRecord, FORMAT_VERSION)
        except Damaged as error:
            last = [quoted(self.checkpoint(step)) for step in self.saved_steps()[-1:]]
            other = f", or name a checkpoint for -m or --from: {last[0]}" if last else "."
            raise Damaged(f"{error} Copy it again{other}") from error

    def write_record(self, record: RunRecord) -> None:
        write_text(self._record, dump_versioned(record))

    def seal(self, record: RunRecord) -> RunRecord:
        """Add the settings and the validation checksum to the record, so that a later edit shows."""
        written = {
            "resolved": _fixed_settings(self._load_config()),
            "validation_sha256": file_sha256(self.validation),
        }
        record = record.model_copy(update=written)
        self.write_record(record)
        return record

    def read_config(self) -> Config:
        """The run's settings, with its data and models at the places where they are now."""
        config, record = self._load_config(), self.read_record()
        if (resolved := record.resolved) is not None:
            found = _fixed_settings(config)
            for key in resolved | found:
                if found.get(key) != resolved.get(key):
                    raise Damaged(
                        f"{self.config} is damaged or was edited: {key} is {found.get(key, 'unset')}, "
                        f"and was {resolved.get(key, 'unset')} when the run began. Put that back."
                    )

        def found_again(stored: str) -> str:
            if is_url(stored):
                return migrations.with_pin(Url(stored))
            return relocated(stored, self.path, record.place, record.updated)

        data, train = config.data, config.train
        texts = {key: [*map(found_again, paths)] for key in ("path", "val") if (paths := getattr(data, key))}
        models = {
            key: found_again(name) for key in ("start_from", "teacher") if (name := getattr(train, key))
        }
        return config.model_copy(
            update={"data": data.model_copy(update=texts), "train": train.model_copy(update=models)}
        )

    def validation_hash(self) -> str | None:
        """A hash of the validation text, if there is one. Only runs that share it have comparable scores."""
        recorded = self.read_record().validation_sha256
        return recorded or (file_sha256(self.validation) if self.validation.is_file() else None)

    def verified_validation(self) -> Path:
        with reading(self.validation):
            digest = file_sha256(self.validation)
        if self.read_record().validation_sha256 not in (None, digest):
            raise Damaged(
                f"{self.validation} is truncated or altered: its checksum is not the one in {RUN_RECORD}. "
                "Copy it again, or name the text to score."
            )
        return self.validation

    def _load_config(self) -> Config:
        from gptcli.config.yaml_file import read_settings  # slow to import

        # It lists every data file that was named, so it may be far longer than one that a person writes.
        return load_config(None, read_settings(self.config, largest=LARGEST_FILE))

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint. Only exact names count, so a user's copies are never pruned."""
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self._checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def prune(self, keep: set[int]) -> None:
        for step in set(self.saved_steps()) - keep:
            try:
                remove_folder(self.checkpoint(step))
            except OSError as error:  # no reason to end a run; the next save tries again
                notes.warning(
                    f"Could not remove the old checkpoint {self.checkpoint(step)}: {error.strerror}."
                )
        _remove_leftovers(self._checkpoints, _CHECKPOINT_NAME)

    def check_unused(self) -> None:
        if self.exists():
            raise InputError(
                f"{self.path} already holds a run. Finish it with --resume {quoted(self.path)}, "
                f"train it further with --from {quoted(self.path)}, or choose another --out."
            )
        is_empty = self.path.is_dir() and not any(self.path.iterdir())
        if self.path.exists() and not is_empty and not self.was_begun():
            raise InputError(
                f"{self.path} holds other files, and no run to --resume. "
                "Choose a new or empty folder for --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's lock. The system frees it when its holder dies, so a kill leaves none behind."""
        import filelock

        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another gptcli is training in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            _remove_leftovers(self.path, _FILE_NAME)
            yield
        finally:
            lock.release()

    def tidy(self) -> None:
        """Remove what a kill left in the last write of a finished run, which no later write will."""
        if any(self.path.glob(".*.partial")):
            with suppress(InputError), self.locked():  # it may be read-only, or still ending
                pass


def _remove_leftovers(folder: Path, names: re.Pattern[str]) -> None:
    """Remove the unfinished writes of these names. Under the run's lock, their writer was killed."""
    for leftover in folder.glob(".*.partial"):
        if names.fullmatch(staged_name(leftover) or ""):
            shutil.rmtree(leftover, ignore_errors=True)


def _fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that must not change during a run: all but the paths of texts and models."""
    return {
        key: value for key, value in config.flat(only_set=True).items() if key not in PATH_KEYS + MODEL_KEYS
    }


def recovery_advice(checkpoint: Path) -> str:
    """Advice on a damaged checkpoint. Going back to another loses steps, so the user decides."""
    run = RunFolder(checkpoint.parent.parent)
    steps = run.saved_steps() if run.exists() else []
    others = [step for step in steps if run.checkpoint(step) != checkpoint]
    if not 0 < len(others) < len(steps):
        return "Copy it again, or use another checkpoint."
    return (
        f"Copy it again, or rename {checkpoint} to {checkpoint.name}.damaged: "
        f"the run then uses its checkpoint of step {others[-1]}."
    )


def new_run_folder(name: str) -> RunFolder:
    """runs/NAME, then runs/NAME-2, and so on. Making the folder is what claims the name."""
    number = 1
    while True:
        path = RUNS / (name if number == 1 else f"{name}-{number}")
        try:
            RUNS.mkdir(exist_ok=True)
            if not os.path.lexists(path):
                path.mkdir()
                return RunFolder(path)
        except OSError as error:
            if not os.path.lexists(path):
                raise InputError(
                    f"Cannot make {path}: {error.strerror}. Name a folder with --out."
                ) from error
        number += 1


def newest_run() -> RunFolder:
    """The newest of the runs that have a checkpoint."""
    runs = [run for path in RUNS.glob("*") if (run := RunFolder(path)).exists()]
    if not runs:
        raise InputError(
            "There is no run under ./runs. Make one with `gptcli train`, or name a model with -m."
        )
    if not (usable := [run for run in runs if run.saved_steps()]):
        raise InputError(max(runs, key=_updated).why_no_checkpoint())
    return max(usable, key=_updated)


def _updated(run: RunFolder) -> float:
    try:
        return run.read_record().updated
    except InputError:  # reported if this is the one to load, and no reason to fail otherwise
        return run.path.stat().st_mtime
