"""Writing a table's rows, with added columns, as CSV, TSV, JSON Lines or Parquet."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from gptcli.data.readers.records import CsvDialect, Record, SpelledNumber
from gptcli.data.tables import Table, cell_text, json_text
from gptcli.errors import InputError, notes

Rows = Iterable[tuple[Record, list[Any]]]  # each with the values of the added columns
_Column = tuple[str, int]  # a name, and how many columns before it have that name

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_GROUP_ROWS = 2048  # of a Parquet row group, which is in memory at once
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]\s*\S")  # with the signs' full-width forms
_NUMBER = re.compile(r"\s*[-+]([0-9]+([.,][0-9]+)*\.?|\.[0-9]+)([eE][-+]?[0-9]+)?%?\s*")


def check_format(out: Path) -> None:
    if out.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot tell the format of {out}. End its name in one of: {', '.join(_SUFFIXES)}.")
    if out.suffix.lower() == ".parquet" and not find_spec("pyarrow"):
        raise InputError(
            f'{out} is Parquet, which needs pyarrow. In a clone of gptcli: pip install ".[parquet]"'
        )


class TableWriter:
    """Writes the rows of one table. It reads that first, since a late row may bring a new column."""

    def __init__(self, table: Table, added: dict[str, type]) -> None:
        """`added` has each added column's name, and the type of its values."""
        self._types: dict[_Column, set[type]] = {}
        self._schemas: list[Any] = []  # the distinct Arrow schemas; None for rows that have none
        self._dialect = CsvDialect()
        for record in table:
            self._dialect = record.dialect
            for column, value in _by_column(record).items():
                self._types.setdefault(column, set()).add(_type_of(value))
            schema = None if record.arrow_row is None else record.arrow_row.schema
            if not any(type(each) is type(schema) and each == schema for each in self._schemas):
                self._schemas.append(schema)
        self._taken = {name.casefold() for name, _ in self._types}
        self.added = {self._free_name(name, "The new column"): kind for name, kind in added.items()}
        with table.reader.sources[0].open() as file:
            self._has_mark = file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE))

    def write(self, file: IO[bytes], suffix: str, rows: Rows) -> None:
        if suffix == ".parquet":
            self._write_parquet(file, rows)
            return
        if suffix != ".jsonl" and (self._has_mark or self._dialect.encoding != "utf-8"):
            file.write(codecs.BOM_UTF8)  # without it, Excel does not read UTF-8
        lines = self._json_lines(rows) if suffix == ".jsonl" else self._csv_lines(rows, suffix)
        file.writelines(map(_encoded, lines))

    def _free_name(self, name: str, what: str) -> str:
        """The name, or else the first of name_2, name_3, ... that no column has."""
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        free = next(each for each in names if each.casefold() not in self._taken)
        self._taken.add(free.casefold())
        if free != name:
            notes.info(f"{what} {name!r} is named {free!r}, as the table has that name already.")
        return free

    def _distinct_names(self) -> dict[_Column, str]:
        return {
            (name, before): self._free_name(name, "The repeated column") if before else name
            for name, before in self._types
        }

    def _json_lines(self, rows: Rows) -> Iterator[str]:
        names = self._distinct_names()
        for record, values in rows:
            fields = {names[column]: value for column, value in _by_column(record).items()}
            yield json_text(fields | dict(zip(self.added, values, strict=True))) + "\n"

    def _csv_lines(self, rows: Rows, suffix: str) -> Iterator[str]:
        dialect = self._dialect._replace(delimiter="\t", hint="") if suffix == ".tsv" else self._dialect

        def line(cells: list[str]) -> str:
            text = io.StringIO()  # the writer quotes a lone CR only if its own lines end in CRLF
            csv.writer(text, delimiter=dialect.delimiter).writerow(cells)
            return text.getvalue().removesuffix("\r\n") + dialect.line_end

        yield dialect.hint + line([*(name for name, _ in self._types), *self.added])
        for record, values in rows:
            cells = map(_by_column(record).get, self._types)
            yield line([*map(cell_text, cells), *(without_formula(cell_text(value)) for value in values)])

    def _write_parquet(self, file: IO[bytes], rows: Rows) -> None:
        import pyarrow
        import pyarrow.parquet

        arrow_types = {bool: "bool", int: "int64", float: "float64", str: "string"}

        def array(values: Iterable[Any], kind: type) -> Any:
            convert = (lambda value: _encoded(cell_text(value))) if kind is str else kind
            return pyarrow.array(
                [None if each is None else convert(each) for each in values], arrow_types[kind]
            )

        keeps_schema = len(self._schemas) == 1 and self._schemas[0] is not None
        names = [] if keeps_schema else list(self._distinct_names().values())

        def group_of(batch: list[tuple[Record, list[Any]]]) -> Any:
            if keeps_schema:
                group = pyarrow.Table.from_batches([record.arrow_row for record, _ in batch]).combine_chunks()
            else:
                cells = [_by_column(record) for record, _ in batch]
                arrays = [
                    array((row.get(column) for row in cells), _common_type(types))
                    for column, types in self._types.items()
                ]
                group = pyarrow.Table.from_arrays(arrays, names)
            for at, (name, kind) in enumerate(self.added.items()):
                group = group.append_column(name, array((values[at] for _, values in batch), kind))
            return group

        groups = map(group_of, batched(rows, _GROUP_ROWS))
        first = next(groups)
        with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(group)


def batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, and one of the rest: `itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def without_formula(text: str) -> str:
    """The text, after an apostrophe if a spreadsheet would run it as a formula. A signed number is none."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _by_column(record: Record) -> dict[_Column, Any]:
    cells, seen = {}, Counter[str]()
    for name, value in record.cells:
        cells[name, seen[name]] = value
        seen[name] += 1
    return cells


def _type_of(value: Any) -> type:
    """A value's type. A number that Parquet's integers or floats cannot hold counts as text."""
    if isinstance(value, SpelledNumber):
        from decimal import Decimal

        return float if Decimal(value.spelling) == Decimal(repr(value)) else str
    if type(value) is int and abs(value) > 1 << 53:
        return _LongInteger if -(1 << 63) <= value < 1 << 63 else str
    return type(value)


class _LongInteger(int):
    """The type of an integer that fits in 64 bits, but not in a float."""


def _common_type(types: set[type]) -> type:
    """The type that holds all the values of a column. Mixed and nested values are written as text."""
    holders: dict[type, set[type]] = {str: set(), bool: {bool}, int: {int, _LongInteger}, float: {int, float}}
    return next((kind for kind, held in holders.items() if types - {type(None)} <= held), str)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half of a surrogate pair is spelled as JSON spells it
