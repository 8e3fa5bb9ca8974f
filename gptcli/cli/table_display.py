"""Showing the progress and the summary of a job that writes a table."""

from collections.abc import Callable

from gptcli.api.tables import Progress, TableSummary
from gptcli.cli import terminal
from gptcli.cli.meter import Meter


def show_table_job(run: Callable[[Progress], TableSummary], as_json: bool) -> None:
    with Meter() as meter:
        summary = run(lambda done, total: meter.show(done / total, f"{done:,} of {total:,} rows"))
    if as_json:
        terminal.result_json(summary)
    else:
        failed = f" ({summary.failed:,} failed)" if summary.failed else ""
        terminal.result(f"{summary.out} has {summary.rows:,} row{'s' * (summary.rows > 1)}{failed}.")
