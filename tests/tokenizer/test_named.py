import json

import huggingface_hub
import pytest
import tiktoken
import tokenizers
from huggingface_hub import constants

from gptcli.errors import InputError
from gptcli.tokenizer.bpe import spell
from gptcli.tokenizer.named import named_tokenizer
from gptcli.tokenizer.patterns import GPT2_PATTERN, TIKTOKEN_PATTERNS
from tests.pretrained import MIXED, tiktoken_like
from tests.support import hub_folder, tiny_tokenizer

RANKS = {piece: token for token, piece in enumerate(tiny_tokenizer().pieces) if piece}


def unreachable(*_, **__):
    raise ConnectionError


def test_gaps_and_control_tokens_of_a_tiktoken_encoding(monkeypatch):
    special = {"<|endoftext|>": 320, "<|endofprompt|>": 323}
    pattern = TIKTOKEN_PATTERNS["cl100k_base"]
    encoding = tiktoken.Encoding("x", pat_str=pattern, mergeable_ranks=RANKS, special_tokens=special)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    tokenizer = named_tokenizer("cl100k_base")
    assert (tokenizer.kind, tokenizer.end_id) == ("cl100k_base", 320)
    assert tokenizer.pieces[319:] == [None, b"", None, None, b""]
    assert (tokenizer.pattern, tokenizer.encode(MIXED[0])) == (pattern, encoding.encode(MIXED[0]))


@pytest.mark.parametrize("name", TIKTOKEN_PATTERNS)
def test_our_copy_of_a_split_is_tiktokens(name):
    assert TIKTOKEN_PATTERNS[name] == tiktoken_like(name).pattern


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match="cl100k_base"):
        named_tokenizer("cl100k")


@pytest.mark.parametrize("name", ["gpt2", "o200k_base"])
def test_no_network(name, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "repo_info", unreachable)
    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    with pytest.raises(InputError, match=f"The {name} vocabulary is not cached.*tokenizer.kind"):
        named_tokenizer(name)


def test_gpt2_comes_from_the_cache_alone(monkeypatch, tmp_path):
    repository = tmp_path / "models--openai-community--gpt2"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    vocabulary = {spell(piece): token for piece, token in RANKS.items()} | {"<|endoftext|>": 319}
    (repository / "snapshots" / "abc" / "vocab.json").write_text(json.dumps(vocabulary))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "repo_info", unreachable)
    tokenizer = named_tokenizer("gpt2")
    assert (tokenizer.kind, tokenizer.pattern, tokenizer.pieces) == (
        "gpt2",
        GPT2_PATTERN,
        tiny_tokenizer().pieces,
    )


@pytest.mark.slow
def test_gpt2_gives_the_ids_of_the_models_own_tokenizer():
    theirs = tokenizers.Tokenizer.from_file(str(hub_folder("openai-community/gpt2") / "tokenizer.json"))
    ours = named_tokenizer("gpt2")
    assert (ours.vocab_size, ours.end_id) == (50257, 50256)
    assert [ours.encode(text) for text in MIXED] == [theirs.encode(text).ids for text in MIXED]
