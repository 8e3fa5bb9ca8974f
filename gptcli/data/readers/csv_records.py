"""The rows of CSV and TSV files, as programs and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import TextIO

from gptcli.data.readers.records import LONGEST_RECORD, Record, RecordLayout, bounded_lines
from gptcli.data.readers.report import Report
from gptcli.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # in no text, so that a single column may hold commas without quotes
_TITLE_LINES = 20  # that a spreadsheet may have above its header
_TRIED_ROWS = 3  # below a header, to tell a table from prose
_HEADER_CHARS = 1 << 20


def read_csv(
    file: TextIO, name: str, layout: RecordLayout, report: Report, *, tabs: bool
) -> Iterator[Record]:
    """The rows below the header. A column's name matches the layout's whatever its case."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    header_line, delimiter, header = _find_header(file, layout, "\t" + _DELIMITERS if tabs else _DELIMITERS)
    for column in sorted(layout.names):
        if header.count(column) > 1:
            raise InputError(f"{name}, line {header_line}: two columns are named {column!r}. Rename one.")
    tabs |= delimiter == "\t" and not layout.is_legacy
    rows = partial(_rows, file, name, header_line, delimiter)
    quoted = not tabs or _follows_csv_quoting(rows, 1 if layout.is_legacy else len(header))
    for number, row in rows(quoted=quoted):
        if not _is_filled(row):
            continue
        # Files that were joined repeat their header. In a single column, that word may as well be a text.
        if row == header and (len(header) > 1 or layout.is_legacy):
            report.left_out["that repeat the header"] += 1
            continue
        place = f"{name}, line {number}"
        if any(row[len(header) :]) or (not quoted and len(row) < len(header)):
            raise InputError(
                f"{place}: the header has {len(header)} fields and this row {len(row)}. "
                f"Put a text that holds {delimiter!r} or a line break in double quotes."
            )
        yield Record(dict(zip(header, itertools.chain(row, itertools.repeat("")), strict=False)), place)


def table_format(start: str, layout: RecordLayout) -> str | None:
    """`csv` or `tsv`, if a text begins with the header of a table of records and rows as wide as that."""
    for delimiter in "\t,;":
        # Prose may well begin "Text, sound and pictures", but it seldom has tabs.
        is_tab = delimiter == "\t"
        titles = _TITLE_LINES if is_tab else 0
        if delimiter not in start:
            continue
        with suppress(csv.Error):
            filled = filter(_is_filled, csv.reader(io.StringIO(start), delimiter=delimiter))
            rows = list(itertools.islice(filled, titles + 1 + _TRIED_ROWS))
            for at, header in enumerate(rows[: titles + 1], 1):
                if len(header) > 1 and {len(row) for row in rows[at : at + _TRIED_ROWS]} == {len(header)}:
                    names = _names(header, layout.names)
                    if layout.fits([name for name in names if is_tab or name != "text"]):
                        return "tsv" if is_tab else "csv"
    return None


def _is_filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _find_header(file: TextIO, layout: RecordLayout, delimiters: str) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names. It is the first row, unless that is a title above it."""
    lines = file.read(_HEADER_CHARS).split("\n", _TITLE_LINES)[:_TITLE_LINES]
    first = None
    widest_above = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(lines, 1):
        if not line.strip() or re.fullmatch("sep=.", line):  # Excel's hint
            continue
        splits = {mark: _names(next(csv.reader([line], delimiter=mark)), layout.names) for mark in delimiters}
        for mark, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            header = number, mark if len(names) > 1 else _NO_DELIMITER, names
            width = sum(map(bool, names))
            # pandas leaves the column of its index without a name.
            if width + (names[:1] == [""]) > widest_above[mark] and layout.fits(names):
                return header
            first = first or header
            widest_above[mark] = max(widest_above[mark], width)
    return first or (len(lines), ",", [])


def _names(cells: list[str], wanted: Collection[str]) -> list[str]:
    names = [cell.strip().strip('"') for cell in cells]
    missing = {column.casefold(): column for column in sorted(wanted) if column not in names}
    return [name if name in wanted else missing.get(name.casefold(), name) for name in names]


def _follows_csv_quoting(rows: Callable[..., Iterator[tuple[int, list[str]]]], width: int) -> bool:
    """Whether a TSV file's quotes follow CSV's rules, as a spreadsheet's do and most programs' do not."""
    try:
        joins_lines = sum("\n" in cell for _, row in rows(quoted=True) for cell in row)
    except InputError:
        return False
    # Quotes are stray if the lines that they join are each a whole row, as those of a real cell are not.
    is_ragged = (_is_filled(row) and len(row) != width for _, row in rows(quoted=False))
    return not joins_lines or width < 2 or any(is_ragged)


def _rows(
    file: TextIO, name: str, header_line: int, delimiter: str, *, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it begins."""
    file.seek(0)
    lines = itertools.islice(bounded_lines(file, name), header_line - 1, None)
    header = next(lines, "")
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter + " " in header,
    )
    number = header_line + 1
    try:
        for row in reader:
            yield number, row
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        reason = str(error).replace(f"'{delimiter}'", "the end of the field")
        raise InputError(
            f"{name}, line {number}: not valid CSV ({reason}). "
            "Close each quote, and double those inside a text."
        ) from None
