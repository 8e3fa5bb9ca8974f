import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gptcli import InputError
from gptcli.tokenizer import segments as segmenting
from gptcli.tokenizer.base import END_OF_TEXT, utf8_decoder
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from gptcli.tokenizer.merges import within_memory
from gptcli.tokenizer.storage import tokenizer_from_json
from tests.pretrained import MIXED, tiktoken_like
from tests.support import learn_bpe, prose, tiny_tokenizer

TEXT = "\n".join([*MIXED, END_OF_TEXT, prose(20), "\x00\x7f"])
KINDS = {"bpe": tiny_tokenizer, "byte": byte_tokenizer, "char": lambda: learn_alphabet([TEXT])}


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_round_trips_as_text_also_after_storage(kind):
    tokenizer = KINDS[kind]()
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert tokenizer.end_id not in ids
    assert sum(tokenizer.byte_counts[token] for token in ids) == len(TEXT.encode())
    stored = tokenizer_from_json(json.loads(json.dumps(tokenizer.to_json())))
    assert (stored.kind, stored.end_id, stored.encode(TEXT)) == (kind, tokenizer.end_id, ids)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_an_array_holds_the_same_ids(kind):
    tokenizer = KINDS[kind]()
    for text in ["", TEXT] + ["a\ud800 \ud83d\ude42"] * (kind == "bpe"):
        assert tokenizer.encode_array(text, first=True).tolist() == tokenizer.encode_segment(text, first=True)


BYTES = byte_tokenizer().to_json()["pieces"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"pieces": [*BYTES, "a"]}, "same bytes"),
        ({"pieces": ["ab", *BYTES[1:]]}, "256 bytes"),
        *(({"end_id": end_id}, "end_id") for end_id in (-1, 3, 257, 2**40, 256.0, "256", None)),
        *(({"pattern": pattern}, "pattern") for pattern in ("(", "", "a", r"(a*)*(?=b)|[\s\S]", None)),
        ({"type": "char", "alphabet": "aba"}, "alphabet"),
        ({"type": "char", "alphabet": ["ab"]}, "alphabet"),
    ],
)
def test_a_damaged_vocabulary_is_refused(damage, reason):
    with pytest.raises(ValueError, match=reason):
        tokenizer_from_json(byte_tokenizer().to_json() | damage)


def test_the_commonest_pair_merges_first_and_never_across_words():
    tokenizer = learn_bpe(["ab ab ab ab cd cd x"], 1000)
    assert tokenizer.pieces[256:258] == [b"ab", b" ab"]
    assert [tokenizer.pieces[token] for token in tokenizer.encode("ab cd x")] == [b"ab", b" cd", b" ", b"x"]
    assert tokenizer.vocab_size == 256 + 4 + 1  # all that the text can fill


def test_a_smaller_vocabulary_is_the_start_of_a_larger_one():
    assert tiny_tokenizer().vocab_size == 320
    assert learn_bpe([prose()], 280).pieces[:-1] == tiny_tokenizer().pieces[:279]


@pytest.mark.parametrize("split", ["ours", "cl100k_base", "o200k_base"])
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_chunked_equals_whole(split, chunk, monkeypatch):
    tokenizer = learn_bpe([TEXT] * 2, 700) if split == "ours" else tiktoken_like(split)
    text = TEXT + "一二三，四五。" * 20 + "one\ntwo\n" * 20
    monkeypatch.setattr(segmenting, "SEGMENT_CHARS", 40)
    parts = list(tokenizer.encode_chunks(text[start : start + chunk] for start in range(0, len(text), chunk)))
    assert len(parts) > 20
    assert [token for ids in parts for token in ids] == tokenizer.encode_segment(text, first=True)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: " " * 2_000_000 + "x", id="two million spaces"),
        pytest.param(lambda: "a" * 50_000_000, id="one word of 50 MB", marks=pytest.mark.slow),
    ],
)
def test_a_huge_run_round_trips_in_segments_of_bounded_size(make):
    text = make()
    tokenizer = learn_bpe([text[:100_000]], 270)
    assert max(map(len, segmenting.segments([text]))) == segmenting.SEGMENT_CHARS
    assert "".join(map(tokenizer.decode, tokenizer.encode_chunks([text]))) == text


def test_a_character_that_was_never_seen_is_named():
    with pytest.raises(InputError, match=r"never saw 'é' \(U\+00E9\)"):
        learn_alphabet(["cafe"]).encode("café")


@pytest.mark.parametrize("data", ["é中🙂".encode(), b"\xf0\x9f\x99", b"a\xffb\xe4\xb8c"])
def test_decoding_byte_by_byte_equals_decoding_at_once(data):
    decoder = utf8_decoder()
    streamed = "".join(decoder.decode(bytes([byte])) for byte in data) + decoder.decode(b"", final=True)
    assert streamed == byte_tokenizer().decode(data)


def unspaced(count):
    rng = random.Random(0)
    return ["".join(rng.choices("ACGT", k=1000)) for _ in range(count)]


def test_text_without_spaces_is_subsampled_evenly_and_ordinary_text_is_not():
    texts = unspaced(300)
    places = [texts.index(text) for text in within_memory(texts, limit=30_000)]
    assert len(places) == 30 and min(places) < 75 and max(places) > 225
    ordinary = [prose(100, seed) + f'{{"id":{seed},"name":"heron"}}' for seed in range(100)]
    assert within_memory(ordinary, limit=30_000) == ordinary


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
def test_the_learner_does_not_outlive_a_killed_parent():
    script = """
import os, pathlib, random, time
from gptcli.tokenizer.learning import BpeLearner
learner = BpeLearner("bpe", ["".join(random.choices("ACGT", k=3_000_000))], 100_000, threads=1)
print(pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text(), flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        stat = Path(f"/proc/{int(parent.stdout.readline())}/stat")
        parent.kill()
    cpu_seconds = 0
    with suppress(OSError):  # it is gone
        while (fields := stat.read_text().rpartition(")")[2].split())[0] != "Z":
            cpu_seconds = int(fields[11]) / os.sysconf("SC_CLK_TCK")
            time.sleep(0.02)
    assert cpu_seconds < 2  # learning all of those merges takes several times as long
