"""`gptcli inspect run`: the report on one or several runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gptcli.cli.inspect.output import Out, deliver
from gptcli.cli.inspect.tables import BLUE, BOLD, Styled, headings, show, table
from gptcli.cli.meter import Meter
from gptcli.cli.options import Flags, argument, config_flags, option
from gptcli.errors import InputError, notes
from gptcli.inspect.labels import shortened, visible

if TYPE_CHECKING:
    from gptcli.inspect.history import History
    from gptcli.inspect.report import RunReport

_HEIGHTS = "▁▂▃▄▅▆▇█"
_SPARKLINE_LENGTH = 20


@config_flags()
def run(
    flags: Flags,
    runs: Annotated[list[str] | None, argument("RUN", "Run folders. Default: the newest.")] = None,
    models: Annotated[list[str] | None, option("RUN", "Another way to name a run.", "--model", "-m")] = None,
    memorisation: Annotated[
        bool,
        option(
            None,
            "Measure memorisation of the training text. Default: on.",
            "--memorisation/--no-memorisation",
            "--copying/--no-copying",
        ),
    ] = True,
    out: Out = None,
) -> None:
    """Report on a run, or compare several.

    \b
    Examples:
      gptcli inspect run
      gptcli inspect run runs/bard --out report.html
      gptcli inspect run runs/modern runs/classic --out comparison.html
    """
    settings = flags.config("generate").generate
    configured = settings.model

    from gptcli.checkpoint.runs import newest_run
    from gptcli.inspect.confusion import predict_held_out
    from gptcli.inspect.destination import is_training_text
    from gptcli.inspect.history import read_history
    from gptcli.inspect.memorisation import measure_memorisation
    from gptcli.inspect.report import RunReport

    names = [*(runs or ()), *(models or ())] or ([configured] if configured else [])
    if not names:
        names = [str(newest_run().path)]
        notes.info(f"Using {names[0]}, the newest run.")
    histories = [read_history(path) for path in dict.fromkeys(map(Path, names))]
    for history in histories:
        if out and history.config and is_training_text(out, history.config.data):
            raise InputError(f"{out} is a text that {history.name} learned from. Give --out another name.")
    if memorisation:
        with Meter() as meter:
            measure_memorisation(histories, lambda share: meter.show(share, "searching the training text"))
    predict_held_out(histories, settings)
    report = RunReport(histories)
    if report.warning:
        notes.warning(report.warning)
    deliver("run", report, _show, out, flags.as_json)


def _show(report: "RunReport") -> None:
    rows = [headings("", *(history.name for history in report.runs))]
    rows += [[name, *cells] for name, cells in report.rows]
    rows.append(["validation curve", *(Styled(_sparkline(history), BLUE) for history in report.runs)])
    if len(report.runs) > 1:
        rows += [[], headings("what differs" if report.differences else "no setting differs")]
        for key, values in report.differences.items():
            # The end of a path is what tells it from another.
            rows.append([key, *(shortened(value, 30, keep_end=True) for value in values)])
    table(rows, "<>")
    if report.verdict:
        show()
        show(Styled(report.verdict.text, BOLD))
    for history in report.runs:
        if history.predictions:
            from gptcli.cli.inspect.confusion import show_predictions

            show_predictions(history.name, history.predictions)
        if history.kept_replies:
            show()
            show(Styled(f"The best and the worst held-out replies of {history.name}", BOLD))
        for reply in history.kept_replies:
            show(Styled(f"{reply.reward:>8.4g}  {shortened(visible(reply.prompt), 100)}", BLUE))
            show(f"{'':>8}  {shortened(visible(reply.text), 300)}")


def _sparkline(history: "History") -> str:
    losses = history.evaluations["val_reward" if history.has_reward else "val_loss"].tolist()
    losses = losses[:: -max(-(-len(losses) // _SPARKLINE_LENGTH), 1)][::-1]
    low, high = min(losses, default=0), max(losses, default=0)
    return "".join(_HEIGHTS[round(7 * (loss - low) / (high - low or 1))] for loss in losses) or "-"
