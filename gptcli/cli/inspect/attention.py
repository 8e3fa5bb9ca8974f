"""`gptcli inspect attention`: attention maps, in shades or as numbers."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from gptcli.cli import options
from gptcli.cli.inspect.output import Out, deliver
from gptcli.cli.inspect.tables import BLUE, BOLD, DIM, Styled, bar, columns, headings, shade, show, table
from gptcli.cli.options import Flags, argument, config_flags, option
from gptcli.errors import InputError
from gptcli.inspect.labels import percent, shortened

if TYPE_CHECKING:
    from gptcli.inspect.attention import AttentionMaps

_ROOM_FOR_LABELS = 18
_MOST_BARS = 12


@config_flags(**options.MODEL, **options.CHAT, **options.QUANTIZE)
def attention(
    flags: Flags,
    text: Annotated[str | None, argument("TEXT", "The text to read, or - for stdin.")] = None,
    layer: Annotated[int | None, option("N", "Only this layer, counted from 0.", "--layer")] = None,
    head: Annotated[
        int | None, option("N", "Only this head, counted from 0. With --layer: its steps.", "--head")
    ] = None,
    out: Out = None,
) -> None:
    """Show where each token looks, in each layer and head.

    \b
    Examples:
      gptcli inspect attention "I am no man" --out attention.html
      gptcli inspect attention "I am no man" --layer 1 --head 0
      gptcli inspect attention "I am no man" -m openai-community/gpt2 --layer 4 --out layer.png
    """
    config = flags.config("generate", prompt=text)
    if not (text := options.prompt_text(text, config)):
        raise InputError('Give some text to read, as in: gptcli inspect attention "I am no man"')

    from gptcli.api.loaded import LoadedModel
    from gptcli.inspect.attention import attention_maps

    loaded = LoadedModel(config.generate.model_copy(update={"engine": "torch"}))  # which takes hooks
    maps = attention_maps(loaded, text, config.generate, layer, head, config.data.control_tokens)
    deliver("attention", maps, partial(_show, has_file=out is not None), out, flags.as_json)


def _show(maps: "AttentionMaps", *, has_file: bool) -> None:
    room = columns() - _ROOM_FOR_LABELS
    # With more tokens, the maps would run to thousands of lines.
    most = 24 if len(maps.layers) * len(maps.heads) <= 16 else 8
    shown = maps.first(max(min(room // (8 if maps.is_one_head else 2), most), 4))
    if maps.is_one_head:
        _show_steps(shown)
        _show_last_token(maps)
    else:
        _show_overview(shown, room)
    if len(shown.tokens) < len(maps.tokens):
        hint = "" if has_file else " --out attention.html has room for more."
        part = f"the first {len(shown.tokens)} of {len(maps.tokens):,} tokens"
        show(Styled(f"These maps show {part}.{hint}", DIM))


def _show_overview(maps: "AttentionMaps", room: int) -> None:
    count = len(maps.tokens)
    pairs = [(layer, head) for layer in maps.layers for head in maps.heads]
    across = max(room // (max(2 * count, 7) + 2), 1)
    groups = [pairs] if len(maps.heads) == 1 else [[p for p in pairs if p[0] == n] for n in maps.layers]
    for band in (group[start : start + across] for group in groups for start in range(0, len(group), across)):
        rows = [headings("", *(f"L{layer} H{head}".ljust(7) for layer, head in band))]
        rows.append(["", *[Styled("".join(f"{column % 10:<2}" for column in range(count)), DIM)] * len(band)])
        weights = [maps.steps(*pair).weights.sqrt().tolist() for pair in band]
        for row, label in enumerate(_labels(maps)):
            cells = ("".join(2 * shade(share) for share in each[row][: row + 1]) for each in weights)
            rows.append([label, *(Styled(cell, BLUE) for cell in cells)])
        table(rows, "<")
        show()
    key = "L: layer, H: head. A row is where one token looks: · under 4%, ░ 16%, ▒ 36%, ▓ 64%, █ more."
    show(Styled(key, DIM))


def _show_steps(maps: "AttentionMaps") -> None:
    layer, head = maps.layers[0], maps.heads[0]
    titles = (
        f"1. Scores of layer {layer}, head {head}: each row's query times each column's key, over √d",
        "2. Mask: later tokens get -inf",
        "3. Softmax: each row sums to 1",
    )
    for title, values in zip(titles, maps.steps(layer, head), strict=True):
        show(Styled(title, BOLD))
        rows = [["", *(shortened(token.label, 6).rjust(6) for token in maps.tokens)]]
        for row, (label, numbers) in enumerate(zip(_labels(maps), values.tolist(), strict=True)):
            texts = (f"{number:.2f}" for number in numbers)
            rows.append([label, *(Styled(text, DIM * (column > row)) for column, text in enumerate(texts))])
        table(rows, "<>")
        show()


def _show_last_token(maps: "AttentionMaps") -> None:
    weights = maps.steps(maps.layers[0], maps.heads[0]).weights[-1]
    places = weights.topk(min(len(weights), _MOST_BARS)).indices.sort().values.tolist()
    labels = _labels(maps)
    show(Styled(f"Where the last token, {maps.tokens[-1].short_label}, looks most", BOLD))
    table([[labels[i], percent(weights[i].item()), bar(weights[i].item(), 40)] for i in places], "<><")


def _labels(maps: "AttentionMaps") -> list[str]:
    digits = len(str(len(maps.tokens) - 1))
    return [f"{place:>{digits}} {shortened(token.label, 13)}" for place, token in enumerate(maps.tokens)]
