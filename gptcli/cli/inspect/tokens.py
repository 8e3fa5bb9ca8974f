"""`gptcli inspect tokens`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from gptcli.cli import options
from gptcli.cli.inspect import shared
from gptcli.cli.inspect.tables import DIM, YELLOW, Cell, Line, Styled, bar, headings, table
from gptcli.cli.options import Flags, argument, config_flags
from gptcli.errors import InputError

if TYPE_CHECKING:
    from gptcli.inspect.token_losses import TokenLosses


@config_flags(**options.MODEL, **options.WINDOWS, **options.ENGINE)
def tokens(
    flags: Flags,
    text: Annotated[str | None, argument("TEXT", "The text to split, or - for stdin.")] = None,
    out: shared.Out = None,
) -> None:
    """Show how text is split, and the loss of each token.

    \b
    Examples:
      gptcli inspect tokens "A rose by any other name"
      gptcli inspect tokens "naïve 你好" -m openai-community/gpt2 --json
      cat sonnet.txt | gptcli inspect tokens - --out sonnet.html
    """
    config = options.gather_config(
        flags.config_file, flags.assignments, eval=flags.keys, generate={"prompt": text}
    )
    destination = shared.checked(out)
    if not (text := shared.text_of(text, config)):
        raise InputError('Give some text to split, as in: gptcli inspect tokens "A rose by any other name"')

    from gptcli.api.loaded import LoadedModel
    from gptcli.inspect.token_losses import token_losses

    found = token_losses(LoadedModel(config.eval), text, config.eval, config.data)
    shared.deliver("tokens", found, _lines, destination, flags.as_json)


def _lines(found: "TokenLosses") -> Iterator[Line]:
    from gptcli.inspect.labels import percent

    rows: list[list[Cell]] = [headings("token", "id", "expected", "probability", "loss, bits")]
    most = found.most_bits
    for entry in found.losses:
        token, likeliest = entry.token, entry.likeliest
        row: list[Cell] = [token.label + f" (in {entry.part_of})" * bool(entry.part_of), str(token.id)]
        if entry.bits is not None and likeliest is not None:
            row += [
                Styled("✓" if likeliest == token else likeliest.short_label, DIM),
                percent(2**-entry.bits),
            ]
            row += [f"{entry.bits:.2f}", bar(entry.bits / most, 24, YELLOW)]
        rows.append(row)
    yield from table(rows, "<><>><")
    yield ""
    yield found.summary
