"""An export only ever makes a new file or folder."""

import os
from pathlib import Path

from gptcli.errors import InputError


def check_destination(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} exists already, and an export never overwrites. Give --out a new name.")
    nearest = next((parent for parent in out.parents if os.path.lexists(parent)), None)
    if nearest is not None and not nearest.is_dir():
        raise InputError(f"Cannot write {out}: {nearest} is not a folder. Give --out another name.")
