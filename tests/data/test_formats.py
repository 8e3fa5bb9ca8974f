import bz2
import gzip
import io
import json
import logging
import lzma
import sys
from pathlib import Path

import pytest
import zstandard

from gptcli import InputError
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example
from gptcli.data.prompts import read_prompts, read_questions
from gptcli.data.readers import compression
from tests.data.files import read, refusal, write
from tests.support import prose

EXCHANGE = ({"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The miller."})
PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é one<|endoftext|>two"),
        ("a.jsonl", '{"text": "é one"}\n{"text": "two"}\n'),
        ("a.json", '[{"text": "é one"}, {"text": "two"}]'),
        ("a.TSV", "id\ttext\n1\té one\n2\ttwo\n"),
    ],
)
def test_a_packed_file_of_several_frames_reads_as_the_plain_one(packing, name, content, monkeypatch):
    encoded, pack = content.encode(), PACKERS[packing]
    packed = pack(encoded[:11]) + pack(b"") + pack(encoded[11:])
    expected = read(write(name, content))
    assert read(write(f"folder/{name}{packing}", packed)) == read("folder") == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(packed)))
    assert read("-", format="tsv" if name == "a.TSV" else "auto") == expected


def test_a_long_window_and_a_skippable_frame():
    parameters = zstandard.ZstdCompressionParameters(window_log=30)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = packer.compress(b"some text") + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 30
    assert read(write("a.zst", b"\x50\x2a\x4d\x18\x01\0\0\0x" + packed)) == ["some text"]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_cut_or_damaged_archive_is_refused_also_in_a_folder(packing, name):
    packed = PACKERS[packing](json.dumps({"text": prose(3000)}).encode())
    write("data/fine.txt", "fine")
    write(f"data/{name}{packing}", packed[:-3])
    assert f"{name}{packing} is cut short" in refusal("data")
    write(f"data/{name}{packing}", packed[:-3] + bytes([packed[-3] ^ 1]) + packed[-2:])
    assert f"{name}{packing} is damaged" in refusal("data")


@pytest.mark.parametrize("packing", [".gz", ".zst"])
def test_damage_in_a_later_frame_is_not_taken_for_the_end(packing):
    frame = PACKERS[packing](b"some text")
    assert "is damaged" in refusal(write("a.txt", frame + b"?" + frame[1:]))


def test_a_file_that_was_unpacked_but_kept_its_name_is_read():
    assert read(write("a.jsonl.gz", '{"text": "one"}')) == ["one"]


@pytest.mark.parametrize("fault", ["cut short", "not valid UTF-8"])
def test_a_late_fault_in_a_wrapped_list_is_refused_also_in_a_folder(fault):
    content = json.dumps({"rows": [{"text": prose(3000)}] * 3}).encode()
    write("data/fine.txt", "fine")
    write("data/a.json", gzip.compress(content)[:-99] if fault == "cut short" else content[:-9] + b"\xe9")
    assert f"a.json is {fault}" in refusal("data")


def test_an_array_may_hold_nan_raw_tabs_and_long_numbers():
    """Python and people write these, and streaming parsers that keep to the standard refuse them."""
    assert read(write("a.json", f'[{{"text": "a\tb", "score": NaN, "id": {2**70}}}]')) == ["a\tb"]


@pytest.mark.parametrize("text", ["BZh", "BZh9 is how a bzip2 file begins."])
def test_a_text_may_begin_as_bzip2_does(text):
    assert read(write("a.txt", text)) == read(write("a.bz2", bz2.compress(b"") + bz2.compress(text.encode())))


def test_a_decompression_bomb_is_refused(monkeypatch):
    megabyte = zstandard.compress(b"a" * (1 << 20))
    assert read(write("a.zst", megabyte)) == ["a" * (1 << 20)]
    monkeypatch.setattr(compression, "BOMB_BYTES", 4 << 20)
    assert "unpacks to over 1,000 times" in refusal(write("a.zst", megabyte * 5))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text,id\n%s,1")],
)
class TestLongRecords:
    def test_one_may_span_many_blocks(self, name, form):
        assert read(write(name, form % ("a" * 300_000))) == ["a" * 300_000]

    @pytest.mark.slow
    def test_one_past_the_limit_is_refused(self, name, form):
        before, after = (zstandard.compress(part.encode()) for part in form.split("%s"))
        write(f"{name}.zst", before + zstandard.compress(b"a" * (1 << 20)) * 600 + after)
        assert "a record may have at most 268,435,456 characters" in refusal(f"{name}.zst")


