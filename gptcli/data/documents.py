"""Files as a stream of documents, in memory that does not grow with them."""

import copy
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from gptcli.config.schema import DataConfig
from gptcli.data.examples import Example, LeftOut
from gptcli.data.normalising import RecordParser
from gptcli.data.readers.archives import Allowance, Archive, archive_kind
from gptcli.data.readers.books import epub_as_text, without_gutenberg_licence
from gptcli.data.readers.compression import UnreadableError
from gptcli.data.readers.formats import format_of, read_records
from gptcli.data.readers.records import Layout, Record, bounded_lines
from gptcli.data.readers.report import Note, Report, counts
from gptcli.data.readers.sources import Source, choose_files, find_sources, is_about_the_data, suffix_of
from gptcli.data.readers.splits import Use, choose
from gptcli.data.readers.text import SPREADSHEETS, NotTextError, open_text, read_start, reading, text_blocks
from gptcli.errors import InputError, notes
from gptcli.storage.hashing import file_sha256
from gptcli.tokenizer.base import END_OF_TEXT

_AS_TEXT = " To read it all as text: --set data.format=text"
_NO_FIELD = "with no text field"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_UNREADABLE_DATA = (*SPREADSHEETS, ".arrow", ".feather", ".pkl", ".h5", ".db", ".sqlite", ".7z", ".rar")
_MOST_BLANK_CHUNKS = 1024  # a longer stretch of space is taken for a document, so as not to hold it all
# A line of its own. With the text first and the look back after it, the search is far quicker.
_BREAK = re.compile(rf"{re.escape(END_OF_TEXT)}(?<![^\n]{re.escape(END_OF_TEXT)})[^\S\n]*(?:\n|\Z)")

# Text comes as chunks, which must be read before the next document is asked for.
StreamedDocument = Iterable[str] | Example


def show(note: Note) -> None:
    notes.log(*note)


