"""Archives, books, and folders that name their splits."""

import gzip
import io
import logging
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from gptcli import InputError
from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus
from gptcli.data.documents import DocumentReader
from gptcli.data.readers import archives
from tests.data.files import INPUTS, read, refusal, report_of, write
from tests.fuzzing.data import EPUB, packed
from tests.support import prose

KINDS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def laid_out(kind, files):
    if kind != "folder":
        return write(f"set.{kind}", packed(kind, files))
    for name, content in files.items():
        write(f"set/{name}", content)
    return "set"


def parts(*paths, **options):
    corpus = read_corpus(DataConfig(path=list(paths), **options))
    return sorted(corpus.training.documents()), sorted(corpus.val)


def test_the_sample_archive_holds_two_documents():
    with tarfile.open(INPUTS / "two-texts.tar.gz") as archive:
        texts = [archive.extractfile(member).read().decode() for member in archive]
    assert len(texts) == 2 and read(str(INPUTS / "two-texts.tar.gz")) == texts


@pytest.mark.parametrize("kind", KINDS)
def test_members_are_read_as_the_files_of_a_folder_and_never_written_by_name(kind, tmp_path):
    files = {
        "../../escape.txt": "é",
        f"{tmp_path}/absolute.txt": "b".encode("utf-16"),
        "c.csv": "id;text\n1;c\n",
        "d.jsonl.gz": gzip.compress(b'{"text": "d"}'),
        "inner.zip": packed("zip", {"e.txt": "e"}),
        "__MACOSX/._c.csv": "no",
        "build/x.txt": "no",
        "logo.png": b"\x89PNG",
    }
    name = laid_out(kind, files)
    assert read(name, exclude=["build"]) == ["é", "b", "c", "d", "e"]
    assert report_of(name).skipped == {"hidden": 1, "binary": 1}
    assert read(write("no-suffix", Path(name).read_bytes()))[0] == "é"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["no-suffix", name]


