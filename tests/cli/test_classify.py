import csv
import json
from pathlib import Path

import numpy as np
import pytest

import gptcli
from tests.evaluation.test_classifier import TEXTS, by_the_module
from tests.rigged import loaded, saved
from tests.support import tiny_classifier

LABELS = ("card", "cash", 7)


def write_csv(name, rows):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def read_csv(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def shares(lines):
    return [list(line["probabilities"].values()) for line in lines]


def test_every_way_in_gives_the_modules_probabilities(cli, placement):
    checkpoint = tiny_classifier(template="Topic: {body}")
    expected = by_the_module(checkpoint, [f"Topic: {text}" for text in TEXTS])
    flags = ["-m", saved(checkpoint), "--json", *(f"--{key}={value}" for key, value in placement.items())]
    write_csv("rows.csv", [("id", "body"), *enumerate(TEXTS)])
    write_csv("other.csv", [("id", "mail"), *enumerate(TEXTS)])
    model = gptcli.load("model", **placement)
    for lines in (
        cli("classify", *TEXTS, *flags).json_lines,
        cli("classify", *flags, stdin="\n".join(TEXTS).encode()).json_lines,
        cli("classify", "--rows", "rows.csv", *flags).json_lines,
        cli("classify", "--rows", "other.csv", "--template", "Topic: {mail}", *flags).json_lines,
        cli("classify", "--rows", "other.csv", "--set", "data.text_field=mail", *flags).json_lines,
        list(map(vars, model.classify(TEXTS))),
        list(map(vars, model.classify({"body": text} for text in TEXTS))),
    ):
        np.testing.assert_allclose(shares(lines), expected, atol=1e-4)
        assert [(line["index"], line["label"]) for line in lines] == [
            (index, LABELS[best]) for index, best in enumerate(expected.argmax(1))
        ]
        assert all(line["confidence"] == line["probabilities"][str(line["label"])] for line in lines)
    assert len(set(expected.argmax(1))) > 1 and model.classify([]) == []


def test_int8_keeps_the_head_also_in_an_export(cli):
    name = saved(tiny_classifier())
    assert (
        "gptcli classify"
        in cli("export", "-m", name, "--format=gptcli", "--quantize=int8", "--out=small").out
    )
    plain, rounded, stored = (
        shares(cli("classify", *TEXTS, "--json", *flags).json_lines)
        for flags in (["-m", name], ["-m", name, "--quantize=int8"], ["-m", "small"])
    )
    assert rounded == stored != plain
    np.testing.assert_allclose(rounded, plain, atol=0.1)


def test_a_table_keeps_its_columns_and_its_bad_rows(cli):
    name = saved(tiny_classifier())
    write_csv("rows.csv", [("id", "text"), ("007", TEXTS[5]), ("008", ""), ("009", TEXTS[9])])
    printed = cli("classify", "--rows", "rows.csv", "-m", name)
    assert printed.out.split("\n")[1] == "" and "1 of 3 rows failed" in printed.err
    assert cli("classify", "--rows", "rows.csv", "-m", name, "--out", "done.csv").status == 0
    first, bad, last = read_csv("done.csv")
    assert list(first) == ["id", "text", "predicted", "confidence", "error"] and first["id"] == "007"
    assert (bad["predicted"], bad["error"]) == ("", "the field 'text' is blank.")
    assert printed.out.split("\n")[2] == f"{last['predicted']}\t{float(last['confidence']):.4f}"
    other = cli("classify", "--rows", "rows.csv", "-m", name, "--out", "done.csv", "--template", "A {text}")
    assert other.status == 2 and "--template was" in other.err


@pytest.mark.parametrize(
    "command",
    [
        "generate Hello",
        "generate Hello --chat",
        "eval rows.csv --task answer",
        "eval rows.csv --task text",
        "inspect tokens Hello",
        "inspect sampling Hello",
        "export --format gguf --out x.gguf",
        "export --format ollama --out x",
        "export --format peft --out x",
    ],
)
def test_what_needs_a_language_model_names_classify(cli, command):
    write_csv("rows.csv", [("text", "label"), ("Hello", "card")])
    done = cli(*command.split(), "-m", saved(tiny_classifier()))
    assert done.status == 2 and "gptcli classify" in done.err


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("Hello -m language", "--choice yes --choice no"),
        ("Hello -m language --choice a", "two or more"),
        ("Hello -m language --choice a --choice b --choice a", "which differ"),
        ("Hello -m language --choice a --choice b --chat", "no chat template"),
        ("Hello -m language --choice a --choice b --system Hi", "is for a chat"),
        ("Hello -m model --choice a --choice b", "Leave out --choice"),
        ("Hello -m model --out x.csv", "--rows"),
        ("Hello -m model --rows rows.csv", "not both"),
        ("-m model --rows rows.csv", "--template"),
        ("rows.csv -m model", "--rows rows.csv"),
        ("-m pair --rows rows.csv --set data.text_field=body", "several columns"),
        ("-m pair --rows lines.txt", "cannot fill several columns (id, body)"),
        ("-m model --rows blank.csv", "Every row failed"),
    ],
)
def test_bad_usage_says_what_to_do(cli, arguments, advice):
    saved(tiny_classifier()), saved(name="language")
    saved(tiny_classifier(template="{id} {body}"), name="pair")
    write_csv("rows.csv", [("id", "body"), (1, "Hello")])
    write_csv("blank.csv", [("id", "text"), (1, "")])
    Path("lines.txt").write_text("Hello\nGoodbye\n")
    done = cli("classify", *arguments.split())
    assert done.status == 2 and advice in done.err


