"""Finding a run's data and models after a move. The fingerprint and the hashes refuse a wrong find."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gptcli.checkpoint.migrations import guessed_places


def relocated(stored: str, run: Path, first_place: str | None, since: float) -> str:
    """The present place of a path that a run stored, when the run's folder was at `first_place`.

    A file that has not changed `since` then is still the right one. Otherwise it may have moved with the run.
    """
    if not Path(stored).is_absolute():  # a URL, a Hub id, or a file of the run itself
        return stored
    with suppress(OSError):
        if Path(stored).stat().st_ctime <= since or first_place is None:
            return stored
    return next(filter(os.path.exists, _places(stored, run, first_place)), stored)


def _places(stored: str, run: Path, first_place: str | None) -> Iterator[str]:
    for folder in (Path(os.path.abspath(run)), run.resolve()):  # noqa: PTH100 (with its links, then without)
        if first_place is None:
            yield from guessed_places(stored, folder)
        else:
            with suppress(ValueError):  # on Windows, they were on two drives
                yield os.path.normpath(folder / os.path.relpath(stored, first_place))
