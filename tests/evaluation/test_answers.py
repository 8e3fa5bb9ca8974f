import dataclasses
import json
from pathlib import Path

import pytest

import gptcli
from gptcli.data.examples import Example
from gptcli.evaluation.answers import GeneratedAnswer, score_answers
from gptcli.evaluation.matching import is_same_answer
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from gptcli.tokenizer.learning import byte_tokenizer
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.rigged import loaded, reciting, saved
from tests.support import learn_bpe, prose, tiny_checkpoint
from tests.training.tiny_runs import files, records_file, train

END = 256


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def says_ok():
    """After a line break, with which the default template asks for an answer, it says "ok"."""
    return dataclasses.replace(reciting([*b"\nok", END], context=200), chat_template=DEFAULT_TEMPLATE)


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        (" yes\n", "yes"),
        ("a\nb", "a\r\nb"),
        ("cafe\u0301", "café"),
        ("<think>no?</think>\n\nyes", "<think>other thoughts</think>yes"),
        ('{"b":[1.0,null],\n "a":"\\u00e9"}', '{"a": "é", "b": [1, null]}'),
    ],
)
def test_answers_that_are_the_same(generated, expected):
    assert is_same_answer(generated, expected)


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        ("Yes", "yes"),
        ("yes.", "yes"),
        ("yes, or no", "yes"),
        ("", "yes"),
        ("if a:\nb", "if a:\n  b"),
        ("1.10", "1.1"),
        ("x2", "x²"),
        ("<think>yes", "yes"),
        ("no</think>yes", "yes"),
        ("<think>yes</think>no", "yes"),
        ('{"a": true}', '{"a": 1}'),
        ('{"a": "1"}', '{"a": 1}'),
        ('{"a": "x "}', '{"a": "x"}'),
        ('{"a": 1, "b": 2}', '{"a": 1}'),
        ('{"a": 2, "a": 1}', '{"a": 1}'),
        ('{"a": 1} {"a": 1}', '{"a": 1}'),
        ('```json\n{"a": 1}\n```', '{"a": 1}'),
        ("[2, 1]", "[1, 2]"),
        ("[[1]]", "[1]"),
        ("[0.10000000000000001]", "[0.1]"),
        ("[1e999999999999999999999]", "[1]"),
        ('x = {"b": 2, "a": 1}', 'x = {"a": 1, "b": 2}'),
        pytest.param("[" * 2000, "[]", id="deep"),
    ],
)
def test_answers_that_differ(generated, expected):
    assert not is_same_answer(generated, expected)


def test_every_shape_of_example_is_asked_for_its_last_answer(placement):
    records = [
        {"messages": chat("a", "wrong", "b", "ok", "thanks")},
        {"messages": chat("a", "ok", "b", "no")},
        {"messages": [*chat("a", "ok", "b"), {"role": "assistant", "content": "no", "weight": 0}]},
        {"instruction": "a", "output": " ok\n"},
        {"prompt": "a\no", "completion": "k"},
        {"prompt": "é\n", "completion": "o"},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "OK"}]},
        {"question": "a", "chosen": "ok", "rejected": "no"},
    ]
    model = loaded(says_ok(), **placement)
    score = model.evaluate(
        records_file(records), task="answer", mistakes=Path("out/wrong.jsonl"), batch_size=3
    )
    assert (score.accuracy, score.examples, score.cut_short) == (5 / 8, 8, 0)
    assert [json.loads(line) for line in Path("out/wrong.jsonl").read_text("utf-8").splitlines()] == [
        {"index": index, "prompt": prompt, "expected": expected, "generated": "ok", "finish_reason": "eos"}
        for index, prompt, expected in [(1, "b", "no"), (5, "é\n", "o"), (6, "a", "OK")]
    ]


@pytest.mark.parametrize("kind", ["bpe", "superword", "hub"])
def test_the_answers_are_those_of_generate(kind):
    tokenizer = hub_tokenizer("gpt2") if kind == "hub" else learn_bpe([prose()], 330, kind)
    template = CHAT_TEMPLATE if kind == "hub" else DEFAULT_TEMPLATE
    model = loaded(
        dataclasses.replace(tiny_checkpoint(tokenizer=tokenizer, context=99), chat_template=template)
    )
    prompts = ["The miller watches the", "Nobody"]
    records = [{"prompt": p, "completion": "?"} for p in prompts] + [
        {"messages": chat(p, "?")} for p in prompts
    ]
    model.evaluate(records_file(records), task="answer", max_tokens=3, mistakes="wrong.jsonl")
    expected = [
        s.text for c in (False, True) for s in model.generate(prompts, chat=c, temperature=0, max_tokens=3)
    ]
    assert [
        json.loads(line)["generated"] for line in Path("wrong.jsonl").read_bytes().splitlines()
    ] == expected