def test_many_long_texts_get_one_warning(caplog):
    loaded(tiny_classifier()).classify(["so on " * 100] * 3)
    assert caplog.text.count("of a long text") == 1


def test_the_python_api_refuses_what_is_no_text_and_generation():
    model = loaded(tiny_classifier())
    for texts in (["a", " "], ["a", None]):
        with pytest.raises(gptcli.InputError, match=r"texts\[1\]"):
            model.classify(texts)
    for call in (model.generate, model.stream):
        with pytest.raises(gptcli.InputError, match="gptcli classify"):
            call("Hello")


def test_eval_scores_what_classify_says_and_reports_odd_labels(cli):
    checkpoint = tiny_classifier()
    name, truth = saved(checkpoint), [LABELS[best] for best in by_the_module(checkpoint, TEXTS).argmax(1)]
    truth[:4] = "new", "", " ", next(label for label in LABELS if label != truth[3])
    write_csv("test.csv", [("text", "label"), *zip(TEXTS, truth, strict=True)])
    done = cli("eval", "test.csv", "-m", name, "--json", "--min-accuracy", 0.9, "--mistakes", "wrong.jsonl")
    score = done.json
    assert (done.status, score["examples"], score["accuracy"]) == (3, 18, 16 / 18)
    assert (score["unseen_labels"], score["blank_labels"]) == (["new"], 2)
    assert "'new'" in done.err and "2 with a blank label" in done.err
    assert [json.loads(line)["index"] for line in Path("wrong.jsonl").read_text().splitlines()] == [0, 3]
    assert "macro-F1" in cli("eval", "test.csv", "-m", name, "--min-accuracy", 0.8).out
    assert cli("eval", "test.csv", "-m", name, "--max-bpb", 9).status == 2

    records = [{"body": text, "kind": label} for text, label in zip(TEXTS, truth, strict=True)]
    reading, model = {"label_field": "kind", "template": "{body}"}, gptcli.load(name)
    compared = model.evaluate(records, reading=reading, baseline=saved(tiny_classifier(seed=1), "other"))
    assert compared.classes == score["classes"] and compared.difference > 0
    with pytest.raises(gptcli.InputError, match="--label COLUMN"):
        model.evaluate(records)
    with pytest.raises(gptcli.InputError, match="is a language model"):
        model.evaluate("test.csv", baseline=saved(name="language"))


