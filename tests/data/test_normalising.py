"""A record keeps every field that carries its meaning, however it is spelled, or it is refused."""

import json
import re
import zipfile

import pytest

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example
from gptcli.data.legacy import Format2Reader, earlier_readers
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


def exchange(question="q", answer="a"):
    return f"User:\n{question}\n\nAssistant:\n[{answer}$]"


def pair(question="q", chosen="a", rejected="b"):
    return f"{exchange(question, chosen)} NOT {exchange(question, rejected)}"


def context(question, answer):
    return f"User:\n{question}\n\nAssistant:\n{answer}$"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat(*turns, **more):
    return {"messages": list(turns), **more}


def all_shown(name, **options):
    return [shown(example) for example in read(str(name), **options)]


FERRY = pair("Where is the ferry?", "At pier four.", "No idea."), pair("When is lunch?", "Noon.", "Whenever.")
QUERIES = [
    pair("Where is the ferry?", "At pier four.", "Find it yourself."),
    pair("When is lunch?", "Noon.", "Whenever."),
    pair("Is the shop open?", "Yes, until six.", "Yes, obviously."),
]
SAMPLES = {
    "pair-prompt-dropped.jsonl": QUERIES,
    "pair-other-names.jsonl": FERRY,
    "pair-in-json-text.jsonl": FERRY,
    "loss-false.jsonl": [
        context("Half of 18?", "Eight") + exchange("Check again.", "Nine"),
        context("Twice 7?", "Ten") + exchange("Check again.", "Fourteen"),
    ],
    "value-parts.jsonl": [exchange("Half of 18?", "Nine"), exchange("Twice 7?", "Fourteen")],
    "list-answer.jsonl": [
        exchange(
            "Ida went to Oslo", '[{"text": "Ida", "label": "person"}, {"text": "Oslo", "label": "place"}]'
        ),
        exchange("Tom left Rome", '[{"text": "Tom", "label": "person"}, {"text": "Rome", "label": "place"}]'),
    ],
    "choices-unlabelled.jsonl": [
        exchange("Which floats?\n\niron\ncork\nlead\ngold", "cork"),
        exchange("Which sinks?\n\ncork\noil\nlead\npine", "lead"),
    ],
    "sheet-as-txt.txt": [
        exchange("When do you open?", "At nine."),
        exchange("Do you deliver?", "Yes, on Fridays."),
        exchange("Is there parking?", "Behind the shop."),
    ],
    "stray-quotes.tsv": [
        exchange("Quote Hamlet", '"To be, or not'),
        exchange("Name a river", "Nile"),
        exchange("Capital of Peru", "Lima"),
        exchange("Size of an LP", '12"'),
        exchange("Say hi", "Hi"),
    ],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_files(name):
    assert all_shown(INPUTS / name) == list(SAMPLES[name])
    report = report_of(str(INPUTS / name))
    assert not report.ignored_fields and not report.left_out


def test_the_samples_with_tools():
    (hull, _), (listed, _) = (all_shown(INPUTS / f"tool-{kind}.jsonl") for kind in ("dialect", "result-list"))
    asked = exchange("Boats to Hull?", call("sailings", port="Hull"))
    for text in (hull, listed):
        assert '{"name": "sailings", "parameters": {"type": "object"' in text.partition(asked)[0]
    assert "You book boats." in hull and hull.endswith(asked)
    result = '[{"text": "Morning boat", "pier": 4}, {"text": "Late boat", "pier": 2}]'
    assert listed.endswith(f"{asked}Tool:\n{result}\n\nAssistant:\n[The morning boat is at pier 4.$]")


def test_a_named_answer_is_json_also_where_its_keys_are_those_of_a_message():
    assert all_shown(INPUTS / "object-answer.jsonl", prompt_field="Q", answer_field="A") == [
        exchange("3 km in miles", '{"from": "km", "to": "mi", "value": 3}'),
        exchange("Bob is a user", '{"name": "Bob", "role": "user"}'),
    ]
    answers = [[{"role": "user", "content": "x"}], {"role": "assistant"}, {"from": "human", "value": "é"}]
    name = write_records("a.jsonl", *({"Q": "q", "A": answer} for answer in [*answers, [assistant("a")]]))
    assert all_shown(name, prompt_field="Q", answer_field="A") == [
        *(exchange("q", json.dumps(answer, ensure_ascii=False)) for answer in answers),
        exchange(),
    ]


SIDES = {"chosen": "a", "rejected": "b"}
WITH_CONTEXT, WITH_CHOICES = exchange("q\n\nc"), exchange("q\n\nx\ny", "y")
SECOND_TRY = context("x", "y") + exchange()
TOOL = {"name": "f", "parameters": {"type": "object"}}
TOOLED = f"Tools:\n{json.dumps({'type': 'function', 'function': TOOL})}\n\n{exchange('q', call('f', x=1))}"
# These can be written in every format.
RECORDS = [
    *(({name: "q"} | SIDES, pair()) for name in ("query", "Question", "problem", "context", "text", "INPUT")),
    ({"Prompt": "q", "Chosen": " a", "Rejected": " b"}, "q[ a$] NOT q[ b$]"),
    ({"Prompt": "q", "chosen": " a", "rejected": " b"}, "q[ a$] NOT q[ b$]"),
    ({"prompt": "", "question": "q"} | SIDES, pair()),
    ({"question": "q", "context": "c"} | SIDES, pair("q\n\nc")),
    ({"instruction": "i", "question": "q"} | SIDES, pair("i\n\nq")),
    ({"conversation": [user("q")]} | SIDES, pair()),
    ({"history": [user("q")]} | SIDES, pair()),
    ({"question": "q", "response_chosen": "a", "response_rejected": "b"}, pair()),
    ({"question": "q", "goodAnswer": "a", "badAnswer": "b"}, pair()),
    ({"question": "q", "Chosen answer": "a", "Rejected answer": "b"}, pair()),
    ({"query": "q", "response": "a", "rejected_response": "b"}, pair()),
    ({"instruction": "q", "output": "a", "rejected": "b"}, pair()),
    (chat(user("q"), assistant("a"), rejected_messages=[user("q"), assistant("b")]), pair()),
    ({"chosen": chat(user("q"), assistant("a")), "rejected": chat(user("q"), assistant("b"))}, pair()),
    ({"Question": "q", "Context": "c", "answer": "a"}, WITH_CONTEXT),
    ({"instruction": "q", "context": "c", "output": "a"}, WITH_CONTEXT),
    ({"query": "q", "passage": "c", "response": "a"}, WITH_CONTEXT),
    ({"question": "q", "documents": "c", "answer": "a"}, WITH_CONTEXT),
    ({"question": "q", "context": "c", "answers": {"text": ["a"], "answer_start": [0]}}, WITH_CONTEXT),
    ({"context": "c", "prompt": "q", "completion": " a"}, "c\n\nq[ a$]"),
    ({"query": "q", "answer": "a"}, exchange()),
    ({"question": "q", "reasoning": "r", "answer": "a"}, exchange("q", "<think>\nr\n</think>\n\na")),
    *(
        ({"question": "q", "choices": ["x", "y"], "answer": key}, WITH_CHOICES)
        for key in (1, "B", "(b)", "y")
    ),
    ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "B"}, WITH_CHOICES),
    ({"question": "q", "A": "x", "B": "y", "answer": "B"}, WITH_CHOICES),
    ({"question": "q", "option1": "x", "option2": "y", "answer": 2}, WITH_CHOICES),
    ({"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}, WITH_CHOICES),
    ({"instruction": "q", "choices": ["x", "y"], "output": 1}, WITH_CHOICES),
    ({"question": "q", "choices": ["A. x", "B. y"], "answer": "B"}, exchange("q\n\nA. x\nB. y", "B")),
    ({"question": "q", "choices": ["A. x", "B. y"], "answer": 1}, exchange("q\n\nA. x\nB. y", "B. y")),
    (chat(user("q"), response="a"), exchange()),
    (chat(assistant("a"), prompt="q"), exchange()),
    ({"text": json.dumps([user("q"), assistant("a")])}, exchange()),
    ({"dialog": [user("q"), assistant("a")]}, exchange()),
    ({"conversations": ["q", "a"]}, exchange()),
    ({"conversation": [{"human": "q", "assistant": "a"}]}, exchange()),
    (
        {"contents": [{"role": r, "parts": [{"text": t}]} for r, t in (("user", "q"), ("model", "a"))]},
        exchange(),
    ),
    *(
        (chat(user("x"), assistant("y", **flag), user("q"), assistant("a")), SECOND_TRY)
        for flag in ({"loss": False}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"masked": True})
    ),
    (
        chat(
            user("q") | {"tools": [TOOL]}, assistant("", function_calls='[{"name": "f", "args": {"x": 1}}]')
        ),
        TOOLED,
    ),
    (
        chat(
            user("q"), {"role": "tool_call", "content": '{"name": "f", "arguments": {"x": 1}}'}, tools=[TOOL]
        ),
        TOOLED,
    ),
    ({"query": "q", "answers": [{"name": "f", "arguments": {"x": 1}}], "tools": [TOOL]}, TOOLED),
]


