"""Config and text that `train` cannot use, or can use only in part."""

from pathlib import Path

import pytest
import torch

import gptcli
from tests.support import prose


@pytest.fixture
def train(cli):
    Path("a.txt").write_text(prose(), encoding="utf-8")
    return lambda *arguments: cli("train", "--steps", 1, "--out", "run", *arguments)


def settings(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"%PDF-1.4", "binary"), (b"caf\xe9", "byte offset 3"), (b"ab", "needs 3")],
)
def test_unusable_text_is_refused_and_nothing_is_written(train, content, message):
    Path("b.txt").write_bytes(content)
    finished = train("b.txt")
    assert finished.status == 2 and "b.txt" in finished.err and message in finished.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["model.width=100", "model.heads=3"], "divisible"),
        (["train.lr=-1"], "train.lr"),
        (["train.muon_lr=nan"], "train.muon_lr"),
        (["model.width=65536", "model.layers=1000"], "memory"),
        (["train.device=cuda"], "Available: "),
    ],
)
def test_an_impossible_config_is_refused_and_nothing_is_written(train, monkeypatch, assignments, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    finished = train("a.txt", *settings(*assignments))
    assert finished.status == 2 and message in finished.err
    assert not Path("run").exists()


@pytest.mark.parametrize("texts", [["short.txt", "--val", "a.txt"], ["a.txt", "--val", "short.txt"]])
def test_a_window_needs_one_token_more_than_the_context(train, texts):
    Path("short.txt").write_text("123456789")
    refused = train(*texts, *settings("tokenizer.kind=byte", "model.context=9"))
    assert refused.status == 2 and "has 9 tokens, and a context of 9 needs 10" in refused.err
    assert train(*texts, *settings("tokenizer.kind=byte", "model.context=8")).status == 0


def test_an_automatic_context_and_a_vocabulary_shrink_to_the_text(train):
    Path("short.txt").write_text("123456789")
    finished = train("a.txt", "--val", "short.txt", *settings("tokenizer.vocab_size=5000"))
    model = gptcli.load("run")
    assert model.module.arch.context == 8
    assert f"fills only {model.tokenizer.vocab_size} of the 5,000" in finished.err
