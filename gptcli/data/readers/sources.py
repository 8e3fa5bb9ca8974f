"""Finding the data that the user named (files, folders, URLs, Hub datasets, stdin) as local files."""

import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from gptcli.config.urls import Url, is_url
from gptcli.config.values import Records
from gptcli.data.readers.report import Report
from gptcli.data.readers.splits import Use, choose, names_splits, split_of
from gptcli.errors import InputError, RunError
from gptcli.storage.cache import DISK_FULL, cache_folder, why_unwritable

STDIN = "-"
RUN_RECORD = "run.json"
CHECKPOINT_MANIFEST = "checkpoint.json"
RECORD_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_OTHER_DATA_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens", ".tar", ".tgz", ".zip", ".epub")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff|bib))?|dataset_(infos?|dict)\.json"
)


@dataclass(frozen=True)
class Source:
    name: str  # for messages: as the user typed it, but without the secrets of a URL
    path: Path
    suffix: str  # of its unpacked content: .jsonl for a.jsonl.gz
    in_folder: bool = False  # nobody named it, so it is skipped where a named file is refused
    spool: tempfile.TemporaryDirectory[str] | None = None  # keeps the copy of a pipe alive
    held_out: bool = False  # it belongs to the validation split of a folder or an archive
    depth: int = 0  # the archives around it
    content: bytes | None = None  # of a small member of an archive, in place of what is at `path`

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.content is None else io.BytesIO(self.content)


def suffix_of(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem) if path.suffix in _PACKED_SUFFIXES else path).suffix


def is_about_the_data(name: str) -> bool:
    """Whether the file is documentation and not data: a README, a licence or the like."""
    return bool(_ABOUT_THE_DATA.fullmatch(os.path.basename(name).lower()))  # noqa: PTH119


def find_sources(
    locations: Sequence[str], exclude: Sequence[str], report: Report, use: Use = "all"
) -> list[Source]:
    """The files at these locations, each of which can be read twice. `report` counts those left out."""
    sources: list[Source] = []
    for location in locations:
        if location.startswith("hf://"):
            sources += _hub_sources(location, exclude, report, use)
        elif isinstance(location, Records):
            sources.append(replace(_spool(location, io.BytesIO(location.content)), suffix=".jsonl"))
        elif not is_url(location) and location != STDIN and os.path.isdir(location):  # noqa: PTH112
            sources += _folder_sources(Path(location), exclude, report, use)
        else:
            sources.append(open_source(location))
    return sources


def choose_files(
    place: str, names: list[str], exclude: Sequence[str], report: Report, use: Use
) -> dict[str, bool]:
    """The files to read from an archive or a Hub dataset, each with whether it is held out."""
    kept = []
    has_records = any(suffix_of(name) in RECORD_FORMATS and not is_about_the_data(name) for name in names)
    for name in names:
        path = PurePosixPath(name)
        if any(part == "__MACOSX" or (part.startswith(".") and part != "..") for part in path.parts):
            report.skipped["hidden"] += 1
        elif any(_is_excluded(part, exclude) for part in (path, *path.parents[:-1])):
            report.skipped["excluded"] += 1
        elif has_records and is_about_the_data(name):
            report.skipped["dataset card"] += 1
        else:
            kept.append(name)
    return _choose_splits(place, kept, report, use)


def open_source(location: str) -> Source:
    if location == STDIN:
        return _spool("stdin", sys.stdin.buffer)
    if location.startswith("hf://"):
        first, *others = _hub_sources(location, (), Report(), "eval")
        if others:
            raise InputError(f"{location} has several files. Name one, such as {first.name}.")
        return first
    if is_url(location):
        from gptcli.data.readers.download import download  # urllib and ssl are slow to import

        path = download(url := Url(location))
        return Source(url.name, path, suffix_of(urlsplit(url.name).path))
    path = Path(location)
    try:
        with path.open("rb") as file:
            return Source(location, path, suffix_of(path.name)) if path.is_file() else _spool(location, file)
    except FileNotFoundError:
        raise InputError(f"There is no file or folder {location}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error.strerror}.") from error


