"""The files of a dataset: found once, and then walked in order, through archives and named splits."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from gptcli.config.schema import DataConfig
from gptcli.data.examples import Example
from gptcli.data.readers.archives import Archive, UnpackingLimit, archive_kind
from gptcli.data.readers.books import epub_as_text
from gptcli.data.readers.formats import read_records
from gptcli.data.readers.records import Record, RecordLayout
from gptcli.data.readers.report import Note, Report, show
from gptcli.data.readers.sources import Source, choose_files, find_sources, is_about_the_data, suffix_of
from gptcli.data.readers.splits import Use, choose
from gptcli.data.readers.text import NotTextError, read_start, reading
from gptcli.errors import InputError
from gptcli.storage.hashing import file_sha256

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Text comes as chunks, which must be read before the next document is asked for.
StreamedDocument = Iterable[str] | Example


class FileReader(ABC):
    """Finds the files at once, and walks them as often as it is asked to. A subclass says what they hold."""

    is_legacy = False  # whether it stands for 0.1.0 or earlier, which also split the data otherwise

    def __init__(
        self,
        locations: Sequence[str],
        options: DataConfig,
        use: Use = "eval",
        sources: list[Source] | None = None,
    ) -> None:
        """`sources` are the files that another reader has found there, as a pipe cannot be opened twice."""
        self.name, self.options, self.use = ", ".join(locations), options, use
        self.search_report = Report()  # the files that were skipped in folders
        if sources is None:
            sources = find_sources(locations, options.exclude, self.search_report, use)
        self.sources = sources
        self.report = self.search_report  # of the latest reading
        # Whether the folder or archive that is being walked has a JSON file for each record.
        self.is_mostly_json = _is_mostly_json([source.name for source in self.sources])
        # Whether an archive or a JSON file has a validation split is only known once it is read.
        self._paths_with_held_out = {source.path for source in self.sources if source.held_out}

    @abstractmethod
    def read(
        self, *, by_line: bool, held_out: bool = False, tell: Callable[[Note], None] = show
    ) -> Iterator[StreamedDocument]:
        """The documents in file order. `held_out` asks for the validation split, after the rest is read."""

    @abstractmethod
    def format_of(self, source: Source) -> str:
        """The file's format: text, json, csv, tsv or parquet."""

    @property
    def has_held_out(self) -> bool:
        return bool(self._paths_with_held_out)

    def leave_out(self, other: "FileReader", reason: str) -> None:
        """Skip the files that `other` reads, as `train *.txt --val val.txt` means."""
        taken = {source.path.resolve() for source in other.sources}
        kept = [source for source in self.sources if source.path.resolve() not in taken]
        self.search_report.skipped += Counter({reason: len(self.sources) - len(kept)})
        self.sources = kept

    def size(self) -> int:
        """The bytes of the files, as they are stored."""
        return sum(source.path.stat().st_size for source in self.sources)

    def checksums(self) -> list[str]:
        return [self._checksum(source) for source in self.sources]

    def settings(self) -> list[object]:
        """The reader's settings for the cache key, which also has `checksums` and `by_line`."""
        options = self.options.model_dump(exclude={"path", "val", "documents", "control_tokens"})
        sources = [[source.suffix, source.in_folder, source.held_out] for source in self.sources]
        readmes = [is_about_the_data(source.name) for source in self.sources]
        return [type(self).__name__, self.use, options, list(self.search_report.notes()), sources, readmes]

    def looks_like_a_list(self) -> bool:
        """Whether the text is many short items, one a line, such as names. Verse and prose are not."""
        lines: list[str] = []
        for source in itertools.islice(self._first_files(), 10):
            try:
                if self.format_of(source) == "text":
                    lines += read_start(source, self.options.encoding).strip().split("\n")
            except InputError:  # reading it will say so
                continue
        items = sum(
            0 < len(line.encode()) <= 40 and len(line.split()) <= 3 and line.rstrip()[-1:].isalnum()
            for line in lines
        )
        return len(lines) >= 100 and items >= 0.95 * len(lines)

    def walk(self, report: Report, held_out: bool) -> Iterator[Source]:
        """Each file of the training data, or with `held_out` each that has validation data."""
        for source in self.sources:
            if source.path in self._paths_with_held_out if held_out else not source.held_out:
                self._current_path = source.path
                yield from self._unpacked(source, report, UnpackingLimit(source), held_out)

    def records_in(
        self, source: Source, data_format: str, layout: RecordLayout, report: Report, held_out: bool
    ) -> Iterator[Record]:
        """The records of the file that `walk` has reached. A JSON file may name splits of its own."""

        def choose_splits(names: list[str]) -> list[str]:
            chosen = choose(source.name, names, self.use, Report() if held_out else report)
            if any(chosen.values()):
                self._paths_with_held_out.add(self._current_path)
            return [name for name, flag in chosen.items() if (flag or source.held_out) == held_out]

        return read_records(source, data_format, self.options.encoding, layout, report, choose_splits)

    def _checksum(self, source: Source) -> str:
        with reading(source):
            try:
                is_large = source.path.stat().st_size > 1 << 20
                if is_large and not archive_kind(source) and self.format_of(source) == "text":
                    read_start(source, self.options.encoding)
            except NotTextError as error:  # a folder may hold films, which are not worth reading through
                return error.reason
            return file_sha256(source.path)

    def _first_files(self) -> Iterator[Source]:
        """The files, with only the first members of each archive, as this runs before the cache lookup."""
        for source in self.sources:
            with reading(source):
                kind = archive_kind(source)
            if kind in ("tar", "zip"):
                yield from Archive(source, kind, UnpackingLimit(source)).members(None, head=2 << 20)
            else:
                yield source

    def _unpacked(
        self, source: Source, report: Report, limit: UnpackingLimit, held_out: bool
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
        archive = Archive(source, kind, limit)
        if kind == "epub":
            yield epub_as_text(source, archive)
            return
        first_report = Report() if held_out else report  # once is enough
        names = archive.names()
        first_report.skipped.update("not a regular file" for _, is_file in names if not is_file)
        files = [name for name, is_file in names if is_file]
        chosen = choose_files(source.name, files, self.options.exclude, first_report, self.use)
        if any(chosen.values()):
            self._paths_with_held_out.add(self._current_path)
            chosen = {name: flag for name, flag in chosen.items() if flag == held_out}
        self.is_mostly_json = _is_mostly_json(list(chosen))
        for member in archive.members(chosen):
            yield from self._unpacked(member, report, limit, held_out)


def _is_mostly_json(names: list[str]) -> bool:
    """Whether the files are a dataset with a file for each record."""
    return sum(suffix_of(name) == ".json" for name in names) > max(len(names) / 2, 1)
