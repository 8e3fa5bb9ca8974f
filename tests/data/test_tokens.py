"""Preference pairs as batches, and control tokens that a text spells out."""

from functools import partial

import pytest

from gptcli import InputError
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.config.schema import DataConfig
from gptcli.data.batches import IGNORED
from gptcli.data.corpus import read_corpus
from gptcli.data.dataset import tokenize
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.tokens import TextEncoder
from gptcli.tokenizer.learning import byte_tokenizer
from gptcli.tokenizer.segments import SEGMENT_CHARS
from tests.data.files import INPUTS, read, write, write_records
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.support import hub_folder

BYTES = byte_tokenizer()


def dataset_of(*records, tokenizer=BYTES, template=None, **options):
    data = DataConfig(
        path=write_records("a.jsonl", *records), val=write_records("b.jsonl", records[0]), **options
    )
    return tokenize(read_corpus(data), tokenizer, template, 1)


def rows(batch, tokenizer=BYTES):
    """The prompt and the targets of each."""
    spell = TextEncoder(tokenizer).spell
    return [
        (spell(inputs[: (targets != IGNORED).argmax() + 1]), spell(targets[targets != IGNORED]))
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True)
    ]


def test_a_pair_that_is_too_long_is_left_out_and_never_loses_its_prompt(caplog):
    long = {"prompt": "0123456789" * 3, "chosen": "ab", "rejected": "cdefgh"}
    short = {"prompt": "q", "chosen": "yy", "rejected": "n"}
    dataset = dataset_of(short, long, short | {"rejected": "x" * 17})
    assert dataset.needed_context() == 36
    dataset.fit_context(16, may_shrink=False)
    pairs, _ = dataset.sequences(16, seed=0, pairs=True)
    assert rows(pairs.batch(range(pairs.count))) == [("q", "yy<|endoftext|>"), ("q", "n<|endoftext|>")]
    assert "Left out 2 examples, as the question and its answer do not fit" in caplog.text
    chosen, _ = dataset.sequences(16, seed=0)
    assert rows(chosen.batch(range(chosen.count))) == [("q", "yy<|endoftext|>")]


def test_earlier_answers_in_a_pair_are_part_of_its_prompt():
    opening = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    sides = {key: [*opening, {"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    tokenizer = hub_tokenizer("qwen")
    pairs, _ = dataset_of(sides, tokenizer=tokenizer, template=CHAT_TEMPLATE).sequences(200, 0, pairs=True)
    (first, chosen), (second, rejected) = rows(pairs.batch([0]), tokenizer)
    assert (first, chosen, rejected) == (second, "chosen<|end|>", "rejected<|end|>")


def test_pairs_and_other_data_are_not_mixed():
    assert read_corpus(DataConfig(path=str(INPUTS / "preferences.jsonl"))).has_pairs
    with pytest.raises(InputError, match="mixes 3 preference pairs with other data"):
        read_corpus(DataConfig(path=[str(INPUTS / "preferences.jsonl"), str(INPUTS / "sharegpt.json")]))


@pytest.mark.parametrize(
    "record",
    [
        {"text": "a<|end|>b"},
        {"prompt": "a", "completion": "<|end|>b"},
        {"question": "q", "answer": "<|end|>b"},
    ],
)
@pytest.mark.parametrize("control_tokens", [False, True])
def test_spelled_control_tokens_get_a_warning_or_become_tokens(record, control_tokens, caplog):
    tokenizer = hub_tokenizer("qwen")
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        dataset = dataset_of(record, tokenizer=tokenizer, control_tokens=control_tokens)
        assert ("data.control_tokens" in caplog.text) != control_tokens
    sequences, _ = dataset.sequences(64, 0)
    assert (tokenizer.control_tokens["<|end|>"] in sequences.batch([0]).targets) == control_tokens


@pytest.mark.parametrize("before", range(0, 16, 3))
def test_a_control_token_is_found_where_a_long_text_is_cut(before):
    text = "." * (SEGMENT_CHARS - before) + "<|endoftext|>" * 3000
    tokens = [token for ids in TextEncoder(BYTES, True).encode_document([text + "."], []) for token in ids]
    assert tokens == [*BYTES.encode(text.partition("<")[0]), *[BYTES.end_id] * 3000, ord(".")]


def test_an_example_that_a_template_refuses_is_quoted():
    template = "{{ raise_exception('No system role.') if messages[0].role == 'system' }}" + CHAT_TEMPLATE
    records = {"question": "q", "answer": "a"}, {"question": "Why not?", "answer": "a", "system": "s"}
    with pytest.raises(InputError, match=r"No system role.*begins 'Why not\?'"):
        dataset_of(*records, tokenizer=hub_tokenizer("qwen"), template=template)


def test_a_system_prompt_is_known_only_if_all_examples_share_it():
    assert read_corpus(DataConfig(path=str(INPUTS / "sharegpt.json"))).system == "You guide visitors."
    other = write("a.csv", "question,answer\nq,a\n")
    assert read_corpus(DataConfig(path=[str(INPUTS / "sharegpt.json"), other])).system is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sharegpt.json", "weight-zero.jsonl", "system-and-history.jsonl"])
def test_a_published_template_gives_the_text_and_tokens_of_transformers(name):
    folder = str(hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    ours = load_without_weights(folder)
    for example in read(str(INPUTS / name)):
        marked, stretches, _ = ExampleEncoder(ours.tokenizer, ours.chat_template).single(example)
        render = partial(
            theirs.apply_chat_template, list(example.messages), tools=list(example.tools) or None
        )
        assert "".join(text for text, _ in stretches) == render(tokenize=False)
        assert marked.tokens.tolist() == render()["input_ids"]
