"""`gptcli inspect sampling`."""

import math
import re
from typing import Annotated

from gptcli.cli import options
from gptcli.cli.inspect import shared
from gptcli.cli.options import Flags, config_flags, option, valued
from gptcli.errors import InputError

_MOST_TEMPERATURES = 12
_MOST_ROWS = 1000
_MOST_DRAWS = 100_000  # each is a pass over the vocabulary


@config_flags(
    **options.MODEL,
    **options.FILTERS,
    **options.SHIFTS,
    **options.CONSTRAINTS,
    joint=valued("N", "Also list the likeliest bigrams (2) or trigrams (3)."),
    **options.HEAL,
    **options.CHAT,
    seed=valued("N", "For --draws. Default: random."),
    **options.ENGINE,
)
def sampling(
    flags: Flags,
    prompt: options.Prompt = None,
    logits: Annotated[
        str | None, option("A,B,...", "Take these logits, in place of a prompt and a model.", "--logits")
    ] = None,
    temperature: Annotated[
        list[str] | None,
        option("T", "Default: the model's, or 1. Several, as in 0.5,1, stand side by side.", "--temperature"),
    ] = None,
    draws: Annotated[int, option("N", "Draw N times, and show how often each token came.", "--draws")] = 0,
    rows: Annotated[int, option("N", "Candidates to show. Default: 10.", "--rows")] = 10,
    out: shared.Out = None,
) -> None:
    """Show what each stage of the sampler does to the next token.

    \b
    Examples:
      gptcli inspect sampling "To be or not to" --temperature 0.8 --top-p 0.9
      gptcli inspect sampling "To be or not to" --temperature 0.5,1,2 --out plot.png
      gptcli inspect sampling "To be or" --top-k 5 --draws 1000 --joint 2
      gptcli inspect sampling --logits 0.49,2.15,1.03 --top-k 2 --json
    """
    temperatures = [part.strip() for text in temperature or () for part in text.split(",")]
    if len(temperatures) > _MOST_TEMPERATURES:
        raise InputError(f"--temperature: at most {_MOST_TEMPERATURES} can stand side by side.")
    for name, value, least, most in (("--draws", draws, 0, _MOST_DRAWS), ("--rows", rows, 1, _MOST_ROWS)):
        if not least <= value <= most:
            raise InputError(f"{name} should be from {least} to {most:,}, not {value}.")
    config = flags.config("generate", prompt=prompt)
    settings = [
        config.generate.model_copy(update={"temperature": checked.generate.temperature})
        for checked in (options.gather_config(None, None, generate={"temperature": t}) for t in temperatures)
    ] or [config.generate]
    destination = shared.checked(out)

    if logits is not None:
        for name in (
            "prompt",
            "model",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            *options.CONSTRAINTS,
            "joint",
            "heal",
            "chat",
            "system",
            *options.QUANTIZE,
        ):
            if flags.keys.get(name, prompt) not in (None, []):
                given = "a prompt" if name == "prompt" else "--" + name.replace("_", "-")
                raise InputError(
                    f"--logits stands in for a prompt and a model, so it cannot go with {given}."
                )
        numbers = _parsed(logits)

        from gptcli.inspect.stages import choice_from_logits

        choice = choice_from_logits(numbers, settings, rows, draws)
    else:
        text = shared.text_of(prompt, config)

        from gptcli.api.loaded import LoadedModel
        from gptcli.inspect.stages import choice_after_prompt

        choice = choice_after_prompt(
            LoadedModel(config.generate), text, settings, rows, draws, config.data.control_tokens
        )

    from gptcli.cli.inspect.sampling_display import lines

    shared.deliver("sampling", choice, lines, destination, flags.as_json)


def _parsed(logits: str) -> list[float]:
    numbers = []
    for part in re.split(r"\s*,\s*|\s+", logits.strip("[] \n").rstrip(",")):
        try:
            numbers.append(float(part))
        except ValueError:
            numbers.append(math.nan)
        if not numbers[-1] < math.inf:
            raise InputError(f"--logits: {part!r:.40} should be a number, or -inf. Write them as 0.5,2,-1.")
    if not any(map(math.isfinite, numbers)):
        raise InputError("--logits needs at least one finite number. Write them as 0.5,2,-1.")
    return numbers
