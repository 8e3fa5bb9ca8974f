"""Reading a table of texts and labels for a classifier, and holding out some rows of each class."""

import copy
import hashlib
import itertools
import json
import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gptcli.config.schema import DataConfig
from gptcli.data.classes import Label, with_fields_cut
from gptcli.data.examples import LeftOut
from gptcli.data.files import FileReader
from gptcli.data.readers.formats import format_of
from gptcli.data.readers.records import Record, RecordLayout, folded, is_missing
from gptcli.data.readers.report import Report
from gptcli.data.tables import Template, cell_text, require_columns
from gptcli.errors import InputError, notes
from gptcli.shell import quoted
from gptcli.tokenizer.base import Tokenizer

# The share of the rows that is held out. A small file gives a larger one, until that makes enough rows.
_HELD_OUT, _HELD_OUT_OF_FEW = 0.05, 0.15
_ENOUGH_HELD_OUT, MOST_HELD_OUT = 200, 5000
_ROWS_TO_FIND_THE_TEXT = 1000
_FEW_ROWS = 20  # too few to tell whether a column's values repeat, or how good a model is
BLANK_LABEL = "with a blank label"
_ID_COLUMN = re.compile(r"|unnamed.*|(.*_)?(id|idx|index|uuid|url)")


class Row(NamedTuple):
    text: str
    label: Label

    @property
    def name(self) -> str:
        """The label as text. A CSV file has no types, so 1 and "1" are one class."""
        return cell_text(self.label)


@dataclass(frozen=True)
class LabelledRows:
    """Both parts are in an order that follows from their texts, whatever the order of the file."""

    training: list[Row]
    validation: list[Row]
    labels: tuple[Label, ...]  # of the classes, sorted
    template: str
    report: Report  # the rows that were left out, and the notes for the user
    validation_is_given: bool

    def as_read(self, tokenizer: Tokenizer, window: int) -> "LabelledRows":
        """The rows with the held-out texts' long fields cut, since a stored text no longer has its fields."""
        rows = self.validation.copy()
        for at, (text, label) in enumerate(rows):
            if len(tokenizer.encode_prompt(text)) > window:
                rows[at] = Row(with_fields_cut(text, tokenizer, window), label)
        return replace(self, validation=rows)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.training, self.validation]).encode()).hexdigest()


def read_labelled(options: DataConfig, data: FileReader, val: FileReader) -> LabelledRows:
    """Read and split the rows. A nameless `val` means the data's own validation split, or a held-out part."""
    assert options.label_field is not None
    if options.prompt_field or options.answer_field or options.control_tokens:
        raise InputError(
            "--label reads a plain text and its label. "
            "Leave out data.prompt_field, data.answer_field and data.control_tokens."
        )
    label, report = options.label_field, copy.deepcopy(data.search_report)
    records = _records(data, options, report, held_out=False)
    first = list(itertools.islice(records, _ROWS_TO_FIND_THE_TEXT))
    template = _template_for(first, options, data.name)
    training = _shuffled(_rows(itertools.chain(first, records), template, label, data.name, report))
    sizes = Counter(row.name for row in training)
    _check_classes(sizes, label, data.name, report)
    _note_copies(training, report)

    spellings = {row.name: row.label for row in training}
    if is_given := bool(val.name) or data.has_held_out:
        reader = val if val.name else data
        records = _records(reader, options, report, held_out=not val.name)
        given = _rows(records, template, label, reader.name, report)
        given = _shuffled(respelled(given, spellings.values()))
        validation = _with_known_labels(given, training, reader.name, report)
    else:
        training, validation = _split(training, data.name)
    if len(validation) < _FEW_ROWS:
        message = f"The scores and confidences are rough, as few rows are held out: {len(validation)}."
        report.remark("few rows", message, logging.WARNING)
    labels = tuple(spellings[name] for name in sorted(sizes, key=_natural_order))
    return LabelledRows(training, validation, labels, template.text, report, is_given)


def _records(reader: FileReader, options: DataConfig, report: Report, *, held_out: bool) -> Iterator[Record]:
    columns = Template(options.template).columns if options.template else (options.text_field,)
    layout = RecordLayout.of(options.label_field or "", *columns, list_field=options.list_field)
    layout = layout._replace(verbatim=True)  # as `classify` reads them
    for source in reader.walk(report, held_out):
        if (data_format := format_of(source, options.format, options.encoding, layout)) != "text":
            yield from reader.records_in(source, data_format, layout, report, held_out)
            report.files += 1
        elif source.in_folder:
            report.skipped["not a table"] += 1
        else:
            raise InputError(
                f"{source.name} is plain text, and --label needs a table: CSV, TSV, JSON or Parquet. "
                "If it is one, say which: --set data.format=csv"
            )


