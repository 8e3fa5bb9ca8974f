"""Cleaning a finished run: it keeps its best checkpoint, without the optimizer's state, and all its logs."""

import os
from collections.abc import Iterator
from pathlib import Path

from gptcli.checkpoint.format import MANIFEST, TRAINER_STATE, read_manifest
from gptcli.checkpoint.listing import describe_run
from gptcli.checkpoint.locating import best_step, load_model
from gptcli.checkpoint.runs import RUNS, RunFolder
from gptcli.errors import InputError, notes
from gptcli.shell import quoted
from gptcli.storage.cache import disk_bytes


def clean_run(run: RunFolder) -> int:
    """Remove what only resuming needed, and return the bytes freed. Any other run is refused, untouched."""
    _check_finished(run)
    if not os.access(run.path, os.W_OK):
        raise InputError(f"{run.path} is read-only, so it was left as it is.")
    with run.locked():
        try:
            load_model(str(run.path))  # checks every hash, before the last other copy goes
        except InputError as error:
            raise InputError(f"{run.path} was left as it is. {error}") from error
        before, keep = disk_bytes(run.path), {best_step(run, run.saved_steps()[-1])}
        for step in set(run.saved_steps()) - keep:
            if reason := _reason_to_keep(run, run.checkpoint(step)):
                notes.warning(f"{run.checkpoint(step)} is kept, as {reason}.")
                keep.add(step)
        run.prune(keep)
        for checkpoint in map(run.checkpoint, keep):
            if not checkpoint.is_symlink():
                (checkpoint / TRAINER_STATE).unlink(missing_ok=True)
        return before - disk_bytes(run.path)


def _check_finished(run: RunFolder) -> None:
    if not run.exists() and not run.was_begun():
        meant = RunFolder(RUNS / run.path)
        advice = f"Did you mean {meant.path}?" if meant.exists() else "`gptcli runs` lists them."
        raise InputError(f"{run.path} is not a run. {advice}")
    row = describe_run(run)
    advice = {
        "training": "Clean it once it has finished.",
        "unfinished": f"Finish it first: gptcli train --resume {quoted(run.path)}",
        "damaged": str(row.problem),
    }.get(row.state, "")
    if advice:
        raise InputError(f"{run.path} is {row.state}, so it was left as it is. {advice}")


def _reason_to_keep(run: RunFolder, checkpoint: Path) -> str | None:
    if checkpoint.is_symlink():
        return "it is a link"
    try:
        written = {MANIFEST, *read_manifest(checkpoint).sha256}
    except InputError:
        return f"its {MANIFEST} cannot be read"
    if others := sorted(path.name for path in checkpoint.iterdir() if path.name not in written):
        return f"it holds {others[0]}, which training did not write"
    for neighbour in map(RunFolder, sorted(run.path.resolve().parent.iterdir())):
        if checkpoint.resolve() in _base_and_teacher(neighbour):
            return f"the run {neighbour.path} was started from it"
    return None


def _base_and_teacher(run: RunFolder) -> Iterator[Path]:
    """The base and the teacher of a run, which resuming it or loading its adapters reads again."""
    try:
        train = run.read_config().train
    except InputError:  # it is no run, or a damaged one
        return
    yield from (Path(name).resolve() for name in (train.start_from, train.teacher) if name)
