"""Each shape of record, and what is learned from it."""

import json
import logging

import pytest

from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus, write_documents
from gptcli.data.examples import Example
from gptcli.data.prompts import read_prompts
from tests.data.files import (
    FORMS,
    INPUTS,
    assistant,
    read,
    refusal,
    report_of,
    shown,
    user,
    write,
    write_as,
    write_records,
)

ANSWERS = ["It is green.", "At nine.", "Nobody does."]
GATE = "User:\nWhat colour is the harbour gate?"
GUIDE = "System:\nYou guide visitors.\n\n"
HELLO = "User:\nHello.\n\nAssistant:\nGood day.$"
GREEN = "\n\nAssistant:\n[It is green.$]"
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("weight-zero.jsonl", 3, f"{GATE}\n\nAssistant:\nI refuse to say.$User:\nPlease.{GREEN}"),
        ("label-false.jsonl", 3, "What colour is the harbour gate?[ It is green.$]"),
        ("system-and-history.jsonl", 3, GUIDE + HELLO + GATE + GREEN),
        ("reasoning.jsonl", 3, GATE + GREEN.replace("[", "[<think>\nThe notes say so.\n</think>\n\n")),
        ("blank-answers.jsonl", 3, GATE + GREEN),
        ("sharegpt.json", 3, GUIDE + GATE + GREEN),
        ("context-response.jsonl", 3, f"{GATE}\n\nNotes: It is green.{GREEN}"),
        ("question-answer.jsonl", 3, GATE + GREEN),
        ("wrapped.json", 3, GATE + GREEN),
        ("two-line-objects.jsonl", 2, GATE + GREEN),
        ("content-parts.jsonl", 3, GUIDE + GATE + GREEN),
        ("prompt-completion-lists.jsonl", 3, HELLO + GATE + GREEN),
        ("pandas-messages.csv", 3, GATE + GREEN),
        ("preferences.jsonl", 3, f"{GATE}{GREEN} NOT {GATE}\n\nAssistant:\n[Go away.$]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_sample_files(name, count, first):
    examples = read(str(INPUTS / name))
    assert shown(examples[0]) == first
    assert [example.messages[-1]["content"].strip() for example in examples] == ANSWERS[:count]


def test_tool_calls_are_scored_and_the_reply_is_not():
    text = shown(read(str(INPUTS / "tool-calls.jsonl"))[0])
    assert text.startswith('Tools:\n{"type": "function", "function": {"name": "look_up"')
    call = '{"name": "look_up", "arguments": {"query": "What colour is the harbour gate?"}}'
    assert text.endswith(f"Assistant:\n[<tool_call>\n{call}\n</tool_call>$]Tool:\nIt is green.{GREEN}")


def test_zero_is_an_input_and_nan_is_none():
    questions = [example.messages[0]["content"] for example in read(str(INPUTS / "odd-input.jsonl"))]
    assert questions == ["Double this number.\n\n0", "When does the ferry leave?"]


QA = "User:\nq\n\nAssistant:\n[a$]"
PAIR = f"{QA} NOT {QA.replace('[a', '[b')}"
TOOLED = (
    'Tools:\n{"type": "function", "function": {"name": "f"}}\n\n'
    f"User:\nq\n\nAssistant:\n[{CALL}$]Tool:\nr\n\nAssistant:\n[a$]"
)
SHAPES = [
    ({"INSTRUCTION": "q", "RESPONSE": "a"}, QA),
    ({"input": "q", "output": "a"}, QA),
    ({"article": "q", "summary": "a"}, QA),
    ({"message_1": "q", "message_2": "a"}, QA),
    ({"prompt": "q", "response": "a"}, QA),
    ({"question": "q", "answer": '{"from": "user"}'}, QA.replace("[a", '[{"from": "user"}')),
    ({"prompt": "q", "generation": "a"}, "q[a$]"),
    ({"prompt": "q", "completion": '[{"role": "x"}]'}, 'q[[{"role": "x"}]$]'),
    ({"system_prompt": "s", "question": "q", "response": "a"}, f"System:\ns\n\n{QA}"),
    ({"system": "s", "prompt": "q", "completion": "a"}, f"System:\ns\n\n{QA}"),
    ({"system": "s", "messages": [user("q"), assistant("a")]}, f"System:\ns\n\n{QA}"),
    ({"instruction": "q", "output": "a", "history": [["x", "y"]]}, f"User:\nx\n\nAssistant:\ny${QA}"),
    ({"question": "q", "choices": ["x", "y"], "solution": "a"}, QA.replace("q", "q\n\nx\ny")),
    ({"instruction": "q", "output": "a", "kto_tag": True}, QA),
    ({"prompt": [user("q")], "completion": [assistant("a")], "label": True}, QA),
    ({"prompt": "q", "completions": ["x", "y"], "labels": [True, True]}, "q[x\ny$]"),
    (
        {
            "segments": [
                {"label": on, "text": text} for on, text in zip([True, False, True], "xyz", strict=True)
            ]
        },
        "[x]y[z$]",
    ),
    (
        {"messages": [user("x"), assistant("y", train=False), user("q"), assistant("a")]},
        f"User:\nx\n\nAssistant:\ny${QA}",
    ),
    (
        {
            "messages": [
                user("q"),
                assistant("xyz", train_detail=[{"begin_offset": 1, "end_offset": 1, "train": True}]),
            ]
        },
        "User:\nq\n\nAssistant:\nx[y]z[$]",
    ),
    (
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                {"from": "observation", "value": "r"},
                {"from": "gpt", "value": "a"},
            ],
            "tools": '[{"name": "f"}]',
        },
        TOOLED,
    ),
    (
        {
            "messages": [
                user("q"),
                {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}},
                {"role": "function", "name": "f", "content": "r"},
                assistant("a"),
            ],
            "functions": [{"name": "f"}],
        },
        TOOLED,
    ),
    ({"prompt": "q", "chosen": " a", "rejected": " b"}, "q[ a$] NOT q[ b$]"),
    ({"chosen": "It is green.", "rejected": "It is grey."}, "It is[ green.$] NOT It is[ grey.$]"),
    ({"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, PAIR),
    ({"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, PAIR),
    ({"prompt": "q", "chosen": [assistant("a")], "rejected": [assistant("b")]}, PAIR),
    ({"prompt": [user("q")], "chosen": "a", "rejected": "b"}, PAIR),
    ({"instruction": "q", "chosen_response": "a", "rejected_response": "b"}, PAIR),
    ({"question": "q", "chosen": "a", "rejected": "b"}, PAIR),
    ({"messages": [user("q")], "chosen": assistant("a"), "rejected": assistant("b")}, PAIR),
    (
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
        PAIR,
    ),
    (
        {
            "input": {"messages": [user("q")], "tools": []},
            "preferred_output": [assistant("a")],
            "non_preferred_output": [assistant("b")],
        },
        PAIR,
    ),
]


@pytest.mark.parametrize(("record", "expected"), SHAPES, ids=range(len(SHAPES)))
@pytest.mark.parametrize("form", FORMS)
def test_each_shape_in_each_format(record, expected, form, tmp_path):
    name = write_as(form, record)
    (example,) = read(name)
    assert shown(example) == expected
    assert not report_of(name).ignored_fields
    # The cache and a run's validation file give it back as it was.
    assert Example.from_json(json.loads(json.dumps(example.to_json()))) == example
    write_documents(tmp_path / "again.jsonl", [example])
    assert shown(*read("again.jsonl")) == expected


def test_what_is_left_out_is_counted_also_when_the_cache_has_it(caplog):
    name = write_records(
        "a.jsonl",
        *({"question": f"q{n}", "answer": "a", "id": n, "note": None} for n in range(3)),
        {"question": "q", "answer": float("nan")},
        {"prompt": "q", "completion": "a", "label": "FALSE"},
        {"prompt": "q", "completions": ["x", "y"], "labels": [True, False]},
        {"instruction": "q", "output": "a", "kto_tag": False},
        {"messages": [user("q"), assistant("a", weight=0)]},
        {"messages": [user("q") | {"name": "Ann"}, assistant("a", weight=0.5)]},
        {"prompt": "q", "chosen": "a", "rejected": "a"},
        {"chosen": [user("q"), assistant("a")], "rejected": [user("x"), assistant("b")]},
    )
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.INFO, "gptcli"):
            read_corpus(DataConfig(path=name))
        assert caplog.messages == [
            "Left out 7 records: 3 labelled false, 1 whose two answers are the same, 1 whose two "
            "conversations differ before the answer, 1 with a blank answer, 1 with no answer marked for "
            "training.",
            "These fields are not read: id (3), messages.name (1), messages.weight (1).",
        ]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "q", "response": "a", "label": False}, "labelled false"),
        ({"instruction": "q", "output": "a", "label": "false"}, "labelled false"),
        *(
            ({"question": blank, "answer": "a"}, "with a blank question")
            for blank in (" ", None, float("nan"))
        ),
        ({"messages": [user(""), assistant("a")]}, "with a blank question"),
    ],
)
def test_an_answer_that_is_wrong_or_answers_nothing_is_left_out(record, reason):
    kept = [{"instruction": None, "input": "q", "output": "a"}, {"prompt": "", "completion": "a"}]
    assert len(read(write_records("a.jsonl", record, *kept))) == 2
    assert report_of("a.jsonl").left_out == {reason: 1}


