"""The kinds of value a setting can take, read from text as people write them."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from gptcli.config.urls import concealed

SEED_LIMIT = 2**53  # every JSON reader keeps integers below this exact
BUILT_IN_REWARD = "answer"


class Setting(NamedTuple):
    key: str  # "section.name"
    value: Any
    origin: str  # where it was given, for messages


class Names(Enum):
    """An annotation for settings that name a path or a model. In a config file they are relative to it."""

    PATH = "a file or folder"
    MODEL = "a folder, or else a Hub id"


def _to_json_value(value: Any) -> Any:
    """Convert the values of a table's rows that JSON lacks: arrays, their numbers, and dates."""
    return value.isoformat() if isinstance(value, date) else value.tolist()


class Records(str):
    """In-memory records in place of a file: the string is a name for messages, and `content` is JSONL."""

    content: bytes

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        lines = []
        for number, record in enumerate(records, 1):
            try:
                lines.append(json.dumps(dict(record), default=_to_json_value) + "\n")
            except (TypeError, ValueError, AttributeError, RecursionError):
                raise ValueError(f"should be dicts that JSON can hold (see item {number:,})") from None
        content = "".join(lines).encode()
        location = cls(f"records-{hashlib.sha256(content).hexdigest()[:8]}")
        location.content = content
        return location


class Function(str):
    """A Python function in place of `FILE.py:NAME`. Only the string is stored, or sent to other ranks."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        inner = getattr(function, "func", function)  # of a partial
        name = cls(f"python:{getattr(inner, '__name__', type(inner).__name__).strip('<>')}")
        name.function = function
        return name

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def function_name(reward: str) -> str:
    return reward.rpartition(":")[2]


def is_in_file(reward: str) -> bool:
    return reward.rpartition(":")[0].endswith(".py")


def _reward(value: Any) -> str:
    if callable(value):
        return Function.of(value)
    if isinstance(value, str) and (value == BUILT_IN_REWARD or value.startswith("python:")):
        return value
    if not (isinstance(value, str) and is_in_file(value) and function_name(value).isidentifier()):
        raise ValueError("should be FILE.py:NAME, for a function in that file, or `answer`")
    return _path(value)


def _whole_number(value: Any) -> Any:
    """Read a whole number in any spelling: 10000, "10_000" or "1e4"."""
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    try:
        number = Decimal(value) if isinstance(value, str) else None
    except InvalidOperation:
        return value
    if number is not None and number.is_finite() and number.adjusted() < 30 and number == int(number):
        return int(number)
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    number = r"\s*+(\d++\.?\d*+|\.\d++)\s*+"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", value.lower())
    if not match or not any(match.groups()):
        raise ValueError("should be a time such as 90s, 5m, 2h or 1h30m")
    return sum(
        float(part or 0) * unit for part, unit in zip(match.groups(), (86_400, 3600, 60, 1), strict=True)
    )


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)) or "\0" in path:
        raise ValueError("should be a path")
    os.fsencode(path)  # refuses a name that no file can have
    return concealed(path)


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _paths_or_records(value: Any) -> Any:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        value = list(value)  # such as a generator, or a Dataset
    is_records = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
    return [Records.of(value)] if is_records else _one_or_many(value)


def _json_schema(value: Any) -> dict[str, Any] | str:
    """A schema itself, or the path of its file."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"should be a file, or valid JSON ({error})") from None
    elif hasattr(value, "model_json_schema"):  # a pydantic model
        value = value.model_json_schema()
    if not isinstance(value, Mapping | str | os.PathLike):
        raise ValueError("should be a JSON schema, or the path of one")
    return dict(value) if isinstance(value, Mapping) else _path(value)


def _biases(value: Any) -> Any:
    """Parse logit biases. Flags and files give ID=VALUE, where Python gives a dict."""
    if not isinstance(value := _one_or_many(value), list | tuple):
        return value
    if not all(isinstance(item, str) and re.fullmatch(r"\s*\d{1,12}\s*=.+", item) for item in value):
        raise ValueError("should be a token's id and a number, such as 198=-5")
    biases = {int(token): bias for token, _, bias in (item.partition("=") for item in value)}
    if len(biases) < len(value):
        raise ValueError("should name each id once")
    return biases


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
    return name


def _encoding(name: str) -> str:
    try:
        codecs.getincrementaldecoder(name)
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding such as cp1252, latin-1 or shift_jis") from None
    return name


Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_whole_number)]
Threads = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_whole_number)]
Seed = Annotated[int, Field(ge=0, lt=SEED_LIMIT), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
Text = Annotated[str, Field(min_length=0)]  # with a constraint, pydantic also refuses invalid UTF-8
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_one_or_many)]
# `Any`, since `str` refuses the escaped bytes of a file name.
Location = Annotated[Any, AfterValidator(_path), Names.PATH]
ModelName = Annotated[Any, AfterValidator(_path), Names.MODEL]
Locations = Annotated[list[Location], BeforeValidator(_paths_or_records)]
RewardNames = Annotated[
    list[Annotated[Any, AfterValidator(_reward), Names.PATH]],
    BeforeValidator(lambda value: [value] if callable(value) else _one_or_many(value)),
]
Shift = Annotated[float, Field(ge=-(10**6), le=10**6, allow_inf_nan=False)]  # of a logit
# These two are written as a config file can hold them.
Biases = Annotated[
    dict[CountOrZero, Shift],
    BeforeValidator(_biases),
    PlainSerializer(lambda biases: [f"{token}={bias}" for token, bias in biases.items()]),
]
JsonSchema = Annotated[
    Any,
    AfterValidator(_json_schema),
    PlainSerializer(lambda schema: json.dumps(schema) if isinstance(schema, dict) else schema),
    Names.PATH,
]
Device = Annotated[str, AfterValidator(_device)]
Encoding = Annotated[str, AfterValidator(_encoding)]
