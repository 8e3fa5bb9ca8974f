import dataclasses
from pathlib import Path

import pytest
import torch

from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.inspect.token_losses import token_losses
from gptcli.tokenizer.learning import byte_tokenizer
from tests.pretrained import hub_tokenizer
from tests.rigged import loaded, reciting
from tests.support import learn_bpe, prose, tiny_checkpoint


@pytest.mark.parametrize(
    ("text", "documents", "options"),
    [
        ("The café 中文", "file", {}),
        (prose(15), "file", {}),
        (prose(15), "file", {"context": 8, "stride": 3}),
        ("miller\n\n heron \nferry\n", "line", {}),
        ("<s>user\nHi<|end|>\n", "file", {}),
    ],
)
@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_totals_are_those_of_eval(text, documents, options, adds_bos, placement):
    checkpoint = tiny_checkpoint(tokenizer=hub_tokenizer("llama3") if adds_bos else None)
    model = loaded(dataclasses.replace(checkpoint, documents=documents), **placement)
    Path("text.txt").write_text(text, encoding="utf-8")
    score = model.evaluate("text.txt", **options)
    found = token_losses(model._loaded, text, ScoringConfig(**options))
    assert (len(found.losses), found.size) == (score.tokens, score.bytes)
    assert (found.loss, found.bits_per_byte) == pytest.approx((score.loss, score.bits_per_byte), rel=1e-4)


@pytest.mark.parametrize(
    ("text", "setting", "is_token"),
    [("<|end|>Hi", None, True), ("<|end|>Hi", False, False), ("a <|end|> b", None, False)],
)
def test_only_formatted_text_has_control_tokens(text, setting, is_token):
    model = loaded(tiny_checkpoint(tokenizer=hub_tokenizer("llama3")))
    losses = token_losses(model._loaded, text, ScoringConfig(), DataConfig(control_tokens=setting)).losses
    assert any(entry.token.id in model.tokenizer.control_names for entry in losses) == is_token


def test_each_token_has_its_own_loss():
    model = loaded(engine="torch")
    losses = token_losses(model._loaded, "The miller paints", ScoringConfig()).losses
    ids = [entry.token.id for entry in losses]
    shares = model.module(torch.tensor([[model.tokenizer.start_id, *ids[:-1]]]))[0].softmax(-1).detach()
    assert [r.probability for r in losses] == pytest.approx(shares[range(len(ids)), ids].tolist(), rel=1e-3)
    assert [r.likeliest.id for r in losses] == shares.argmax(1).tolist()


def test_a_first_token_with_nothing_before_it_is_not_scored():
    model = loaded(reciting(b"abc"))
    model.tokenizer.start_id = None
    first, second, third = token_losses(model._loaded, "abx", ScoringConfig()).losses
    assert first.bits is None
    assert second.bits < 0.01 < 10 < third.bits
    assert third.likeliest.label == "c"
    assert token_losses(model._loaded, "a", ScoringConfig()).loss is None


def test_bytes_name_the_characters_that_they_are_part_of():
    losses = token_losses(
        loaded(tiny_checkpoint(tokenizer=byte_tokenizer()))._loaded, "aé🙂", ScoringConfig()
    ).losses
    assert [entry.part_of for entry in losses] == ["", "é", "é", "🙂", "🙂", "🙂", "🙂"]
    assert losses[1].token.label == r"\xc3"

    whole = loaded(tiny_checkpoint(tokenizer=learn_bpe(["é " * 50], 258)))
    assert [(r.token.label, r.part_of) for r in token_losses(whole._loaded, "é", ScoringConfig()).losses] == [
        ("é", "")
    ]