@pytest.mark.parametrize(("record", "expected"), RECORDS, ids=range(len(RECORDS)))
@pytest.mark.parametrize("form", FORMS)
def test_each_spelling_in_each_format(record, expected, form):
    name = write_as(form, record)
    assert all_shown(name) == [expected]
    assert not report_of(name).ignored_fields


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        *(([{"type": "text", key: "a"}], "a") for key in ("text", "value", "content")),
        ({"type": "text", "text": "a"}, "a"),
        ([{"type": "output_text", "text": "a", "annotations": []}], "a"),
        ([{"type": "text", "text": text, "train": text != "y"} for text in "xyz"], "x]y[z"),
        ([{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}], "<think>\nr\n</think>\n\na"),
        ([{"type": "tool_use", "name": "f", "input": {"x": 1}}], call("f", x=1)),
        *(
            (value, json.dumps(value, ensure_ascii=False))
            for value in (
                ["Ida", "Zoë"],
                [1, 2],
                [],
                {"text": "Ida", "label": "person"},
                [{"type": "person", "text": "Ida"}],
                [{"type": "text", "text": "Ida", "start": 0}],
                [{"text": "Ida", "label": None}],
                [{"text": "Ida"}, {"text": "Oslo"}],
            )
        ),
    ],
    ids=str,
)
def test_content_is_joined_only_if_it_is_parts_and_is_otherwise_json(content, expected):
    assert all_shown(write_records("a.jsonl", chat(user("q"), assistant(content)))) == [
        exchange("q", expected)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": None} | SIDES,
        {"Question": " "} | SIDES,
        {"query": float("nan")} | SIDES,
        SIDES,
        {"prompt": None, "completion": "a"},
        {"question": "", "choices": ["x", "y"], "answer": 1},
        {"system": "s", "question": "", "answer": "a"},
    ],
    ids=str,
)
def test_an_answer_without_its_question_is_left_out_and_counted(record):
    assert all_shown(write_records("a.jsonl", record, {"query": "q"} | SIDES)) == [pair()]
    assert report_of("a.jsonl").left_out == {"with a blank question": 1}


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_of_an_unknown_name_is_refused_until_it_is_named(form):
    name = write_as(form, {"id": 7, "frage": "q"} | SIDES)
    assert "--set data.prompt_field=frage" in refusal(name)
    assert all_shown(name, prompt_field="frage") == [pair()]


