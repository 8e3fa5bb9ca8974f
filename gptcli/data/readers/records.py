"""Records: the named fields of one row or object, whatever kind of file it comes from."""

import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from gptcli.errors import InputError

LONGEST_RECORD = 1 << 28  # characters
UNREAD = ...  # the value of a column that was not loaded


class RecordLayout(NamedTuple):
    """The fields that a reader looks for, by which it finds a table's header or a JSON file's records."""

    names: frozenset[str]  # the fields that may be looked at
    fits: Callable[[Collection[str]], bool]  # whether fields of these names make a record
    list_field: str | None = None  # the key of a JSON object that holds them
    unwrap: bool = True  # whether to look for that key at all
    is_legacy: bool = False  # read tables as 0.1.0 did, for a run that it began
    verbatim: bool = False  # keep every row and column as it was, for a table that is written out again

    @classmethod
    def of(cls, *names: str, list_field: str | None = None) -> "RecordLayout":
        return cls(frozenset(names), lambda found: any(name in found for name in names), list_field)


class SpelledNumber(float):
    """A JSON number with its spelling, since a float would turn 1.10 into 1.1 and drop a 20th digit."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class CsvDialect(NamedTuple):
    """How a CSV or TSV file was written, so that it can be written back in the same way."""

    delimiter: str = ","  # for a file that is not TSV
    line_end: str = "\n"
    hint: str = ""  # Excel's first line, such as "sep=;"
    encoding: str = "utf-8"


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str  # file and line, for messages
    is_whole_file: bool = False  # as a file of settings is
    # With a `verbatim` layout:
    cells: tuple[tuple[str, Any], ...] = ()  # each column's name and value as written; names may repeat
    problem: str | None = None  # why the row cannot be used, though it keeps its place
    arrow_row: Any = None  # of a Parquet file: the row as a record batch, with its types
    dialect: CsvDialect = CsvDialect()

    def text(self, name: str) -> str:
        """The text of a field that the record must have."""
        if name not in self.fields:
            raise InputError(f"{self.place}: there is no field {name!r}. {self.found()}")
        return as_text(self.fields[name], f"{self.place}: {name!r}")

    def found(self) -> str:
        """A sentence that lists the record's fields, for errors."""
        return f"The fields found are: {', '.join(list(self.fields)[:20]) or 'none'}."


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
        if len(line) > LONGEST_RECORD:
            raise too_long(name, number)
        yield line


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a record may have at most {LONGEST_RECORD:,} characters. Split it."
    )


def folded(name: str) -> str:
    """A field's name in snake case: `answerKey` and `Answer key` are both `answer_key`."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name.strip()).lower()


def is_missing(value: Any) -> bool:
    """Whether a value is null, empty, or pandas' NaN for an empty cell. 0 and false are values."""
    return value is None or value != value or (isinstance(value, str | bytes | list | dict) and not value)


def as_text(value: Any, place: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)  # a spreadsheet's export writes the answer 42 as a number
    if isinstance(value, bytes):  # some writers of Parquet do not mark their strings as such
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if not isinstance(value, str):
        raise InputError(
            f"{place} should be text, not {'null' if value is None else reprlib.repr(value):.60}."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half of a surrogate pair, {value[error.start]!a}.") from None
    return value.replace("\r\n", "\n").replace("\r", "\n")
