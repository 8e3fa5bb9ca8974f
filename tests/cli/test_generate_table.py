"""`generate --template` and `--out`: a table in, the same table with completions out."""

import csv
import json
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from gptcli.data.table_files import without_formula
from gptcli.generation import streaming
from gptcli.generation.scheduler import Scheduler
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.rigged import reciting, saved
from tests.support import tiny_checkpoint

END = 256


def write(name, text):
    Path(name).write_bytes(text.encode())
    return name


def read(name):
    return Path(name).read_bytes().decode()


def json_rows(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


@pytest.fixture
def complete(cli):
    """After ">" this model says "word", and after "!" a formula."""
    saved(reciting([*b">word", END, *b"!=A1", END]))

    def command(source, out, *more, template="{text}>"):
        flags = ["--template", template] if template else []
        return cli("generate", "-m", "model", "--prompts", source, "--out", out, *flags, *more)

    return command


@pytest.fixture
def sample(cli):
    """A model of random text, and rows of very different lengths."""
    checkpoint = tiny_checkpoint(context=128)
    checkpoint.chat_template = DEFAULT_TEMPLATE
    saved(checkpoint)
    write("in.csv", "text\n" + "".join(f"{n} {'x' * (60 if n == 9 else n % 5)}\n" for n in range(30)))
    return lambda *more: cli(
        "generate", "-m", "model", "--prompts", "in.csv", "--template", "Q {text}", *more
    )


def test_every_cell_of_a_csv_stays_as_it_was(complete):
    header = 'id,"Name, first", Text ,,id,"two\r\nlines",completion'
    rows = ['007, a ,x,,1.10,"b\r\nc\rd",=1+1', '-0,"q""q",y,é,,,']
    finished = complete(write("in.csv", "\ufeff" + "\r\n".join([header, *rows])), "out.csv")
    assert (finished.status, finished.out) == (0, "out.csv has 2 rows.\n") and "completion_2" in finished.err
    lines = [f"\ufeff{header},completion_2,finish_reason", *(f"{row},word,eos" for row in rows), ""]
    assert read("out.csv") == "\r\n".join(lines)
    complete("in.csv", "out.jsonl")
    assert json_rows("out.jsonl")[0] == {
        **{"id": "007", "Name, first": " a ", " Text ": "x", "": "", "id_2": "1.10"},
        **{"two\r\nlines": "b\r\nc\rd", "completion": "=1+1", "completion_2": "word", "finish_reason": "eos"},
    }


def test_json_rows_keep_their_own_keys_and_spellings(complete):
    rows = [
        '{"text": "é", "n": 1.10, "deep": {"a": [1e400, null, {}]}}',
        '{"late": 123456789012345678901234567890, "text": "b", "n": null, "half": "\\ud83d"}',
    ]
    complete(write("in.jsonl", "\n".join(rows)), "out.jsonl")
    assert read("out.jsonl") == "".join(
        row[:-1] + ', "completion": "word", "finish_reason": "eos"}\n' for row in rows
    )
    complete("in.jsonl", "out.tsv")
    assert list(csv.reader(read("out.tsv").splitlines(), delimiter="\t")) == [
        ["text", "n", "deep", "late", "half", "completion", "finish_reason"],
        ["é", "1.10", '{"a": [1e400, null, {}]}', "", "", "word", "eos"],
        ["b", "", "", "123456789012345678901234567890", "\\ud83d", "word", "eos"],
    ]


def test_parquet_keeps_its_types(complete):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "text": pa.array(["a", "b"]).dictionary_encode(),
        "small": pa.array([1, None], "int8"),
        "when": pa.array([1, 2], pa.timestamp("ns")),
        "day": [date(2020, 1, 2), None],
        "price": [Decimal("1.10"), None],
        "deep": [{"a": [1], "b": None}, None],
        "raw": [b"\xff", b"a"],
    }
    pq.write_table(pa.concat_tables([pa.table(columns)] * 1100), "in.parquet", row_group_size=999)
    assert complete("in.parquet", "out.parquet", "--max-tokens", 1).status == 0
    before, after = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert after.select(list(columns)).equals(before) and set(after["completion"].to_pylist()) == {"w"}
    pq.write_table(pa.table(columns), "two.parquet")
    complete("two.parquet", "out.jsonl")
    assert list(json_rows("out.jsonl")[0].values())[:7] == [
        *("a", 1, "1970-01-01 00:00:00.000000001", "2020-01-02", "1.10", {"a": [1], "b": None}, "/w=="),
    ]


