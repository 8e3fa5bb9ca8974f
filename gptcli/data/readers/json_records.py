"""JSON records: one after another, in an array, or in an array inside an object. One is in memory at a time.

The standard library decodes each record. ijson would refuse the NaN that Python writes for an empty cell,
and would read half of a surrogate pair as a question mark.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from gptcli.data.readers.records import LONGEST_RECORD, Record, RecordLayout, SpelledNumber, too_long
from gptcli.data.readers.report import Report
from gptcli.data.readers.splits import names_splits, split_of
from gptcli.errors import InputError

_CHUNK_CHARS = 1 << 16
_LOOKAHEAD = 64  # characters, so that the end of a chunk never cuts a number short
_MOST_KEYS = 200  # an object with more is no mere wrapper
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string can only mean a tab
_SPELLING_DECODER = json.JSONDecoder(strict=False, parse_float=SpelledNumber)
_SPACE = re.compile(r"\s*")


def read_json(
    file: TextIO, name: str, layout: RecordLayout, report: Report, choose: Callable[[list[str]], list[str]]
) -> Iterator[Record]:
    """The file's records. `choose` picks the splits to read. A file without splits has one, named ""."""
    keys, lists = _wrapped_lists(_Cursor(file, name), layout)
    if layout.list_field in lists:
        lists = [layout.list_field]
    elif layout.list_field and lists:
        raise InputError(f"{name} has no list {layout.list_field!r}. Its lists are: {', '.join(lists[:20])}.")
    if len(lists) > 1 and not (all(map(split_of, lists)) and names_splits(lists)):
        raise InputError(
            f"{name} has several lists: {', '.join(lists[:20])}. Name one with --set data.list_field=NAME."
        )
    if not (chosen := choose(lists if len(lists) > 1 else [""])):
        return
    cursor = _Cursor(file, name, _SPELLING_DECODER if layout.verbatim else _DECODER)
    if lists:
        for key in keys:
            if key not in lists:
                report.ignore(key)
        for key, items in cursor.lists():
            if key in (chosen if len(lists) > 1 else lists):
                yield from (_record(item, f"{name}, {key!r}, item {n}") for n, item in enumerate(items, 1))
    elif cursor.peek() == "[":
        yield from (_record(item, f"{name}, item {n}") for n, item in enumerate(cursor.items(), 1))
        cursor.expect("")
    else:
        for number, _ in enumerate(iter(cursor.peek, ""), 1):
            line, value = cursor.line, cursor.value()
            yield _record(value, f"{name}, line {line}", line == number == 1 and not cursor.peek())


def _record(value: Any, place: str, is_whole_file: bool = False) -> Record:
    if isinstance(value, dict):
        return Record(value, place, is_whole_file)
    return Record({}, place, is_whole_file, cells=(("value", value),))


def _wrapped_lists(cursor: "_Cursor", layout: RecordLayout) -> tuple[list[str], list[str]]:
    """If the file is one object around lists of records: all its keys, and the keys of those lists."""
    keys, lists = [], []
    for key, items in cursor.lists() if layout.unwrap and cursor.peek() == "{" else ():
        keys.append(key)
        if len(keys) > _MOST_KEYS or (layout.list_field is None and layout.fits(keys)):  # a record itself
            return [], []
        are_turns = {"role" in item or "parts" in item for item in items if isinstance(item, dict)}
        if are_turns == {True} and key in layout.names and not (layout.is_legacy or layout.list_field):
            return [], []
        lists += [key] * bool(are_turns)
    return ([], []) if cursor.peek() else (keys, lists)


class _Cursor:
    """A place in a JSON file, from which one value is decoded at a time."""

    def __init__(self, file: TextIO, name: str, decoder: json.JSONDecoder = _DECODER) -> None:
        file.seek(0)
        self._file, self._name, self._decoder = file, name, decoder
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not space, and return it. At the end there is none."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at > _LOOKAHEAD or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {repr(mark) if mark else 'the end'}", self._at)
        self._at += len(mark)

    def value(self) -> Any:
        """The value that `peek` has reached."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOKAHEAD
                if not (may_go_on and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self._invalid("Nested too deeply, or a number is too long", self._at) from None
            else:
                self._move(end)
                return value

    def items(self, opening: str = "[", closing: str = "]") -> Iterator[Any]:
        """The items of an array, or the keys of an object, whose values the caller must pass over."""
        separator = opening
        while separator == opening or self.peek() != closing:
            self.expect(separator)
            separator = ","
            if self.peek() != closing:
                yield self.value()
        self.expect(closing)

    def lists(self) -> Iterator[tuple[str, Iterator[Any]]]:
        """Each key of an object, with the items of its value. A value that is no array has none."""
        for key in self.items("{", "}"):
            self.expect(":")
            if self.peek() == "[":
                yield str(key), (items := self.items())
                deque(items, maxlen=0)  # pass over those that the caller has left
            else:
                yield str(key), iter(())
                self.value()

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the text that is waiting, so that a long record is parsed only a few times."""
        waiting = self._text[self._at :]
        if len(waiting) > LONGEST_RECORD:
            raise too_long(self._name, self.line)
        if more := self._file.read(max(len(waiting), _CHUNK_CHARS)):
            self._text, self._at = waiting + more, 0
        return bool(more)

    def _invalid(self, problem: str, position: int) -> InputError:
        near = self._text[max(position - 20, 0) : position + 20]
        return InputError(f"{self._name}, line {self.line}: not valid JSON ({problem}, near {near!r}).")
