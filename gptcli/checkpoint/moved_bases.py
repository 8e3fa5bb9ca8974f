"""Finding an adapter's base model after it has moved."""

import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gptcli.storage import cache


def likely_places(name: str, sha256: str, adapter: str) -> list[str]:
    """Folders that may hold the base. Only its hash can tell whether one does.

    If the two were moved together, some end of the base's path follows some start of the adapter's.
    """
    parts = [part for part in PureWindowsPath(name).parts if part != ".."]  # which splits at both slashes
    starts = [*Path(os.path.abspath(adapter)).parents, *Path(os.path.realpath(adapter)).parents]  # noqa: PTH100
    places = [str(start.joinpath(*parts[cut:])) for start in starts for cut in range(len(parts))]
    with suppress(OSError, ValueError):
        places.append(os.fsdecode(_record(sha256).read_bytes()))
    return list(filter(os.path.isdir, dict.fromkeys(places)))


def remember_place(name: str, sha256: str) -> None:
    """Keep the base's path in the user's cache, since an export must not give it away."""
    with suppress(ValueError):
        cache.write_file(_record(sha256), os.fsencode(name))


def _record(sha256: str) -> Path:
    return cache.cache_folder() / "bases" / bytes.fromhex(sha256).hex()  # a file's metadata may say anything
