"""Reading files as a stream of documents, in memory that does not grow with them."""

import copy
import re
from collections.abc import Callable, Iterator

from gptcli.config.schema import DataConfig
from gptcli.data.examples import Example, LeftOut
from gptcli.data.files import FileReader, StreamedDocument
from gptcli.data.parsing import RecordParser
from gptcli.data.readers.books import without_gutenberg_licence
from gptcli.data.readers.compression import UnreadableError
from gptcli.data.readers.formats import format_of
from gptcli.data.readers.records import Record, RecordLayout, bounded_lines
from gptcli.data.readers.report import Note, Report, counts, show
from gptcli.data.readers.sources import Source, is_about_the_data
from gptcli.data.readers.text import SPREADSHEETS, NotTextError, open_text, read_start, text_blocks
from gptcli.data.text_documents import split_documents
from gptcli.errors import InputError

_AS_TEXT = " To read it all as text: --set data.format=text"
_NO_FIELD = "with no text field"
_UNREADABLE_DATA = (*SPREADSHEETS, ".arrow", ".feather", ".pkl", ".h5", ".db", ".sqlite", ".7z", ".rar")
_DATA_FIELDS = ("messages", "instruction", "completion", "conversations", "chosen")


class DocumentReader(FileReader):
    """Reads texts and examples. In a folder it skips the files that hold neither, and counts them."""

    _known_layout: tuple[DataConfig, RecordLayout] | None = None

    def read(
        self, *, by_line: bool, held_out: bool = False, tell: Callable[[Note], None] = show
    ) -> Iterator[StreamedDocument]:
        report = self.report = Report() if held_out else copy.deepcopy(self.search_report)
        unread_data, has_more_than_readme = "", False
        for source in self.walk(report, held_out):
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
            raise InputError(
                f"Only the README or licence of {self.name} can be read, not its data. {unread_data}"
            )
        if unread_data:
            report.remark("unread data", f"The first skipped file that may hold data: {unread_data}")
        for note in report.notes():
            tell(note)

    def records(
        self, layout: RecordLayout, line_field: str, blank_lines: bool = False, *, held_out: bool = False
    ) -> Iterator[Record]:
        """The records, unparsed. Each line of a text file is one, with `line_field`; a blank one if asked."""
        report = self.report = copy.deepcopy(self.search_report)
        for source in self.walk(report, held_out):
            data_format = format_of(source, self.options.format, self.options.encoding, layout)
            if data_format != "text":
                yield from self.records_in(source, data_format, layout, report, held_out)
                continue
            if held_out and not source.held_out:
                continue
            with open_text(source, self.options.encoding) as file:
                for number, line in enumerate(bounded_lines(file, source.name), 1):
                    if blank_lines or line.strip():
                        yield Record({line_field: line.removesuffix("\n")}, f"{source.name}, line {number}")

    def format_of(self, source: Source) -> str:
        # The layout is kept, as a folder may have a million files.
        if self._known_layout is None or self._known_layout[0] is not self.options:
            self._known_layout = self.options, RecordParser(self.options, Report()).layout
        return format_of(source, self.options.format, self.options.encoding, self._known_layout[1])

    def _documents(
        self, source: Source, by_line: bool, report: Report, held_out: bool
    ) -> Iterator[StreamedDocument]:
        left_out = report.left_out.copy()
        if (data_format := self.format_of(source)) != "text":
            documents = self._from_records(source, data_format, report, held_out)
        else:
            blocks = without_gutenberg_licence(
                text_blocks(source, self.options.encoding), source.name, report
            )
            documents = split_documents(blocks, by_line) if source.held_out == held_out else iter(())
        if (first := next(documents, None)) is not None:
            yield first
            yield from documents
        elif source.held_out == held_out:
            reasons = counts(report.left_out - left_out)
            problem = f"has nothing to learn from. Left out: {reasons}" if reasons else "is empty or blank"
            raise NotTextError("empty", f"{source.name} {problem}.")

    def _from_records(
        self, source: Source, data_format: str, report: Report, held_out: bool
    ) -> Iterator[StreamedDocument]:
        parser = RecordParser(self.options, report)
        is_data = lacks_field = False
        may_be_settings = source.in_folder and source.suffix == ".json" and not self.is_mostly_json
        try:
            for record in self.records_in(source, data_format, parser.layout, report, held_out):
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
                not lacks_field if data_format == "parquet" else self._begins_as_data(source, data_format)
            ):
                raise
            raise NotTextError(_NO_FIELD, str(error)) from None

    def _begins_as_data(self, source: Source, data_format: str) -> bool:
        """Whether the file or one of its first lines begins with a record of data, however broken."""
        names = "|".join([re.escape(self.options.text_field), *_DATA_FIELDS])
        if data_format == "json":
            sign = rf'(\A[\s\[]*|\n)\{{[^{{}}]*"({names})"\s*:\s*["\[]'
        else:
            sign = rf'(?im)\A(.*\n){{0,20}}?(.*[,;\t|])? ?"?({names})"? ?([,;\t|]|$)'
        return bool(re.search(sign, read_start(source, self.options.encoding)))
