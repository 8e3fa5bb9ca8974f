"""Reading and splitting a labelled table."""

import json
from collections import Counter
from pathlib import Path

import pytest

from gptcli.config.loading import load_config
from gptcli.data.corpus import read_corpus
from gptcli.errors import InputError


def written(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(rows, **keys):
    path = rows if isinstance(rows, str) else written(rows)
    return read_corpus(load_config({"data": {"path": path, "label_field": "y"} | keys}).data).labelled


def rows_of(sizes, column="text"):
    return [{column: f"row {n} of {y}", "y": y} for y, size in sizes.items() for n in range(size)]


def test_the_split_is_stratified_whatever_the_order(caplog):
    rows = rows_of({"a": 4000, "b": 800, "c": 200, "rare": 1})
    found = read(rows)
    assert Counter(row.label for row in found.validation) == {"a": 200, "b": 40, "c": 10}
    assert found.fingerprint == read(rows[::-1]).fingerprint
    assert "only one row" in caplog.text and "rare" in found.labels


def test_copies_stay_on_one_side(caplog):
    rows = rows_of({"a": 60, "b": 60})
    found = read(rows + [{"text": row["text"].upper(), "y": "a"} for row in rows])
    training, validation = ({row.text.lower() for row in part} for part in (found.training, found.validation))
    assert validation and not training & validation
    assert len(found.training) + len(found.validation) == 240
    assert "more than one label" in caplog.text and "54 more" in caplog.text


def test_labels_stay_as_they_were_written(caplog):
    rows = [{"text": f"{y!r} {n}", "y": y} for y in (10, 2, 2.0, False, "x") for n in range(3)]
    assert repr(read(rows).labels) == "(2, 2.0, 10, False, 'x')" and "spelling" in caplog.text
    assert len(read([*rows, {"text": "typed otherwise", "y": "10"}]).labels) == 5
    Path("rows.csv").write_text("Text,y\n" + "".join(f"row {n},{'007' if n % 2 else 7}\n" for n in range(9)))
    assert read("rows.csv").labels == ("007", "7")


def test_blank_rows_and_unseen_labels_are_counted():
    blanks = [{"text": " ", "y": "a"}, {"text": "no label"}, {"text": "empty", "y": " "}]
    found = read(rows_of({"a": 3, "b": 3}) + blanks, val=written(rows_of({"a": 1, "new": 4}), "val.jsonl"))
    assert sorted(found.report.left_out.values()) == [1, 2, 4]
    assert (len(found.training), len(found.validation)) == (6, 1)


def test_validation_labels_may_be_spelled_otherwise():
    found = read(rows_of({1.0: 3, "é": 3}), val=written(rows_of({1: 1, "e\u0301": 1}), "val.jsonl"))
    assert sorted(row.name for row in found.validation) == ["1.0", "é"]


def test_the_text_is_the_one_column_of_words():
    rows = rows_of({"a": 20, "b": 20}, "body")
    others = [{"ticket": f"T-{n}", "id": "x" * n, "at": "2024-01-01", "priority": "low"} for n in range(40)]
    assert read([row | other for row, other in zip(rows, others, strict=True)]).template == "{body}"

    rows = [row | {"title": row["body"].upper()} for row in rows]
    with pytest.raises(InputError, match=r"--template .\{body\} \{title\}"):
        read(rows)
    assert read(rows, text_field="title").training[0].text.startswith("ROW")
    assert ": row" in read(rows, template="{title}: {body}").training[0].text


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (rows_of({"a": 5}), {}, "at least two classes"),
        (rows_of(dict.fromkeys(range(30), 1)), {}, "30 different values"),
        (rows_of({"a": 3, "b": 3}), {"label_field": "z"}, "no column 'z'. The fields found are: text, y"),
        (rows_of({"a": 3, "b": 3}), {"template": "{text} {y}"}, "is the label"),
        (rows_of({"a": 3, "b": 3}), {"text_field": "body"}, "no column 'body'"),
        ([{"text": "a text", "y": ["a", "b"]}], {}, "line 1.*one label"),
        ([{"text": y, "y": y} for y in "aabb"], {}, "too few different texts"),
        ([{"id": n, "y": n % 2} for n in range(9)], {}, "no column of text"),
    ],
)
def test_refusals(rows, keys, message):
    with pytest.raises(InputError, match=message):
        read(rows, **keys)


def test_a_folder_gives_its_own_validation_split():
    Path("set").mkdir()
    Path("set/README.md").write_text("About these rows.")
    for name, sizes in (("train", {"a": 9, "b": 9}), ("validation", {"a": 4}), ("test", {"b": 2})):
        written(rows_of(sizes), f"set/{name}.jsonl")
    found = read("set")
    assert (len(found.training), len(found.validation), found.validation_is_given) == (18, 4, True)
