"""Reading a table's rows with every column as it was, and filling a template from them."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.classes import FilledText
from gptcli.data.documents import DocumentReader
from gptcli.data.readers.csv_records import apparent_header
from gptcli.data.readers.formats import format_of
from gptcli.data.readers.records import Record, RecordLayout, SpelledNumber, as_text, is_missing
from gptcli.data.readers.report import show
from gptcli.data.readers.sources import RECORD_FORMATS, Source, suffix_of
from gptcli.data.readers.text import read_start
from gptcli.errors import InputError

_PLACE = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")
_LITERAL_BRACES = "For a brace itself, write it twice: {{ or }}."
NAME_THE_TEXT = 'Name the one with the text: --template "{COLUMN}"'
_AS_LINES = "To take each line as a text: --set data.format=text"


class Template:
    """A text with `{column}` places. `{?column}` may be blank, and `{{` and `}}` are braces."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = _PLACE.split(text)
        if any("{" in part or "}" in part for part in parts[::2]):
            raise InputError(
                f"The template {text!r:.80} has a brace that is not around a column's name. {_LITERAL_BRACES}"
            )
        self._parts = parts[:1]  # plain text and the insides of places, in turn
        for place, words in zip(parts[1::2], parts[2::2], strict=True):
            if place in ("{{", "}}"):
                self._parts[-1] += place[0] + words
            else:
                self._parts += [place[1:-1], words]
        self.columns = tuple(dict.fromkeys(place.removeprefix("?") for place in self._parts[1::2]))
        if not self.columns:
            raise InputError(
                f"The template {text!r:.80} names no column. Put one in braces, as in 'Summarise: {{text}}'."
            )

    def reading(self, column: str) -> "Template":
        """The same text, with this column in every place."""
        return Template(_PLACE.sub(lambda m: m[0] if m[0] in ("{{", "}}") else f"{{{column}}}", self.text))

    def fill(self, record: Record) -> str:
        """The text for one row. Raises `InputError` if the row is broken, or a field is missing or blank."""
        if record.problem:
            raise InputError(f"{record.place}: {record.problem}")
        parts = [_filled(part, record) if at % 2 else part for at, part in enumerate(self._parts)]
        return parts[1] if parts[::2] == ["", ""] else FilledText.of(parts)


def _filled(place: str, record: Record) -> str:
    name = place.removeprefix("?")
    value = record.fields.get(name)
    text = "" if is_missing(value) else as_text(cell_text(value), f"{record.place}: {name!r}")
    if not text.strip() and name == place:
        problem = f"the field {name!r} is blank" if name in record.fields else f"there is no field {name!r}"
        raise InputError(f"{record.place}: {problem}.")
    return text


class Table:
    """The rows of a file, as often as they are asked for. Each has `cells`, and none is left out.

    `wanted` has the columns that will be read, or a layout. Each line of a text file is a row, whose one
    column has the first of those names, or `line_field`.
    """

    has_blank_lines = False  # whether a blank line of a text file is a row too
    advice = ""  # for a table that lacks a wanted column

    def __init__(
        self, location: str, data: DataConfig, wanted: Collection[str] | RecordLayout, line_field: str = ""
    ) -> None:
        if isinstance(wanted, RecordLayout):
            layout, names = wanted, []
        else:
            names = list(wanted)
            layout = RecordLayout.of(*names, list_field=data.list_field)
        self._layout, self._wanted = layout._replace(verbatim=True), names
        self._line_field = line_field or names[0]
        # `data.format` may be meant for the training data, so the file's name comes first.
        options = data.updated(format="auto") if suffix_of(location) in RECORD_FORMATS else data
        self.reader = DocumentReader([location], options)

    def __iter__(self) -> Iterator[Record]:
        for record in self.reader.records(self._layout, self._line_field, self.has_blank_lines):
            yield record if record.cells else record._replace(cells=tuple(record.fields.items()))

    def check(self) -> int:
        """Read the table through, so that a broken one is refused before any work. Returns its length."""
        self._refuse_other_tables()
        count, found = 0, dict[str, Any]()
        for record in self:
            count += 1
            found |= record.fields
        if not count:
            raise InputError(f"There are no rows in {self.reader.name}.")
        if len(self._wanted) > 1 and all(map(self._is_text, self.reader.sources)):
            raise InputError(
                f"{self.reader.sources[0].name} has lines of text, which cannot fill several columns "
                f"({', '.join(self._wanted)}). Give a table that has them, or a --template with one."
            )
        require_columns(self._wanted, found, self.reader.name, self.advice)
        for note in self.reader.report.notes():
            show(note)
        return count

    def _is_text(self, source: Source) -> bool:
        options = self.reader.options
        return format_of(source, options.format, options.encoding, self._layout) == "text"

    def _refuse_other_tables(self) -> None:
        """Refuse a table that would be read as lines, as it has neither a suffix nor a wanted column."""
        encoding = self.reader.options.encoding
        for source in self.reader.sources if self.reader.options.format == "auto" else ():
            if self._is_text(source) and (header := apparent_header(read_start(source, encoding))):
                advice = ". ".join(filter(None, (self.advice, _AS_LINES)))
                require_columns(self._wanted, header, source.name, advice)


def require_columns(wanted: Iterable[str], found: Collection[str], name: str, advice: str = "") -> None:
    """Refuse the table `name` unless it has all the wanted columns."""
    for column in wanted:
        if column not in found:
            braces = "" if re.fullmatch(r"[\w .-]+", column) else _LITERAL_BRACES
            sentences = f"{name} has no column {column!r}.", Record(dict.fromkeys(found), name).found()
            raise InputError(" ".join(filter(None, (*sentences, braces, advice))))


def cell_text(value: Any) -> str:
    """A value as the text of a cell: null is empty, and a list or an object is JSON."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # some writers of Parquet do not mark their strings as such
            return value.decode()
        return base64.b64encode(value).decode()
    if isinstance(value, bool | int | float | list | tuple | dict):
        return json_text(value)
    return "" if value is None else str(value)


def json_text(value: Any) -> str:
    """A value as one line of JSON, in which numbers keep the spelling that they were read with."""
    if isinstance(value, SpelledNumber):
        return value.spelling
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(key)}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(json_text, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=cell_text)