@pytest.mark.parametrize("answer", [{"from": "Zürich", "to": 2}, [{"name": "Ada"}], ["a", "b"]])
def test_an_answer_that_is_json_is_learned_once_its_field_is_named(answer):
    name = write_records("a.jsonl", {"input": "q", "output": answer})
    assert "data.answer_field" in refusal(name)
    (example,) = read(name, prompt_field="input", answer_field="output")
    assert example.messages == (user("q"), assistant(json.dumps(answer, ensure_ascii=False)))


def test_a_label_that_is_a_class_leaves_nothing_out():
    records = [
        {"prompt": "q", "completion": "no", "label": 0},
        {"question": "q", "answer": False, "label": False},
    ]
    assert [shown(example) for example in read(write_records("a.jsonl", *records))] == [
        "q[no$]",
        QA.replace("[a", "[false"),
    ]
    assert report_of("a.jsonl").ignored_fields == {"label": 2}


def test_a_text_beside_a_question_is_ready_made_only_if_it_holds_the_question_and_its_answer():
    assert read(write_records("a.jsonl", {"question": "q", "answer": "a", "text": "q: a"})) == ["q: a"]
    assert report_of("a.jsonl").ignored_fields == {"question": 1, "answer": 1}
    (example,) = read(write_records("a.jsonl", {"question": "q", "answer": "a", "text": "t"}))
    assert shown(example) == QA.replace("q", "q\n\nt")


