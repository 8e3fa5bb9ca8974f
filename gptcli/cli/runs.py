"""`gptcli runs`: list runs, or clean finished ones."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from gptcli.cli import options, terminal
from gptcli.cli.inspect.tables import headings, table
from gptcli.cli.meter import byte_size
from gptcli.cli.options import argument, option
from gptcli.errors import InputError, notes
from gptcli.inspect.labels import shortened

_LONGEST_DATA = 32


def runs(
    folders: Annotated[
        list[str] | None, argument("FOLDER", "Runs, or folders of runs. Default: ./runs.")
    ] = None,
    clean: Annotated[
        bool, option(None, "Keep only the best checkpoint of each finished run named.", "--clean")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List runs, or free the disk space of finished ones.

    \b
    Examples:
      gptcli runs
      gptcli runs experiments --json
      gptcli runs --clean runs/bard runs/bard-2
    """
    paths = list(dict.fromkeys(map(Path, folders or ())))
    if clean:
        _clean(paths, as_json)
    else:
        _list(paths, as_json)


def _list(folders: list[Path], as_json: bool) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}.")

    from gptcli.checkpoint.listing import describe_run, find_runs
    from gptcli.checkpoint.runs import RUNS

    folders = folders or [RUNS]
    rows = [describe_run(run) for folder in folders for run in find_runs(folder)]
    if not rows:
        notes.info(f"There is no run under {', '.join(map(str, folders))}. Make one with `gptcli train`.")
    elif as_json:
        for row in rows:
            terminal.result_json(row)
    else:
        scores = [n for n in ("accuracy", "reward") if any(getattr(r, f"val_{n}") is not None for r in rows)]
        cells = [headings("run", "state", "data", "parameters", "steps", "bits/byte", *scores, "size")]
        for row in rows:
            data = shortened(row.data or "-", _LONGEST_DATA, keep_end=True)  # a path's end says most
            figures = [_figure(row.parameters, ","), _figure(row.steps, ","), _figure(row.val_bits_per_byte)]
            figures += [_figure(getattr(row, f"val_{name}")) for name in scores]
            cells.append([row.run, row.state, data, *figures, byte_size(row.bytes)])
        table(cells, "<<<>")
    for row in rows:
        if row.problem:
            notes.warning(row.problem)


def _clean(paths: list[Path], as_json: bool) -> None:
    """Clean the runs. A refused one does not stop the others, so `--clean runs/*` does what it can."""
    if not paths:
        raise InputError("Name the runs to clean: gptcli runs --clean RUN...")

    from gptcli.checkpoint.cleaning import clean_run
    from gptcli.checkpoint.listing import describe_run
    from gptcli.checkpoint.runs import RunFolder

    refused = False
    for run in map(RunFolder, paths):
        try:
            freed = clean_run(run)
        except InputError as error:
            terminal.error(str(error))
            refused = True
            continue
        row = describe_run(run)
        if as_json:
            terminal.result_json(dataclasses.asdict(row) | {"freed_bytes": freed})
        else:
            done = f"freed {byte_size(freed)}" if freed else "nothing to remove"
            terminal.result(f"{row.run}: {done}, and it takes {byte_size(row.bytes)}.")
    if refused:
        raise typer.Exit(InputError.exit_status)


def _figure(number: float | None, spec: str = ".4f") -> str:
    return "-" if number is None else format(number, spec)
