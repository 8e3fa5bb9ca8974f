"""The run folder: its record, its checkpoints, and the lock that keeps it to one trainer.

Importing this does not import torch, so a folder that cannot be used is refused at once.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

from gptcli.checkpoint.atomic import partial_name, remove_folder, write_text
from gptcli.checkpoint.versioned import read_versioned
from gptcli.data.sources import RUN_RECORD
from gptcli.errors import InputError

FORMAT_VERSION = 1
RUNS = Path("runs")

_LOCK = ".lock"
_CHECKPOINT_NAME = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})")


class RunRecord(pydantic.BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    updated: float  # Unix time of the start, then of the finish; the highest is the newest run
    requested: dict[str, Any]  # the settings that the user gave, before any was derived
    data_fingerprint: str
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
        return os.path.isfile(self._record)  # noqa: PTH113 (unlike Path.is_file, it never raises)

    def read_record(self) -> RunRecord:
        return read_versioned(self._record, RunRecord, FORMAT_VERSION)

    def write_record(self, record: RunRecord) -> None:
        # Unlike pydantic's encoder, this one can write a file name that is not UTF-8.
        write_text(self._record, json.dumps(record.model_dump(), indent=2) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def saved_steps(self) -> list[int]:
        """Only folders with exactly our names count, so a user's copies are never chosen or pruned."""
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self._checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def prune(self, keep: set[int]) -> None:
        for step in set(self.saved_steps()) - keep:
            remove_folder(self.checkpoint(step))
        for leftover in self._checkpoints.glob(".step-*.partial"):  # from a save that was killed
            if _CHECKPOINT_NAME.fullmatch(leftover.stem.removeprefix(".")):
                shutil.rmtree(leftover, ignore_errors=True)

    def check_unused(self) -> None:
        if self.exists():
            raise InputError(
                f"{self.path} already holds a run. Finish it with --resume {self.path}, "
                f"train it further with --from {self.path}, or choose another --out."
            )
        ours = {_LOCK, partial_name(self._record).name}  # left by a kill at the very start
        if self.path.exists() and (not self.path.is_dir() or {p.name for p in self.path.iterdir()} - ours):
            raise InputError(
                f"{self.path} holds other files, and no run to --resume. "
                "Choose a new or empty folder for --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so a kill leaves none behind."""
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
            yield
        finally:
            lock.release()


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
    runs = [run for path in RUNS.glob("*") if (run := RunFolder(path)).exists() and run.saved_steps()]
    if not runs:
        raise InputError(
            "There is no run under ./runs. Make one with `gptcli train`, or name a model with -m."
        )
    return max(runs, key=_updated)


def _updated(run: RunFolder) -> float:
    try:
        return run.read_record().updated
    except InputError:  # reported if this is the one to load, and no reason to fail otherwise
        return (run.path / RUN_RECORD).stat().st_mtime
