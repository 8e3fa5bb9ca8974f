"""Seeded: any file is read or refused, and what a writer wrote is what is read."""

import csv
import json
from pathlib import Path
from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.documents import DocumentReader
from tests.fuzzing.data import CASES, SEEDS, read

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
CHUNK = 1 << 16  # the readers take this many characters at a time
TEXTS = st.lists(st.text('ab ,;\t\n"\\é🙂[]{}', min_size=1).filter(str.strip), min_size=1, max_size=5)


def texts_in(name, by_line=False):
    return list(map("".join, DocumentReader([name], DataConfig()).read(by_line=by_line)))


def outcome(data, folder):
    try:
        read(data, folder)
    except InputError as error:
        return str(error)
    return "read"


def test_every_undamaged_file_is_read(tmp_path_factory):
    """The control. Two of the files hold one record, of which nothing can be held out."""
    seeds = [seed for seed in SEEDS if CASES[seed[0]][2] == "file"]
    outcomes = [outcome(seed, tmp_path_factory.mktemp("input")) for seed in seeds]
    refusals = [each for each in outcomes if each != "read" and "needs pyarrow" not in each]
    assert len(refusals) == 2 and all("too short to hold any of it out" in each for each in refusals)


def test_a_damaged_file_is_read_or_refused(tmp_path_factory):
    """The edits do not come from hypothesis, whose inputs depend on which modules are loaded."""
    random, were_read = Random(0), []
    for seed in random.choices(SEEDS, k=300):
        data = bytearray(seed)
        for _ in range(random.randint(1, 3)):
            start = random.randrange(len(data) + 1)
            alphabet = random.choice([seed, seed, range(256)])  # random bytes are seldom valid UTF-8
            data[start : start + random.randrange(4)] = random.choices(alphabet, k=random.randrange(4))
        result = outcome(bytes(data), tmp_path_factory.mktemp("input"))
        if data != seed:
            were_read.append(result == "read")
    assert were_read.count(True) >= 10 and were_read.count(False) >= 10


@seeded
@given(TEXTS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), st.booleans())
def test_a_table_reads_back_as_written(texts, delimiter, quoting, alone):
    name = "a.tsv" if delimiter == "\t" else "a.csv"
    rows = [[text] if alone else [text, "id"] for text in ["text", *texts]]
    with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert texts_in(name) == texts


@seeded
@given(TEXTS, st.sampled_from([None, 0, 2]), st.integers(0, 200), st.booleans())
def test_an_array_reads_the_same_wherever_a_chunk_ends(texts, indent, before_end, wrapped):
    records = [{"n": -1.5e-9, "text": text, "ok": False} for text in texts]
    content = json.dumps({"version": 123.456e-7, "rows": records} if wrapped else records, indent=indent)
    Path("a.json").write_text(" " * (CHUNK - before_end) + content)
    assert texts_in("a.json") == texts


@seeded
@given(
    st.lists(st.sampled_from(["<|endoftext|>", "\n", "\n", " ", "a", "b" * 30])),
    st.booleans(),
    st.sampled_from([CHUNK, 2 * CHUNK]),
    st.integers(1, 60),
)
def test_breaks_are_found_wherever_a_chunk_ends(parts, by_line, end, before_end):
    text = "x" * (end - before_end) + "\n" + "".join(parts).replace("  ", "")
    expected = [""]
    for line in text.splitlines(keepends=True):
        if line.rstrip() == "<|endoftext|>":
            expected.append("")
        elif by_line:
            expected.append(line.removesuffix("\n"))
        else:
            expected[-1] += line
    Path("a.txt").write_text(text)
    assert texts_in("a.txt", by_line) == [document for document in expected if document.strip()]
