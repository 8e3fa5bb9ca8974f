"""`gptcli inspect`: a file for each subcommand, with its options and its look in the terminal."""

import typer

from gptcli.cli.inspect import attention, data, model, run, sampling, shared, tokens
from gptcli.cli.parsing import App

app = App(no_args_is_help=True, rich_markup_mode=None)
app.command("sampling")(sampling.sampling)
app.command("attention")(attention.attention)
app.command("model")(model.model)
app.command("tokens")(tokens.tokens)
app.command("run")(run.run)
app.command("data")(data.data)


@app.callback()
def _inspect(context: typer.Context) -> None:
    """See inside a model, a run or a dataset.

    \b
    Examples:
      gptcli inspect sampling "To be or not to" --temperature 0.8 --top-p 0.9
      gptcli inspect attention "I am no man" --out attention.html
      gptcli inspect model -m openai-community/gpt2
      gptcli inspect tokens "A rose by any other name"
      gptcli inspect run runs/bard runs/bard-2 --out report.html
      gptcli inspect data chats.jsonl -m runs/bard
    """
    context.with_resource(shared.keeping_warnings())
