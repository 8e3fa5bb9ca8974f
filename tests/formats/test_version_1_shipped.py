"""A checkpoint of format version 1 with int8 weights, a superword vocabulary and a future-token head.

    python -m tests.formats.test_version_1_shipped

writes the sample again. That is only for a version that has not been released.
"""

import json
import shutil
from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.quantization.quantize import quantize_checkpoint
from tests.rigged import with_heads
from tests.support import learn_bpe, prose, tiny_checkpoint

SAMPLE = Path(__file__).parent / "version_1_shipped"
TEXT = "The miller watches the river at dawn. Nobody crosses the north road in winter.\n"


def behaviour(draft="none", **placement):
    model = gptcli.load(SAMPLE / "model", **placement)
    options = {"max_tokens": 12, "ignore_eos": True, "repetition_penalty": 100}  # so that the tokens vary
    (sample,) = model.generate(TEXT[:22], temperature=0, draft=draft, **options)
    score = model.evaluate(SAMPLE / "text.txt")
    return {
        "ids": model.tokenizer.encode(TEXT),
        "token_ids": sample.token_ids,
        "losses": [score.loss, *score.future_losses],
    }


def write_sample():
    tokenizer = learn_bpe([TEXT * 9, prose(3)], 300, "superword")
    shape = {"layers": 1, "width": 8, "mlp_width": 8, "heads": 2, "kv_heads": 1, "head_dim": 4}
    checkpoint = with_heads(tiny_checkpoint(tokenizer=tokenizer, tied_head=True, **shape), 1)
    shutil.rmtree(SAMPLE, ignore_errors=True)
    SAMPLE.mkdir()
    save_checkpoint(SAMPLE / "model", quantize_checkpoint(checkpoint, "int8"))
    (SAMPLE / "text.txt").write_text(TEXT)
    (SAMPLE / "expected.json").write_text(json.dumps(behaviour(engine="torch", device="cpu")) + "\n")


@pytest.mark.parametrize("draft", ["none", "heads"])
def test_it_encodes_generates_and_scores_the_same(draft, placement):
    expected = json.loads((SAMPLE / "expected.json").read_text())
    expected["losses"] = pytest.approx(expected["losses"], abs=0.01)  # the native engine rounds its inputs
    assert behaviour(draft, **placement) == expected


def test_its_tokens_cross_spaces():
    tokenizer = gptcli.load(SAMPLE / "model", device="cpu").tokenizer
    assert tokenizer.kind == "superword"
    assert any(b" " in tokenizer.pieces[token].strip() for token in tokenizer.encode(TEXT))


if __name__ == "__main__":
    write_sample()