@pytest.mark.parametrize("classes", [3, 30])
def test_a_runs_held_out_rows_are_scored_and_drawn_with_escaped_labels(cli, classes):
    labels = ["<b>\x1b[31m", *(f"class {number}" for number in range(1, classes))]
    rows = [(f"{text} {number}", label) for number, label in enumerate(labels) for text in TEXTS[8:14]]
    write_csv("rows.csv", [("body", "kind"), *rows])
    flags = ["--label", "kind", "--template", "Sort: {body}", "--steps", 3, "--json"]
    summary = cli("train", "rows.csv", "--from", saved(), "--out", "run", *flags).json["figures"]
    score = cli("eval", "-m", "run", "--json").json
    assert score["calibration_error"] == pytest.approx(summary["val_calibration_error"], abs=1e-4)
    counts = np.array(cli("inspect", "run", "run", "--json").json["confusion"]["counts"])
    assert (counts.sum(), counts.trace() / counts.sum()) == (score["examples"], summary["val_accuracy"])
    printed = cli("inspect", "run", "run", "--out", "run.html").out
    assert "<b>\\x1b[31m" in printed and "Reliability" in printed and "\x1b" not in printed
    page = Path("run.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;\\x1b[31m" in page and "Reliability" in page and "\x1b" not in page


def test_text_field_stands_for_a_column_that_may_be_blank(cli):
    name = saved(tiny_classifier(template="{{body}} {?body}"))
    write_csv("rows.csv", [("body", "mail"), TEXTS[5:7]])
    found = cli("classify", "--rows", "rows.csv", "-m", name, "--set", "data.text_field=mail", "--json")
    assert found.json == cli("classify", TEXTS[6], "-m", name, "--json").json


def test_eval_takes_another_spelling_of_a_label_for_it(cli):
    write_csv("test.csv", [("text", "label"), *zip(TEXTS, ["7.0", "Card ", "Cash", "07"], strict=False)])
    name = saved(tiny_classifier(labels=("card", "cash", "CASH", 7)))
    assert cli("eval", "test.csv", "-m", name, "--json").json["unseen_labels"] == ["Cash", "07"]


def test_inspect_model_lists_the_head(cli):
    parts = cli("inspect", "model", "-m", saved(tiny_classifier(tied_head=True)), "--json").json["parts"]
    assert {part["name"]: part["parameters"] for part in parts if "head" in part["name"]} == {
        "classifier head": 3 * 32
    }


def test_labels_stay_in_step_with_lines_past_a_blank_one(cli):
    lines = cli("classify", "-m", saved(tiny_classifier()), "--json", stdin=b"one\n\nthree\n").json_lines
    assert [(line["index"], "error" in line) for line in lines] == [(0, False), (1, True), (2, False)]


@pytest.mark.parametrize(
    "piped", ["id,body\n1,My card\n", 'Ticket ID;"Body"\r\n1;Hi, you\r\n', ",body\n0,a\n"]
)
def test_a_piped_table_without_the_column_is_not_labelled_line_by_line(cli, piped):
    model = saved(tiny_classifier())
    refused = cli("classify", "-m", model, stdin=piped.encode()).err
    assert "has no column 'text'" in refused and "--template" in refused and "data.format=text" in refused
    as_lines = cli("classify", "-m", model, "--json", "--set", "data.format=text", stdin=piped.encode())
    assert len(as_lines.json_lines) == 2


@pytest.mark.parametrize("piped", ["Hello, my card\nYes, please\n", "1,5\n2,5\n", "red,green\nblue\n"])
def test_lines_with_commas_are_still_lines(cli, piped):
    assert (
        len(cli("classify", "-m", saved(tiny_classifier()), "--json", stdin=piped.encode()).json_lines) == 2
    )


@pytest.mark.parametrize(
    ("name", "given", "encoding", "out", "start"),
    [
        ("a.csv", 'id;text\r\n1,5;"a;b"\r\n', "utf-8", "b.csv", 'id;text;predicted;confidence\r\n1,5;"a;b";'),
        ("a.csv", "sep=|\nid|text\n1|a,b\n", "utf-8", "b.csv", "sep=|\nid|text|predicted|confidence\n1|a,b|"),
        ("a.csv", "id\ttext\n1\ta\n", "utf-8", "b.csv", "id\ttext\tpredicted\tconfidence\n1\ta\t"),
        ("a.csv", "text\ncafé, no\n", "cp1252", "b.csv", '\ufefftext,predicted,confidence\n"café, no",'),
        ("a.csv", "sep=;\nid;text\n1;a\n", "utf-8", "b.tsv", "id\ttext\tpredicted\tconfidence\n1\ta\t"),
        ("a.tsv", "id\ttext\n1\ta\n", "utf-8", "b.csv", "id,text,predicted,confidence\n1,a,"),
    ],
)
def test_a_csv_is_written_back_in_its_own_dialect(cli, name, given, encoding, out, start):
    Path(name).write_bytes(given.encode(encoding))
    model = saved(tiny_classifier())
    cli("classify", "-m", model, "--rows", name, "--out", out, "--set", f"data.encoding={encoding}")
    assert Path(out).read_bytes().decode().startswith(start)


def test_the_header_of_one_piped_column_is_no_text(cli):
    model = saved(tiny_classifier())
    assert (
        cli("classify", "-m", model, stdin=b'text\n"a, b"\n').out == cli("classify", "-m", model, "a, b").out
    )
    assert cli("classify", "-m", model, stdin=b"text\n").out == cli("classify", "-m", model, "text").out != ""
