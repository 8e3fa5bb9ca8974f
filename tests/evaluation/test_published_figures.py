"""The expected figures were measured with transformers in float32."""

import itertools
from pathlib import Path

import pytest

from tests.support import hub_folder, shared_file

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def _every_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.mark.parametrize(
    ("model", "tokens", "loss", "bits_per_byte"),
    [(GPT2, 5408, 3.40798, 1.09201), ("HuggingFaceTB/SmolLM2-135M", 5575, 2.93386, 0.96912)],
)
def test_wikitext(cli, model, tokens, loss, bits_per_byte):
    with shared_file("wikitext2_test.txt").open("rb") as file:
        Path("head.txt").write_bytes(b"".join(itertools.islice(file, 100)))
    score = cli(
        "eval", "head.txt", "-m", hub_folder(model), "--context", 1024, "--stride", 1024, "--json"
    ).json
    assert (score["tokens"], score["bytes"]) == (tokens, 24_349)
    assert (score["loss"], score["bits_per_byte"]) == pytest.approx((loss, bits_per_byte), abs=1e-4)


def test_lambada(cli):
    path = shared_file("lambada_test.jsonl")
    score = cli("eval", path, "-m", hub_folder(GPT2), "--task", "last-word", "--limit", 200, "--json").json
    assert (score["accuracy"], score["perplexity"]) == (0.37, pytest.approx(35.736, abs=1e-2))


def test_hellaswag(cli):
    path = shared_file("hellaswag_val_1000.jsonl")
    score = cli("eval", path, "-m", hub_folder(GPT2), "--task", "choice", "--limit", 100, "--json").json
    assert (score["accuracy"], score["accuracy_norm"]) == (0.37, 0.43)
