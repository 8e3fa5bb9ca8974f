import json
from pathlib import Path

import pytest

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus
from tests.support import prose


def test_a_named_file_that_is_also_the_validation_text_is_not_trained_on():
    Path("a.txt").write_text("The training text.")
    Path("val.txt").write_text("The validation text.")
    corpus = read_corpus(DataConfig(path=["a.txt", "val.txt"], val="val.txt"))
    assert (list(corpus.training.documents()), corpus.val) == (
        ["The training text."],
        ["The validation text."],
    )
    with pytest.raises(InputError, match="given as validation text"):
        read_corpus(DataConfig(path="val.txt", val="val.txt"))


def test_an_example_among_books_does_not_change_how_they_are_split(caplog):
    caplog.set_level("INFO", "gptcli")
    for seed in range(3):
        Path(f"book{seed}.txt").write_text(prose(seed=seed), encoding="utf-8")
    books = read_corpus(DataConfig(path="."))
    Path("chat.jsonl").write_text(json.dumps({"instruction": "Who?", "output": "The miller."}))
    assert read_corpus(DataConfig(path=".")).val == books.val
    assert "mixes plain text with examples" in caplog.text
