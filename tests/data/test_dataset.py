import hashlib
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gptcli.config.schema import DataConfig
from gptcli.data.batches import IGNORED
from gptcli.data.corpus import read_corpus, sorting
from gptcli.data.corpus.token_stores import TokenStores
from gptcli.data.dataset import tokenize
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.tokens import TextEncoder
from gptcli.tokenizer.characters import CharTokenizer
from gptcli.tokenizer.learning import byte_tokenizer
from tests.data.files import write
from tests.support import prose, tiny_tokenizer

TEXTS = [{"text": prose(8, seed)} for seed in range(600)]
EXAMPLES = [{"instruction": prose(2, seed), "output": prose(seed % 5 + 1, -seed)} for seed in range(600)]


def options_of(records):
    return DataConfig(path=write("a.jsonl", "\n".join(map(json.dumps, records))))


def streams(corpus, tokenizer, threads=1):
    found = TokenStores(corpus, tokenizer, threads).streams(TextEncoder(tokenizer))
    return [tokens.tolist() for tokens in found.values()]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_stream_is_each_document_after_a_break(threads):
    corpus = read_corpus(options_of([*TEXTS, {"text": prose(6000)}, {"text": prose(900)}, {"text": "é"}]))
    tokenizer = tiny_tokenizer()
    assert streams(corpus, tokenizer, threads) == [
        [token for text in part.documents() for token in [tokenizer.end_id, *tokenizer.encode(text)]]
        for part in (corpus.training, corpus.validation)
    ]


def test_each_tokenizer_has_its_own_store_and_large_ids_survive():
    alphabet = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    corpus = read_corpus(DataConfig(path=write("a.txt", alphabet[-10:])))
    assert streams(corpus, CharTokenizer(alphabet))[1] == [70_000, 69_999]
    assert streams(corpus, CharTokenizer(alphabet[::-1]))[1] == [70_000, 0]


def test_sorting_on_disk_gives_what_sorting_at_once_does():
    texts = [record["text"] for record in [*TEXTS, *TEXTS[:50]]]
    with Path("scratch").open("w+b") as scratch:
        documents = sorting.SortedDocuments(scratch, run_bytes=5000)
        for text in texts:
            documents.add(text)
        documents.finish()
    expected = sorted(map(str.encode, texts), key=lambda text: hashlib.sha256(text).digest())
    assert [bytes(content) for *_, content in documents] == expected


def test_a_document_too_long_to_hold_is_sorted_as_any_other():
    texts = ["é" * 1_200_000, *"abcdef"]
    documents = sorting.SortedDocuments(io.BytesIO())
    for text in texts:
        documents.add_chunks(text[start : start + 100_000] for start in range(0, len(text), 100_000))
    documents.finish()
    expected = [(hashlib.sha256(t.encode()).digest(), len(t.encode()), len(t), t.encode()) for t in texts]
    assert [(*entry[:3], bytes(entry[3])) for entry in documents] == sorted(expected)


@pytest.mark.parametrize("separator", ["", "\n<|endoftext|>\n"], ids=["one text", "documents"])
def test_memory_is_well_below_the_size_of_the_text(separator):
    tokenizer, text = tiny_tokenizer(), "a" * 20 + " "
    count = 3 * sorting.RUN_BYTES // (500 * len(text))  # the sort holds one run
    options = DataConfig(path=write("a.txt", "".join(f"{n} {text * 500}{separator}" for n in range(count))))
    tracemalloc.start()
    try:
        corpus = read_corpus(options)
        corpus.sample(100_000)
        tokenize(corpus, tokenizer, None, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < corpus.train_bytes / 2


def test_the_sample_is_spread_over_the_text():
    corpus = read_corpus(DataConfig(path=write("a.txt", "".join(mark * 30_000 for mark in "é中🙂"))))
    sample = "".join(corpus.sample(20_000))
    assert len(sample.encode()) == pytest.approx(20_000, rel=0.05)
    assert sample.count("é") == pytest.approx(sample.count("中"), rel=0.1)
    assert set(sample) == set("é中🙂")
    assert corpus.sample(10**6) == list(corpus.training_texts())


def test_stored_examples_give_each_answer_token_once():
    corpus, tokenizer = read_corpus(options_of(EXAMPLES[:150])), byte_tokenizer()
    encoded = map(ExampleEncoder(tokenizer, None).whole, corpus.training.documents())
    expected = sorted(np.concatenate([each.marked.tokens[each.marked.scored] for each in encoded]))
    for _ in range(2):  # the second time from the cache
        rows, _ = tokenize(corpus, tokenizer, None, 2).sequences(500, seed=0)
        targets = rows.batch(range(rows.count)).targets
        assert sorted(targets[targets != IGNORED]) == expected
