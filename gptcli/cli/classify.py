"""`gptcli classify`: label texts, or the rows of a table."""

import json
import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from gptcli.cli import options, terminal
from gptcli.cli.options import Flags, argument, config_flags, option, switch, valued
from gptcli.errors import InputError, notes
from gptcli.shell import quoted

if TYPE_CHECKING:
    from gptcli.api.classifying import Labeller
    from gptcli.data.readers.records import Record


@config_flags(
    **options.MODEL,
    rows=valued("FILE", "A table (CSV, JSONL, Parquet), or one text a line."),
    template=valued("TEXT", "Make each row's text: {column} stands for its value."),
    out=valued("FILE", "Write the rows with their labels. It can be resumed."),
    choice=Annotated[list[str] | None, option("LABEL", "A label, for a language model. Repeatable.")],
    chat=switch("With --choice: use the chat template. Default: if it has one.", "--chat/--no-chat"),
    system=options.CHAT["system"],
    batch_size=valued("N", "Rows at once. Default: up to 64."),
    **options.ENGINE,
)
def classify(
    flags: Flags,
    texts: Annotated[list[str] | None, argument("TEXT...", "Default: each line of stdin.")] = None,
) -> None:
    """Label texts, or the rows of a table.

    The model is a classifier from `gptcli train --label`, or any language model with --choice. Each text gets
    a line with its label, a tab, and the label's probability.

    \b
    Examples:
      gptcli classify "My card has not come" -m runs/tickets
      gptcli classify --rows new.csv -m runs/tickets --out labelled.csv
      cat texts.txt | gptcli classify -m runs/tickets --json
      gptcli classify --rows mail.csv -m MODEL --template "Is this spam? {body}" --choice yes --choice no
    """
    if texts and flags.keys["rows"] is not None:
        raise InputError("Give texts or --rows, not both.")
    if files := [text for text in texts or () if "." in text and os.path.isfile(text)]:  # noqa: PTH113
        raise InputError(
            f"{files[0]} is a file. For its rows, give --rows {quoted(files[0])}. For its name, use stdin."
        )
    config = flags.config("classify")
    settings, rows = (
        config.classify,
        "-" if texts == ["-"] else None if texts else config.classify.rows or "-",
    )
    if rows is None and settings.out is not None:
        raise InputError("--out is for the rows of a file. Name that with --rows.")
    if not texts and settings.rows is None and sys.stdin.isatty():
        raise InputError(
            'There is nothing to classify. Give a text, as in gptcli classify "TEXT", or --rows FILE.'
        )

    from gptcli.api.classifying import MEMORY_ADVICE, Labeller
    from gptcli.api.loaded import LoadedModel

    model = LoadedModel(settings)
    labeller = Labeller(model, settings, config.data)
    with model.computing(MEMORY_ADVICE):
        if rows is None:
            encoded = [labeller.encode(text, f"Text {number}") for number, text in enumerate(texts or (), 1)]
            _print(map(vars, labeller.predict(encoded)), flags.as_json)
            return
        from gptcli.api.classifying_tables import RowsToLabel, label_table

        table = RowsToLabel(rows, config.data, labeller.template.columns)
        if settings.out is None:
            table.check()
            _print_rows(labeller, table, flags.as_json)
        else:
            from gptcli.cli.table_display import show_table_job

            show_table_job(partial(label_table, table, model, labeller, settings), flags.as_json)


def _print_rows(labeller: "Labeller", table: "Iterable[Record]", as_json: bool) -> None:
    """Print a line for each row. A bad row gets one with no label, so that the lines stay in step."""
    from gptcli.api.classifying_tables import ROWS_AT_ONCE
    from gptcli.api.tables import ERROR, in_batches
    from gptcli.data.table_files import batched

    work = in_batches(labeller.encode, lambda rows: list(map(vars, labeller.predict(rows))), ROWS_AT_ONCE)
    blank, failed, first = dict.fromkeys(("index", "label", "confidence", "probabilities")), 0, ""
    for batch in batched(enumerate(work(iter(table), 0, 0)), ROWS_AT_ONCE):
        lines = [blank | values | {"index": index} for index, (values,) in batch]
        for line in lines:
            if ERROR in line:
                failed, first = failed + 1, first or f"The first is row {line['index'] + 1:,}: {line[ERROR]}"
        _print(lines, as_json)
    if failed == (total := lines[-1]["index"] + 1):
        raise InputError(f"Every row failed. {first}")
    if failed:
        notes.warning(f"{failed:,} of {total:,} rows failed, and have no label. {first}")


def _print(predictions: Iterable[dict[str, Any]], as_json: bool) -> None:
    from gptcli.data.tables import cell_text

    def line(fields: dict[str, Any]) -> str:
        if fields["label"] is None:
            return ""
        return f"{' '.join(cell_text(fields['label']).splitlines())}\t{fields['confidence']:.4f}"

    terminal.result("\n".join(map(json.dumps if as_json else line, predictions)))
