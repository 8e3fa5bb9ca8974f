import codecs
import io
import json
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gptcli import InputError
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.corpus import read_corpus
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example
from gptcli.data.prompts import read_prompts, read_questions
from tests.data.files import read, refusal, write
from tests.support import prose

TEXT = "Café 中🙂\n\nsecond line\n"
SAVED_FORMS = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_marks_and_line_ends_leave_no_trace(form, monkeypatch):
    write("a.txt", SAVED_FORMS[form])
    assert read("a.txt") == [TEXT]
    assert read_prompts("a.txt", DataConfig()) == ["Café 中🙂", "second line"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED_FORMS[form])))
    assert read("-") == [TEXT]


@pytest.mark.parametrize("offset", [3, 65_535, 70_000])
def test_another_encoding_is_refused_with_the_offset_until_it_is_named(offset):
    text = "a" * offset + "é “so”"
    write("texts/old.txt", text.encode("cp1252"))
    write("texts/utf8.txt", TEXT)
    for location in ("texts", "texts/old.txt"):
        message = refusal(location)
        assert f"old.txt is not valid UTF-8: see byte offset {offset}." in message
        assert "data.encoding" in message and "1252" not in message
    assert read("texts", encoding="cp1252") == [text, TEXT]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "empty or blank"),
        (b"\xef\xbb\xbf \r\n\t\n", "empty or blank"),
        (b"<|endoftext|>\n", "empty or blank"),
        (b"%PDF-1.7\nall of it ASCII", "binary"),
        (b"PK\x03\x04word/document.xml", "binary"),
        (bytes(range(256)) * 4, "binary"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_a_file_without_text_is_refused(content, expected, encoding):
    message = refusal(write("a.txt", content), encoding=encoding)
    assert message.startswith("a.txt is") and expected in message


def test_a_missing_file_is_named_as_typed():
    assert refusal("./my [old] café.txt") == "There is no file or folder ./my [old] café.txt."
    assert refusal("a" * 5000).startswith("Cannot read aaa")
    assert read(write("my [old] café.txt", TEXT)) == [TEXT]


def test_a_folder_is_read_in_order_and_what_is_skipped_is_counted(caplog):
    for name, content in {
        "b.txt": "b",
        "a/z.md": "az",
        "c.jsonl": '{"text": "c"}',
        ".hidden": "no",
        "empty.txt": "",
        "paper.pdf": "%PDF-1.4",
        "package.json": '{\n "name": "x",\n "items": [\n  {"path": "no"}\n ]\n}',
        "tsconfig.json": '{ // not quite JSON\n "output": "dist" }',
        "old/run.json": '{"format_version": 1}',
        "old/validation.jsonl": '{"text": "no"}',
        "rollup.json": '{"input": "src", "output": "dist"}',
        "locale.json": '{"messages": {"hello": "no"}}',
        "build/x.txt": "no",
        "a/x.log": "no",
    }.items():
        write(f"notes/{name}", content)
    Path("notes/a/loop").symlink_to("..")
    os.mkfifo("notes/pipe")
    with caplog.at_level(logging.INFO, "gptcli"):
        assert read("notes", exclude=["build/", "*.log"]) == ["az", "b", "c"]
    assert "notes/locale.json" in caplog.messages[1]
    assert caplog.messages[:1] == [
        "Read 3 files. Skipped: 1 a gptcli run, 1 binary, 1 empty, 2 excluded, 1 hidden, "
        "2 not a regular file, 4 with no text field."
    ]
    assert refusal("notes/build", exclude=["*"]) == "There is no text in notes/build. Skipped: 1 excluded."


def test_only_a_whole_line_of_end_of_text_is_a_break():
    text = "<|endoftext|>\none <|endoftext|>\n<|endoftext|> two\n<|endoftext|>\r\n\n<|endoftext|>\nthree"
    assert read(write("a.txt", text)) == ["one <|endoftext|>\n<|endoftext|> two\n", "three"]
    assert read_prompts(write("p.txt", "<|endoftext|>\n"), DataConfig()) == ["<|endoftext|>"]


def test_each_line_can_be_a_document_however_long():
    assert read(write("a.txt", f"ann\n\n{'b' * 200_000}\ncy"), by_line=True) == ["ann", "b" * 200_000, "cy"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("ann\nmary jo\n" * 60, True), ("ann\n" * 20, False), (prose(), False), ("So it goes,\n" * 200, False)],
    ids=["names", "few", "prose", "verse"],
)
def test_a_list_is_told_from_other_text(text, expected):
    assert DocumentReader([write("a.txt", text)], DataConfig()).looks_like_a_list() is expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"text": "one\\r\\n", "id": 1}\n\n  \n{"text": " "}\n{"text": "é\u2028two"}'),
        ("a.JSON", '[\n {"text": "one\\n"},\n {"text": "é\\u2028two"}\n]\n'),
        ("a.jsonl", '{"text": "one\\n"}\r\n{"text": "é\u2028two"}\r\n'.encode("utf-16")),
        ("no-suffix", '{"text": "one\\n"}\n{"text": "é\u2028two"}\n'),
    ],
)
def test_each_record_is_a_document(name, content):
    assert read(write(name, content)) == ["one\n", "é\u2028two"]


