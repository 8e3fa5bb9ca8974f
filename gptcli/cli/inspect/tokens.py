"""`gptcli inspect tokens`: the tokens of a text, with the loss of each."""

from typing import TYPE_CHECKING, Annotated

from gptcli.cli import options
from gptcli.cli.inspect.output import Out, deliver
from gptcli.cli.inspect.tables import DIM, YELLOW, Styled, bar, headings, show, table
from gptcli.cli.options import Flags, argument, config_flags, gather_config
from gptcli.errors import InputError
from gptcli.inspect.labels import percent

if TYPE_CHECKING:
    from gptcli.inspect.token_losses import TokenLosses


@config_flags(**options.MODEL, **options.WINDOWS, **options.ENGINE)
def tokens(
    flags: Flags,
    text: Annotated[str | None, argument("TEXT", "The text to split, or - for stdin.")] = None,
    out: Out = None,
) -> None:
    """Show how text is split, and the loss of each token.

    \b
    Examples:
      gptcli inspect tokens "A rose by any other name"
      gptcli inspect tokens "naïve 你好" -m openai-community/gpt2 --json
      cat sonnet.txt | gptcli inspect tokens - --out sonnet.html
    """
    config = gather_config(flags.config_file, flags.assignments, eval=flags.keys, generate={"prompt": text})
    if not (text := options.prompt_text(text, config)):
        raise InputError('Give some text to split, as in: gptcli inspect tokens "A rose by any other name"')

    from gptcli.api.loaded import LoadedModel
    from gptcli.inspect.token_losses import token_losses

    found = token_losses(LoadedModel(config.eval), text, config.eval, config.data)
    deliver("tokens", found, _show, out, flags.as_json)


def _show(found: "TokenLosses") -> None:
    rows = [headings("token", "id", "expected", "probability", "loss, bits")]
    most = found.most_bits
    for entry in found.losses:
        token, likeliest = entry.token, entry.likeliest
        row = [token.label + f" (in {entry.part_of})" * bool(entry.part_of), str(token.id)]
        if entry.bits is not None and likeliest is not None:
            row.append(Styled("✓" if likeliest == token else likeliest.short_label, DIM))
            row += [percent(2**-entry.bits), f"{entry.bits:.2f}", bar(entry.bits / most, 24, YELLOW)]
        rows.append(row)
    table(rows, "<><>><")
    show()
    show(found.summary)
