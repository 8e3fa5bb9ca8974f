"""A job that adds columns to a table, and carries on after any interruption.

Each row's new values go into a journal, in a private folder beside the output. When all are there, they are
joined with the input into the output, which appears whole. So every format resumes in the same way.
"""

import hashlib
import itertools
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptcli import __version__
from gptcli.checkpoint.adapters import weights_sha256
from gptcli.checkpoint.weights import origin_of
from gptcli.config.values import SEED_LIMIT
from gptcli.data.readers.records import Record
from gptcli.data.table_files import TableWriter, batched, check_format
from gptcli.data.tables import Table
from gptcli.errors import InputError, RunError, notes
from gptcli.storage.atomic import atomically, check_parents, write_text
from gptcli.storage.hashing import file_sha256
from gptcli.storage.journal import Journal

if TYPE_CHECKING:
    from gptcli.api.loaded import LoadedModel

ERROR = "error"  # the column that says why a row failed; a table with no such row does not get it
Added = dict[str, Any]  # the new values of one output row, by column; those left out are null
# From the rows that are left, the first one's number and a seed, to each row's output rows, in order.
Work = Callable[[Iterator[Record], int, int], Iterator[list[Added]]]
Progress = Callable[[int, int], None]  # hears the input rows that are done, and their total

_READING_KEYS = {"format", "encoding", "text_field", "prompt_field", "list_field", "control_tokens"}


@dataclass(frozen=True)
class TableSummary:
    out: str
    rows: int  # of the output
    failed: int  # the rows with an error


@dataclass
class _Tally:
    """The counts of a journal, kept as it grows."""

    first_column: str  # a row that has it got an answer, even if it has an error too
    done: int = 0  # input rows
    rows: int = 0  # output rows, as are the rest
    failed: int = 0
    answered: int = 0

    def add(self, result: list[Added]) -> None:
        self.done, self.rows = self.done + 1, self.rows + len(result)
        self.failed += sum(ERROR in values for values in result)
        self.answered += sum(self.first_column in values for values in result)


def failure(record: Record, error: object) -> Added:
    """The values of a row that failed. The message loses the row's place, which the table shows."""
    return {ERROR: str(error).removeprefix(record.place).lstrip(":, ")}


def in_batches(
    prepare: Callable[[Record], Any], compute: Callable[[list[Any]], list[Added]], size: int
) -> Work:
    """Work that computes a batch of prepared rows at a time. `prepare` raises `InputError` for a bad row."""

    def work(records: Iterator[Record], first: int, seed: int) -> Iterator[list[Added]]:
        for batch in batched(records, size):
            prepared, failures = [], {}
            for at, record in enumerate(batch):
                try:
                    prepared.append(prepare(record))
                except InputError as error:
                    failures[at] = failure(record, error)
            computed = iter(compute(prepared) if prepared else ())
            yield from ([failures.get(at) or next(computed)] for at in range(len(batch)))

    return work


