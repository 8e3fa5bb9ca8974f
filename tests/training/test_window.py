"""The window holds every example, and no answer is learned without its question."""

import numpy as np
import pytest

import gptcli
from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.batches import IGNORED
from gptcli.data.corpus import read_corpus
from gptcli.data.corpus.resplitting import resplit_to_fit
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.fitting import fit
from gptcli.tokenizer.learning import byte_tokenizer
from tests.pretrained import CHAT_TEMPLATE
from tests.support import prose
from tests.training.tiny_runs import Watched, chat, make_base, records_file, same_weights, signal_at, tune

SHORT = [chat(f"Who crosses bridge {number}?", "The miller") for number in range(8)]


def one_epoch(records, **changes):
    """Each row that a run trains on, as its text and the text of what is scored; and the plan."""
    machine, events = Watched(), []
    val = records_file(
        [chat("Who?", "Nobody") | {"rejected": "A"} if "rejected" in records[0] else SHORT[0]], "v.jsonl"
    )
    tune(
        records,
        machine=machine,
        val=val,
        on_event=events.append,
        steps=None,
        epochs=1,
        batch_size=1,
        **changes,
    )
    decode = gptcli.load("base").tokenizer.decode
    rows = [
        (decode(inputs), decode(targets[targets != IGNORED]))
        for batch in machine.batches
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True)
    ]
    return rows, events[0]


def test_two_long_examples_that_differ_only_in_their_question_teach_different_things():
    tokenizer = make_base(CHAT_TEMPLATE, context=8192).tokenizer
    passage = prose(110)
    assert len(tokenizer.encode(passage)) > 1000
    val = records_file(SHORT[:1], "val.jsonl")
    for run, question in (("who", "Who crosses?"), ("why", "Why paint it?")):
        tune([chat(f"{question} {passage}", "The miller")], run, val=val, lora=2, steps=1, batch_size=1)
    assert not same_weights("who", "why")


def test_short_examples_are_not_padded_to_a_long_one():
    make_base(CHAT_TEMPLATE, context=8192)
    long = chat("Who? " + prose(110), "The heron")
    machine = Watched()
    tune([long, *SHORT], machine=machine, val=records_file(SHORT[:1], "val.jsonl"), steps=9, batch_size=1)
    *short, longest = sorted(batch.inputs.shape[1] for batch in machine.batches)
    assert max(short) < 50 and longest > 1000


def test_dpo_keeps_every_long_pair():
    make_base(CHAT_TEMPLATE, context=8192)
    pairs = [
        {"question": f"{n}? {prose(70, n)}", "chosen": "The miller", "rejected": "A heron"} for n in range(3)
    ]
    rows, plan = one_epoch(pairs)
    assert plan.method == "dpo" and plan.config.model.context > 512 and plan.counts["left_out"] == {}
    assert sorted(scored for _, scored in rows) == ["A heron"] * 3 + ["The miller"] * 3
    assert all(any(pair["question"] in text for pair in pairs) for text, _ in rows)


@pytest.mark.parametrize("long", [chat("Who? " * 80, "A heron"), chat("Who?", "A heron. " * 40)])
def test_an_exchange_over_the_context_is_left_out_and_counted(long, caplog):
    make_base(CHAT_TEMPLATE)
    rows, plan = one_epoch([long, *SHORT])
    assert [scored for _, scored in rows] == ["The miller"] * 8
    assert (plan.counts["training_examples"], plan.counts["left_out"]) == (8, {"too long for the context": 1})
    assert "Left out 1 example" in caplog.text


def test_data_in_which_nothing_fits_is_refused():
    make_base(CHAT_TEMPLATE)
    with pytest.raises(InputError, match=r"Every training example .* is too long for the context of 64"):
        tune(chat(f"{number} " * 80, "No") for number in range(10))


def test_a_run_whose_first_held_out_examples_were_too_long_resumes_on_the_same_ones():
    make_base(CHAT_TEMPLATE)
    records = [*SHORT[:3], *(chat(f"{number}? " * 80, "No") for number in range(30))]
    first_split = read_corpus(DataConfig(path=[records_file(records)]))
    assert all(example.text.endswith("No") for example in first_split.val)
    whole = tune(records, "whole")
    with pytest.raises(gptcli.Interrupted):
        tune(records, on_event=signal_at(3))
    assert gptcli.train(resume="run").val_loss == whole.val_loss and same_weights("whole", "run")


@pytest.mark.parametrize(("question", "looked_at"), [("Who?", {2}), ("Who? " * 80, {2, 6})])
def test_a_split_is_kept_on_seeing_that_a_first_exchange_or_a_later_one_fits(question, looked_at):
    records = [chat(question, f"{number}", "And?", "No", "So?", "Yes") for number in range(10)]
    corpus, lengths = read_corpus(DataConfig(path=[records_file(records)])), set()
    encoder, held_out = ExampleEncoder(byte_tokenizer(), None), corpus.validation
    resplit_to_fit(corpus, lambda example: lengths.add(len(example.messages)) or fit(example, encoder, 64))
    assert corpus.validation is held_out and lengths == looked_at


def test_a_conversation_over_the_context_loses_its_oldest_turns_and_none_of_its_answers():
    make_base(CHAT_TEMPLATE, context=128)
    turns = [text for number in range(12) for text in (f"Who is {number}?", f"[{number}]")]
    record = {"messages": [{"role": "system", "content": "Be brief."}, *chat(*turns)["messages"]]}
    rows, plan = one_epoch([record])
    assert plan.counts["cut"] == 1 and len(rows) > 1
    for number in range(12):
        [text] = [text for text, scored in rows if f"[{number}]" in scored]
        assert text.startswith("system\nBe brief.") and f"Who is {number}?" in text
        assert number == 0 or f"Who is {number - 1}?" in text


def test_the_sides_of_a_pair_over_the_context_lose_the_same_turns():
    make_base(CHAT_TEMPLATE, context=128)
    prompt = chat(*(f"Turn {number}" for number in range(21)))["messages"]
    rows, plan = one_epoch([{"prompt": prompt, "chosen": "Yes", "rejected": "Not at all, and never at dawn"}])
    chosen, rejected = (text.rpartition("assistant\n")[0] for text, _ in rows)
    assert plan.counts["cut"] == 1 and chosen == rejected
    assert "Turn 20" in chosen and "Turn 0" not in chosen


def test_the_window_ends_where_the_memory_does(monkeypatch):
    make_base(CHAT_TEMPLATE, context=8192)
    monkeypatch.setattr("gptcli.training.planning.memory.Footprint.longest_window", lambda *_, **__: 700)
    records = [chat("Who? " + prose(count), "The heron") for count in (55, 110)]
    _, plan = one_epoch([*records, *SHORT])
    assert (plan.config.model.context, plan.counts["training_examples"]) == (700, 9)


def test_eval_scores_a_long_example_with_its_question():
    make_base(CHAT_TEMPLATE, context=8192)
    model, passage = gptcli.load("base"), prose(280)
    assert len(model.tokenizer.encode(passage)) > 2048
    losses = [model.evaluate([chat(f"{question} {passage}", "No")]).loss for question in ("Who?", "Why?")]
    assert np.isfinite(losses).all() and losses[0] != losses[1]
