"""Reading our own JSON files, each of which names its format version."""

import json
from pathlib import Path
from typing import TypeVar

import pydantic

from gptcli.errors import InputError

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


def read_versioned(path: Path, schema: type[Schema], newest_version: int) -> Schema:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON ({error}).") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged: it has no format_version.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this gptcli reads up to {newest_version}. "
            "Upgrade gptcli to open it."
        )
    try:
        return schema.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path} is damaged at {place}: {problem['msg']}") from error
