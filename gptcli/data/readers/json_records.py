"""JSON records: one after another, in an array, or in an array inside an object. One is in memory at a time.

This drives the standard library's decoder, since streaming parsers would lose files that people bring. ijson
refuses NaN, raw tabs and integers over 64 bits, json-stream is several times slower, and neither names the
line of an error.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from gptcli.data.readers.records import LONGEST_RECORD, Record, RecordLayout, bounded_lines, too_long
from gptcli.data.readers.report import Report
from gptcli.data.readers.splits import names_splits, split_of
from gptcli.errors import InputError

_CHUNK_CHARS = 1 << 16
_MOST_KEYS = 200  # an object with more is no mere wrapper
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string can only mean a tab
_SPACE = re.compile(r"\s*")


def read_json(
    file: TextIO, name: str, layout: RecordLayout, report: Report, choose: Callable[[list[str]], list[str]]
) -> Iterator[Record]:
    """The file's records. `choose` picks the splits to read. A file without splits has one, named ""."""
    stream = _JsonCursor(file, name)
    opening = stream.peek()
    lists, others = stream.outline(layout) if opening == "{" and layout.unwrap else ([], [])
    if layout.list_field in lists:
        lists, others = [layout.list_field], [key for key in lists + others if key != layout.list_field]
    elif layout.list_field and lists:
        raise InputError(f"{name} has no list {layout.list_field!r}. Its lists are: {', '.join(lists[:20])}.")
    if len(lists) > 1 and not (all(map(split_of, lists)) and names_splits(lists)):
        raise InputError(
            f"{name} has several lists: {', '.join(lists[:20])}. Name one with --set data.list_field=NAME."
        )
    if not (chosen := choose(lists if len(lists) > 1 else [""])):
        return
    file.seek(0)
    stream = _JsonCursor(file, name)
    if lists:
        for key in others:
            report.ignore(key)
        for key in stream.keys():  # noqa: SIM118 (it is no dictionary)
            if key in lists and (len(lists) == 1 or key in chosen) and stream.peek() == "[":
                yield from _numbered(stream.items(), f"{name}, {key!r}")
            else:
                stream.skip()
    elif opening == "[":
        yield from _numbered(stream.items(), name)
        stream.expect("", "Extra data")
    else:
        yield from _lines(file, name)


def _record(value: Any, place: str, is_whole_file: bool = False) -> Record:
    return Record(value if isinstance(value, dict) else {}, place, is_whole_file)


def _numbered(values: Iterator[Any], name: str) -> Iterator[Record]:
    return (_record(value, f"{name}, item {number}") for number, value in enumerate(values, 1))


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    """JSON Lines, parsed a line at a time, which is quickest, until a record spans several lines."""
    lines = enumerate(bounded_lines(file, name), 1)
    upcoming = next(lines, None)
    for following in itertools.chain(lines, [None]):
        if upcoming is None:
            return
        number, line = upcoming
        upcoming = following
        if not line.isspace():
            try:
                value = _DECODER.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                if not getattr(error, "msg", "").startswith(("Expecting", "Extra data")):
                    raise _refusal(error, name, number, getattr(error, "colno", 0)) from None
                unparsed = line + (following[1] if following else "")
                yield from _JsonCursor(file, name, unparsed, number).records()
                return
            yield _record(value, f"{name}, line {number}", number == 1 and following is None)


class _JsonCursor:
    """A cursor in JSON text, which decodes one value at a time and reads more text as it needs it."""

    def __init__(self, file: TextIO, name: str, text: str = "", line: int = 1) -> None:
        self._file, self._name = file, name
        self._text, self._at = text, 0
        self._origin = (line, 1)  # the line and column at which `_text` begins

    def peek(self) -> str:
        """The next character that is not space, or none at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, character: str, problem: str) -> None:
        if self.peek() != character:
            raise self._refuse(json.JSONDecodeError(problem, self._text, self._at))
        self._at += len(character)

    def records(self) -> Iterator[Record]:
        first_line, number = self._origin[0], 0
        while self.peek():
            value = self._value()
            number += 1
            place = f"item {number}" + f" from line {first_line}" * (first_line > 1)
            yield _record(value, f"{self._name}, {place}", first_line == number == 1 and not self.peek())

    def items(self) -> Iterator[Any]:
        return (self._value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """The keys of an object. The caller reads or skips each one's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                self.expect('"', "Expecting property name enclosed in double quotes")
            key = self._value()
            self.expect(":", "Expecting ':' delimiter")
            yield key

    def skip(self) -> set[bool]:
        """Pass over a value. If it is a list, whether each object in it is the turn of a conversation."""
        if self.peek() != "[":
            self._value()
            return set()
        return {"role" in item or "parts" in item for item in self.items() if isinstance(item, dict)}

    def outline(self, layout: RecordLayout) -> tuple[list[str], list[str]]:
        """The keys that hold lists of records and the other keys, if the file is one object around them."""
        lists: list[str] = []
        others: list[str] = []
        in_list = False
        try:
            for key in self.keys():
                if len(lists) + len(others) > _MOST_KEYS:
                    return [], []
                if layout.list_field is None and layout.fits([*lists, *others, key]):  # it is a record itself
                    return [], []
                in_list = self.peek() == "["
                objects = self.skip()
                if objects == {True} and key in layout.names and not (layout.is_legacy or layout.list_field):
                    return [], []
                (lists if objects else others).append(key)
        except InputError:
            if lists or in_list:
                raise
            return [], []  # reading it as lines gives the better message
        return ([], []) if self.peek() else (lists, others)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self.expect(opening, f"Expecting '{opening}'")
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self.expect(closing, f"Expecting ',' or '{closing}'")

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                # A number may go on in the next chunk.
                if type(value) not in (int, float) or end < len(self._text) - 16 or not self._read_more():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_go_on and self._read_more()):
                    if error.colno == 1 and self._text[error.pos : error.pos + 1] in ("{", ""):
                        error.pos = max(error.pos - 1, 0)  # the line before was cut short
                    raise self._refuse(error) from None
            except (InputError, UnicodeError):  # from reading more
                raise
            except (ValueError, RecursionError) as error:
                raise self._refuse(error) from None

    def _read_more(self) -> bool:
        """Double the text that is waiting, so that a long record is parsed only a few times."""
        waiting = len(self._text) - self._at
        if waiting > LONGEST_RECORD:
            raise too_long(self._name, self._place(self._at)[0])
        if more := self._file.read(max(waiting, _CHUNK_CHARS)):
            self._origin = self._place(self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _place(self, position: int) -> tuple[int, int]:
        line, column = self._origin
        if breaks := self._text.count("\n", 0, position):
            return line + breaks, position - self._text.rindex("\n", 0, position)
        return line, column + position

    def _refuse(self, error: Exception) -> InputError:
        return _refusal(error, self._name, *self._place(getattr(error, "pos", self._at)))


def _refusal(error: Exception, name: str, line: int, column: int) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{name}, line {line}: not valid JSON ({error.msg}, column {column}).")
    return InputError(f"{name}, line {line}: the JSON is nested too deeply, or a number is too long.")
