"""Which examples are held out."""

import json
from pathlib import Path

import pytest

from tests.support import prose
from tests.training.tiny_runs import chat, make_base, tune


def held_out(records):
    make_base(context=8192)
    events = []
    tune(records, steps=1, on_event=events.append)
    lines = Path("run/validation.jsonl").read_text().splitlines()
    assert len(lines) == events[0].counts["validation_examples"]
    return lines


@pytest.mark.parametrize(
    "record",
    [
        lambda question, answer: {"question": question, "chosen": answer, "rejected": "No"},
        lambda question, answer: {"prompt": question, "completion": answer},
        lambda question, answer: chat(question, answer),
        lambda question, answer: chat(question, answer, "And then?", "Home"),
    ],
    ids=["pairs", "completions", "chats", "longer chats"],
)
def test_the_records_of_one_prompt_stay_on_one_side(record):
    lines = held_out([record(f"Bridge <{n}>?", f"Miller {k}") for n in range(50) for k in range(6)])
    assert sorted(sum(f"<{n}>" in line for line in lines) for n in range(50)) == [0] * 45 + [6] * 5


def test_a_tenth_is_held_out_where_all_have_one_prompt():
    assert len(held_out([chat("Write a line.", prose(1, seed) + str(seed)) for seed in range(50)])) == 5


@pytest.mark.parametrize("seed", range(3))
def test_a_tenth_of_the_examples_is_held_out_whatever_their_sizes(seed):
    records = [chat(f"Bridge {n}, day {seed}?", prose(350, n) if n < 2 else "The miller") for n in range(49)]
    assert len(json.dumps(records[0])) > 15_000
    assert len(held_out(records)) == 5
