"""A fine-tune of a model with a switch for reasoning is prompted as its examples were."""

from pathlib import Path

import pytest

from gptcli.checkpoint.locating import load_model
from gptcli.tokenizer.chat import ChatFormat
from tests.serve.scripted import published
from tests.training.tiny_runs import Watched, make_base, records_file, train

OPEN, CLOSED = "<think>\n", "<think>\n\n</think>\n\n"
QUESTION = [{"role": "user", "content": "Why?"}]


def prompt_of(name, **variables):
    model = load_model(name)
    return ChatFormat(model.tokenizer, model.chat_template).prompt(QUESTION, (), variables)


def ending_of(name, **variables):
    return load_model(name).tokenizer.decode(prompt_of(name, **variables)).partition("assistant\n")[2]


def tune(out, base, reasoned, machine=None):
    answers = [{"content": f"{n}"} | ({"reasoning_content": "Hm."} if n < reasoned else {}) for n in range(4)]
    records = [{"messages": [*QUESTION, {"role": "assistant"} | answer]} for answer in answers]
    val = records_file([{"messages": [*QUESTION, {"role": "assistant", "content": "So."}]}], "val.jsonl")
    train(out, records_file(records), val=val, machine=machine, steps=1, batch_size=4, **{"from": base})


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think"])
@pytest.mark.parametrize(("reasoned", "ending"), [(3, OPEN), (1, CLOSED)], ids=["most", "few"])
def test_thinking_follows_the_examples_and_can_still_be_switched(template, reasoned, ending):
    make_base(published(template), context=256)
    tune("run", "base", reasoned, machine := Watched())
    assert ending_of("run") == ending
    assert [ending_of("run", enable_thinking=on) for on in (True, False)] == [OPEN, CLOSED]
    prompt, (inputs, _) = prompt_of("run"), machine.batches[0]
    assert sum(row[: len(prompt)].tolist() == prompt for row in inputs) >= 3


def test_inspect_shows_the_examples_as_they_are_trained_on(cli):
    make_base(published("qwen3_5_nothink"), context=256)
    answers = [{"role": "assistant", "content": f"{n}", "reasoning_content": "Hm."} for n in range(20)]
    data = records_file([{"messages": [*QUESTION, answer]} for answer in answers])
    shown = cli("inspect", "data", data, "-m", "base", "--json").out
    assert '"scored": ["Hm.' in shown


def test_a_second_fine_tune_decides_again():
    make_base(published("qwen3_5_nothink"), context=256)
    tune("first", "base", 4)
    tune("second", "first", 0)
    assert (ending_of("first"), ending_of("second")) == (OPEN, CLOSED)


def test_a_template_whose_model_decides_for_itself_is_kept():
    make_base(published("qwen3"), context=256)
    tune("run", "base", 0)
    assert load_model("run").chat_template == published("qwen3")


@pytest.mark.parametrize(("template", "ending"), [("qwen3_5_nothink", CLOSED), ("qwen3_5_think", OPEN)])
def test_programs_that_turn_thinking_on_unasked_give_our_prompt(cli, template, ending):
    make_base(published(template), context=256)
    printed = cli("export", "-m", "base", "--format", "gguf", "--out", "a.gguf").out
    assert ("--reasoning off" in printed) == (ending == CLOSED)
    assert cli("export", "-m", "base", "--format", "ollama", "--out", "out").status == 0
    assert ending_of("out/model.gguf", enable_thinking=True) == ending
    assert ending.replace("\n", r"\n") + '"' in Path("out/Modelfile").read_text()
