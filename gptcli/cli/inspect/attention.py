"""`gptcli inspect attention`."""

from functools import partial
from typing import Annotated

from gptcli.cli import options
from gptcli.cli.inspect import shared
from gptcli.cli.options import Flags, argument, config_flags, option
from gptcli.errors import InputError


@config_flags(**options.MODEL, **options.CHAT, **options.QUANTIZE)
def attention(
    flags: Flags,
    text: Annotated[str | None, argument("TEXT", "The text to read, or - for stdin.")] = None,
    layer: Annotated[int | None, option("N", "Only this layer, counted from 0.", "--layer")] = None,
    head: Annotated[
        int | None, option("N", "Only this head, counted from 0. With --layer: its steps.", "--head")
    ] = None,
    out: shared.Out = None,
) -> None:
    """Show where each token looks, in each layer and head.

    \b
    Examples:
      gptcli inspect attention "I am no man" --out attention.html
      gptcli inspect attention "I am no man" --layer 1 --head 0
      gptcli inspect attention "I am no man" -m openai-community/gpt2 --layer 4 --out layer.png
    """
    config = flags.config("generate", prompt=text)
    destination = shared.checked(out)
    if not (text := shared.text_of(text, config)):
        raise InputError('Give some text to read, as in: gptcli inspect attention "I am no man"')

    from gptcli.api.loaded import LoadedModel
    from gptcli.cli.inspect.attention_display import lines
    from gptcli.inspect.attention import attention_maps

    loaded = LoadedModel(
        config.generate.model_copy(update={"engine": "torch"})
    )  # the one that can be watched
    maps = attention_maps(loaded, text, config.generate, layer, head, config.data.control_tokens)
    shared.deliver(
        "attention", maps, partial(lines, has_file=destination is not None), destination, flags.as_json
    )
