"""The train, validation and test splits that a folder, an archive or a JSON object names."""

import logging
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal

from gptcli.data.readers.report import Report
from gptcli.errors import InputError

# The purpose of a reading. "train" holds the validation split out, and "train only" has --val instead.
# "all" pays no heed to splits.
Use = Literal["train", "train only", "validation", "eval", "all"]

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = "|".join(_SPLITS)
_PACKED = r"(\.(gz|gzip|zst|zstd|xz|bz2))?"
# Records may be data_train.jsonl or train_sft-00000-of-00002.parquet. Text has to be plainer, as
# the-night-train.txt is no split, and neither is train.py.
_RECORD_FILE = re.compile(
    rf"(.*[-_.])?(?P<word>{_WORD})([-_.\d].*)?\.(jsonl?|ndjson|csv|tsv|parquet){_PACKED}"
)
_TEXT_FILE = re.compile(
    rf"(.*\.)?(?P<word>{_WORD})([-_.]?\d+(-of-\d+)?)?(\.(txt|text|raw|tokens|tar|tgz|zip))?{_PACKED}"
)
_DATA_FILE = re.compile(
    rf"[^.]*|.*\.(jsonl?|ndjson|csv|tsv|parquet|txt|text|md|raw|tokens|tar|tgz|zip){_PACKED}"
)


def split_of(name: str) -> str | None:
    """The split that a relative path names, by one of its folders or else by its file."""
    *folders, file = PurePosixPath(name.lower()).parts or [""]
    if _DATA_FILE.fullmatch(file) and (named := [folder for folder in folders if folder in _SPLITS]):
        return _SPLITS[named[0]]
    match = _RECORD_FILE.fullmatch(file) or _TEXT_FILE.fullmatch(file)
    return _SPLITS[match["word"]] if match else None


def names_splits(names: Iterable[str]) -> bool:
    present = set(map(split_of, names)) - {None}
    return "train" in present and len(present) > 1


def choose(place: str, names: list[str], use: Use, report: Report) -> dict[str, bool]:
    """The names to read, each with whether it is held out for validation."""
    if use == "all" or not names_splits(names):
        return dict.fromkeys(names, False)
    splits = {name: split_of(name) for name in names}
    has_validation = "validation" in splits.values()
    if use == "validation" and not has_validation:
        raise InputError(f"{place} names its splits, and has none for validation. Give --val a file.")
    main = "train" if use.startswith("train") else "validation" if has_validation else "test"
    roles = {main: "training on" if main == "train" else "reading"}
    if use == "train" and has_validation:
        roles["validation"] = "validating on"

    def listed(*wanted: str | None) -> str:
        found = [name for name in names if splits[name] in wanted]
        return ", ".join(found[:2]) + f" and {len(found) - 2:,} more" * (len(found) > 2)

    message = ", ".join(f"{role} {listed(split)}" for split, role in roles.items())
    if unread := listed(*{"train", "validation", "test"} - roles.keys()):
        message += f", and not reading {unread}"
    report.remark(f"splits of {place}", f"{place} names its splits: {message}.")
    if others := listed(None):
        message = f"In {place}, what belongs to no split is not read unless you name it: {others}."
        report.remark(f"no split in {place}", message, logging.WARNING)
    return {name: split != main for name, split in splits.items() if split in roles}