def test_a_link_in_an_archive_is_not_followed():
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(Path(write("private.txt", "no")).resolve())
    write("a.tar", link.tobuf() + packed("tar", {"a.txt": "a"}))
    assert read("a.tar") == ["a"]
    assert report_of("a.tar").skipped == {"not a regular file": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_archive_is_refused(kind):
    whole = packed(kind, {"a.txt": "a", "b.txt": prose(300)})
    for length in (1024, 2000) if kind == "tar" else (len(whole) // 2, len(whole) - 3):
        assert "Copy or download it again" in refusal(write(f"set/a.{kind}", whole[:length]).split("/")[0])


def test_an_office_document_is_not_read_as_an_archive():
    content = packed("zip", {"[Content_Types].xml": "<Types/>", "word/document.xml": "<p/>"})
    assert "binary" in refusal(write("a.docx", content)) and "binary" in refusal(write("a", content))


def test_an_archive_past_a_limit_is_refused_before_it_is_unpacked():
    huge = tarfile.TarInfo("a.txt")
    huge.size = 1 << 32
    assert "unpacks to over 100 times" in refusal(write("a.tar.gz", gzip.compress(huge.tobuf())))
    nested = packed("zip", {"b.zip": packed("zip", {"c.zip": packed("zip", {"a.txt": "a"})})})
    assert "nested over 2 deep" in refusal(write("a.zip", nested))


def test_compressed_members_count_together_at_their_unpacked_size(monkeypatch):
    monkeypatch.setattr(archives, "BOMB_BYTES", 1 << 20)
    members = {f"{number}.txt.gz": gzip.compress(b"a" * 400_000) for number in range(3)}
    assert "unpacks to over 100 times" in refusal(write("a.zip", packed("zip", members)))
    members.popitem()
    assert read(write("a.zip", packed("zip", members))) == ["a" * 400_000] * 2


@pytest.mark.slow
def test_the_members_of_inner_archives_count_together():
    def folders(count):
        return gzip.compress(tarfile.TarInfo("a/").tobuf() * count + bytes(1024), 1)

    inner = {"1.tar.gz": folders(10), "2.tar.gz": folders(archives.MOST_MEMBERS - 10)}
    assert "a.zip has over 250,000 members" in refusal(write("a.zip", packed("zip", inner)))


@pytest.mark.parametrize("name", ["a.tar.gz", "a.json"])
def test_memory_stays_far_below_the_size_of_a_member_or_a_wrapped_list(name):
    records = '{"data": [' + ",".join([f'{{"text": "{"word " * 2000}"}}'] * 3000) + "]}"
    write(name, records if name == "a.json" else gzip.compress(packed("tar", {"a.json": records}), 1))
    tracemalloc.start()
    try:
        assert sum(1 for _ in DocumentReader([name], DataConfig()).read(by_line=False)) == 3000
        assert tracemalloc.get_traced_memory()[1] < len(records) / 3
    finally:
        tracemalloc.stop()


def test_a_list_of_names_is_known_inside_an_archive():
    name = laid_out("tar.gz", {"names.txt": "ann\nmary jo\n" * 60})
    assert DocumentReader([name], DataConfig()).looks_like_a_list()


def test_an_epub_is_its_chapters_in_reading_order():
    assert read(write("a.epub", packed("zip", EPUB))) == ["One\n\nTom & the miller\nleft.\n\nThe end.\n"]
    without_chapter = {name: content for name, content in EPUB.items() if name != "book/a.xhtml"}
    assert "not a whole EPUB" in refusal(write("a.epub", packed("zip", without_chapter)))


def test_a_zip_with_a_password_says_so():
    content = bytearray(packed("zip", {"a.txt": "a"}))
    content[content.index(b"PK\x01\x02") + 8] |= 1
    assert zipfile.ZipFile(io.BytesIO(content)).infolist()[0].flag_bits & 1
    assert "needs a password" in refusal(write("a.zip", bytes(content)))


@pytest.mark.parametrize("sentences", [5, 3000])
def test_a_gutenberg_book_loses_its_header_and_licence(sentences, caplog):
    story = prose(sentences) + "\n"
    book = (
        "The Project Gutenberg eBook of Mills\n\nTerms of use.\n\n"
        f"*** START OF THE PROJECT GUTENBERG EBOOK MILLS ***\n\n{story}"
        "*** END OF THE PROJECT GUTENBERG EBOOK MILLS ***\n\nThe licence.\n"
    )
    with caplog.at_level(logging.INFO, "gptcli"):
        assert read(write("a.txt", book.replace("\n", "\r\n"))) == [story]
    assert "header and licence are left out" in caplog.text
    assert read(write("joined.txt", book * 2)) == [story * 2]
    assert read(write("essay.txt", "On Project Gutenberg.\n")) == ["On Project Gutenberg.\n"]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt"])
def test_a_git_lfs_pointer_is_refused_as_that(name):
    write("set/fine.txt", "fine")
    assert "git lfs pull" in refusal(write(f"set/{name}", POINTER)) and "git lfs pull" in refusal("set")


@pytest.mark.parametrize("kind", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize(
    "pattern", ["{}.txt", "wiki.{}.tokens", "data/{}-00000-of-00002.jsonl", "{}/0.jsonl", "faq_{}.jsonl"]
)
def test_named_splits_are_kept_apart(kind, pattern, caplog):
    spell = '{{"text": "{}"}}'.format if pattern.endswith("jsonl") else str
    files = {
        pattern.format("train"): spell("a"),
        pattern.format("validation"): spell("b"),
        "README.md": "About.",
    }
    name = laid_out(kind, files | {pattern.format("test"): POINTER})  # which would be refused if it were read
    with caplog.at_level(logging.INFO, "gptcli"):
        assert parts(name) == (["a"], ["b"])
    assert f"and not reading {pattern.format('test')}." in caplog.text
    assert parts(name, val=write("mine.txt", "c")) == (["a"], ["c"])
    assert [list(text) for text in DocumentReader([name], DataConfig()).read(by_line=False)] == [["b"]]


def test_without_a_validation_split_some_of_the_training_split_is_held_out(caplog):
    name = laid_out("folder", {"train.txt": "0123456789", "test.txt": "no", "all.txt": "no"})
    assert parts(name) == (["012345678"], ["9"])
    assert "is not read unless you name it: all.txt" in caplog.text
    with pytest.raises(InputError, match="none for validation"):
        parts("set/train.txt", val=name)


@pytest.mark.parametrize(
    "names", [("train.py", "test/a.py"), ("the-night-train.txt", "test.txt"), ("train.txt", "mill.txt")]
)
def test_other_folders_have_no_splits(names):
    assert len(read(laid_out("folder", dict.fromkeys(names, "text")))) == 2


@pytest.mark.parametrize("kind", ["folder", "zip"])
@pytest.mark.parametrize("card", ["About this set.", "---\nlicense: mit\n---\nAbout this set."])
@pytest.mark.parametrize(("name", "content"), [("rows.jsonl", '{"x": 1}'), ("rows.arrow", bytes(99))])
def test_a_readme_beside_data_of_an_unknown_shape_is_not_trained_on(kind, card, name, content):
    assert name in refusal(laid_out(kind, {"README.md": card, "LICENSE": "Terms.", name: content}))
