"""Reading prompts from stdin or a file."""

from gptcli.config.schema import DataConfig
from gptcli.data.decoding import open_text
from gptcli.data.documents import holds_records
from gptcli.data.records import read_records
from gptcli.data.sources import STDIN, open_source
from gptcli.errors import InputError


def read_stdin_prompt(data: DataConfig) -> str:
    source = open_source(STDIN)  # its copy of the pipe lasts as long as it does
    with open_text(source, data.encoding) as file:
        return file.read()


def read_prompts(location: str, data: DataConfig) -> list[str]:
    """One prompt a line, or JSONL with `prompt`. Blank lines are passed over."""
    source = open_source(location)
    with open_text(source, data.encoding) as file:
        if holds_records(source, file, "auto"):
            prompts = [record.text("prompt") for record in read_records(file, source.name)]
        else:
            prompts = [line.removesuffix("\n") for line in file if line.strip()]
    if not prompts:
        raise InputError(f"There are no prompts in {source.name}.")
    return prompts