def test_json_columns_get_a_parquet_type_that_holds_every_value(complete):
    pq = pytest.importorskip("pyarrow.parquet")
    rows = [
        {"text": "a", "whole": 2**62, "real": 1, "both": 2**62 + 1, "yes": True, "mixed": "007"},
        {"text": "b", "whole": None, "real": 0.5, "both": 0.5, "mixed": [1]},
    ]
    complete(write("in.jsonl", "\n".join(map(json.dumps, rows))), "out.parquet")
    assert pq.read_table("out.parquet").drop(["text", "completion", "finish_reason"]).to_pydict() == {
        **{"whole": [2**62, None], "real": [1.0, 0.5], "both": [str(2**62 + 1), "0.5"]},
        **{"yes": [True, None], "mixed": ["007", "[1]"]},
    }


def test_lines_and_known_shapes_need_no_template(complete):
    complete(write("in.txt", "a>\n\nb w\n"), "a.csv", template=None)
    assert read("a.csv") == "prompt,completion,finish_reason\na>,word,eos\nb w,ord,eos\n"
    complete("in.txt", "b.csv", template="{line}>")
    assert read("b.csv").startswith("line,completion,finish_reason\na>,word,eos\n")
    complete(
        write("in.jsonl", '{"id": 1, "prompt": ">"}\n{"id": 2}\n{"prompt": " "}\n7'), "c.jsonl", template=None
    )
    assert [row["finish_reason"] for row in json_rows("c.jsonl")] == ["eos", "error", "error", "error"]
    assert json_rows("c.jsonl")[3]["value"] == 7


def test_a_bad_row_keeps_its_place_says_why_and_is_counted(complete):
    write("in.csv", f"id,text\n1,\n2,a\n\n  \n,\n4,{'x' * 500}\n5,b,c\nid,text\n7\n8,d\n")
    finished = complete("in.csv", "out.jsonl", "--json", "--num-samples", 2)
    assert (finished.status, finished.json) == (0, {"out": "out.jsonl", "rows": 16, "failed": 12})
    assert (
        "12 of 16 rows failed" in finished.err and "in.csv, line 2: the field 'text' is blank" in finished.err
    )
    rows = json_rows("out.jsonl")
    assert rows[::2] == rows[1::2] and [row["id"] for row in rows[::2]] == [
        "1",
        "2",
        "",
        "4",
        "5",
        "id",
        "7",
        "8",
    ]
    assert [row["completion"] for row in rows[::2]] == [None, "word", *[None] * 5, "word"]
    reasons = ["blank", "None", "blank", "context", "['c']", "header", "blank", "None"]
    assert all(reason in str(row["error"]) for reason, row in zip(reasons, rows[::2], strict=True))


def test_an_empty_line_is_a_blank_cell_of_a_single_column(complete):
    complete(write("in.csv", "text\na\n\nb, c\n\n"), "out.jsonl")
    assert [row["text"] for row in json_rows("out.jsonl")] == ["a", "", "b, c"]


def test_a_constraint_that_is_not_met_is_an_error_of_its_row(complete):
    write("in.csv", "text\n>\nr\n")
    complete("in.csv", "out.jsonl", "--regex", "word|d+", "--max-tokens", 1, template="{text}")
    first, second = json_rows("out.jsonl")
    assert (first["completion"], first["finish_reason"]) == ("w", "length") and "constraint" in first["error"]
    assert (second["completion"], second["error"]) == ("d", None)