class DocumentReader:
    """Finds the files at once, and reads them as often as it is asked to."""

    _signs_of_data: tuple[str, ...] = ("messages", "instruction", "completion", "conversations", "chosen")
    is_legacy = False  # whether it stands for an earlier release, which also split the data otherwise

    def __init__(self, locations: Sequence[str], options: DataConfig, use: Use = "eval") -> None:
        self.name = ", ".join(locations)
        self.options = options
        self._use = use
        self._found = Report()
        self.sources = find_sources(locations, options.exclude, self._found, use)
        self.report = self._found  # of the latest reading
        # Those with a validation split. Of archives and JSON files that is only known once they are read.
        self._with_held_out = {source.path for source in self.sources if source.held_out}
        self._known_layout: tuple[DataConfig, Layout] | None = None
        self._is_mostly_json = _is_mostly_json([source.name for source in self.sources])

    @property
    def has_held_out(self) -> bool:
        return bool(self._with_held_out)

    def leave_out(self, other: "DocumentReader", reason: str) -> None:
        """Skip the files that `other` reads, as `train *.txt --val val.txt` means."""
        taken = {source.path.resolve() for source in other.sources}
        kept = [source for source in self.sources if source.path.resolve() not in taken]
        self._found.skipped += Counter({reason: len(self.sources) - len(kept)})
        self.sources = kept

    def size(self) -> int:
        """The bytes of the files, as they are stored."""
        return sum(source.path.stat().st_size for source in self.sources)

    def checksums(self) -> list[str]:
        return [self._checksum(source) for source in self.sources]

    def settings(self) -> list[object]:
        """With `checksums` and `by_line`, all that decides what is read and told."""
        options = self.options.model_dump(exclude={"path", "val", "documents", "control_tokens"})
        sources = [[source.suffix, source.in_folder, source.held_out] for source in self.sources]
        readmes = [is_about_the_data(source.name) for source in self.sources]
        return [type(self).__name__, self._use, options, list(self._found.notes()), sources, readmes]

    def read(
        self, *, by_line: bool, held_out: bool = False, tell: Callable[[Note], None] = show
    ) -> Iterator[StreamedDocument]:
        """In file order. `held_out` asks for the validation split, after the rest has been read."""
        report = self.report = Report() if held_out else copy.deepcopy(self._found)
        unread_data, has_more_than_readme = "", False
        for source in self._all_files(report, held_out):
            try:
                yield from self._documents(source, by_line, report, held_out)
                report.files += 1
                has_more_than_readme |= not (source.in_folder and is_about_the_data(source.name))
            except NotTextError as error:
                if not source.in_folder:
                    raise
                report.skipped[error.reason] += 1
                if error.reason == _NO_FIELD or source.suffix in _UNREADABLE_DATA:
                    unread_data = unread_data or str(error)
        if not report.files:
            skipped = f" Skipped: {counts(report.skipped)}. {unread_data}".rstrip() * bool(report.skipped)
            raise InputError(
                f"There is no text in {'the validation split of ' * held_out}{self.name}.{skipped}"
            )
        if unread_data and not has_more_than_readme:
            self._check_more_than_readme(unread_data)
        if unread_data:
            report.remark("unread data", f"The first skipped file that may hold data: {unread_data}")
        for note in report.notes():
            tell(note)

    def records(self, layout: Layout, line_field: str) -> Iterator[Record]:
        """As they stand. Each line of a text file that is not blank is a record with that one field."""
        report = self.report = copy.deepcopy(self._found)
        for source in self._all_files(report, held_out=False):
            if (data_format := self._format(source, layout)) != "text":
                yield from self._records(source, data_format, layout, report, held_out=False)
                continue
            with open_text(source, self.options.encoding) as file:
                for number, line in enumerate(bounded_lines(file, source.name), 1):
                    if line.strip():
                        yield Record({line_field: line.removesuffix("\n")}, f"{source.name}, line {number}")

    def looks_like_a_list(self) -> bool:
        """Whether the text is many short items, one a line, such as names. Verse and prose are not."""
        lines: list[str] = []
        for source in itertools.islice(self._first_files(), 10):
            try:
                if self._format(source) == "text":
                    lines += read_start(source, self.options.encoding).strip().split("\n")
            except InputError:  # reading it will say so
                continue
        items = sum(
            0 < len(line.encode()) <= 40 and len(line.split()) <= 3 and line.rstrip()[-1:].isalnum()
            for line in lines
        )
        return len(lines) >= 100 and items >= 0.95 * len(lines)

    def _format(self, source: Source, layout: Layout | None = None) -> str:
        return format_of(source, self.options.format, self.options.encoding, layout or self._layout())

    def _layout(self) -> Layout:
        """Kept, as a folder may have a million files."""
        if self._known_layout is None or self._known_layout[0] is not self.options:
            self._known_layout = self.options, self._parser(Report()).layout
        return self._known_layout[1]

    def _checksum(self, source: Source) -> str:
        with reading(source):
            try:
                is_large = source.path.stat().st_size > 1 << 20
                if is_large and not archive_kind(source) and self._format(source) == "text":
                    read_start(source, self.options.encoding)
            except NotTextError as error:  # a folder may hold films, which are not worth reading through
                return error.reason
            return file_sha256(source.path)

    def _first_files(self) -> Iterator[Source]:
        """Of an archive only the beginning is unpacked, as this is asked before the cache is."""
        for source in self.sources:
            with reading(source):
                kind = archive_kind(source)
            if kind in ("tar", "zip"):
                yield from Archive(source, kind, Allowance(source)).members(None, head=2 << 20)
            else:
                yield source

    def _all_files(self, report: Report, held_out: bool) -> Iterator[Source]:
        for source in self.sources:
            if source.path in self._with_held_out if held_out else not source.held_out:
                self._current = source
                yield from self._files(source, report, Allowance(source), held_out)

    def _files(
        self, source: Source, report: Report, allowance: Allowance, held_out: bool
    ) -> Iterator[Source]:
        """The file itself, or the members of an archive."""
        with reading(source):
            with source.open() as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InputError(
                        f"{source.name} is a Git LFS pointer, not the data. Fetch that with: git lfs pull"
                    )
            kind = archive_kind(source)
        if kind is None:
            yield source
            return
        archive = Archive(source, kind, allowance)
        if kind == "epub":
            yield epub_as_text(source, archive)
            return
        told = Report() if held_out else report  # once is enough
        names = archive.names()
        told.skipped.update("not a regular file" for _, is_file in names if not is_file)
        files = [name for name, is_file in names if is_file]
        chosen = choose_files(source.name, files, self.options.exclude, told, self._use)
        if any(chosen.values()):
            self._with_held_out.add(self._current.path)
            chosen = {name: flag for name, flag in chosen.items() if flag == held_out}
        self._is_mostly_json = _is_mostly_json(list(chosen))
        for member in archive.members(chosen):
            yield from self._files(member, report, allowance, held_out)

    def _documents(
        self, source: Source, by_line: bool, report: Report, held_out: bool
    ) -> Iterator[StreamedDocument]:
        left_out = report.left_out.copy()
        if (data_format := self._format(source)) != "text":
            documents = self._from_records(source, data_format, report, held_out)
        else:
            documents = self._from_text(source, by_line, report) if source.held_out == held_out else iter(())
        if (first := next(documents, None)) is not None:
            yield first
            yield from documents
        elif source.held_out == held_out:
            reasons = counts(report.left_out - left_out)
            problem = f"has nothing to learn from. Left out: {reasons}" if reasons else "is empty or blank"
            raise NotTextError("empty", f"{source.name} {problem}.")

    def _parser(self, report: Report) -> RecordParser:
        return RecordParser(self.options, report)

    def _check_more_than_readme(self, problem: str) -> None:
        raise InputError(f"Only the README or licence of {self.name} can be read, not its data. {problem}")

    def _records(
        self, source: Source, data_format: str, layout: Layout, report: Report, held_out: bool
    ) -> Iterator[Record]:
        def choose_splits(names: list[str]) -> list[str]:
            chosen = choose(source.name, names, self._use, Report() if held_out else report)
            if any(chosen.values()):
                self._with_held_out.add(self._current.path)
            return [name for name, flag in chosen.items() if (flag or source.held_out) == held_out]

        return read_records(source, data_format, self.options.encoding, layout, report, choose_splits)

    def _from_records(
        self, source: Source, data_format: str, report: Report, held_out: bool
    ) -> Iterator[StreamedDocument]:
        parser = self._parser(report)
        is_data = lacks_field = False
        may_be_settings = source.in_folder and source.suffix == ".json"
        may_be_settings &= self.is_legacy or not self._is_mostly_json
        try:
            for record in self._records(source, data_format, parser.layout, report, held_out):
                # Among other files, {"input": "src", "output": "dist"} is a program's settings.
                is_settings = may_be_settings and record.is_whole_file and not parser.is_surely_data(record)
                try:
                    document = None if is_settings else parser.document(record)
                except LeftOut as reason:
                    report.left_out[str(reason)] += 1
                    is_data = True
                    continue
                if document is None:
                    lacks_field = True
                    raise InputError(parser.unknown_shape(record) + _AS_TEXT * (data_format != "parquet"))
                is_data = True
                yield document if isinstance(document, Example) else [document]
        except (NotTextError, UnreadableError):
            raise
        except InputError as error:
            if source.suffix == ".txt" and self.options.format == "auto" and not lacks_field:
                raise InputError(f"{error} The file begins as records do.{_AS_TEXT}") from error
            # A folder may hold package.json and the like, but data that breaks off is never skipped.
            if is_data or (
                not lacks_field if data_format == "parquet" else self._mentions(source, data_format)
            ):
                raise
            raise NotTextError(_NO_FIELD, str(error)) from None

    def _mentions(self, source: Source, data_format: str) -> bool:
        """Whether the file or one of its first lines begins with a record of data, however broken."""
        names = "|".join([re.escape(self.options.text_field), *self._signs_of_data])
        if data_format == "json":
            sign = rf'(\A[\s\[]*|\n)\{{[^{{}}]*"({names})"\s*:\s*["\[]'
        else:
            sign = rf'(?im)\A(.*\n){{0,20}}?(.*[,;\t|])? ?"?({names})"? ?([,;\t|]|$)'
        return bool(re.search(sign, read_start(source, self.options.encoding)))

    def _kept_text(self, blocks: Iterator[str], source: Source, report: Report) -> Iterator[str]:
        return without_gutenberg_licence(blocks, source.name, report)

    def _from_text(self, source: Source, by_line: bool, report: Report) -> Iterator[StreamedDocument]:
        blocks = self._kept_text(text_blocks(source, self.options.encoding), source, report)
        for _, numbered in itertools.groupby(_numbered_chunks(blocks, by_line), key=itemgetter(0)):
            chunks = map(itemgetter(1), numbered)
            opening = []
            for chunk in chunks:  # a blank document is none
                opening.append(chunk)
                if not chunk.isspace() or len(opening) > _MOST_BLANK_CHUNKS:
                    yield itertools.chain(opening, chunks)
                    break


def _is_mostly_json(names: list[str]) -> bool:
    """Whether the files are a dataset with a file for each record."""
    return sum(suffix_of(name) == ".json" for name in names) > max(len(names) / 2, 1)


def _numbered_chunks(blocks: Iterator[str], by_line: bool) -> Iterator[tuple[int, str]]:
    """Stretches of text, each with the number of its document."""
    number = 0
    inside_line = ""  # stands for the start of a line too long to read at once
    for block in filter(None, blocks):
        chunks = _BREAK.split(inside_line + block)
        chunks[0] = chunks[0].removeprefix(inside_line)
        if by_line:
            chunks = [line for chunk in chunks for line in chunk.split("\n")]
        yield from filter(itemgetter(1), enumerate(chunks, number))
        number += len(chunks) - 1
        inside_line = "" if block.endswith("\n") else " "
