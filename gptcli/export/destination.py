"""Where an export goes: it never overwrites, and appears whole or not at all. This imports no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gptcli.errors import InputError
from gptcli.storage.atomic import atomically, check_parents


def check_destination(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} exists already, and an export never overwrites. Give --out a new name.")
    check_parents(out)


@contextmanager
def exporting(out: Path) -> Iterator[Path]:
    """Yield a temporary path for the new file or folder, which then becomes `out`."""
    check_destination(out)
    with atomically(out) as partial:
        yield partial
