"""Reading data as earlier releases did, so that their runs resume on the examples that they had.

Nothing else should use this: see `corpus.find_corpus`.
"""

import json
from collections.abc import Iterator
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.documents import DocumentReader, StreamedDocument
from gptcli.data.examples import Document, Example, LeftOut, ShapeParser
from gptcli.data.normalising import RecordParser
from gptcli.data.readers.archives import Allowance
from gptcli.data.readers.records import Layout, Record
from gptcli.data.readers.report import Report
from gptcli.data.readers.sources import Source
from gptcli.data.readers.text import NotTextError, is_seven_bit

_EXAMPLE_FIELDS = ("messages", "instruction", "input", "output", "prompt", "completion")


class Format2Reader(DocumentReader):
    """The release of checkpoint format 2 did not normalise records, and tried UTF-8 before any encoding."""

    is_legacy = True

    def __init__(self, reader: DocumentReader) -> None:
        """It takes over the reader's files, as a pipe cannot be opened twice."""
        vars(self).update(vars(reader))
        self._known_layout = None
        if self.options.encoding and is_seven_bit(self.options.encoding):
            self.options = self.options.model_copy(update={"encoding": None})

    def _parser(self, report: Report) -> RecordParser:
        return _Format2Parser(self.options, report)


class _Format2Parser(RecordParser):
    def __init__(self, options: DataConfig, report: Report) -> None:
        self._shapes, self._text_field = ShapeParser(options, report), options.text_field
        self._alone = {}
        self.layout = self._shapes.layout._replace(is_legacy=True)

    def document(self, record: Record) -> Document | None:
        return self._shapes.document(record)

    def is_surely_data(self, record: Record) -> bool:
        shapes = self._shapes.candidates(tuple(record.fields))
        return self._text_field in record.fields or any(
            shape.beats_text or shape.rejected or shape.prompt == "conversations" for shape in shapes
        )


class Format1Reader(Format2Reader):
    """The first release knew three shapes of example and read no other field.

    It did not open archives or go by splits, and it kept a book's licence.
    """

    _signs_of_data = ("messages", "instruction", "completion")

    def _files(
        self, source: Source, report: Report, allowance: Allowance, held_out: bool
    ) -> Iterator[Source]:
        yield source

    def _documents(
        self, source: Source, by_line: bool, report: Report, held_out: bool
    ) -> Iterator[StreamedDocument]:
        with source.open() as file:
            start = file.read(6)
        if start.startswith((b"BZh", b"\xfd7zXZ")):
            raise NotTextError("binary", f"{source.name} is a binary file, not text.")
        return super()._documents(source, by_line, report, held_out)

    def _parser(self, report: Report) -> RecordParser:
        parser = _Format1Parser(self.options, report)
        field = self.options.text_field
        names = frozenset((field, *_EXAMPLE_FIELDS) if field == "text" else (field,))
        parser.layout = Layout(names, lambda found: not names.isdisjoint(found), unwrap=False, is_legacy=True)
        return parser

    def _kept_text(self, blocks: Iterator[str], source: Source, report: Report) -> Iterator[str]:
        return blocks

    def _check_more_than_readme(self, problem: str) -> None:
        pass


class _Format1Parser(_Format2Parser):
    def document(self, record: Record) -> Document | None:
        fields, is_null = record.fields, False
        if self._text_field == "text":
            if isinstance(fields.get("messages"), list):
                return _conversation(record, fields["messages"])
            for asked, answer in (("instruction", "output"), ("prompt", "completion")):
                if asked in fields and fields.get(answer) is not None:
                    return _exchange(record, asked, answer)
                is_null |= asked in fields and answer in fields
            if fields.get("messages") and "text" not in fields:
                try:
                    turns = json.loads(fields["messages"], strict=False)
                except (TypeError, ValueError, RecursionError):
                    return None
                return _conversation(record, turns) if isinstance(turns, list) else None
            is_null |= "messages" in fields
        if self._text_field not in fields and not is_null:
            return None
        if fields.get(self._text_field) is None or not (text := record.text(self._text_field)).strip():
            raise LeftOut("with a blank text")
        return text


def _exchange(record: Record, asked: str, answer: str) -> Example:
    question = record.text(asked)
    if asked == "instruction" and record.fields.get("input"):
        question = "\n\n".join(filter(None, [question, record.text("input")]))
    messages = {"role": "user", "content": question}, {"role": "assistant", "content": record.text(answer)}
    return Example(messages, templated=asked == "instruction")


def _conversation(record: Record, turns: list[Any]) -> Example:
    messages = (Record(turn if isinstance(turn, dict) else {}, record.place) for turn in turns)
    return Example(tuple({"role": turn.text("role"), "content": turn.text("content")} for turn in messages))
