"""`gptcli eval` of a classifier: read the labelled rows, and predict their classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gptcli.api.classifying import MEMORY_ADVICE, template_for
from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.classes import Classes
from gptcli.data.documents import DocumentReader
from gptcli.data.readers.records import Record, RecordLayout, is_missing
from gptcli.data.readers.report import counts, show
from gptcli.data.tables import Template, cell_text
from gptcli.errors import InputError, notes
from gptcli.evaluation.class_scores import Predictions
from gptcli.evaluation.classifier import Classifier
from gptcli.evaluation.tasks import Graded

HELD_OUT = DataConfig.model_construct(label_field="label", template="{text}")  # how a run stores its rows
_ROWS_AT_ONCE = 1024
_BLANK_LABEL = "with a blank label"


class LabelledRow(NamedTuple):
    number: int  # its place among all the rows, from 0
    texts: list[str]  # for each model, by its template
    label: str


def grade_classifiers(
    models: list[LoadedModel],
    paths: Sequence[str],
    reading: DataConfig,
    options: ScoringConfig,
    on_progress: Callable[[float], object],
) -> list[Graded]:
    """Score each model on the same rows."""
    rows, blank = read_rows(paths, reading, [_classes_of(model) for model in models], options.limit)
    graded: list[Graded] = []
    for at, model in enumerate(models):
        texts, labels = [row.texts[at] for row in rows], [row.label for row in rows]
        found = predict(
            model,
            texts,
            labels,
            options.batch_size,
            lambda share: on_progress((len(graded) + share) / len(models)),
        )
        if unseen := found.names[found.known :]:
            listed = ", ".join(f"{name!r:.60}" for name in unseen[:10]) + " and more" * (len(unseen) > 10)
            wrong = int((found.true >= found.known).sum())
            notes.warning(
                f"Rows that count as wrong, as {model.name} lacks their label: {wrong:,}, with {listed}."
            )
        records = [
            {
                "index": row.number,
                "text": text,
                "expected": row.label,
                "picked": found.names[best],
                "confidence": sure,
            }
            for row, text, best, sure in zip(
                rows, texts, found.predicted, found.confidence.tolist(), strict=True
            )
        ]
        graded.append(Graded(found.score(model.checkpoint.source, blank), found.right.tolist(), records))
    return graded


def predict(
    model: LoadedModel,
    texts: list[str],
    labels: list[str],
    batch_size: int | None = None,
    on_progress: Callable[[float], object] = lambda share: None,
) -> Predictions:
    classifier, parts = Classifier(model.engine, model.checkpoint, batch_size), []
    with model.computing(MEMORY_ADVICE):
        for first in range(0, len(texts), _ROWS_AT_ONCE):
            encoded = list(map(classifier.encode, texts[first : first + _ROWS_AT_ONCE]))
            parts.append(classifier.probabilities(encoded))
            on_progress((first + len(encoded)) / len(texts))
    return Predictions.of(classifier.labels, np.concatenate(parts), labels)


def read_rows(
    paths: Sequence[str], reading: DataConfig, classes: list[Classes], limit: int | None = None
) -> tuple[list[LabelledRow], int]:
    """The rows that have a label and a text, and the number whose label is blank."""
    reader, label = DocumentReader(paths, reading), reading.label_field or classes[0].label_field
    templates = [template_for(each, None, reading) for each in classes]
    needed = [column for template in templates for column in template.columns]
    layout = RecordLayout.of(label, *needed, list_field=reading.list_field)._replace(verbatim=True)
    rows, left_out, columns = list[LabelledRow](), Counter[str](), dict[str, object]()
    for number, record in enumerate(reader.records(layout, needed[0])):
        if len(rows) == limit:
            break
        columns |= record.fields
        if record.problem and record.fields.get(label) == label:
            left_out["that repeat the header"] += 1
        elif record.problem:
            raise InputError(f"{record.place}: {record.problem}")
        elif is_missing(value := record.fields.get(label)) or not cell_text(value).strip():
            left_out[_BLANK_LABEL] += 1
        elif all(texts := [_text_or_blank(template, record) for template in templates]):
            rows.append(
                LabelledRow(number, texts, cell_text(float(value) if isinstance(value, float) else value))
            )
        else:
            left_out["with a blank text"] += 1
    if columns and (missing := [name for name in (label, *needed) if name not in columns]):
        flag = "labels: --label COLUMN" if missing[0] == label else 'text: --template "{COLUMN}"'
        found = Record(columns, "").found()
        raise InputError(f"{reader.name} has no column {missing[0]!r}. {found} Name the one with the {flag}")
    if not rows:
        raise InputError(f"No row of {reader.name} has both a text and a label.")
    for note in reader.report.notes():
        show(note)
    if left_out:
        notes.warning(f"Rows left out: {counts(left_out)}.")
    return rows, left_out[_BLANK_LABEL]


def _text_or_blank(template: Template, record: Record) -> str:
    try:
        return text if (text := template.fill(record)).strip() else ""
    except InputError:
        return ""


def _classes_of(model: LoadedModel) -> Classes:
    if model.checkpoint.classes is None:
        raise InputError(f"{model.name} is a language model, so it cannot be compared with a classifier.")
    return model.checkpoint.classes
