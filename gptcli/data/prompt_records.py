"""Prompts that a model answers itself, each with its record's other columns, for a reward or a teacher."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gptcli.config.schema import DataConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example, LeftOut
from gptcli.data.field_names import ANSWERS
from gptcli.data.parsing import RecordParser
from gptcli.data.readers.records import Record, folded, is_missing
from gptcli.data.readers.report import Report
from gptcli.data.tables import cell_text, json_text
from gptcli.errors import InputError
from gptcli.tokenizer.messages import is_scored

_HELD_OUT, _MOST_HELD_OUT = 0.1, 200  # each costs a sample, and more would only slow the final score


class PromptRecord(NamedTuple):
    prompt: str | Example
    columns: dict[str, Any]  # all of the record's, as they were written
    answer: str | None  # the record's own, if it has one
    place: str

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt.text

    def for_model(self, has_template: bool) -> "PromptRecord":
        """The record with a text as a user's message or, without a chat template, the other way round."""
        if isinstance(self.prompt, str) and has_template:
            return self._replace(prompt=Example(({"role": "user", "content": self.prompt},)))
        if isinstance(self.prompt, Example) and not has_template and len(self.prompt.messages) == 1:
            return self._replace(prompt=self.prompt.messages[0]["content"])
        return self


def prompt_record(record: Record, parser: RecordParser, data: DataConfig) -> PromptRecord:
    """A record of any known shape, without its last answer. Raises `LeftOut`."""
    example = parser.document(record)
    if not isinstance(example, Example):
        raise InputError(parser.unknown_shape(record))
    asked = replace(example, messages=example.last_prompt, rejected=())
    if not asked.messages:
        raise LeftOut("with no prompt")
    written = [turn["content"] for turn in example.messages[len(asked.messages) :]]
    prompt = asked if asked.templated else "".join(turn["content"] for turn in asked.messages)
    return PromptRecord(prompt, record.fields, answer_of(record, data, written), record.place)


def answer_of(record: Record, data: DataConfig, written: Sequence[str] = ()) -> str | None:
    """The answer in a record's columns, or else the one that is `written` at the end of its conversation."""
    by_name = {folded(name): value for name, value in record.fields.items()}
    answers = [
        record.fields.get(data.answer_field or ""),
        *map(by_name.get, (*ANSWERS, "solution")),
        *written,
    ]
    return next((cell_text(each) for each in answers if not (is_missing(each) or _is_chat(each))), None)


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and "role" in value[0]


def read_prompt_records(
    reader: DocumentReader, data: DataConfig, report: Report, *, held_out: bool = False
) -> Iterator[PromptRecord]:
    """The records with a prompt, or the lines of a text file. `report` counts those that are left out."""
    parser = RecordParser(data, Report(), need_answers=False)  # a reward may read any column
    layout = parser.layout._replace(verbatim=True)
    for record in reader.records(layout, data.prompt_field or "prompt", held_out=held_out):
        if record.problem:
            raise InputError(f"{record.place}: {record.problem}")
        try:
            found = prompt_record(record, parser, data)
            if not found.text.strip():
                raise LeftOut("with a blank prompt")
            yield found
        except LeftOut as reason:
            report.left_out[str(reason)] += 1
    report.files += reader.report.files
    report.skipped += reader.report.skipped
    report.remarks |= reader.report.remarks


def has_only_prompts(reader: DocumentReader) -> bool:
    """Whether the data has prompts, and no answer or text. The first record that has one settles it."""
    data, has_prompt = reader.options, False
    answered, asked = (RecordParser(data, Report(), need_answers=needed) for needed in (True, False))
    try:
        for record in reader.records(asked.layout._replace(verbatim=True), data.text_field):
            with suppress(LeftOut):
                found = answered.document(record)
                if isinstance(found, str) or (found and any(map(is_scored, found.messages))):
                    return False
            with suppress(LeftOut):
                has_prompt = has_prompt or isinstance(asked.document(record), Example)
    except InputError:  # which the proper reading of the data reports
        pass
    return has_prompt


@dataclass(frozen=True)
class SplitPrompts:
    """Both parts are in an order that follows from their content, whatever the order of the file."""

    training: list[PromptRecord]
    validation: list[PromptRecord]
    report: Report
    validation_is_given: bool

    @property
    def fingerprint(self) -> str:
        parts = [[(each.text, json_text(each.columns)) for each in part] for part in self.parts.values()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def parts(self) -> dict[str, list[PromptRecord]]:
        return {"training": self.training, "validation": self.validation}


def split_prompts(options: DataConfig, data: DocumentReader, val: DocumentReader) -> SplitPrompts:
    """Read and split the prompts. A nameless `val` means the data's own split, or else a held-out part."""
    report = Report()

    def read(reader: DocumentReader, *, held_out: bool) -> list[PromptRecord]:
        records = read_prompt_records(reader, options, report, held_out=held_out)
        if not (found := sorted(records, key=lambda each: (_key(each), json_text(each.columns)))):
            raise InputError(f"There are no prompts in {reader.name}.")
        return found

    training = read(data, held_out=False)
    if val.name or data.has_held_out:
        return SplitPrompts(training, read(val if val.name else data, held_out=not val.name), report, True)
    keys = list(dict.fromkeys(map(_key, training)))  # the copies of a prompt stay on one side
    if len(keys) == 1:
        raise InputError(
            f"{data.name} has only one prompt, so none can be held out. Add more, or give --val."
        )
    held = set(keys[: min(max(round(_HELD_OUT * len(keys)), 1), _MOST_HELD_OUT)])
    count = sum(_key(each) in held for each in training)
    return SplitPrompts(training[count:], training[:count], report, False)


def _key(record: PromptRecord) -> bytes:
    return hashlib.blake2b(record.text.strip().encode(), digest_size=16).digest()
