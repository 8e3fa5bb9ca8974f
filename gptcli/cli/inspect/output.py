"""The output of every subcommand: the --out flag, and saving and printing the findings."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from gptcli.cli import terminal
from gptcli.cli.options import option


def checked(out: Path | None) -> Path | None:
    if out is not None:
        from gptcli.inspect.destination import check_destination

        check_destination(out)
    return out


_OUT_HELP = "Also write a page (.html) or a picture (.png, .svg)."
Out = Annotated[Path | None, option("FILE", _OUT_HELP, "--out", callback=checked)]


def deliver(
    subject: str, findings: Any, show: Callable[[Any], None], out: Path | None, as_json: bool
) -> None:
    if out is not None:  # first, since a closed pipe ends the program
        from gptcli.inspect.destination import save

        save(out, subject, findings, terminal.warnings)
    if as_json:
        for record in findings.to_json():
            terminal.result_json(record)
    else:
        show(findings)
    if out is not None:
        terminal.note(f"Wrote {out}")