def test_the_field_and_the_format_can_be_named():
    line = '{"body": "one", "text": "two"}\n'
    assert read(write("a.jsonl", line), text_field="body") == ["one"]
    assert read("a.jsonl", format="text") == read(write("a.log", line)) == [line]
    assert read("a.log", format="jsonl") == ["two"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ('{"id": 1, "text": "a\n', "line 1: not valid JSON"),
        ('[\n {"text": "a"},\n {"text" "b"}\n]', "line 3: not valid JSON"),
        (
            '{"text": "a"}\n{"body": 1, "id": 2}',
            "line 2: there is no field 'text'. The fields found are: body, id",
        ),
        ('{"id": 1}\n{"id": 2, "text": "b"}', "line 1: there is no field 'text'"),
        ('[{"text": "a"}, 5]', "item 2: there is no field 'text'"),
        ('{"text": ["a"]}', "line 1: 'text' should be text"),
        ('{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate pair"),
        ('{"text": ' + "[" * 100_000, "line 1: not valid JSON (Nested too deeply"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "line 1, message 1: the role should be"),
    ],
    ids=range(10),
)
def test_broken_data_is_refused_with_its_line_also_in_a_folder(content, expected):
    write("data/fine.txt", TEXT)
    write("data/a.jsonl", content)
    assert f"data/a.jsonl, {expected}" in refusal("data/a.jsonl")
    assert f"data/a.jsonl, {expected}" in refusal("data")


def test_the_three_forms_of_examples():
    exchange = ({"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"})
    records = [
        {"messages": exchange},
        {"instruction": "Add", "input": "1 2", "output": 3, "text": "ignored"},
        {"prompt": "Add\n\n1 2", "completion": "3"},
    ]
    found = read(write("a.json", json.dumps(records)))
    assert found == [Example(exchange), Example(exchange), Example(exchange, templated=False)]


def test_prompts_as_records():
    assert read_prompts(write("p.jsonl", '{"prompt": "a\\nb"}\n{"prompt": ""}'), DataConfig()) == ["a\nb", ""]
    with pytest.raises(InputError, match=r"line 1: there is no field 'prompt'\. The fields found are: text"):
        read_prompts(write("p.jsonl", '{"text": "a"}'), DataConfig())
    with pytest.raises(InputError, match=r"no prompts in p\.txt"):
        read_prompts(write("p.txt", "\n"), DataConfig())


@pytest.mark.parametrize(
    ("task", "record", "expected"),
    [
        ("last-word", {"text": "word"}, "needs a space"),
        ("choice", {"query": "a", "choices": ["b"], "gold": 0}, "two or more"),
        ("choice", {"query": "a", "choices": ["b", ""], "gold": 0}, "a choice is empty"),
        ("choice", {"query": "a", "choices": ["b", "c"], "gold": 2}, "from 0 to 1, not 2"),
        ("choice", {"query": "a", "choices": ["b", "c"], "gold": -1}, "from 0 to 1, not -1"),
        ("choice", {"query": "a", "choices": ["b", "c"]}, "no field 'gold'"),
    ],
)
def test_a_bad_question_is_refused_with_its_line(task, record, expected):
    with pytest.raises(InputError, match=f"q.jsonl, line 2: .*{expected}"):
        read_questions(
            DocumentReader([write("q.jsonl", "\n" + json.dumps(record))], DataConfig()),
            ScoringConfig(task=task),
        )


_NAMES = "text messages role content instruction input output prompt completion query choices gold user"
_WORDS = st.sampled_from(_NAMES.split())
_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(0, 2)
    | _WORDS
    | st.sampled_from(["", "a b", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=8,
)
_LINES = st.lists(st.dictionaries(_WORDS, _JSON, max_size=5).map(json.dumps), max_size=3).map("\n".join)
_MARKS = st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE, b"[", b"{\n"])


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["a.txt", "a.jsonl", "a"]),
    _LINES | st.builds(bytes.__add__, _MARKS, st.binary(max_size=30)),
    st.sampled_from([None, "cp1252", "utf-16", "shift_jis"]),
)
def test_any_file_is_read_or_refused_by_name(name, content, encoding):
    data = DataConfig(path=[write(name, content)], encoding=encoding)
    for reader in (
        lambda: read_corpus(data).fingerprint,
        lambda: read_prompts(name, data),
        lambda: read_questions(DocumentReader([name], data), ScoringConfig(task="choice")),
        lambda: read_questions(DocumentReader([name], data), ScoringConfig(task="last-word")),
    ):
        try:
            assert reader()
        except InputError as error:
            assert name in str(error).replace(",", " ").rstrip(".").split()