def test_any_two_columns_can_be_named():
    write("faq.csv", "Q,A,text\nq,a,t\nx,,t\n")
    assert [shown(example) for example in read("faq.csv", prompt_field="Q", answer_field="A")] == [QA]
    assert "no field 'B'. The fields found are: Q, A, text" in refusal(
        "faq.csv", prompt_field="Q", answer_field="B"
    )
    assert "Set both" in refusal("faq.csv", prompt_field="Q")
    assert "data.prompt_field" in refusal(write("faq.csv", "Q,A\nq,a\n"))
    assert read_prompts("faq.csv", DataConfig(prompt_field="Q")) == [Example((user("q"),))]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"messages": [user([{"type": "image_url", "image_url": "x"}])]},
            "message 1 has a part of type 'image_url'",
        ),
        ({"messages": [user("q"), assistant(None, tool_calls=[{}])]}, "message 2: a tool call should be"),
        ({"messages": [user("q"), assistant("a")], "tools": "f"}, "the tools should be"),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "'history' should be"),
        ({"instruction": "q", "output": ["a", "b"]}, "'output' should be text"),
        ({"conversations": "hello"}, "should be a list of messages"),
    ],
)
def test_a_malformed_example_is_refused_with_its_place_also_in_a_folder(record, expected):
    write("set/fine.txt", "fine")
    message = refusal(write_records("set/a.jsonl", record, record))
    assert message.startswith("set/a.jsonl, line 1") and expected in message
    assert refusal("set") == message


def test_several_lists_are_splits_or_are_refused_by_name():
    rows = [[{"text": text}] for text in "abc"]
    write("a.json", json.dumps({"tags": ["x"], "test": rows[2], "train": rows[0], "validation": rows[1]}))
    corpus = read_corpus(DataConfig(path="a.json"))
    assert (list(corpus.training.documents()), corpus.val) == (["a"], ["b"])
    write("a.json", json.dumps({"old": rows[0], "new": rows[1]}))
    assert (
        refusal("a.json") == "a.json has several lists: old, new. Name one with --set data.list_field=NAME."
    )
    assert read("a.json", list_field="new") == ["b"]
    assert "has no list 'neu'. Its lists are: old, new." in refusal("a.json", list_field="neu")


def test_records_in_a_text_file_are_read_as_records(caplog):
    name = str(INPUTS / "records.txt")
    assert [example.messages[-1]["content"] for example in read(name)] == ANSWERS
    assert read(name, format="text") == [(INPUTS / "records.txt").read_text()]
    assert isinstance(read_prompts(name, DataConfig(format="jsonl"))[0], Example)
    assert not caplog.text


def test_the_prompt_of_any_shape_is_what_precedes_its_last_answer():
    history = (user("x"), assistant("y"), user("q"))
    name = write_records(
        "a.jsonl",
        {"prompt": "q", "completion": "a"},
        {"instruction": "q"},
        {"question": "q", "answer": "a"},
        {"prompt": [user("q")], "chosen": "a", "rejected": "b"},
        {"messages": [*history, assistant("a")]},
        {"messages": history},
    )
    assert read_prompts(name, DataConfig()) == ["q", *[Example((user("q"),))] * 3, *[Example(history)] * 2]
