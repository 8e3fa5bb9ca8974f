"""`gptcli --version`: what a bug report needs."""

from typing import Annotated

import typer

from gptcli import __version__
from gptcli.cli.options import option

_ABSENT = "none, so PyTorch does their work"


def _show(wanted: bool) -> None:
    """Print the versions and exit. The lines that need torch come last, so a broken one leaves the others."""
    if not wanted:
        return
    import platform

    print(f"gptcli {__version__}")
    print(f"python             {platform.python_version()}, {platform.system()} {platform.machine()}")

    import torch

    from gptcli import runtime
    from gptcli.engines.select import native_is_built
    from gptcli.kernels import training

    print(f"torch              {torch.__version__}")
    device = runtime.describe_device(runtime.pick_device("auto"), runtime.default_threads())
    print(f"device             {device}")
    inference = _ABSENT
    if native_is_built():
        from gptcli.kernels import _inference

        inference = _inference.usable_kernels()[0]
    print(f"inference kernels  {inference}")
    print(f"training kernels   {training.instruction_sets()[0] if training.extension() else _ABSENT}")
    raise typer.Exit


VersionFlag = Annotated[
    bool, option(None, "Show the versions, device and kernels.", "--version", callback=_show, is_eager=True)
]