def _template_for(records: list[Record], options: DataConfig, name: str) -> Template:
    """The user's template, or else one for the column that holds the text."""
    if not records:
        raise InputError(f"There are no rows in {name}.")
    label, text = options.label_field, options.text_field
    columns = {column: None for record in records for column in record.fields}
    require_columns([label or ""], columns, name)
    if options.template:
        if text != "text":
            raise InputError("Give --template or data.text_field, not both.")
        template = Template(options.template)
    elif text != "text" or (text in columns and text != label):
        template = Template(f"{{{text}}}")
    else:
        template = Template(f"{{{_text_column(records, [c for c in columns if c != label], name)}}}")
    require_columns(template.columns, columns, name)
    if label in template.columns:
        raise InputError(f"{label!r} is the label, so it cannot be part of the text as well.")
    return template


def _text_column(records: list[Record], columns: list[str], name: str) -> str:
    """The one column of text. Ids, numbers and dates are none, and a few repeated words come last."""
    texts, varied = [], []
    for column in columns:
        values = [value for record in records if not is_missing(value := record.fields.get(column))]
        words = [cell_text(value) for value in values if _is_words(value)]
        if 2 * len(words) > len(values) and not _ID_COLUMN.fullmatch(folded(column)):
            texts.append(column)
            varied += [column] * (len(records) < _FEW_ROWS or 5 * len(set(words)) > len(words))
    if len(found := varied or texts) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"{name} has no column of text beside its labels. {records[0].found()} "
            "To name one: --set data.text_field=COLUMN"
        )
    joined = " ".join(f"{{{column}}}" for column in found[:5])
    raise InputError(
        f"{name} has several columns of text: {', '.join(found[:20])}. Name one with "
        f"--set {quoted('data.text_field=' + found[0])}, or join them with --template {quoted(joined)}"
    )


def _is_words(value: object) -> bool:
    """Whether a cell is text, and not a number, a date or a code such as T-1001."""
    text = cell_text(value) if isinstance(value, str | bytes) else ""
    return any(map(str.isalpha, text)) and not (re.fullmatch(r"[!-~]+", text) and re.search(r"\d", text))


def _rows(records: Iterable[Record], template: Template, label: str, name: str, report: Report) -> list[Row]:
    rows, columns, total = [], dict[str, None](), 0
    for total, record in enumerate(records, 1):  # noqa: B007 (the message below reads it)
        columns |= dict.fromkeys(record.fields)
        try:
            rows.append(labelled_row(record, template, label))
        except LeftOut as reason:
            report.left_out[str(reason)] += 1
        else:
            for column in record.fields:
                if column != label and column not in template.columns:
                    report.ignore(column)
    if not rows:
        require_columns([label, *template.columns] * bool(total), columns, name)
        raise InputError(f"None of the {total:,} rows of {name} has both a text and a label.")
    return rows


def labelled_row(record: Record, template: Template, label: str) -> Row:
    """A record's text and label. Raises `LeftOut` if either is blank."""
    if record.problem and record.fields.get(label, "").casefold() == label.casefold():
        raise LeftOut("that repeat the header")
    if record.problem:
        raise InputError(f"{record.place}: {record.problem}")
    if (value := _label_of(record, label)) is None:
        raise LeftOut(BLANK_LABEL)
    if not (text := _text_of(record, template)).strip():
        advice = " (in the template, {?column} may be blank)" * (len(template.columns) > 1)
        raise LeftOut("with a blank text" + advice)
    return Row(text, value)


def _label_of(record: Record, column: str) -> Label | None:
    value = record.fields.get(column)
    if is_missing(value) or not cell_text(value).strip():
        return None
    if isinstance(value, list | dict) or value in (math.inf, -math.inf):
        raise InputError(
            f"{record.place}: {column!r} is {cell_text(value):.60}. A row has one label: a text or a number."
        )
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else value
    return cell_text(value)


def _text_of(record: Record, template: Template) -> str:
    """The row's text, which is empty if a column that it needs is blank."""
    try:
        return template.fill(record)
    except InputError:
        values = [record.fields.get(column) for column in template.columns]
        if any(is_missing(value) or not cell_text(value).strip() for value in values):
            return ""
        raise


