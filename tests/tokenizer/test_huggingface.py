import json
import subprocess
import sys

import pytest
import tokenizers

from gptcli.tokenizer import segments
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.storage import tokenizer_from_json
from tests.pretrained import MIXED, STYLES, definition, hub_tokenizer
from tests.support import prose


@pytest.mark.parametrize("style", STYLES)
def test_ids_are_the_librarys_and_pieces_spell_the_text(style):
    ours, theirs = hub_tokenizer(style), tokenizers.Tokenizer.from_str(definition(style))
    for text in MIXED:
        ids = ours.encode(text)
        assert ours.prompt_prefix + ids == theirs.encode(text).ids
        assert ours.decode(ids) == ("" if ours.space_prefix == "never" else " ") + text


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "text", [prose(40), "river\nroad\n" * 40, "river,road," * 40], ids=["words", "lines", "list"]
)
def test_chunked_equals_whole(style, text, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_CHARS", 50)
    chunks = list(hub_tokenizer(style).encode_chunks(text[at : at + 7] for at in range(0, len(text), 7)))
    whole = tokenizers.Tokenizer.from_str(definition(style)).encode(text, add_special_tokens=False)
    assert len(chunks) > 5
    assert [token for ids in chunks for token in ids] == whole.ids


@pytest.mark.parametrize("style", STYLES)
def test_control_token_text_stays_text(style, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_CHARS", 20)
    tokenizer, text = hub_tokenizer(style), "a</s>b <s> <|end|>, " * 3
    ids = tokenizer.encode(text)
    assert not {0, 1, 2, 3} & set(ids)
    assert tokenizer.decode(ids).lstrip() == text


def test_an_added_token_that_has_a_role_is_a_control_token():
    plain = hub_tokenizer("qwen")
    [think] = plain.encode("<think>")
    assert plain.pieces[think] == b"<think>"
    ending = HubTokenizer(definition("qwen"), {"eos_token": "<think>"})
    assert ending.pieces[think] == b""
    assert think not in ending.encode("<think>")


def test_the_start_token_is_bos_where_there_is_one():
    assert (hub_tokenizer("gpt2").start_id, hub_tokenizer("gpt2").end_id) == (1, 2)
    assert HubTokenizer(definition("gpt2"), {"eos_token": "</s>"}).start_id == 2
    assert HubTokenizer(definition("gpt2"), {}).start_id is None


def test_a_missing_byte_is_noted_once(caplog):
    damaged = json.loads(definition("gpt2"))
    gap = damaged["model"]["vocab"].pop("Ą")  # byte 4
    tokenizer = HubTokenizer(json.dumps(damaged), {})
    clean = tokenizer.encode("a") + tokenizer.encode("b")
    assert not caplog.messages
    assert tokenizer.encode("a\x04b") == tokenizer.encode("a\x04b") == clean
    assert ["U+0004" in message for message in caplog.messages] == [True]
    assert tokenizer.pieces[gap] is None


def test_a_lone_surrogate_is_replaced():
    assert hub_tokenizer("gpt2").encode("a\udc80") == hub_tokenizer("gpt2").encode("a\ufffd")


def test_stored_truncation_is_not_applied():
    backend = tokenizers.Tokenizer.from_str(definition("gpt2"))
    backend.enable_truncation(4)
    assert HubTokenizer(backend.to_str(), {}).encode(MIXED[1]) == hub_tokenizer("gpt2").encode(MIXED[1])


def test_it_survives_storage():
    before = HubTokenizer(definition("first"), {"bos_token": "<s>", "eos_token": "</s>"}, [3, 10**6])
    after = tokenizer_from_json(json.loads(json.dumps(before.to_json())))
    assert (after.pieces, after.encode(MIXED[0])) == (before.pieces, before.encode(MIXED[0]))
    assert (after.start_id, after.stop_ids, after.prompt_prefix) == (1, {2, 3}, [1])


def test_other_kinds_are_refused_by_name():
    wordpiece = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0}))
    with pytest.raises(ValueError, match="WordPiece"):
        HubTokenizer(wordpiece.to_str(), {})


def test_tokenizers_do_not_import_torch():
    code = "import sys, gptcli.tokenizer.chat, gptcli.tokenizer.named; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