def test_only_the_model_s_formulas_are_disarmed_and_only_for_spreadsheets(complete):
    write("in.csv", "text\n=B2!\n")
    for out in ("out.csv", "out.tsv", "out.jsonl"):
        complete("in.csv", out, template="{text}")
    assert (
        read("out.csv")
        == read("out.tsv").replace("\t", ",")
        == "text,completion,finish_reason\n=B2!,'=A1,eos\n"
    )
    assert json_rows("out.jsonl")[0]["completion"] == "=A1"
    for text in ("=1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t-x", "\r=1", "-1\n=1", "\uff1d1"):
        assert without_formula(text) == "'" + text
    for text in ("-1", " -1.5", "+3", "-1e-3", "-1,000.25", "-5%", "-", "a=1", ""):
        assert without_formula(text) == text


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-tokens", 6, "--num-samples", 2],
        ["--chat", "--max-tokens", 6],
        ["--max-tokens", 4, "--beams", 2],
        ["--max-tokens", 6, "--draft", "lookup"],
    ],
)
def test_the_table_has_the_samples_that_are_printed_without_out(sample, monkeypatch, flags):
    monkeypatch.setattr(streaming, "_LOOKAHEAD", 4)  # so that the slots grow and shrink
    printed = sample("--seed", 3, "--json", *flags).json_lines
    assert printed[0]["prompt"] == "Q 0 " and len({each["text"] for each in printed}) > 1
    sample("--seed", 3, "--out", "out.jsonl", "--batch-size", 3, *flags)
    assert [row["completion"] for row in json_rows("out.jsonl")] == [each["text"] for each in printed]


def test_the_slots_stay_full_and_rows_are_read_only_a_little_ahead(complete, monkeypatch):
    monkeypatch.setattr(streaming, "_LOOKAHEAD", 5)
    read_ahead, active = [], []
    step, capacity_for = Scheduler.step, streaming.capacity_for
    monkeypatch.setattr(Scheduler, "step", lambda self: active.append(self.active) or step(self))
    monkeypatch.setattr(
        streaming, "capacity_for", lambda *a: read_ahead.append(len(active)) or capacity_for(*a)
    )
    complete(write("in.csv", "text\n" + ">\nr\no\n" * 20), "out.csv", "--batch-size", 4, template="{text}")
    assert set(active[:-5]) == {4} and read_ahead[-1] > len(active) - 15


def test_without_out_a_bad_row_is_left_out_with_a_warning(cli):
    saved(reciting([*b">word", END]))
    write("in.csv", "a,b\n1,\n,2\n")
    finished = cli("generate", "-m", "model", "--prompts", "in.csv", "--template", "{{{a}}}{?b}>")
    assert finished.out == "{1}>word\n" and "Left out 1 of 2 rows" in finished.err


@pytest.mark.parametrize(
    ("out", "template", "more", "message"),
    [
        ("out.xlsx", "{text}", [], ".csv, .tsv, .jsonl, .parquet"),
        ("in.csv", "{text}", [], "is the input"),
        ("in.csv/out.csv", "{text}", [], "not a folder"),
        ("out.csv", "{body}", [], "no column 'body'. The fields found are: id, text"),
        ("out.csv", '{"a": 1} {text}', [], "write it twice"),
        ("out.csv", "{text", [], "write it twice"),
        ("out.csv", "text", [], "names no column"),
        ("out.csv", None, [], "--template"),
        ("out.csv", "{text}", ["--novel"], "--novel"),
        ("out.csv", "{text}", ["--chat"], "no chat template"),
        ("out.csv", "{text}" + "x" * 500, [], "Every row failed"),
    ],
)
def test_what_is_refused_leaves_nothing(complete, out, template, more, message):
    finished = complete(write("in.csv", "id,text\n1,a\n"), out, *more, template=template)
    assert finished.status == 2 and message in finished.err
    assert {path.name for path in Path().iterdir()} == {"in.csv", "model"}
    assert read("in.csv") == "id,text\n1,a\n"
