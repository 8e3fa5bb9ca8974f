"""Files as a stream of documents, in memory that does not grow with a text file."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TextIO

from gptcli.config.schema import DataConfig
from gptcli.data.decoding import NotTextError, open_text
from gptcli.data.records import Example, document_of, read_records
from gptcli.data.sources import Source, find_sources
from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import END_OF_TEXT

_CHUNK_CHARS = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

# Text comes as chunks, which must be read before the next document is asked for.
StreamedDocument = Iterable[str] | Example


class DocumentReader:
    def __init__(self, locations: Sequence[str], options: DataConfig) -> None:
        self.name = ", ".join(locations)
        self.options = options
        self._skipped: Counter[str] = Counter()
        self.sources = find_sources(locations, options.exclude, self._skipped)

    def leave_out(self, other: "DocumentReader", reason: str) -> None:
        """Skip the files that `other` reads, as `train *.txt --val val.txt` means."""
        taken = {source.path.resolve() for source in other.sources}
        kept = [source for source in self.sources if source.path.resolve() not in taken]
        self._skipped += Counter({reason: len(self.sources) - len(kept)})
        self.sources = kept

    def read(self, *, by_line: bool) -> Iterator[StreamedDocument]:
        skipped = self._skipped.copy()
        files_read = 0
        for source in self.sources:
            try:
                yield from self._read_file(source, by_line)
                files_read += 1
            except NotTextError as error:
                if not source.in_folder:
                    raise
                skipped[error.reason] += 1
        counts = ", ".join(f"{count} {reason}" for reason, count in sorted(skipped.items()))
        if not files_read:
            raise InputError(f"There is no text in {self.name}." + f" Skipped: {counts}." * bool(skipped))
        if skipped:
            notes.info(f"Read {files_read} file{'s' * (files_read > 1)}. Skipped: {counts}.")

    def looks_like_a_list(self) -> bool:
        """Whether the text is many short items, one a line, such as names. Verse and prose are not."""
        lines: list[str] = []
        for source in self.sources[:10]:
            try:
                with open_text(source, self.options.encoding) as file:
                    if not holds_records(source, file, self.options.format):
                        lines += file.read(_CHUNK_CHARS).strip().split("\n")
            except NotTextError:
                continue
        items = sum(
            0 < len(line.encode()) <= 40 and len(line.split()) <= 3 and line.rstrip()[-1:].isalnum()
            for line in lines
        )
        return len(lines) >= 100 and items >= 0.95 * len(lines)

    def _read_file(self, source: Source, by_line: bool) -> Iterator[StreamedDocument]:
        with open_text(source, self.options.encoding) as file:
            if holds_records(source, file, self.options.format):
                documents = self._from_records(source, file)
            else:
                documents = _from_text(file, by_line)
            first = next(documents, None)
            if first is None:
                raise NotTextError("empty", f"{source.name} is empty or blank.")
            yield first
            yield from documents

    def _from_records(self, source: Source, file: TextIO) -> Iterator[StreamedDocument]:
        field = self.options.text_field
        is_data = False
        try:
            for record in read_records(file, source.name):
                document = document_of(record, field)
                if document is None:
                    raise InputError(
                        f"{record.place}: there is no field {field!r}. {record.found()} Name the one to "
                        "read with --set data.text_field=NAME, or read it all with --set data.format=text."
                    )
                is_data = True
                if isinstance(document, Example):
                    yield document
                elif document.strip():
                    yield [document]
        except InputError as error:
            # A folder may hold package.json and the like, but data that breaks off is never skipped.
            if is_data or _mentions(file, field):
                raise
            raise NotTextError("with no text field", str(error)) from None


def holds_records(source: Source, file: TextIO, data_format: str) -> bool:
    if data_format != "auto":
        return data_format != "text"
    if source.suffix:
        return source.suffix in _JSON_SUFFIXES
    start = file.read(_CHUNK_CHARS).lstrip()  # a pipe has no name to go by
    file.seek(0)
    try:
        return isinstance(json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())[0], dict)
    except (ValueError, RecursionError):
        return len(start) > _CHUNK_CHARS // 2 and "\n" not in start and start.startswith(('{"', '[{"'))


def _mentions(file: TextIO, field: str) -> bool:
    """Whether the file or one of its first lines begins with a record of data, however broken."""
    file.seek(0)
    names = "|".join([re.escape(field), "messages", "instruction", "completion"])
    record = rf'(\A[\s\[]*|\n)\{{[^{{}}]*"({names})"\s*:\s*["\[]'
    return bool(re.search(record, file.read(_CHUNK_CHARS)))


def _from_text(file: TextIO, by_line: bool) -> Iterator[StreamedDocument]:
    for _, numbered in itertools.groupby(_numbered_chunks(file, by_line), key=itemgetter(0)):
        chunks = map(itemgetter(1), numbered)
        opening = []
        for chunk in chunks:  # a blank document is none
            opening.append(chunk)
            if chunk.strip():
                yield itertools.chain(opening, chunks)
                break


def _numbered_chunks(file: TextIO, by_line: bool) -> Iterator[tuple[int, str]]:
    """Lines, or parts of long ones, each with the number of its document."""
    number = 0
    at_line_start = True
    while chunk := file.readline(_CHUNK_CHARS):
        ends_line = chunk.endswith("\n")
        if at_line_start and chunk.rstrip() == END_OF_TEXT:
            number += 1
        elif by_line:
            yield number, chunk.removesuffix("\n")
            number += ends_line
        else:
            yield number, chunk
        at_line_start = ends_line
