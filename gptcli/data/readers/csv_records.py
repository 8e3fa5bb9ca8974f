"""The rows of CSV and TSV files, as programs and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import TextIO

from gptcli.data.readers.records import LONGEST_RECORD, CsvDialect, Record, RecordLayout, bounded_lines
from gptcli.data.readers.report import Report
from gptcli.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # in no text, so that a single column may hold commas without quotes
_TITLE_LINES = 20  # that a spreadsheet may have above its header
_TRIED_ROWS = 3  # below a header, to tell a table from prose
_HEADER_CHARS = 1 << 20
_COLUMN_NAME = re.compile(r"(?!\d)[\w#][\w#.()/-]*( [\w#.:()/-]+){0,3}")
_OPEN_QUOTE = r"""(?:[^"]|"[^"]*")*+(?<![^,;\t|"])"[^"]*"""  # a row that ends inside a quoted cell


def read_csv(
    file: TextIO, name: str, layout: RecordLayout, report: Report, *, tabs: bool
) -> Iterator[Record]:
    """The rows below the header. A column's name matches the layout's whatever its case."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    found = _find_header(file, layout, "\t" + _DELIMITERS if tabs else _DELIMITERS)
    header_line, delimiter, header, header_text = found
    for column in sorted(layout.names):
        if header.count(column) > 1:
            raise InputError(f"{name}, line {header_line}: two columns are named {column!r}. Rename one.")
    is_tsv = tabs and delimiter == "\t"
    tabs |= delimiter == "\t" and not layout.is_legacy
    spaced = delimiter + " " in header_text
    if layout.verbatim:  # a space after a delimiter is part of the cell, unless the header has one after each
        spaced &= header_text.count(delimiter) == header_text.count(delimiter + " ")
    rows = partial(_rows, file, name, header_line, delimiter, spaced)
    quoted = not tabs or _follows_csv_quoting(rows, 1 if layout.is_legacy else len(header))
    if layout.verbatim:
        dialect = _dialect(file, "," if is_tsv or delimiter == _NO_DELIMITER else delimiter)
        if (above := header_line - len(_lines(header_text))) > bool(dialect.hint):
            report.remark(
                "title", f"{name}: the header is on line {above + 1}. What is above it is left out."
            )
        written = next(csv.reader([header_text], delimiter=delimiter, skipinitialspace=spaced), [])
        yield from _verbatim_rows(rows(quoted=quoted), name, header, written, dialect)
        return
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


def _dialect(file: TextIO, delimiter: str) -> CsvDialect:
    file.seek(0)
    first = file.readline(_HEADER_CHARS)
    hint = first if first.rstrip("\r\n") == f"sep={delimiter}" else ""
    return CsvDialect(delimiter, "\r\n" if first.endswith("\r\n") else "\n", hint, file.encoding)


def _verbatim_rows(
    rows: Iterator[tuple[int, list[str]]],
    name: str,
    header: list[str],
    written: list[str],
    dialect: CsvDialect,
) -> Iterator[Record]:
    """Every row, also a blank or a broken one. `written` is the header as it stands in the file."""
    width, empty_lines = len(header), []
    for number, row in rows:
        if len(row) < 2 and not _is_filled(
            row
        ):  # an empty line is a blank cell of a single column, unless it ends the file
            empty_lines += [(number, row)] * (width == 1)
            continue
        for line, cells in (*empty_lines, (number, row)):
            problem = "this row repeats the header." if cells == written and width > 1 else None
            if any(extra := cells[width:]):
                problem = f"the header has {width} fields and this row {len(cells)}. The rest is {extra}."
            padded = [*cells, *[""] * width]
            fields = dict(zip(header, padded, strict=False))
            named = tuple(zip(written, padded, strict=False))
            yield Record(fields, f"{name}, line {line}", cells=named, problem=problem, dialect=dialect)
        empty_lines = []


def table_format(start: str, layout: RecordLayout) -> str | None:
    """`csv` or `tsv`, if a text begins with the header of a table of records and rows as wide as that."""
    first, _, rest = start.partition("\n")
    if layout.verbatim and first.strip('"') in layout.names and rest.strip():  # a table of one column
        return "csv"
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
                    if layout.fits([name for name in names if is_tab or layout.verbatim or name != "text"]):
                        return "tsv" if is_tab else "csv"
    return None


def apparent_header(start: str) -> list[str]:
    """The names of the columns, if a text begins as a table does. Prose has a space after its commas."""
    first = start.partition("\n")[0]
    for delimiter in "\t,;":
        names = [name.strip('"') for name in first.removeprefix(delimiter).split(delimiter)]
        if all(map(_COLUMN_NAME.fullmatch, names)) and table_format(start, RecordLayout.of(*names)):
            return names
    return []


def _is_filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _find_header(file: TextIO, layout: RecordLayout, delimiters: str) -> tuple[int, str, list[str], str]:
    """The header's last line, delimiter, names and text. It is the first row, unless that is a title."""
    lines = _lines(file.read(_HEADER_CHARS))
    first = None
    widest_above = dict.fromkeys(delimiters, 0)
    begun = ""
    for number, end in enumerate(lines, 1):
        line, begun = begun + end, ""
        if layout.verbatim and re.fullmatch(_OPEN_QUOTE, line):  # a column's name may hold a line break
            begun = line
            continue
        line = line.rstrip("\r\n")
        if not line.strip() or re.fullmatch("sep=.", line):  # Excel's hint
            continue
        splits = {
            mark: _names(next(csv.reader(_lines(line), delimiter=mark)), layout.names) for mark in delimiters
        }
        for mark, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            header = number, mark if len(names) > 1 else _NO_DELIMITER, names, line
            width = sum(map(bool, names))
            # pandas leaves the column of its index without a name.
            if width + (names[:1] == [""]) > widest_above[mark] and layout.fits(names):
                return header
            first = first or header
            widest_above[mark] = max(widest_above[mark], width)
    return first or (len(lines), ",", [], "")


def _lines(text: str) -> list[str]:
    """The first lines of a text, with their ends."""
    return list(itertools.islice(io.StringIO(text, newline=""), _TITLE_LINES))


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
    file: TextIO, name: str, header_line: int, delimiter: str, spaced: bool, *, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it begins."""
    file.seek(0)
    lines = itertools.islice(bounded_lines(file, name), header_line, None)
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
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
