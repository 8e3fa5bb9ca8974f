"""The report of skipped files, records left out and unread fields, so that nothing is dropped silently."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from gptcli.errors import notes

Note = tuple[int, str]  # the level of logging, and the message


@dataclass
class Report:
    files: int = 0  # that were read
    skipped: Counter[str] = field(default_factory=Counter)  # files, by reason
    left_out: Counter[str] = field(default_factory=Counter)  # records, by reason
    ignored_fields: Counter[str] = field(default_factory=Counter)
    doubt: str | None = None  # why the texts may be more than that, such as a column that may hold labels
    remarks: dict[str, Note] = field(default_factory=dict)  # by topic, of which only the first is kept

    def ignore(self, name: str) -> None:
        self.ignored_fields[name or "(unnamed)"] += 1

    def remark(self, topic: str, message: str, level: int = logging.INFO) -> None:
        self.remarks.setdefault(topic, (level, message))

    def notes(self) -> Iterator[Note]:
        if self.skipped:
            read = f"Read {self.files} file{'s' * (self.files > 1)}. " if self.files else ""
            yield logging.INFO, f"{read}Skipped: {counts(self.skipped)}."
        yield from self.remarks.values()
        if total := self.left_out.total():
            yield logging.WARNING, f"Left out {total:,} record{'s' * (total > 1)}: {counts(self.left_out)}."
        if self.ignored_fields:
            names = [f"{name:.60} ({count:,})" for name, count in self.ignored_fields.most_common(20)]
            more = " and more" * (len(self.ignored_fields) > len(names))
            yield logging.INFO, f"These fields are not read: {', '.join(names)}{more}."


def show(note: Note) -> None:
    notes.log(*note)


def counts(by_reason: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(by_reason.items()))
