"""A tokenizer that starts from its tables is the library's in every respect."""

import copy
import json
import random

import pytest
import tokenizers

from gptcli import InputError
from gptcli.checkpoint.locating import load_model
from gptcli.export.huggingface import export_huggingface
from gptcli.storage.cache import cache_folder
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.quick import (
    MOST_CHARACTERS,
    SMALLEST_CACHED,
    QuickTokenizer,
    cached_tokenizer,
    make_tables,
)
from tests.pretrained import MIXED, STYLES, definition
from tests.rigged import saved
from tests.support import hub_folder, prose, tiny_checkpoint

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
PARTS = [*MIXED, *prose(9).split(" "), *"  \n\n\t\x04eeeaaa▁", "</s>", "<think>", "<0x41>", "\udc80"]


def texts(count):
    rng = random.Random(0)
    return ["", *MIXED, *("".join(rng.choices(PARTS, k=rng.randint(1, 12))) for _ in range(count))]


def large(text):
    return text + " " * SMALLEST_CACHED


def assert_same(library, samples):
    tables = make_tables(library)
    unused = QuickTokenizer(library.definition, library.roles, [3], tables)
    names = ("pieces", "control_tokens", "added_tokens", "start_id", "prompt_prefix", "spans_words")
    for name in (*names, "space_prefix", "stop_ids", "byte_level"):
        assert getattr(unused, name) == getattr(library, name), name
    assert unused.to_json() == library.to_json()
    for text in samples:
        assert len(text) < MOST_CHARACTERS
        assert copy.copy(unused).encode(text) == library.encode(text), text
    assert unused.encode_segment("the road", first=False) == library.encode_segment("the road", first=False)
    long = prose(60) + "</s><think>"
    assert len(long) > MOST_CHARACTERS and unused.encode(long) == library.encode(long)


@pytest.mark.parametrize("style", [style for style in STYLES if style != "llama3"])
def test_it_equals_the_library(style):
    assert_same(HubTokenizer(definition(style), ROLES, [3]), texts(150))


def test_with_added_runs_of_spaces_as_in_gemma():
    gemma = json.loads(definition("gemma"))
    gemma["model"]["vocab"] |= {token["content"]: token["id"] for token in gemma["added_tokens"]}
    assert_same(HubTokenizer(json.dumps(gemma), ROLES, [3]), texts(150))


def test_with_old_merges_a_gap_and_roles_for_plain_tokens():
    odd = json.loads(definition("qwen"))
    model = odd["model"]
    model["merges"] = ["#version: 0.2", *map(" ".join, model["merges"] + model["merges"][:9])]
    model["vocab"]["spare"] = model["vocab"].pop("Ą") + len(model["vocab"]) + 9  # byte 4
    roles = {"eos_token": "<think>", "pad_token": "Ġthe"}
    assert_same(HubTokenizer(json.dumps(odd), roles, [3]), texts(150))


def test_where_merges_do_not_decide_the_library_runs():
    backend = tokenizers.Tokenizer.from_str(definition("first"))
    backend.add_special_tokens(["中"])
    for text in (definition("llama3"), backend.to_str()):
        for _ in range(2):
            assert type(cached_tokenizer(large(text), ROLES, [])) is HubTokenizer


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_vocabularies(name):
    text = (hub_folder(name) / "tokenizer.json").read_text(encoding="utf-8")
    assert_same(HubTokenizer(text, {"eos_token": "<|endoftext|>"}, [3]), texts(1000))


@pytest.mark.parametrize("kind", ["own", "hf"])
def test_a_later_start_builds_the_library_only_for_a_long_text(kind, tmp_path, monkeypatch):
    library = HubTokenizer(large(definition("smollm")), ROLES)
    checkpoint = tiny_checkpoint("llama", library)
    saved(checkpoint) if kind == "own" else export_huggingface(checkpoint, tmp_path / "model")
    built, from_str = [], tokenizers.Tokenizer.from_str

    def counted(text):
        built.extend([text] * (len(text) > SMALLEST_CACHED))
        return from_str(text)

    monkeypatch.setattr(tokenizers.Tokenizer, "from_str", counted)
    load_model("model")
    tokenizer = load_model("model").tokenizer
    assert tokenizer.encode(MIXED[0]) == library.encode(MIXED[0]) and len(built) == 1
    assert tokenizer.encode(prose(99)) == library.encode(prose(99)) and len(built) == 2

    (record,) = (cache_folder() / "tokenizers").iterdir()
    record.write_bytes(record.read_bytes()[:-1] + b"\xff")
    assert load_model("model").tokenizer.pieces == library.pieces and len(built) == 3


def test_a_definition_that_is_damaged_later_is_refused(tmp_path):
    export_huggingface(tiny_checkpoint("llama", HubTokenizer(definition("gpt2"), ROLES)), tmp_path / "model")
    path, damaged = tmp_path / "model" / "tokenizer.json", json.loads(definition("gpt2"))
    path.write_text(large(json.dumps(damaged)))
    load_model("model")
    damaged["model"]["merges"][-1][0] = "no such token"
    path.write_text(large(json.dumps(damaged)))
    with pytest.raises(InputError, match=r"cannot use tokenizer\.json"):
        load_model("model")
