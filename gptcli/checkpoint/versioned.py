"""Reading and writing run.json and checkpoint.json, which hold a format version and their own checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from gptcli.checkpoint.reading import Damaged, read_json
from gptcli.errors import InputError

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


def dump_versioned(record: pydantic.BaseModel) -> str:
    stored = record.model_dump()
    # Unlike pydantic's encoder, this one can write a file name that is not UTF-8.
    return json.dumps(stored | {"checksum": _checksum(stored)}, indent=2) + "\n"


def read_versioned(path: Path, schema: type[Schema], newest_version: int) -> Schema:
    """Read and verify a record. The checksum may be missing, so that the file can be edited by hand."""
    stored = read_json(path)
    version = stored.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{path} is damaged: it has no format_version.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this gptcli reads up to {newest_version}. "
            "Upgrade gptcli to open it."
        )
    if "checksum" in stored and stored.pop("checksum") != _checksum(stored):
        raise Damaged(f"{path} is damaged or was edited: its checksum does not match.")
    try:
        return schema.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        raise Damaged(f"{path} is damaged at {place:.80}: {message}.") from error


def _checksum(stored: dict[str, Any]) -> str:
    """A hash of the values, so that other line ends or indentation do not change it."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
