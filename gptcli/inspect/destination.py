"""The file that `--out` names: it is checked before any work, and written whole or not at all."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.readers.report import Report
from gptcli.data.readers.sources import CHECKPOINT_MANIFEST, find_sources
from gptcli.errors import InputError
from gptcli.storage.atomic import atomically, check_parents, write_text


def check_destination(out: Path) -> None:
    suffix = out.suffix.lower()
    if suffix not in (".html", ".png", ".svg"):
        raise InputError(f"--out {out}: the name must end in .html, .png or .svg.")
    if suffix != ".html" and importlib.util.find_spec("matplotlib") is None:
        raise InputError(
            f'Drawing {out} needs matplotlib. Run `pip install ".[plots]"` in the clone, or ask for .html.'
        )
    # Unlike Path's methods, those of os.path never raise.
    is_folder, exists = os.path.isdir, os.path.lexists
    if is_folder(out):
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    check_parents(out)
    if exists(out.parent / CHECKPOINT_MANIFEST):
        raise InputError(f"{out.parent} is a checkpoint, which must not change. Give --out another folder.")
    if exists(out) and exists(out.parent / "config.json") and any(out.parent.glob("*.safetensors")):
        raise InputError(f"{out} is a file of the model in {out.parent}. Give --out another name.")


def is_training_text(out: Path, data: DataConfig) -> bool:
    """Whether `data` names that file, or a folder from which training would read it."""
    if not out.exists() or out.suffix.lower() == ".png":
        return False
    file = out.resolve()
    around = [path for path in (*data.path, *data.val) if file.is_relative_to(Path(path).resolve())]
    return any(source.path.resolve() == file for source in find_sources(around, data.exclude, Report()))


def save(out: Path, subject: str, findings: Any, warnings: Sequence[str]) -> None:
    """Write a page or a plot. `subject` is the subcommand, which also names the template and the module."""
    if out.suffix.lower() == ".html":
        from gptcli.inspect.pages import render

        write_text(out, render(subject, findings, warnings))
    else:
        from gptcli.inspect.plots import draw

        with atomically(out) as partial:
            draw(subject, findings, partial, out.suffix.lower().removeprefix("."), warnings)