def test_one_field_may_be_named_alone():
    assert all_shown(INPUTS / "pair-prompt-dropped.jsonl", prompt_field="query") == QUERIES
    name = write_records("a.jsonl", {"frage": "q", "question": "x", "answer": "a"})
    assert all_shown(name, prompt_field="frage") == [exchange()]
    assert report_of(name, prompt_field="frage").ignored_fields == {"question": 1}


@pytest.mark.parametrize("named", ["antwort", "response"])
@pytest.mark.parametrize(
    ("asked", "other"), [("question", "answer"), ("instruction", "Output"), ("problem", "solution")]
)
def test_an_answer_that_is_named_alone_goes_before_any_other(asked, other, named):
    name = write_records("a.jsonl", {asked: "q", other: "x", named: "a"})
    assert all_shown(name, answer_field=named) == [exchange()]
    assert report_of(name, answer_field=named).ignored_fields == {other: 1}


@pytest.mark.parametrize("dialect", ["anthropic", "bedrock", "gemini"])
def test_calls_and_results_that_are_parts(dialect):
    text, used, result = {
        "anthropic": (
            {"type": "text"},
            {"type": "tool_use", "name": "f", "input": {"x": 1}},
            {"type": "tool_result", "content": [{"type": "text", "text": "r"}]},
        ),
        "bedrock": (
            {},
            {"toolUse": {"name": "f", "input": {"x": 1}}},
            {"toolResult": {"content": [{"text": "r"}]}},
        ),
        "gemini": (
            {},
            {"functionCall": {"name": "f", "args": {"x": 1}}},
            {"functionResponse": {"response": "r"}},
        ),
    }[dialect]
    turns = user([text | {"text": "q"}]), assistant([used]), user([result]), assistant([text | {"text": "a"}])
    name = write_records("a.jsonl", chat(*turns, tools=[{"name": "f", "input_schema": {"type": "object"}}]))
    assert all_shown(name) == [f"{TOOLED}Tool:\nr\n\nAssistant:\n[a$]"]


