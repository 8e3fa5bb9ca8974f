"""Finding a run's data or an adapter's base model after files have moved. Hashes reject a wrong match."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gptcli.checkpoint.migrations import guessed_places
from gptcli.storage import cache


def relocated(stored: str, run: Path, first_place: str | None, since: float) -> str:
    """The current location of a path that a run stored while its folder was at `first_place`.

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


def likely_places(name: str, sha256: str, adapter: str) -> list[str]:
    """Folders or files that may be the base. Only its hash can tell whether one is.

    If the two were moved together, some end of the base's path follows some start of the adapter's.
    """
    parts = [part for part in PureWindowsPath(name).parts if part != ".."]  # which splits at both slashes
    starts = [*Path(os.path.abspath(adapter)).parents, *Path(os.path.realpath(adapter)).parents]  # noqa: PTH100
    places = [str(start.joinpath(*parts[cut:])) for start in starts for cut in range(len(parts))]
    with suppress(OSError, ValueError):
        places.append(os.fsdecode(_record(sha256).read_bytes()))
    return list(filter(os.path.exists, dict.fromkeys(places)))


def remember_place(name: str, sha256: str) -> None:
    """Keep the base's path in the user's cache, since an export must not give it away."""
    with suppress(ValueError):
        cache.write_file(_record(sha256), os.fsencode(name))


def _record(sha256: str) -> Path:
    return cache.cache_folder() / "bases" / bytes.fromhex(sha256).hex()  # a file's metadata may say anything
