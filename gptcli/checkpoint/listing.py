"""Listing the runs under a folder, each with its state and its size. Nothing here changes a run."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gptcli.checkpoint.format import TRAINER_STATE, read_manifest
from gptcli.checkpoint.locating import best_step
from gptcli.checkpoint.reading import Damaged, read_json
from gptcli.checkpoint.runs import RunFolder
from gptcli.checkpoint.weights import load_tensors
from gptcli.errors import InputError
from gptcli.model.shapes import model_tensors
from gptcli.storage.cache import disk_bytes


@dataclass
class RunRow:
    run: str
    state: Literal["finished", "unfinished", "training", "damaged"] = "unfinished"
    data: str | None = None
    parameters: int | None = None
    steps: int | None = None  # before the end, those that are saved
    val_bits_per_byte: float | None = None  # None before the end, or without validation text
    val_accuracy: float | None = None  # of a finished classifier
    val_reward: float | None = None
    bytes: int = 0
    problem: str | None = None  # of a damaged run


def find_runs(folder: Path) -> Iterator[RunFolder]:
    """The folder itself if it is a run, or else the runs below it at any depth, by name."""
    run = RunFolder(folder)
    if run.exists() or run.was_begun():
        yield run
        return
    for path in sorted(folder.glob("[!.]*/")):
        # A link to a run counts. Any other link could lead in a circle.
        if not path.is_symlink() or RunFolder(path).exists():
            yield from find_runs(path)


def describe_run(run: RunFolder) -> RunRow:
    """A run's row. The weights are opened but not hashed, which would take minutes for many large runs."""
    row, is_training = RunRow(str(run.path), bytes=disk_bytes(run.path)), run.is_training()
    try:
        if run.exists():
            _fill_row(row, run)
    except InputError as error:
        if not is_training:  # a trainer writes and prunes files while we read
            row.state, row.problem = "damaged", str(error)
    if is_training and row.state != "finished":
        row.state = "training"
    return row


def _fill_row(row: RunRow, run: RunFolder) -> None:
    """Fill in as much as can be read, and raise at the first file that cannot."""
    record, steps = run.read_record(), run.saved_steps()
    row.data = ", ".join(map(str, record.requested.get("data.path") or ())) or None
    row.steps = steps[-1] if steps else 0
    if (summary := record.summary) is not None:
        row.state, row.parameters = "finished", summary.get("parameters")
        row.steps, row.val_bits_per_byte = summary.get("steps"), summary.get("val_bits_per_byte")
        row.val_accuracy = summary.get("figures", {}).get("val_accuracy")
        row.val_reward = summary.get("val_reward")
        if not steps:
            raise Damaged(run.why_no_checkpoint())
    if not steps:
        return
    config = run.read_config()
    row.data = row.data or ", ".join(config.data.path) or "built-in"
    if os.access(run.validation, os.R_OK) or not run.validation.exists():  # another user's may be private
        run.verified_validation()
    best = best_step(run, steps[-1])
    if best not in steps:
        raise Damaged(f"{run.path} has lost its best checkpoint, of step {best}.")
    for step in {best, steps[-1]}:
        _check_files(run.checkpoint(step), resumable=summary is None and step == steps[-1])
    if row.parameters is None:
        tensors = model_tensors(read_manifest(run.checkpoint(best)).architecture)
        row.parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())


def _check_files(checkpoint: Path, *, resumable: bool) -> None:
    """Notice a file that is missing or cut short."""
    for name in read_manifest(checkpoint).sha256:
        path = checkpoint / name
        if name == TRAINER_STATE and not resumable:
            continue
        (load_tensors if path.suffix == ".safetensors" else read_json)(path)