class TableJob:
    def __init__(self, table: Table, out: str | os.PathLike[str]) -> None:
        """Check the table and the output's name. That is quick, so do it before a model is loaded."""
        self._table, self._out = table, Path(out)
        check_format(self._out)
        check_parents(self._out)
        self._folder = self._out.with_name(f".{self._out.name}.job")
        self._state_file = self._folder / "job.json"
        self._journal = Journal(self._folder / "rows")
        if self._out.exists() and any(self._out.samefile(source.path) for source in table.reader.sources):
            raise InputError(
                f"{self._out} is the input, which is never overwritten. Give --out another name."
            )
        if not self._state_file.exists():
            self._refuse_existing()
        self._checksums = table.reader.checksums()
        self.total = table.check()

    def run(
        self,
        model: "LoadedModel",
        settings: dict[str, Any],
        added: dict[str, type],
        work: Work,
        progress: Progress = lambda done, total: None,
        batch_size: int = 1,
    ) -> TableSummary:
        """Do the rows that are left, and write the output.

        `settings` has all else that decides the result, as JSON values. `added` has each new column's name
        and type. Work begins at a multiple of `batch_size`, so that its batches are an unbroken run's.
        """
        reading = self._table.reader.options.model_dump(include=_READING_KEYS)
        identity = {
            "the input": self._checksums,
            "the model": _model_hash(model),
            "the engine": f"{model.engine.name} on {model.device}",
            "gptcli's version": __version__,
            **{f"data.{name}": value for name, value in reading.items()},
            **settings,
        }
        identity = json.loads(json.dumps(identity))
        try:
            with self._locked():
                state = self._read_state()
                if os.path.lexists(self._out):
                    return self._finished_before(state, identity)
                tally = _Tally(next(iter(added)))
                for result in self._journal if state else ():
                    tally.add(result)
                if tally.done:
                    self._check_same_job(state, identity)
                else:
                    state = self._begin(identity)
                self._add_rows(work, state["seed"], tally, progress, batch_size)
                summary = self._publish(state, added, tally)
                self._journal.path.unlink()
                return summary
        except OSError as error:
            raise RunError(
                f"Could not write {self._out}: {error.strerror or error}. The same command carries on."
            ) from error

    def _refuse_existing(self, reason: str = "") -> None:
        if os.path.lexists(self._out):
            raise InputError(f"{self._out} exists already{reason}. Remove it, or give --out another name.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock  # slow to import

        self._out.parent.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        lock = filelock.FileLock(self._folder / "lock", blocking=False)
        try:
            with suppress(NotImplementedError):  # a file system without locks
                lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self._out}. Wait for it, or give --out another name."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _read_state(self) -> dict[str, Any]:
        """The job's identity and seed and, once it has an output, that file's checksum and summary."""
        with suppress(FileNotFoundError, ValueError):
            state = json.loads(self._state_file.read_bytes())
            if isinstance(state, dict) and isinstance(state.get("identity"), dict) and "seed" in state:
                return state
        return {}

    def _finished_before(self, state: dict[str, Any], identity: dict[str, Any]) -> TableSummary:
        if not self._out.is_file() or state.get("sha256") != file_sha256(self._out):
            self._refuse_existing()
        if changes := _changes(state["identity"], identity):
            self._refuse_existing(f", and was made otherwise: {changes}")
        self._journal.path.unlink(missing_ok=True)
        notes.info(f"{self._out} is finished already, and was left as it is.")
        return TableSummary(**state["summary"] | {"out": str(self._out)})

    def _begin(self, identity: dict[str, Any]) -> dict[str, Any]:
        self._journal.path.unlink(missing_ok=True)
        state = {"identity": identity, "seed": secrets.randbelow(SEED_LIMIT)}
        write_text(self._state_file, json.dumps(state))
        return state

    def _check_same_job(self, state: dict[str, Any], identity: dict[str, Any]) -> None:
        if changes := _changes(state["identity"], identity):
            raise InputError(
                f"{self._out} was begun otherwise: {changes}. Carry on as it was begun, give --out another "
                f"name, or remove the folder {self._folder} to start again."
            )

    def _add_rows(self, work: Work, seed: int, tally: _Tally, progress: Progress, batch_size: int) -> None:
        if done := tally.done:
            notes.info(f"Carrying on with {self._out}: {done:,} of {self.total:,} rows are done.")
        first = done - done % batch_size

        def results() -> Iterator[list[Added]]:
            progress(done, self.total)
            rows = work(itertools.islice(self._table, first, None), first, seed)
            for result in itertools.islice(rows, done - first, None):
                yield result
                tally.add(result)
                progress(tally.done, self.total)

        try:
            self._journal.extend(results())
        except (KeyboardInterrupt, SystemExit):
            notes.info(f"Stopped. The same command carries on with {self._out}.")
            raise
        finally:
            self._check_input()

    def _check_input(self) -> None:
        if self._table.reader.checksums() != self._checksums:
            self._journal.path.unlink(missing_ok=True)  # some of its rows may be of the other input
            raise RunError(f"{self._table.reader.name} changed while it was read. Run the command again.")

    def _rows(self) -> Iterator[tuple[Record, Added]]:
        for record, result in itertools.zip_longest(self._table, self._journal):
            if record is None or result is None:
                self._check_input()
                raise RunError(f"{self._folder} was changed while the job ran. Run the command again.")
            yield from ((record, values) for values in result)

    def _publish(self, state: dict[str, Any], added: dict[str, type], tally: _Tally) -> TableSummary:
        rows, failed = tally.rows, tally.failed
        if failed:
            first = next(
                f"{record.place}: {values[ERROR]}" for record, values in self._rows() if ERROR in values
            )
            if not tally.answered:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise InputError(f"Every row failed, so {self._out} was not written. The first is {first}")
            added = added | {ERROR: str}
        summary, writer = TableSummary(str(self._out), rows, failed), TableWriter(self._table, added)
        with atomically(self._out) as partial:
            self._refuse_existing()  # it may have come while the rows were done
            partial.touch(0o600)
            partial.chmod(self._mode(partial))
            with partial.open("wb") as file:
                joined = ((record, list(map(values.get, added))) for record, values in self._rows())
                writer.write(file, self._out.suffix.lower(), joined)
            self._check_input()
            # Before the file has its name, so that the next run knows it whenever a kill comes.
            finished = state | {"sha256": file_sha256(partial), "summary": asdict(summary)}
            write_text(self._state_file, json.dumps(finished))
        if failed:
            reasons = f"the column {list(writer.added)[-1]!r} says why"
            notes.warning(f"{failed:,} of {rows:,} rows failed, and {reasons}. The first is {first}")
        return summary

    def _mode(self, partial: Path) -> int:
        """The permissions of a new file, less those that would let in someone whom an input keeps out."""
        mode, group = self._state_file.stat().st_mode & 0o666, partial.stat().st_gid
        for source in self._table.reader.sources:
            status = source.path.stat()
            if not status.st_mode & 0o004:
                mode &= 0o660 if status.st_mode & 0o040 and status.st_gid == group else 0o600
        return mode


def _model_hash(model: "LoadedModel") -> list[str]:
    checkpoint = model.checkpoint
    origin = origin_of(checkpoint.weights)
    parts = [
        origin() if origin else weights_sha256(checkpoint.weights),
        weights_sha256(checkpoint.classifier),
        *(checkpoint.arch, checkpoint.classes, checkpoint.tokenizer.to_json()),
        *(checkpoint.chat_template, checkpoint.answer_end, checkpoint.documents),
    ]
    return [hashlib.sha256(ascii(part).encode()).hexdigest() for part in parts]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    """A list of the settings that differ, for a message. Hashes and other long values are not shown."""
    changes = []
    for name in before | now:
        if (old := before.get(name)) != now.get(name):
            shown = "unset" if old is None else repr(old)
            changes.append(f"{name} was {shown if len(shown) < 60 else 'another'}")
    return ", ".join(changes)
