"""`gptcli classify --rows`: the table to label, and the job that writes it with its labels."""

from gptcli.api.classifying import Labeller
from gptcli.api.loaded import LoadedModel
from gptcli.api.tables import Added, Progress, TableJob, TableSummary, in_batches
from gptcli.config.schema import ClassifyConfig
from gptcli.data.tables import NAME_THE_TEXT, Table

ROWS_AT_ONCE = 1024  # the more, the more openings they share
_CHOICE_ROWS_AT_ONCE = 64  # they take far longer each, and an interruption loses those under way


class RowsToLabel(Table):
    has_blank_lines = True  # so that the labels stay in step with the lines
    advice = NAME_THE_TEXT


def label_table(
    table: Table, model: LoadedModel, labeller: Labeller, options: ClassifyConfig, progress: Progress
) -> TableSummary:
    assert options.out is not None
    labels, size = labeller.classifier.labels, _CHOICE_ROWS_AT_ONCE if options.choice else ROWS_AT_ONCE

    def compute(rows: list[list[int]]) -> list[Added]:
        probabilities = labeller.classifier.probabilities(rows)
        pairs = zip(probabilities.argmax(1).tolist(), probabilities.max(1).round(6).tolist(), strict=True)
        return [{"predicted": labels[best], "confidence": confidence} for best, confidence in pairs]

    settings = options.model_dump(include={"choice", "chat", "system", "quantize"})
    settings["template"] = labeller.template.text
    settings = {f"--{name}": value for name, value in settings.items()}
    kinds = set(map(type, labels))
    added = {"predicted": kinds.pop() if len(kinds) == 1 else str, "confidence": float}
    work = in_batches(labeller.encode, compute, size)
    return TableJob(table, options.out).run(model, settings, added, work, progress, size)
