import itertools
import json
import re
from pathlib import Path

import pytest

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.batches import shuffled
from gptcli.data.corpus import find_corpus, read_corpus, write_documents
from gptcli.data.corpus.builtin import language_reference
from gptcli.data.documents import DocumentReader
from tests.data.files import write_records
from tests.support import prose


def corpus_of(text, name="a.txt", **options):
    Path(name).write_text(text, encoding="utf-8")
    return read_corpus(DataConfig(path=[name], **options))


def jsonl(texts):
    return "\n".join(json.dumps({"text": text}) for text in texts)


def test_the_last_tenth_of_a_single_text_is_held_out():
    text = prose()[:10_000]
    corpus = corpus_of(text)
    assert (list(corpus.training.documents()), corpus.val) == ([text[:9000]], [text[9000:]])


def test_the_held_out_part_of_a_large_text_is_capped():
    assert corpus_of("ab. " * 1_000_000).val_bytes == pytest.approx(1 << 18, abs=1)


def test_many_documents_are_held_out_whole_whatever_their_order_and_with_their_copies():
    texts = [prose(3, seed) for seed in range(100)] * 2
    corpus = corpus_of(jsonl(texts), "a.jsonl")
    assert sorted(list(corpus.training.documents()) + corpus.val) == sorted(texts)
    assert not set(corpus.training.documents()) & set(corpus.val)
    assert 18 <= len(corpus.val) <= 24
    assert corpus_of(jsonl(sorted(texts)), "b.jsonl").fingerprint == corpus.fingerprint
    assert corpus_of(jsonl(texts[1:]), "b.jsonl").fingerprint != corpus.fingerprint


def test_one_large_document_among_small_ones_is_in_both_parts():
    large = prose(2000)
    corpus = corpus_of(jsonl([large, *(prose(1, seed) for seed in range(30))]), "a.jsonl")
    assert max(list(corpus.training.documents()), key=len) + max(corpus.val, key=len) == large
    assert corpus.val_bytes == pytest.approx(corpus.train_bytes / 9, rel=0.02)


def test_a_sorted_list_is_held_out_from_all_over():
    names = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=3)]
    corpus = corpus_of("\n".join(names))
    assert corpus.documents == "line"
    assert sorted(list(corpus.training.documents()) + corpus.val) == names
    assert {name[0] for name in corpus.val} == set("abcdefgh")
    assert corpus_of("\n".join(names), documents="file").documents == "file"


def test_validation_text_is_not_trained_on_even_if_it_lies_in_the_training_folder():
    Path("texts").mkdir()
    Path("texts/train.txt").write_text("to learn")
    Path("texts/val.txt").write_text("to check")
    corpus = read_corpus(DataConfig(path="texts", val=Path("texts/val.txt").resolve()))
    assert (list(corpus.training.documents()), corpus.val) == (["to learn"], ["to check"])


def test_a_text_that_cannot_be_split_is_refused():
    with pytest.raises(InputError, match=r"a\.txt is too short"):
        corpus_of("a")


def test_the_built_in_text_repeats_no_paragraph():
    paragraphs = [" ".join(part.split()) for text in language_reference() for part in re.split(r"\n\n", text)]
    assert len(set(paragraphs)) == len(paragraphs) > 1000
    corpus = read_corpus(DataConfig())
    assert 0.05 < corpus.val_bytes / (corpus.train_bytes + corpus.val_bytes) < 0.2


def test_written_documents_read_back_the_same():
    texts = ["a\n<|endoftext|>\nb", " é\u2028\x00 "]
    write_documents(Path("v.jsonl"), texts)
    assert list(map("".join, DocumentReader(["v.jsonl"], DataConfig()).read(by_line=False))) == texts


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, key=2**52 + 12345) for index in range(count)) == list(range(count))


def test_changed_data_with_named_fields_matches_no_earlier_reading():
    name = write_records("a.jsonl", *({"Q": f"q{n}", "A": "a"} for n in range(9)))
    options = DataConfig(path=[name], prompt_field="Q", answer_field="A")
    assert find_corpus(options, "another").fingerprint == read_corpus(options).fingerprint
