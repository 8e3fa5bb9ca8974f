"""How every command reads its arguments: a repeated flag gets a warning, and wildcards are expanded."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from gptcli.errors import notes
from gptcli.shell import expand_wildcards


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # for the shell's completion
            return super().parse_args(ctx, args)
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter[Any](given).items():
            # Repeating a plain switch such as --json loses nothing.
            if count > 1 and not flag.multiple and (flag.secondary_opts or not flag.is_flag):
                names = " or ".join([flag.opts[0], *flag.secondary_opts])
                notes.warning(f"{names} was given {count} times, and only the last counts.")
        left_over = super().parse_args(ctx, args)
        for parameter in self.params:
            takes_paths = parameter.nargs == -1 or (parameter.multiple and parameter.metavar == "PATH")
            if takes_paths and (paths := ctx.params.get(parameter.name)):
                ctx.params[parameter.name] = expand_wildcards(paths)
        return left_over