def _plain(text: str) -> str:
    """A text without its case, its spacing and the way in which its accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _by_spelling(names: Iterable[str]) -> dict[str, list[str]]:
    """Labels in groups that differ only in case, in spacing or by the ".0" that pandas adds."""
    groups = defaultdict(list)
    for name in names:
        groups[_plain(name).removesuffix(".0")].append(name)
    return groups


def respelled(rows: list[Row], labels: Collection[Label]) -> list[Row]:
    """The rows, with a label that is another spelling of just one of `labels` taken for that one."""
    known = {cell_text(label): label for label in labels}
    classes, unknown = _by_spelling(known), _by_spelling({row.name for row in rows} - known.keys())
    taken = {name: classes[key][0] for key in unknown if len(classes[key]) == 1 for name in unknown[key]}
    if taken:
        notes.info(f"Labels taken for the class that they spell otherwise: {_listed(sorted(taken))}.")
    return [Row(row.text, known[taken[row.name]]) if row.name in taken else row for row in rows]


def _copy_key(row: Row) -> bytes:
    """A hash that copies of a text share, whatever their case and spacing."""
    return hashlib.blake2b(_plain(row.text).encode(), digest_size=16).digest()


def _shuffled(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (_copy_key(row), row.text, repr(row.label)))


def _copies(rows: list[Row]) -> list[list[Row]]:
    """Shuffled rows, in groups that share a text."""
    return [list(group) for _, group in itertools.groupby(rows, _copy_key)]


def _natural_order(name: str) -> tuple[float, str]:
    return float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else math.inf, name


def _check_classes(sizes: Counter[str], label: str, name: str, report: Report) -> None:
    if len(sizes) == 1:
        raise InputError(
            f"Every row of {name} has the label {next(iter(sizes))!r:.60} in {label!r}. "
            "A classifier needs at least two classes."
        )
    single = [each for each, size in sizes.items() if size == 1]
    if 2 * len(single) > sizes.total():
        raise InputError(
            f"{label!r} has {len(sizes):,} different values in the {sizes.total():,} rows of {name}, so it "
            "does not hold classes. Give --label a column whose values repeat, or add rows."
        )
    if single:
        message = f"Classes with only one row, which is learned and never held out: {_listed(single)}."
        report.remark("rare classes", message, logging.WARNING)
    if twins := [each for group in _by_spelling(sizes).values() if len(group) > 1 for each in group]:
        message = f"Labels that differ only in their spelling are separate classes: {_listed(twins)}."
        report.remark("twin classes", message, logging.WARNING)


def _note_copies(rows: list[Row], report: Report) -> None:
    groups = _copies(rows)
    if repeats := len(rows) - len(groups):
        report.remark("copies", f"Rows that repeat another's text: {repeats:,}. All of them are kept.")
    if disputed := [group[0].text for group in groups if len({row.name for row in group}) > 1]:
        message = f"Texts that have more than one label, each of which is kept: {_listed(disputed)}."
        report.remark("conflicts", message, logging.WARNING)


def _with_known_labels(given: list[Row], training: list[Row], name: str, report: Report) -> list[Row]:
    """The validation rows that the classifier could get right."""
    known, learned = {row.name for row in training}, set(map(_copy_key, training))
    rows = [row for row in given if row.name in known]
    if unseen := sorted({row.name for row in given} - known):
        message = f"Labels of {name} that no training row has: {_listed(unseen)}."
        if not rows:
            raise InputError(f"{message} That leaves no row to score. Write the labels alike in both.")
        report.left_out["with a label that is only in the validation rows"] += len(given) - len(rows)
        report.remark("unseen", f"{message} `gptcli eval` counts such rows as wrong.", logging.WARNING)
    if shared := sum(_copy_key(row) in learned for row in rows):
        message = f"{shared:,} of the {len(rows):,} validation texts are among the training rows too."
        report.remark("overlap", message, logging.WARNING if 100 * shared >= len(rows) else logging.INFO)
    return rows


def _split(rows: list[Row], name: str) -> tuple[list[Row], list[Row]]:
    """A stratified split. Copies of a text stay on one side, and every class keeps a row to learn from."""
    wanted = max(_HELD_OUT * len(rows), min(_HELD_OUT_OF_FEW * len(rows), _ENOUGH_HELD_OUT))
    share, sizes = min(wanted, MOST_HELD_OUT) / len(rows), Counter(row.name for row in rows)
    groups, learned, spare = _copies(rows), set[str](), defaultdict(list)
    for index, group in enumerate(groups):
        if (names := {row.name for row in group}) <= learned:
            spare[group[0].name].append(index)
        learned |= names
    if not spare:
        raise InputError(f"{name} has too few different texts to hold any out. Add rows, or give --val.")
    held, owed = set(), 0.0
    for label, indexes in spare.items():
        owed = min(owed, 0.5) + share * sizes[label]  # what rounding left over goes to the next class
        for index in indexes:
            if len(groups[index]) <= owed + 0.5:
                held.add(index)
                owed -= len(groups[index])
    held = held or {min(itertools.chain(*spare.values()), key=lambda index: len(groups[index]))}
    training = [row for index, group in enumerate(groups) if index not in held for row in group]
    return training, [row for index in sorted(held) for row in groups[index]]


def _listed(texts: list[str]) -> str:
    shown = ", ".join(repr(text if len(text) <= 40 else text[:40] + "…") for text in texts[:6])
    return shown + f" and {len(texts) - 6:,} more" * (len(texts) > 6)