def _choose_splits(place: str, names: list[str], report: Report, use: Use) -> dict[str, bool]:
    if use != "all" and names_splits(names):
        report.skipped.update("dataset card" for name in names if is_about_the_data(name))
        names = [name for name in names if not is_about_the_data(name)]
    return choose(place, names, use, report)


def _folder_sources(folder: Path, exclude: Sequence[str], report: Report, use: Use) -> list[Source]:
    found = _without_card(list(_walk(folder, folder, exclude, report, visited=set())), folder, report)
    named = {source.path.relative_to(folder).as_posix(): source for source in found}
    chosen = _choose_splits(str(folder), list(named), report, use)
    return [replace(named[name], held_out=held_out) for name, held_out in chosen.items()]


def _hub_sources(location: str, exclude: Sequence[str], report: Report, use: Use) -> list[Source]:
    """A Hub dataset's files. Only those that will be read are downloaded."""
    from gptcli.data.readers.hub import HubDataset

    url = Url(location)
    dataset, location = HubDataset(url), url.name.rstrip("/")
    if dataset.names == [""]:
        return [Source(location, dataset.fetch(""), suffix_of(dataset.path))]
    names = []
    for name in dataset.names:
        if is_about_the_data(name):
            report.skipped["dataset card"] += 1
        elif suffix_of(name) in (*RECORD_FORMATS, *_OTHER_DATA_SUFFIXES) or name.endswith(_PACKED_SUFFIXES):
            names.append(name)
        else:
            report.skipped["not data"] += 1
    chosen = choose_files(location, names, exclude, report, use)
    subsets = {name.partition("/")[0] for name in chosen if "/" in name and split_of(name)}
    if len(subsets := {name for name in subsets if not split_of(name)}) > 1:
        raise InputError(
            f"{location} has several subsets: {', '.join(sorted(subsets)[:20])}. "
            f"Name one, as in {location}/{min(subsets)}."
        )
    if not chosen:
        raise InputError(f"{location} has no data files. It has: {', '.join(dataset.names[:20])}.")
    return [
        Source(f"{location}/{name}", dataset.fetch(name), suffix_of(name), in_folder=True, held_out=held_out)
        for name, held_out in chosen.items()
    ]


def _is_excluded(path: PurePosixPath, exclude: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern.rstrip("/")) for name in (path.name, str(path)) for pattern in exclude)


def _without_card(sources: list[Source], folder: Path, report: Report) -> list[Source]:
    """The sources without a dataset card: the README.md that comes with a dataset from the Hub."""
    card = folder / "README.md"
    kept = [source for source in sources if source.path != card]
    if len(kept) < len(sources) and any(source.suffix in RECORD_FORMATS for source in kept):
        with suppress(OSError), card.open("rb") as file:
            if file.read(3) == b"---":  # its metadata
                report.skipped["dataset card"] += 1
                return kept
    return sources


def _spool(name: str, pipe: IO[bytes]) -> Source:
    folder = tempfile.TemporaryDirectory(prefix="gptcli-")
    path = Path(folder.name) / "piped"
    try:
        with path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise RunError(why_unwritable(error, temporary=True)) from error
    return Source(name, path, "", spool=folder)


def _walk(
    folder: Path, root: Path, exclude: Sequence[str], report: Report, visited: set[Path]
) -> Iterator[Source]:
    visited.add(folder.resolve())  # links may form a loop
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for path in entries:
        if path.name.startswith("."):
            report.skipped["hidden"] += 1
        elif _is_excluded(PurePosixPath(path.relative_to(root).as_posix()), exclude):
            report.skipped["excluded"] += 1
        elif path.is_file():
            yield Source(str(path), path, suffix_of(path.name), in_folder=True)
        elif not path.is_dir() or path.resolve() in visited:
            report.skipped["not a regular file"] += 1
        elif path.resolve() == cache_folder().resolve():
            report.skipped["gptcli's cache"] += 1
        elif _is_run_or_checkpoint(path):
            report.skipped["a gptcli run"] += 1
        else:
            yield from _walk(path, root, exclude, report, visited)


def _is_run_or_checkpoint(folder: Path) -> bool:
    records = (folder / name for name in (RUN_RECORD, CHECKPOINT_MANIFEST))
    return any(os.path.isfile(record) and b'"format_version"' in record.read_bytes() for record in records)  # noqa: PTH113