def test_the_number_of_a_choice_is_not_taken_for_a_choice_that_is_a_number():
    records = [{"question": "q", "choices": ["3", "0", "1"], "answer": number} for number in (1, 2)]
    assert [each.messages[-1]["content"] for each in read(write_records("a.jsonl", *records))] == ["0", "1"]
    message = refusal(write_records("a.jsonl", {"question": "q", "choices": ["x", "y"], "answer": 2}))
    assert message.startswith("a.jsonl, line 1: the answer 2 is none of the 2 choices, which count from 0")


def test_an_answer_that_the_prompt_does_not_name_is_left_out():
    kept = [("y", "y"), ("Neither of them.", "Neither of them."), (1.0, "y")]
    answers = ["#N/A", "AB", float("nan"), *dict(kept)]
    records = [{"question": "q", "choices": ["x", "y"], "answer": answer} for answer in answers]
    name = write_records("a.jsonl", *records, {"question": "q", "choices": ["A. x", "B. y"], "answer": "AB"})
    assert [each.messages[-1]["content"] for each in read(name)] == [*dict(kept).values(), "AB"]
    assert report_of(name).left_out == {"whose answer is none of the choices": 2, "with a blank answer": 1}


def fine_tuning_corpus(name, **options):
    corpus = read_corpus(DataConfig(path=str(name), **options))
    corpus.check_is_not_labelled()
    return {shown(each) if isinstance(each, Example) else each for each in corpus.training.documents()}


@pytest.mark.parametrize(
    "header", [None, "Text,Sentiment", "text,label_text,id", "text,stars", "text,summary,author,topic"]
)
def test_a_labelled_table_is_refused_for_a_fine_tune_with_flags_that_settle_it(header):
    rows = ["Late again, sadly", "negative"], ["Lovely crew", "positive"], ["Cold tea", "negative"]
    name = INPUTS / "label-column.csv"
    if header:
        lines = (f'"{text}",{label}' + ",x" * (header.count(",") - 1) for text, label in rows)
        name = write("a.csv", "\n".join([header, *lines]))
    with pytest.raises(InputError) as caught:
        fine_tuning_corpus(name)
    *as_labels, as_text = re.findall(r"--set data\.(\w+)=(\w+)", str(caught.value))
    assert fine_tuning_corpus(name, **dict(as_labels)) < {exchange(*row) for row in rows}
    texts = fine_tuning_corpus(name, **dict([as_text]))
    assert len(texts) == 3 and all(any(row[0].startswith(text) for row in rows) for text in texts)


def test_a_text_beside_a_question_that_it_does_not_hold_may_be_its_answer():
    records = [{"prompt": f"q{n}", "text": f"Story number {n} is here."} for n in range(30)]
    with pytest.raises(InputError, match=r"prompt_field=prompt --set data\.answer_field=text"):
        fine_tuning_corpus(write_records("a.jsonl", *records))
    assert fine_tuning_corpus(write_records("a.jsonl", *(r | {"prompt": "Story"} for r in records)))


