"""`inspect data` and `train` give the same counts, and refuse the same files."""

from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus
from gptcli.tokenizer.huggingface import HubTokenizer
from tests.data.files import INPUTS, write_records
from tests.pretrained import CHAT_TEMPLATE, definition
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import chat, settings

COUNTS = ("training_examples", "validation_examples", "cut", "left_out")
TOO_LONG, LONG = "too long for the context", "far away " * 300
NAMED = {
    "label-column.csv": {"prompt_field": "text", "answer_field": "label"},
    "object-answer.jsonl": {"prompt_field": "Q", "answer_field": "A"},
}


@pytest.fixture(autouse=True)
def base():
    """With the turn markers that preformatted.jsonl spells out."""

    def marked(text):
        return text.replace("<s>", "<|im_start|>").replace("<|end|>", "<|im_end|>")

    tokenizer = HubTokenizer(marked(definition("qwen")), {"eos_token": "</s>"})
    checkpoint = tiny_checkpoint("llama", tokenizer, context=600)
    checkpoint.chat_template = marked(CHAT_TEMPLATE)
    save_checkpoint(Path("base"), checkpoint)


@pytest.fixture
def inspect(cli):
    def command(name, context=None, **data):
        flags = [each for key, value in data.items() for each in ("--set", f"data.{key}={value}")]
        return cli(
            "inspect", "data", name, "-m", "base", "--json", *flags, *["--context", context] * bool(context)
        )

    return command


def train(name, context=None, **data):
    """The plan of a real run of one step."""
    config = settings(model={"context": context}, steps=1, batch_size=1, **{"from": "base"})
    events = []
    gptcli.train(str(name), config=config | {"data": data}, out="run", on_event=events.append)
    return next(event for event in events if isinstance(event, gptcli.Started))


def agreed(inspect, name, context=None, **data):
    """The counts, once both commands have given them."""
    seen, plan = inspect(name, context, **data).json, train(name, context, **data)
    assert {key: seen[key] for key in COUNTS} == plan.counts
    # The plan counts only the tokens that are learned. The run keeps the rest in a file.
    held_out = inspect(RunFolder(Path("run")).validation, context).json
    assert held_out["examples"] == seen["validation_examples"]
    if plan.example:
        assert seen["examples"] == seen["training_examples"] + seen["validation_examples"]
        assert seen["tokens"] == plan.train_tokens + held_out["tokens"]
        assert seen["context"] == plan.config.model.context
    else:  # an end-of-text token stands between two texts
        more = plan.train_tokens - (seen["training_examples"] - 1) + held_out["tokens"] - seen["tokens"]
        # Where a text's end is held out, the cut may go through a token.
        assert 0 <= more <= seen["training_examples"] + seen["validation_examples"] - seen["examples"]
    return seen


@pytest.mark.parametrize("name", sorted(path.name for path in INPUTS.iterdir()))
def test_every_sample_file(inspect, name):
    seen = agreed(inspect, INPUTS / name, **NAMED.get(name, {}))
    assert bool(seen["control_tokens"]) == (name == "preformatted.jsonl")


def chats(number):
    """One that fits, one that fits without its oldest turns, and one that does not fit."""
    return chat(f"q{number}", "a"), chat(*[f"r{number} " * 20, "a"] * 12), chat(f"{number} {LONG}", "a")


def as_pair(record):
    return record | {"rejected_response": "b"}


@pytest.mark.parametrize("context", [None, 128])
@pytest.mark.parametrize("kind", [dict, as_pair])
def test_chats_and_pairs_that_are_too_long_for_the_window(inspect, kind, context):
    records = [kind(record) for number in range(6) for record in chats(number)]
    seen = agreed(inspect, write_records("a.jsonl", *records), context)
    assert (seen["examples"], seen["cut"], seen["left_out"]) == (12, 6, {TOO_LONG: 6})


@pytest.mark.parametrize("kind", [dict, as_pair])
def test_where_all_held_out_examples_are_too_long_others_are_held_out(inspect, kind):
    records = [chat(f"q{number}", "a") for number in range(2)]
    records += [chat(f"{number} {LONG}", "a") for number in range(7)]
    name = write_records("a.jsonl", *map(kind, records))
    assert all(LONG in example.text for example in read_corpus(DataConfig(path=[name])).val)
    seen = agreed(inspect, name)
    assert [seen[key] for key in COUNTS] == [1, 1, 0, {TOO_LONG: 7}]


def test_a_given_validation_file_and_texts_among_examples(inspect):
    name = write_records("a.jsonl", *chats(0), *chats(1), {"text": LONG}, {"question": "q", "answer": ""})
    val = write_records("val.jsonl", *chats(2), {"question": "", "answer": "a"})
    seen, plan = inspect(name, val=val).json, train(name, val=val)
    left_out = {TOO_LONG: 3, "with a blank answer": 1, "with a blank question": 1}
    assert [seen[key] for key in COUNTS] == [plan.counts[key] for key in COUNTS] == [5, 2, 3, left_out]
    assert seen["tokens"] == plan.train_tokens


REFUSED = {
    "no prompt under a known name": [{"frage": "q", "chosen": "a", "rejected": "b"}] * 2,
    "too short to hold any of it out": [chat("q", "a")],
    "preference pairs with other data": [chat("q", "a"), as_pair(chat("r", "a"))],
    "an assistant's answer to learn from": [chat("q"), chat("r")],
    TOO_LONG: [chat(LONG, "a"), chat(f"{LONG}?", "a")],
}


@pytest.mark.parametrize("cause", [*NAMED, *REFUSED])
def test_both_refuse_the_same_files_in_the_same_words(inspect, cause):
    name = INPUTS / cause if cause in NAMED else write_records("a.jsonl", *REFUSED[cause])
    with pytest.raises(gptcli.InputError, match=cause) as caught:
        train(name)
    seen = inspect(name)
    # Where the examples can be read, they are still shown.
    assert seen.status == 2 or f"Training would be refused: {caught.value}" in seen.json["warnings"]
    assert str(caught.value) in seen.err
