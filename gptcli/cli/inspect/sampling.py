"""`gptcli inspect sampling`: the next token's candidates after each stage of the sampler."""

import math
import re
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated

from gptcli.cli import options
from gptcli.cli.inspect.output import Out, deliver
from gptcli.cli.inspect.tables import BOLD, DIM, GREEN, YELLOW, Styled, bar, columns, headings, show, table
from gptcli.cli.options import Flags, config_flags, option, valued
from gptcli.errors import InputError
from gptcli.inspect.labels import percent

if TYPE_CHECKING:
    from gptcli.inspect.stages import NextToken, Outcome, Stage

_MOST_DRAWS = 100_000  # each is a pass over the vocabulary
# The flags that --logits can go with. The others need a prompt or a model.
_WITH_LOGITS = ("top_k", "top_p", "min_p", "logit_bias", "seed", "engine", "device", "threads")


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
    draws: Annotated[
        int, option("N", "Draw N times, and show how often each token came.", min=0, max=_MOST_DRAWS)
    ] = 0,
    rows: Annotated[int, option("N", "Candidates to show. Default: 10.", min=1, max=1000)] = 10,
    out: Out = None,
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
    config = flags.config("generate", prompt=prompt)
    settings = [
        config.generate.model_copy(update={"temperature": checked.generate.temperature})
        for checked in (options.gather_config(None, None, generate={"temperature": t}) for t in temperatures)
    ] or [config.generate]

    from gptcli.inspect.stages import choice_after_prompt, choice_from_logits

    if logits is None:
        from gptcli.api.loaded import LoadedModel

        text, loaded = options.prompt_text(prompt, config), LoadedModel(config.generate)
        choice = choice_after_prompt(loaded, text, settings, rows, draws, config.data.control_tokens)
    else:
        for name, value in ({"prompt": prompt} | flags.keys).items():
            if name not in _WITH_LOGITS and value not in (None, []):
                given = "a prompt" if name == "prompt" else "--" + name.replace("_", "-")
                raise InputError(f"--logits replaces a prompt and a model, so it cannot go with {given}.")
        choice = choice_from_logits(_parsed(logits), settings, rows, draws)
    deliver("sampling", choice, _show, out, flags.as_json)


def _parsed(logits: str) -> list[float]:
    with suppress(ValueError):
        numbers = [float(part) for part in re.split(r"\s*,\s*|\s+", logits.strip("[] \n").rstrip(","))]
        if all(number < math.inf for number in numbers) and max(numbers) > -math.inf:
            return numbers
    raise InputError("--logits should be numbers or -inf, with at least one finite, as in 0.5,2,-1.")


def _show(choice: "NextToken") -> None:
    """Print a column for each stage or, with several temperatures, the final one for each of those."""
    first, several = choice.outcomes[0], len(choice.outcomes) > 1
    bars = len(choice.outcomes) * (2 if choice.draws else 1)
    parts = [
        [*headings("token" if choice.model else "id", ""), *choice.labels, "", *first.final.figures],
        [*headings("logit", ""), *choice.logit_labels],
    ]
    if several:
        length = max(min((columns() - 26) // bars - 11, 20), 3)
        for outcome in choice.outcomes:
            parts += _final_columns(choice, outcome, ("temp.", f"{outcome.options.temperature:g}"), length)
    else:
        names = {"logits": "softmax", "temperature": "temp."}
        for stage in first.stages[:-1]:
            heading = (names.get(stage.name, stage.name.replace("_", "-")), stage.setting)
            parts.append(_column(choice, stage, heading))
        parts += _final_columns(choice, first, ("final", ""), max(min((columns() - 72) // bars, 24), 6))
    # Side by side, the final stages cut nothing, which leaves two rows with only their names.
    table([row for row in zip_longest(*parts, fillvalue="") if any(row[1:]) or not row[0]], "<>")
    for outcome in choice.outcomes if several else ():
        show()
        rows = [[stage.title, *stage.figures.values()] for stage in outcome.stages[:-1]]
        table([headings(f"at {outcome.title}".ljust(20), *outcome.final.figures), *rows], "<>")
    if choice.draws:
        show()
        show(Styled(f"{choice.draws:,} draws, with --seed {choice.seed}.", DIM))
    if choice.ngrams:
        show()
        show(Styled("The likeliest runs of tokens, before any sampler setting", BOLD))
        rows = [
            [
                " ".join(token.short_label for token in ngram.tokens),
                Styled(" × ".join(percent(share).rjust(5) for share in ngram.probabilities), DIM),
                f"{100 * ngram.probability:.3g}%",
                bar(ngram.probability / choice.ngrams[0].probability, 20, GREEN),
            ]
            for ngram in choice.ngrams
        ]
        table(rows, "<<><")


def _column(choice: "NextToken", stage: "Stage", heading: tuple[str, str]) -> list[str]:
    shares = (percent(share) if share else Styled("cut", DIM) for share in choice.column(stage.probabilities))
    return [*headings(*heading), *shares, "", *stage.figures.values()]


def _final_columns(
    choice: "NextToken", outcome: "Outcome", heading: tuple[str, str], length: int
) -> list[list[str]]:
    shown = [shares for each in choice.outcomes for shares in (each.final.probabilities, each.drawn)]
    longest = max(max(choice.column(shares)) for shares in shown if shares is not None)
    parts = [
        _column(choice, outcome.final, heading),
        ["", "", *(bar(share / longest, length) for share in choice.column(outcome.final.probabilities))],
    ]
    if outcome.drawn is not None:
        drawn = choice.column(outcome.drawn)
        parts.append([*headings("drawn", ""), *(percent(share) if share else "" for share in drawn)])
        parts.append(["", "", *(bar(share / longest, length, YELLOW) for share in drawn)])
    return parts
