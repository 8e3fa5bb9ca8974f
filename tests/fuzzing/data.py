"""A data file. The first byte picks its format, how it is packed, and what reads it."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import tarfile
import zipfile
from pathlib import Path

import zstandard

from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.corpus import read_corpus
from gptcli.data.dataset import tokenize
from gptcli.data.documents import DocumentReader
from gptcli.data.prompts import read_prompts, read_questions
from gptcli.tokenizer.learning import byte_tokenizer


def packed(kind, files):
    """An archive such as "zip" or "tar.gz" of these names and contents."""
    contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    output = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(output, "w") as archive:
            for name, data in contents.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(fileobj=output, mode=f"w:{kind[4:]}") as archive:
            for name, data in contents.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return output.getvalue()


EPUB = {
    "mimetype": "application/epub+zip",
    "META-INF/container.xml": '<container xmlns="c"><rootfile full-path="book/p.opf"/></container>',
    "book/p.opf": '<package><item id="a" href="a.xhtml"/><item id="b" href="b%201.xhtml"/>'
    '<itemref idref="b"/><itemref idref="a"/></package>',
    "book/a.xhtml": "<html><body><p>The end.</p></body></html>",
    "book/b 1.xhtml": "<html><head><title>No</title></head><body><h1>One</h1>\n"
    "<p>Tom &amp; the\n  <i>miller</i><br/>left.</p></body></html>",
}
SUFFIXES = [".txt", ".jsonl", ".csv", ".tsv", ".parquet", ".zip", ".epub", ""]
# Left as it is, the input may be a damaged archive.
PACKINGS = [bytes, gzip.compress, zstandard.compress, "member"]
READERS = ["file", "line", "folder", "cp1252", "prompts", "choice", "last-word"]
_TOKENIZER = byte_tokenizer()
CASES = list(itertools.product(SUFFIXES, PACKINGS, READERS))


def read(data: bytes, folder: Path) -> None:
    suffix, pack, reader = CASES[data[0] % len(CASES) if data else 0]
    path = folder / f"data{suffix}"
    if pack == "member":
        path = folder / "data.tar"
        path.write_bytes(packed("tar", {f"data{suffix}": data[1:]}))
    else:
        path.write_bytes(pack(data[1:]))
    if reader == "prompts":
        read_prompts(str(path), DataConfig())
    elif reader in ("choice", "last-word"):
        read_questions(DocumentReader([str(path)], DataConfig()), ScoringConfig(task=reader))
    else:
        options = DataConfig(
            path=[str(folder if reader == "folder" else path)],
            documents="line" if reader == "line" else "auto",
            encoding="cp1252" if reader == "cp1252" else None,
        )
        corpus = read_corpus(options)
        assert corpus.val
        list(corpus.training_texts())
        corpus.sample(16)
        if corpus.has_examples:
            tokenize(corpus, _TOKENIZER, None, 1).sequences(32, 0)


def _parquet(records):
    try:
        import pyarrow.parquet
    except ImportError:
        return b"PAR1"
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, store_schema=False)
    return file.getvalue()


_TEXTS = [{"text": f"Café number {number}, and so on.", "id": number} for number in range(4)]
_CHATS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": c}]} for c in "bcd"
]
_OTHERS = [
    {"instruction": "Add", "input": "1 2", "output": 3},
    {"prompt": "a", "completion": "b", "query": "q", "choices": ["x", "y"], "gold": 1},
]
_CALL = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
_ASKED = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
_DETAIL = [{"begin_offset": 0, "end_offset": 1, "train": True}]
_SHAPES = [
    {
        "tools": [{"name": "f"}],
        "messages": [
            *_ASKED,
            {"role": "assistant", "content": None, "tool_calls": [_CALL], "reasoning_content": "r"},
            {"role": "tool", "content": "b", "tool_call_id": "1"},
            {"role": "assistant", "content": "cde", "weight": 1, "train_detail": _DETAIL},
        ],
    },
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
    {"question": "a", "context": "c", "answer": "b", "history": [["x", "y"]]},
    {"prompt": "a", "completions": ["b"], "labels": [True]},
    {"segments": [{"label": False, "text": "a"}, {"label": True, "text": "b"}]},
]
_PAIRS = [
    {"prompt": _ASKED, "chosen": [{"role": "assistant", "content": "b"}], "rejected": "c"},
    {"chosen": "a b", "rejected": "a c"},
    {"input": {"messages": _ASKED}, "preferred_output": "b", "non_preferred_output": "c"},
]
_BOOK = (
    "Project Gutenberg\n*** START OF THE PROJECT GUTENBERG A ***\nA long story.\nEnd of Project Gutenberg\n"
)
_SPLITS = {"train.txt": "One text.", "val.jsonl": json.dumps(_TEXTS), "test.txt": "Two."}
_PROSE = "One café.\r\n<|endoftext|>\nTwo 中.\n\n".encode() * 5
_FILES = [
    (".txt", _PROSE),
    (".txt", _PROSE.decode().encode("utf-16")),
    (".txt", gzip.compress(_PROSE, mtime=0) * 2),
    (".txt", zstandard.compress(_PROSE) * 2),
    (".jsonl", "\n".join(map(json.dumps, _TEXTS + _CHATS + _OTHERS)).encode()),
    (".jsonl", json.dumps(_OTHERS[1]).encode()),
    ("", json.dumps(_TEXTS + _CHATS, indent=1).encode()),
    (".csv", b'\xef\xbb\xbfsep=;\r\nid;text\r\n1;"a ""b""\r\nc"\r\n2;d, e f\r\n;\r\n'),
    (".csv", b'messages,id\n"[{""role"": ""user"", ""content"": ""a""}]",1\n'),
    (".tsv", b'prompt\tcompletion\n"a" b\tc\nd\te\nf\tg\n'),
    (".parquet", _parquet(_TEXTS)),
    (".parquet", _parquet(_CHATS)),
    (".txt", bz2.compress(_PROSE)),
    (".txt", lzma.compress(_PROSE, preset=0)),
    (".txt", _BOOK.encode()),
    (".jsonl", "\n".join(map(json.dumps, _SHAPES)).encode()),
    (".jsonl", json.dumps({"version": 1, "train": _PAIRS, "val": _PAIRS}).encode()),
    (".csv", f'messages\n"{_CHATS[0]["messages"]}"\n"{_CHATS[1]["messages"]}"\n'.encode()),
    (".zip", packed("zip", _SPLITS)),
    (".epub", packed("zip", EPUB)),
    ("", packed("tar", _SPLITS)[:4096]),
]
SEEDS = [
    bytes([CASES.index((suffix, bytes, reader))]) + content
    for suffix, content in _FILES
    for reader in ("file", "folder", "choice")
]