def test_an_answer_that_does_not_end_is_bounded_and_wrong():
    model = loaded(reciting(b">aba"))
    data = records_file([{"prompt": ">", "completion": "abab"}])
    assert model.evaluate(data, task="answer", max_tokens=4).accuracy == 0
    assert model.evaluate(data, task="answer", mistakes="wrong.jsonl").cut_short == 1
    assert json.loads(Path("wrong.jsonl").read_text())["generated"] == "ab" * 16


def graded(example, written, template=DEFAULT_TEMPLATE):
    """Whether it is right for a model that writes this text, a byte a token."""

    def generate(requests, limit):
        return enumerate([GeneratedAnswer(written[:limit], len(written) < limit)] * len(requests))

    checkpoint = dataclasses.replace(tiny_checkpoint(tokenizer=byte_tokenizer()), chat_template=template)
    return score_answers(checkpoint, {0: example}, generate).right[0]


def test_tool_calls_are_compared_by_name_and_arguments():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    example = Example((*chat("1+2"), {"role": "assistant", "content": "", "tool_calls": [call]}))
    written = '<tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call>'
    assert graded(example, written) and graded(example, f"<think>So.</think>{written}")
    for wrong in ("", written.replace("add", "sub"), written.replace("2", "3"), written * 2, written[11:-12]):
        assert not graded(example, wrong)
    assert not graded(Example(tuple(chat("1+2", "3"))), "3" + written[:10])

    plain = "{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"
    assert not graded(example, "", plain) and graded(example, written, plain)


def test_a_model_that_reasons_gets_room_for_it():
    example, thoughts = Example(tuple(chat("1+2", "3"))), "Let me see. " * 50
    assert graded(example, f"<think>{thoughts}</think>3")
    assert not graded(example, f"<think>{thoughts * 9}</think>3")
    opening = DEFAULT_TEMPLATE.replace("{{ 'Assistant:\\n' }}", "{{ 'Assistant:\\n<think>\\n' }}")
    assert graded(example, f"{thoughts}</think>3", opening) and not graded(example, f"{thoughts}</think>3")


def test_the_command_has_a_gate_and_says_what_it_left_out(cli):
    saved(says_ok())
    records = [{"question": "a", "answer": a} for a in ("ok", "no", "", "ok", "ok")] + [{"text": "prose"}]
    command = ("eval", records_file(records), "-m", "model", "--task", "answer", "--json")
    passed, failed = cli(*command, "--min-accuracy", 0.75), cli(*command, "--min-accuracy", 0.76)
    assert (passed.status, failed.status) == (0, 3)
    assert failed.json == {
        "model": "model",
        "accuracy": 0.75,
        "accuracy_stderr": 0.25,
        "examples": 4,
        "cut_short": 0,
    }
    assert "1 with a blank answer" in passed.err and "1 of plain text" in passed.err
    limited = cli(*command, "--limit", 3)
    assert limited.json["examples"] == 3 and "1 with a blank answer" in limited.err
    Path("qa.csv").write_text("Q,A\nhello,ok\n")
    columns = ("--set", "data.prompt_field=Q", "--set", "data.answer_field=A")
    assert cli("eval", "qa.csv", *command[2:], *columns).json["accuracy"] == 1


def test_a_run_is_asked_its_own_held_out_examples_and_its_files_are_safe(cli):
    data = records_file([{"prompt": f"{n}:", "completion": "y"} for n in range(40)])
    train(data=data, steps=25)
    score = gptcli.load("run").evaluate(task="answer", mistakes="wrong.jsonl")
    assert (score.accuracy, score.examples) == (1, len(Path("run/validation.jsonl").read_text().splitlines()))
    assert Path("wrong.jsonl").read_text() == ""

    other, before = records_file([{"prompt": "a", "completion": "b"}], "other.jsonl"), files()
    weights = next(Path("run").rglob("model.safetensors"))
    for name in (data, other, "run/validation.jsonl", weights, "run", "-", f"{other}/wrong.jsonl"):
        finished = cli("eval", other, "-m", "run", "--task", "answer", "--mistakes", name)
        assert (finished.status, finished.out) == (2, "") and "--mistakes" in finished.err
    assert files() == before