def test_a_question_about_a_picture_is_left_out():
    record = chat(user("<image>q"), assistant("a"))
    assert len(read(write_records("a.jsonl", record | {"images": ["a.png"]}, record))) == 1
    assert report_of("a.jsonl").left_out == {"about a picture or a sound": 1}


def test_a_text_beside_its_metadata_is_not_labelled():
    records = ({"id": n, "url": "u", "title": "t", "text": f"Story number {n} is here."} for n in range(30))
    assert fine_tuning_corpus(write_records("a.jsonl", *records))


@pytest.mark.parametrize("name", ["a.txt", "a.tab", "a", "a.csv", "a.tsv"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_a_sheet_with_tabs_is_a_table_under_any_name(name, encoding):
    content = 'Question\tAnswer\r\nq\t"one\ntwo"\r\nx\t"y ""z"""\r\n'.encode(encoding)
    assert all_shown(write(name, content)) == [exchange("q", "one\ntwo"), exchange("x", 'y "z"')]


@pytest.mark.parametrize(
    "content",
    [
        "Our report\t\n\t\nquestion\tanswer\nq\ta\nx\ty\n",
        "# Exported today\nquestion\tanswer\nq\ta\nx\ty\n",
        "question\tanswer\nq\ta\n\n   \nx\ty\n",
        "question\tanswer\t\nq\ta\t\nx\ty\t\n",
        "question;answer\n\nq;a\nx;y\n",
    ],
)
def test_titles_and_empty_rows_do_not_make_prose_of_a_sheet(content):
    assert all_shown(write("a.txt", content)) == [exchange(), exchange("x", "y")]


@pytest.mark.parametrize("opening", ["```json", "// Exported today"])
def test_records_under_a_fence_or_a_comment_are_not_taken_for_prose(opening):
    name = write("a.txt", f"{opening}\n{json.dumps(chat(user('q'), assistant('a')))}\n")
    assert refusal(name).startswith("a.txt, line 1: not valid JSON")
    assert read(write("a.txt", f"{opening}\nA story.")) == [f"{opening}\nA story."]


@pytest.mark.parametrize("text", ["Question, answer\nThat is how it goes.\n", "Text, sound\nand more, too\n"])
def test_prose_is_not_taken_for_a_table(text):
    assert read(write("a.txt", text)) == [text]


@pytest.mark.parametrize("name", ["a.xlsx", "a.ods", "set/a.xlsx"])
def test_a_workbook_is_refused_with_the_way_to_read_it(name):
    with zipfile.ZipFile(write(name, ""), "w") as workbook:
        workbook.writestr("[Content_Types].xml", "<Types/>")
    assert "save it as CSV" in refusal(name.partition("/")[0])


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.txt"])
def test_stray_quotes_join_no_rows(name):
    rows = [("q", '"one'), ("x", "two"), ("y", 'three"'), ("z", "four"), ("w", "five")]
    write(name, "".join(f"{left}\t{right}\n" for left, right in [("question", "answer"), *rows]) + "  \n")
    assert all_shown(name) == [exchange(*row) for row in rows]


def test_a_row_that_equals_the_header_is_a_text_in_one_column_and_is_counted_in_several():
    assert read(write("a.csv", "text\nhello\ntext\nworld\n")) == ["hello", "text", "world"]
    assert all_shown(write("a.csv", "question,answer\nq,a\n" * 2)) == [exchange()] * 2
    assert report_of("a.csv").left_out == {"that repeat the header": 1}


@pytest.mark.parametrize(
    ("record", "count"),
    [
        ({"question": "q", "answer": "a"}, 500),
        ({"input": "q", "output": "a"}, 3),
        ({"id": 1, "dialog": [user("q"), assistant("a")]}, 3),
    ],
)
def test_a_folder_or_an_archive_with_a_file_for_each_example(record, count):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for number in range(count):
            archive.write(write(f"set/{number}.json", json.dumps(record, indent=number % 2 or None)))
    assert all_shown("set") == all_shown("set.zip") == [exchange()] * count


@pytest.mark.parametrize(
    ("encoding", "text"), [("iso-2022-jp", "日本語"), ("iso2022_kr", "한국어"), ("hz", "中文")]
)
def test_an_encoding_whose_files_are_also_valid_utf8_is_obeyed(encoding, text):
    write("set/a.txt", text.encode(encoding))
    write("set/b.csv", f"text\n{text}".encode(encoding))
    write("set/c.txt", text)
    assert read("set", encoding=encoding) == [text] * 3


def test_the_reader_for_runs_of_the_last_release_normalises_nothing():
    def old(name, **options):
        readers = [DocumentReader([str(name)], DataConfig(**options))] * 2
        reader = next(each for each, _ in earlier_readers(*readers) if isinstance(each, Format2Reader))
        documents = reader.read(by_line=False)
        return [shown(each) if isinstance(each, Example) else "".join(each) for each in documents]

    assert old(INPUTS / "pair-prompt-dropped.jsonl")[1] == "[Noon.$] NOT [Whenever.$]"
    assert old(INPUTS / "choices-unlabelled.jsonl")[0].endswith("[1$]")
    assert [len(old(INPUTS / name)) for name in ("stray-quotes.tsv", "sheet-as-txt.txt")] == [2, 1]
    assert old(write("a.csv", "text\nhello\ntext\nworld\n")) == ["hello", "world"]
    assert old(write("a.txt", "日".encode("iso-2022-jp")), encoding="iso-2022-jp") == ["\x1b$BF|\x1b(B"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("more", [{"a": 3, "b": 4}, {"options": {"temperature": 0.7, "seed": 1}}], ids=str)
def test_the_numbers_of_a_sum_and_the_settings_of_a_request_are_not_choices(more, form):
    name = write_as(form, {"question": "3 + 4?", "answer": "7"} | more)
    assert all_shown(name) == [exchange("3 + 4?", "7")]
    assert report_of(name).ignored_fields.keys() == more.keys()


@pytest.mark.parametrize("answer", ["Cork floats, so the answer is B.", "A,B", "A and B", "B) cork"])
@pytest.mark.parametrize(
    "choices",
    [{"choices": ["iron", "cork"]}, {"options": {"A": "iron", "B": "cork"}}, {"A": "iron", "B": "cork"}],
)
def test_the_letters_that_an_answer_speaks_of_are_in_its_prompt(choices, answer):
    name = write_records("a.jsonl", {"question": "q", "answer": answer} | choices)
    assert all_shown(name) == [exchange("q\n\nA. iron\nB. cork", answer)]


@pytest.mark.parametrize("answer", ["Yes", "A boat is needed."])
def test_an_answer_in_other_words_than_its_choice_is_kept(answer):
    name = write_records("a.jsonl", {"question": "q", "choices": ["Yes, by boat", "No"], "answer": answer})
    assert all_shown(name) == [exchange("q\n\nYes, by boat\nNo", answer)]


def test_a_completion_that_is_the_letter_of_a_choice_keeps_its_space():
    name = write_records("a.jsonl", {"prompt": "q:", "choices": ["x", "y"], "completion": " B"})
    assert all_shown(name) == ["x\ny\n\nq:[ y$]"]


THOUGHT = "<think>Let me see.</think>a"


@pytest.mark.parametrize(
    "record",
    [
        {"question": "q", "reasoning": "Let me see.", "response": THOUGHT},
        chat(user("q"), assistant(THOUGHT, reasoning_content="Let me see.")),
    ],
)
def test_reasoning_that_the_answer_holds_already_is_learned_once(record):
    assert all_shown(write_records("a.jsonl", record)) == [exchange("q", THOUGHT)]


@pytest.mark.parametrize("setting", ["no", "high", "multi-hop", "True"])
def test_one_word_is_a_setting_and_not_reasoning(setting):
    name = write_records("a.jsonl", {"question": "q", "reasoning": setting, "answer": "a"})
    assert all_shown(name) == [exchange()]
    assert report_of(name).ignored_fields == {"reasoning": 1}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "q", "text": "c", "output": "a"}, WITH_CONTEXT),
        ({"prompt": "q", "text": "c", "completion": " a"}, "c\n\nq[ a$]"),
        *(
            ({"instruction": "q", "text": text, "output": "a"}, exchange())
            for text in ("# q # a.", "# q", "a")
        ),
    ],
)
def test_an_instruction_keeps_the_text_that_it_is_about(record, expected):
    assert all_shown(write_records("a.jsonl", record)) == [expected]


