"""The `gptcli` program: its commands, and how a failure becomes a message and an exit status."""

import atexit
import gc
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from typer import Typer

from gptcli.cli import terminal
from gptcli.cli.parsing import Command
from gptcli.cli.version import VersionFlag
from gptcli.config.urls import without_secrets
from gptcli.errors import GptcliError

_COMMANDS = {  # each with its function or group in gptcli.cli
    "train": "train:train",
    "generate": "generate:generate",
    "classify": "classify:classify",
    "eval": "evaluate:evaluate",
    "inspect": "inspect:app",
    "export": "export:export",
    "serve": "serve:serve",
    "runs": "runs:runs",
}


def build_app(only: str | None = None) -> Typer:
    """The program. If `only` is a command, the others are left out, as importing them takes time."""
    app = Typer(
        name="gptcli",
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,  # plain help needs no rich, which is slow to import
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in [only] if only in _COMMANDS else _COMMANDS:
        command = pkgutil.resolve_name("gptcli.cli." + _COMMANDS[name])
        if isinstance(command, Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=Command)(command)
    return app


def _root(version: VersionFlag = False) -> None:
    """From a text file to a trained transformer.

    \b
    Examples:
      gptcli train notes.txt --time 5m
      gptcli generate --temperature 0.8 --top-p 0.9
      gptcli eval
      gptcli export --format gguf --out notes.gguf
    """


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        with terminal.showing_notes():
            build_app(*arguments[:1])(arguments, prog_name="gptcli")
    except SystemExit as done:
        return done.code if isinstance(done.code, int) else int(done.code is not None)
    except (GptcliError, OSError) as error:
        if os.environ.get("GPTCLI_DEBUG", "0") not in ("", "0"):
            raise
        terminal.error(without_secrets(str(error), arguments))
        return error.exit_status if isinstance(error, GptcliError) else 1
    return 0


def main() -> NoReturn:
    terminal.use_utf8()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it searches every installed package for some
    gc.set_threshold(200_000)  # importing torch makes a million objects, none of them garbage
    status = run(sys.argv[1:])
    # Taking torch apart object by object would add a fifth of a second to every command.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
