"""Writing a data file, and reading it as the product does."""

import csv
import json
from pathlib import Path

import pytest

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.tokenizer.learning import byte_tokenizer

INPUTS = Path(__file__).parent / "inputs"
FORMS = ["jsonl", "json", "csv", "pandas.csv", "parquet"]
END = "<|endoftext|>"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(*locations, by_line=False, **options):
    documents = DocumentReader(locations, DataConfig(**options), "train").read(by_line=by_line)
    return [item if isinstance(item, Example) else "".join(item) for item in documents]


def refusal(*locations, **options):
    with pytest.raises(InputError) as caught:
        read(*locations, **options)
    return str(caught.value)


def write_records(name, *records):
    return write(name, "\n".join(map(json.dumps, records)))


def report_of(*locations, **options):
    reader = DocumentReader(locations, DataConfig(**options), "train")
    for _ in reader.read(by_line=False):
        pass
    return reader.report


def write_as(form, record):
    name = f"a.{form}"
    if form.endswith("csv"):
        spell = repr if form == "pandas.csv" else json.dumps
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            cells = [cell if isinstance(cell, str) else spell(cell) for cell in record.values()]
            csv.writer(file).writerows([record, cells])
    elif form == "parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist([record])
        pytest.importorskip("pyarrow.parquet").write_table(table, name)
    else:
        write(name, json.dumps({"rows": [record]}, indent=1) if form == "json" else json.dumps(record))
    return name


def shown(example):
    """With the scored parts in brackets, and $ for the end token. The tokens must say the same."""
    tokenizer = byte_tokenizer()
    (tokens, scored), stretches, _ = ExampleEncoder(tokenizer, None).single(example)
    assert tokenizer.decode(tokens) == "".join(text for text, _ in stretches).replace(END, "")
    assert tokenizer.decode(tokens[scored]) == "".join(text for text, on in stretches if on).replace(END, "")
    text = "".join(f"[{text}]" if on else text for text, on in stretches).replace(END, "$").removeprefix("$")
    return text + (f" NOT {shown(example.rejected_side)}" if example.rejected else "")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}
