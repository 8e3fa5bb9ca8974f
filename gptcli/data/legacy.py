"""A migration: data as earlier releases read it, so that their runs resume on the examples that they had.

`corpus.find_corpus` keeps a reading only if it has the run's fingerprint. So a reader here need not tell
bad data from files that hold none: it may skip both, and a wrong skip only makes the fingerprint differ.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from gptcli.data.examples import Document, Example, LeftOut
from gptcli.data.files import FileReader, StreamedDocument
from gptcli.data.readers.books import without_gutenberg_licence
from gptcli.data.readers.formats import declared_format, first_json_keys
from gptcli.data.readers.records import Record, RecordLayout
from gptcli.data.readers.report import Note, Report, show
from gptcli.data.readers.sources import STDIN, Source
from gptcli.data.readers.text import is_seven_bit, read_start, reading, text_blocks
from gptcli.data.shapes import ShapeParser
from gptcli.data.text_documents import split_documents
from gptcli.errors import InputError

_EXAMPLE_FIELDS = ("messages", "instruction", "input", "output", "prompt", "completion")


def earlier_readers(data: FileReader, val: FileReader) -> Iterator[list[FileReader]]:
    """The readers of the same training and validation data, for each earlier release from the newest."""
    options = data.options
    if options.encoding and is_seven_bit(options.encoding):  # UTF-8 was tried first, and always fitted
        options = options.model_copy(update={"encoding": None})
    yield [Format2Reader([each.name], options, each.use, each.sources) for each in (data, val)]
    if STDIN not in (*options.path, *options.val):  # which cannot be read twice
        yield [Format1Reader(paths, options, "all") for paths in (options.path, options.val)]


class Format2Reader(FileReader):
    """The reader of 0.1.0, which wrote checkpoint format 2. It took records as they are spelled."""

    is_legacy = True

    def read(
        self, *, by_line: bool, held_out: bool = False, tell: Callable[[Note], None] = show
    ) -> Iterator[StreamedDocument]:
        self.report = Report()
        for source in self.walk(self.report, held_out):
            documents = self._documents(source, by_line, held_out)
            try:
                yield next(documents)
            except (StopIteration, InputError):
                continue
            yield from documents

    def format_of(self, source: Source) -> str:
        if declared := declared_format(source, self.options.format):
            return declared
        is_text = source.suffix or first_json_keys(read_start(source, self.options.encoding)) is None
        return "text" if is_text else "json"

    def _documents(self, source: Source, by_line: bool, held_out: bool) -> Iterator[StreamedDocument]:
        if (data_format := self.format_of(source)) == "text":
            yield from split_documents(self._text(source), by_line) if source.held_out == held_out else ()
            return
        shapes = ShapeParser(self.options, self.report.ignore)
        for record in self.records_in(source, data_format, self._layout(shapes), self.report, held_out):
            if source.in_folder and source.suffix == ".json" and self._is_settings(record, shapes):
                return
            try:
                document = self._document(record, shapes)
            except LeftOut as reason:
                self.report.left_out[str(reason)] += 1
                continue
            if document is None:
                raise InputError(f"{record.place} has no shape that was known then.")
            yield document if isinstance(document, Example) else [document]

    def _is_settings(self, record: Record, shapes: ShapeParser) -> bool:
        is_data = self.options.text_field in record.fields or any(
            shape.beats_text or shape.rejected or shape.prompt == "conversations"
            for shape in shapes.candidates(tuple(record.fields))
        )
        return record.is_whole_file and not is_data

    def _text(self, source: Source) -> Iterator[str]:
        return without_gutenberg_licence(text_blocks(source, self.options.encoding), source.name, self.report)

    def _layout(self, shapes: ShapeParser) -> RecordLayout:
        return shapes.layout._replace(is_legacy=True)

    def _document(self, record: Record, shapes: ShapeParser) -> Document | None:
        return shapes.document(record)


class Format1Reader(Format2Reader):
    """The reader of the first release, which knew three shapes of example and read no other field.

    It did not open archives, bzip2 or xz, did not go by splits, and kept a book's licence.
    """

    def walk(self, report: Report, held_out: bool) -> Iterator[Source]:
        for source in self.sources:
            with reading(source), source.open() as file:
                if file.read(6).startswith((b"BZh", b"\xfd7zXZ")):
                    continue
            yield source

    def _text(self, source: Source) -> Iterator[str]:
        return text_blocks(source, self.options.encoding)

    def _layout(self, shapes: ShapeParser) -> RecordLayout:
        field = self.options.text_field
        names = (field, *_EXAMPLE_FIELDS) if field == "text" else (field,)
        return RecordLayout.of(*names)._replace(unwrap=False, is_legacy=True)

    def _document(self, record: Record, shapes: ShapeParser) -> Document | None:
        fields, text_field, is_null = record.fields, self.options.text_field, False
        if text_field == "text":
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
        if text_field not in fields and not is_null:
            return None
        if fields.get(text_field) is None or not (text := record.text(text_field)).strip():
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