def test_among_pairs_zero_and_one_are_answers():
    records = [{"question": "q", "answer": a, "chosen": a, "rejected": b} for a, b in ("25", "10")]
    assert all_shown(write_records("a.jsonl", *records)) == [pair("q", "2", "5"), pair("q", "1", "0")]


def test_a_pair_whose_sides_begin_with_a_system_turn_keeps_its_question():
    sides = {name: [{"role": "system", "content": "s"}, assistant(text)] for name, text in SIDES.items()}
    (example,) = read(write_records("a.jsonl", {"prompt": "q"} | sides))
    assert [turn["content"] for turn in example.messages + example.rejected] == ["s", "q", "a", "b"]


@pytest.mark.parametrize("name", ["System", "systemPrompt", "system_message"])
def test_named_fields_keep_their_system_prompt_in_any_spelling(name):
    file = write_records("a.jsonl", {name: "s", "Q": "q", "A": "a"})
    (example,) = read(file, prompt_field="Q", answer_field="A")
    assert [turn["content"] for turn in example.messages] == ["s", "q", "a"]


def test_prose_that_begins_as_a_record_is_refused_with_the_key_that_reads_it():
    name = write("a.txt", content := '{"text": "a"}\nThat is how a record looks.\n')
    assert "data.format=text" in refusal(name)
    assert read(name, format="text") == [content]


