"""`gptcli eval` of a classifier: read the labelled rows, and predict their classes."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from gptcli.api.classifying import MEMORY_ADVICE, template_for
from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.classes import Classes
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import LeftOut
from gptcli.data.labelled import BLANK_LABEL, Row, labelled_row, respelled
from gptcli.data.readers.records import RecordLayout
from gptcli.data.readers.report import counts, show
from gptcli.data.tables import NAME_THE_TEXT, require_columns
from gptcli.errors import InputError, notes
from gptcli.evaluation.class_scores import Predictions
from gptcli.evaluation.classifier import Classifier
from gptcli.evaluation.tasks import Graded

HELD_OUT = DataConfig.model_construct(label_field="label", template="{text}")  # how a run stores its rows
_ROWS_AT_ONCE = 1024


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
        own = respelled([each[at] for each in rows.values()], _classes_of(model).labels)
        texts, labels = [row.text for row in own], [row.name for row in own]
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
                "index": number,
                "text": row.text,
                "expected": row.name,
                "picked": found.names[best],
                "confidence": sure,
            }
            for number, row, best, sure in zip(
                rows, own, found.predicted, found.confidence.tolist(), strict=True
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
) -> tuple[dict[int, list[Row]], int]:
    """The usable rows by their place, each as every classifier reads it, and the number of blank labels."""
    reader, label = DocumentReader(paths, reading), reading.label_field or classes[0].label_field
    templates = [template_for(each, None, reading) for each in classes]
    needed = [column for template in templates for column in template.columns]
    layout = RecordLayout.of(label, *needed, list_field=reading.list_field)._replace(verbatim=True)
    rows, left_out, columns = dict[int, list[Row]](), Counter[str](), dict[str, object]()
    for number, record in enumerate(reader.records(layout, needed[0])):
        if len(rows) == limit:
            break
        columns |= record.fields
        try:
            found = [labelled_row(record, template, label) for template in templates]
        except LeftOut as reason:
            left_out[str(reason)] += 1
        else:
            rows[number] = found
    if columns:
        require_columns([label], columns, reader.name, "Name the one with the labels: --label COLUMN")
        require_columns(needed, columns, reader.name, NAME_THE_TEXT)
    if not rows:
        raise InputError(f"No row of {reader.name} has both a text and a label.")
    for note in reader.report.notes():
        show(note)
    if left_out:
        notes.warning(f"Rows left out: {counts(left_out)}.")
    return rows, left_out[BLANK_LABEL]


def _classes_of(model: LoadedModel) -> Classes:
    if model.checkpoint.classes is None:
        raise InputError(f"{model.name} is a language model, so it cannot be compared with a classifier.")
    return model.checkpoint.classes