def test_an_error_far_into_an_array_has_its_line_and_its_text():
    content = "[\n" + '{"text": "a"},\n' * 10_000 + '{"text" "b"}]'
    message = refusal(write("a.json", content))
    assert "line 10002: not valid JSON (Expecting ':' delimiter" in message and '{"text" "b"}' in message


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, ""b""\nc"\n2,"d, e"',
        '\ufefftext;id\r\n"a, ""b""\r\nc";1\r\n;\r\n\r\nd, e;2\r\n',
        'sep=;\nOur texts;\n\nid; Text \n1; "a, ""b""\nc"\n2; d, e\n',
        'text\n"a, ""b""\nc"\nd, e\n',
        'Our texts,\n,text\n0,"a, ""b""\nc"\n1,"d, e"\n',
        'id\ttext\n1\t"a, ""b""\nc"\nid\ttext\n2\td, e\t\n'.encode("utf-16"),
    ],
    ids=["plain", "excel", "title", "one column", "pandas with a title", "unicode text"],
)
def test_the_ways_to_save_a_table(content):
    assert read(write("a.csv", content)) == ['a, "b"\nc', "d, e"]


def test_tsv_that_does_not_quote_keeps_its_quotes():
    assert read(write("a.tsv", 'text\tid\n"No," she said.\t1\n"Yes\t2\n')) == ['"No," she said.', '"Yes']


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 fields and this row 3"),
        ('id,text\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("text,text\na,b\n", "line 1: two columns are named 'text'"),
    ],
)
def test_a_broken_table_is_refused_with_its_line_also_in_a_folder(content, expected):
    write("data/fine.txt", "fine")
    assert expected in refusal(write("data/a.csv", content))
    assert expected in refusal("data")


def test_a_table_without_the_column_is_refused_by_name_and_skipped_in_a_folder():
    write("data/fine.txt", "fine")
    assert "The fields found are: id, body" in refusal(write("data/a.csv", "id;body\n1;a\n"))
    assert read("data") == ["fine"]
    assert read("data", text_field="body") == ["a", "fine"]


def test_a_value_is_not_taken_for_the_header():
    assert "The fields found are: kind, body" in refusal(write("a.csv", "kind,body\ntext,a\nimage,b\n"))


def test_a_table_may_hold_examples_and_prompts():
    cell = json.dumps(EXCHANGE).replace('"', '""')
    assert read(write("a.csv", f'id,messages\n1,"{cell}"\n')) == [Example(EXCHANGE)]
    assert read(write("a.csv", "instruction,input,output\nWho?,,The miller.\n")) == [Example(EXCHANGE)]
    assert read_prompts(write("a.csv", 'id,prompt\n1,"a\nb"\n'), DataConfig()) == ["a\nb"]


@pytest.fixture
def parquet():
    pyarrow = pytest.importorskip("pyarrow")
    writer = pytest.importorskip("pyarrow.parquet")

    def write_table(name, kind=None, **columns):
        if kind:
            columns["text"] = pyarrow.array(columns["text"], getattr(pyarrow, kind)())
        writer.write_table(pyarrow.table(columns), write(name, ""), row_group_size=200)
        return name

    return write_table


def test_a_dataset_as_the_hub_has_it(parquet, caplog):
    texts = [f"text {number}" for number in range(500)]
    parquet("set/data/a/000.parquet", "large_string", text=[*texts, None], id=range(501))
    parquet("set/data/b/000.parquet", "binary", text=["é\r\n".encode()], tags=[["x"]])
    parquet("set/index.parquet", id=[1])
    write("set/README.md", "---\nlicense: mit\n---\nAbout these texts.")
    with caplog.at_level(logging.INFO, "gptcli"):
        assert read("set") == [*texts, "é\n"]
    assert caplog.messages[0] == "Read 2 files. Skipped: 1 dataset card, 1 with no text field."
    assert "set/index.parquet" in caplog.messages[1]
    assert caplog.messages[2:] == [
        "Left out 1 record: 1 with a blank text.",
        "These fields are not read: id (500), tags (1).",
    ]
    assert "The fields found are: text, tags" in refusal("set/data/b", text_field="body")
    assert read(parquet("part-0", body=["a"]), text_field="body") == ["a"]


def test_parquet_may_hold_examples_and_questions(parquet):
    assert read(parquet("a.parquet", messages=[None, list(EXCHANGE)], id=[1, 2])) == [Example(EXCHANGE)]
    name = parquet("a.parquet", query=["q"], choices=[["a", "b"]], gold=[1])
    assert read_questions(DocumentReader([name], DataConfig()), ScoringConfig(task="choice"))[0][:3] == (
        "q",
        ["a", "b"],
        1,
    )


def test_a_cut_parquet_file_is_refused_also_in_a_folder(parquet):
    write("set/b.parquet", Path(parquet("set/a.parquet", text=["a"])).read_bytes()[:-9])
    assert "b.parquet is not a whole Parquet file" in refusal("set")


def test_a_packed_parquet_file_is_not_called_damaged(parquet):
    write("a.parquet.gz", gzip.compress(Path(parquet("a.parquet", text=["a"])).read_bytes()))
    assert "Unpack it first" in refusal("a.parquet.gz")
    assert read(parquet("packed-inside.parquet.gzip", text=["a"])) == ["a"]  # as pandas' manual names them


def test_parquet_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r'pip install "\.\[parquet\]"'):
        read(write("a.parquet", b"PAR1"))