ASKED = [user("q"), assistant("a")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat(*ASKED, context="c"), exchange("q\n\nc")),
        (chat(*ASKED, *ASKED, documents="c"), exchange("q\n\nc") + exchange()),
        ({"prompt": ASKED[:1], "completion": ASKED[1:], "Context": "c"}, exchange("q\n\nc")),
        (chat(user("q"), passage="c") | SIDES, pair("q\n\nc")),
        ({"chosen": ASKED, "rejected": [user("q"), assistant("b")], "context": "c"}, pair("q\n\nc")),
    ],
    ids=range(5),
)
def test_a_context_beside_a_conversation_follows_its_first_question(record, expected, form):
    assert all_shown(write_as(form, record)) == [expected]
    assert not report_of(f"a.{form}").ignored_fields


def test_documents_are_joined_one_a_line_or_as_json_and_never_twice():
    records = [
        chat(*ASKED, documents=["c", "d"]),
        chat(*ASKED, documents=[{"title": "t", "text": "c"}]),
        chat({"role": "system", "content": "Read: the mill"}, *ASKED, context="the mill"),
    ]
    questions = [example.prompt[-1]["content"] for example in read(write_records("a.jsonl", *records))]
    assert questions == ["q\n\nc\nd", 'q\n\n[{"title": "t", "text": "c"}]', "q"]
    name = write_records("a.jsonl", {"Q": ASKED[:1], "A": "a", "context": "c"})
    assert all_shown(name, prompt_field="Q", answer_field="A") == [exchange("q\n\nc")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("answer", "text"), [("a", "a"), (7, "7"), ({"n": 7}, '{"n": 7}')])
def test_reasoning_is_learned_where_both_fields_are_named(answer, text, form):
    name = write_as(form, {"Q": "q", "Reasoning": "Let me see.", "A": answer})
    (example,) = read(name, prompt_field="Q", answer_field="A")
    text = repr(answer) if form == "pandas.csv" and isinstance(answer, dict) else text
    assert example.messages == (user("q"), assistant(text, reasoning_content="Let me see."))
    assert not report_of(name, prompt_field="Q", answer_field="A").ignored_fields


def test_reasoning_that_is_named_as_the_answer_is_only_that():
    name = write("a.csv", "q,reasoning\nq,Let me see.\n")
    assert all_shown(name, prompt_field="q", answer_field="Reasoning") == [exchange("q", "Let me see.")]
