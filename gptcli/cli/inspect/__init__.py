"""`gptcli inspect`: a file for each subcommand, with its options and its printing."""

from typer import Typer

from gptcli.cli.inspect import attention, data, model, run, sampling, tokens
from gptcli.cli.parsing import Command

_HELP = """See inside a model, a run or a dataset.

\b
Examples:
  gptcli inspect sampling "To be or not to" --temperature 0.8 --top-p 0.9
  gptcli inspect attention "I am no man" --out attention.html
  gptcli inspect model -m openai-community/gpt2
  gptcli inspect tokens "A rose by any other name"
  gptcli inspect run runs/bard runs/bard-2 --out report.html
  gptcli inspect data chats.jsonl -m runs/bard
"""

app = Typer(help=_HELP, no_args_is_help=True, rich_markup_mode=None)
for command in (sampling.sampling, attention.attention, model.model, tokens.tokens, run.run, data.data):
    app.command(cls=Command)(command)
