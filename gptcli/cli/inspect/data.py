"""`gptcli inspect data`: the examples that training would see, and their counts."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gptcli.cli import options, terminal
from gptcli.cli.inspect.output import checked, deliver
from gptcli.cli.inspect.tables import BOLD, DIM, GREEN, Styled, show, table
from gptcli.cli.options import argument, gather_config, option
from gptcli.errors import InputError, notes

if TYPE_CHECKING:
    from gptcli.data.example_tokens import Stretches
    from gptcli.inspect.data import DataView

_ON_A_TERMINAL, _ON_A_PAGE = 3, 20
_MODEL_HELP = "The model whose tokenizer and chat template to use. Default: bytes, and our own template."


@options.config_flags()
def data(
    flags: options.Flags,
    paths: Annotated[list[str] | None, argument("DATA", "Files, folders or URLs, as for train.")] = None,
    model: Annotated[str | None, option("MODEL", _MODEL_HELP, "--model", "-m")] = None,
    val: Annotated[list[str] | None, option("PATH", "Validation data, as for train.", "--val")] = None,
    context: Annotated[str | None, option("N", "The window, as for train.")] = None,
    label: Annotated[str | None, option("COLUMN", "The column of labels, as for train.")] = None,
    template: Annotated[str | None, option("TEXT", "With --label: a row's text, as for train.")] = None,
    limit: Annotated[
        int | None, option("N", "Examples to show. Default: 3; 20 on a page; all with --json.", min=0)
    ] = None,
    out: Annotated[Path | None, option("FILE", "Also write a page (.html).", callback=checked)] = None,
) -> None:
    """Show what training would see of some data, and what it would leave out.

    \b
    Examples:
      gptcli inspect data chats.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct
      gptcli inspect data faq.csv --set data.prompt_field=Q --set data.answer_field=A
      gptcli inspect data pairs.jsonl -m runs/tuned --out pairs.html
    """
    source = {"path": paths, "val": val, "label_field": label, "template": template}
    window = {"context": context}
    config = gather_config(flags.config_file, flags.assignments, data=source, model=window, train=flags.keys)
    if not config.data.path:
        raise InputError("Name the data to look at, as in: gptcli inspect data chats.jsonl")
    if out is not None and out.suffix.lower() != ".html":
        raise InputError(f"--out {out}: the name must end in .html.")

    from gptcli.checkpoint.without_weights import ModelWithoutWeights, load_without_weights
    from gptcli.inspect.data import DataView
    from gptcli.inspect.destination import is_training_text
    from gptcli.inspect.labelled_data import LabelledView
    from gptcli.inspect.prompt_data import PromptView
    from gptcli.tokenizer.learning import byte_tokenizer

    if out and is_training_text(out, config.data):
        raise InputError(f"{out} is part of the data. Give --out another name.")
    if name := model or config.train.start_from:
        loaded = load_without_weights(name)
    else:
        notes.info("No model is named, so a token is a byte here. For a model's own tokens, add -m MODEL.")
        loaded = ModelWithoutWeights(byte_tokenizer(), None, None)
    if config.train.reward:
        config = config.updated(data=config.data.updated(prompts_only=True))
    view = LabelledView if config.data.label_field else PromptView if config.data.prompts_only else DataView
    found = view(config, loaded, name)

    to_keep = _ON_A_PAGE if limit is None else limit
    for index, seen in enumerate(found.items(whole=limit if flags.as_json else 0)):
        if index < to_keep:
            found.shown.append(seen.abridged())
        if flags.as_json and (limit is None or index < limit):
            terminal.result_json({"index": index} | seen.to_json())
    for note in found.notes:
        notes.log(*note)
    deliver("data", found, partial(_show, _ON_A_TERMINAL if limit is None else limit), out, flags.as_json)


def _show(count: int, found: "DataView") -> None:
    in_colour = terminal.is_colourful(sys.stdout)
    for index, seen in enumerate(found.shown[:count]):
        for label, side in seen.sides():
            title = f"{found.kind} {index}" + f", {label}" * bool(label)
            show(Styled(title, BOLD), f": {side.tokens:,} tokens, {side.scored_tokens:,} scored")
            _show_marked(side.stretches, in_colour)
            show()
    if found.shown[:count]:
        show(Styled(f"What is scored is {'green' if in_colour else 'between ⟦ and ⟧'}.", DIM))
        show()
    table(found.rows(), "<<")


def _show_marked(stretches: "Stretches", in_colour: bool) -> None:
    line = []
    for text, is_scored in stretches:
        first, *others = (f"⟦{text}⟧" if is_scored and not in_colour else text).split("\n")
        line.append(Styled(first, GREEN * is_scored))
        for part in others:
            show("  ", *line)
            line = [Styled(part, GREEN * is_scored)]
    if any(line):
        show("  ", *line)
