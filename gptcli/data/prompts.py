"""Reading the prompts of `generate`, and the questions and examples of the tasks of `eval`."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example, LeftOut
from gptcli.data.parsing import RecordParser
from gptcli.data.prompt_records import PromptRecord, answer_of, prompt_record
from gptcli.data.readers.records import Record, RecordLayout, as_text
from gptcli.data.readers.report import Report, counts, show
from gptcli.data.readers.sources import RECORD_FORMATS, STDIN, open_source, suffix_of
from gptcli.data.readers.text import open_text
from gptcli.data.tables import Table, Template
from gptcli.data.turns import structure
from gptcli.errors import InputError, notes
from gptcli.tokenizer.messages import is_scored


def read_stdin_prompt(data: DataConfig) -> str:
    source = open_source(STDIN)  # its copy of the pipe lasts as long as it does
    with open_text(source, data.encoding) as file:
        return file.read()


def read_prompts(location: str, data: DataConfig) -> list[str | Example]:
    """The prompts in a file: one a line, or records of any shape, each without its last answer."""
    # `data.format` may be meant for the training data, so only the file's name and content decide.
    is_text = data.format == "text" and suffix_of(location) not in RECORD_FORMATS
    options = data.model_copy(update={"format": "text" if is_text else "auto"})
    reader, report = DocumentReader([location], options), Report()
    parser = RecordParser(options, report, need_answers=False)
    prompts: list[str | Example] = []
    for record in reader.records(parser.layout, options.prompt_field or "prompt"):
        try:
            prompts.append(prompt_record(record, parser, options).prompt)
        except LeftOut as reason:
            report.left_out[str(reason)] += 1
    if not prompts:
        raise InputError(f"There are no prompts in {location}.")
    for note in (*reader.report.notes(), *report.notes()):
        show(note)
    return prompts


class PromptTable(Table):
    """A table with a prompt in each row: a filled template, or else what `read_prompts` would read."""

    def __init__(self, location: str, data: DataConfig, template: str | None) -> None:
        self.data = data
        self._template = None if template is None else Template(template)
        self._parser = RecordParser(data, Report(), need_answers=False)
        if self._template:
            super().__init__(location, data, self._template.columns)
        else:
            super().__init__(location, data, self._parser.layout, data.prompt_field or "prompt")

    def record(self, row: Record) -> PromptRecord:
        """The row with its prompt. Raises `InputError` if it has none."""
        if self._template:
            return PromptRecord(self._template.fill(row), row.fields, answer_of(row, self.data), row.place)
        if row.problem:
            raise InputError(f"{row.place}: {row.problem}")
        try:
            found = prompt_record(row, self._parser, self.data)
        except LeftOut as reason:
            raise InputError(f"{row.place}: this is a record {reason}.") from None
        if not found.text.strip():
            raise InputError(f"{row.place}: the prompt is blank.")
        return found

    def check(self) -> int:
        """Also refuse a table in which no row has a prompt."""
        count, first_error = super().check(), None
        for prompt in self.records_or_errors():
            if not isinstance(prompt, InputError):
                return count
            first_error = first_error or prompt
        advice = "" if self._template else " Or make prompts of the columns: --template 'Summarise: {COLUMN}'"
        raise InputError(f"No row has a prompt. {first_error}{advice}")

    def records(self) -> list[PromptRecord]:
        """All the rows that have a prompt."""
        count = self.check()
        found = list(self.records_or_errors())
        if errors := [each for each in found if isinstance(each, InputError)]:
            notes.warning(f"Left out {len(errors):,} of {count:,} rows. The first is {errors[0]}")
        return [each for each in found if not isinstance(each, InputError)]

    def records_or_errors(self) -> Iterator[PromptRecord | InputError]:
        for record in self:
            try:
                yield self.record(record)
            except InputError as error:
                yield error


class Question(NamedTuple):
    query: str
    choices: list[str]  # each follows the query after a space
    gold: int
    place: str


def read_questions(reader: DocumentReader, options: ScoringConfig) -> list[Question]:
    data = reader.options
    layout = RecordLayout.of(data.text_field, "query", "choices", "gold", list_field=data.list_field)
    records = itertools.islice(reader.records(layout, data.text_field), options.limit)
    if options.task == "choice":
        questions = [_multiple_choice(record) for record in records]
    else:
        questions = [_last_word(record, data.text_field) for record in records]
    if not questions:
        raise InputError(f"There are no examples in {reader.name}.")
    for note in reader.report.notes():
        show(note)
    return questions


def read_examples(reader: DocumentReader, options: ScoringConfig) -> dict[int, Example]:
    """The examples that `--task answer` or `--task preference` can use, by their place among all."""
    examples: dict[int, Example] = {}
    left_out: Counter[str] = Counter()
    for index, example in enumerate(reader.read(by_line=False)):
        if len(examples) == options.limit:
            for note in reader.report.notes():  # which the reader gives only at its end
                show(note)
            break
        if not isinstance(example, Example):
            left_out["of plain text"] += 1
        elif options.task == "preference" and not example.rejected:
            left_out["with no rejected answer"] += 1
        elif not any(map(is_scored, example.messages)):
            left_out["with no answer"] += 1
        elif options.task == "preference":
            examples[index] = example
        elif (asked := _up_to_last_answer(example)).last_prompt or not example.templated:
            examples[index] = asked
        else:
            left_out["with no prompt"] += 1
    if not examples:
        fields = "`chosen` and `rejected`" if options.task == "preference" else "a prompt and its answer"
        raise InputError(
            f"--task {options.task} needs records with {fields}, and {reader.name} has only documents of "
            f"other kinds: {counts(left_out)}."
        )
    if left_out:
        notes.warning(f"Left out of --task {options.task}: {counts(left_out)}.")
    return examples


def _up_to_last_answer(example: Example) -> Example:
    last = max(number for number, turn in enumerate(example.messages) if is_scored(turn))
    return replace(example, messages=example.messages[: last + 1], rejected=())


def _last_word(record: Record, field: str) -> Question:
    passage, space, word = record.text(field).rstrip().rpartition(" ")
    if not space:
        raise InputError(f"{record.place}: a passage needs a space before its last word.")
    return Question(passage, [word], 0, record.place)


def _multiple_choice(record: Record) -> Question:
    query, choices = record.text("query"), structure(record.fields.get("choices"))
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError(f"{record.place}: 'choices' should be a list of two or more texts. {record.found()}")
    choices = [as_text(choice, f"{record.place}: a choice") for choice in choices]
    if not all(choices):
        raise InputError(f"{record.place}: a choice is empty.")
    gold = record.text("gold").strip().removesuffix(".0")
    if gold not in map(str, range(len(choices))):
        raise InputError(f"{record.place}: 'gold' should be from 0 to {len(choices) - 1}, not {gold:.40}.")
    return Question(query, choices, int(gold), record.place)
