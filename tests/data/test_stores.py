import errno
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import gptcli
from gptcli import InputError, RunError
from gptcli.config.schema import DataConfig
from gptcli.data.corpus import read_corpus, stores
from gptcli.data.corpus.reading import load_corpus
from gptcli.data.corpus.stores import stored
from gptcli.data.dataset import tokenize
from gptcli.data.documents import DocumentReader
from gptcli.storage import cache
from gptcli.tokenizer.learning import byte_tokenizer
from tests.data.files import write
from tests.support import prose
from tests.training.tiny_runs import interrupted


def build(workspace):
    workspace.create("content").write(b"0123456789")
    workspace.create("empty")
    return {"count": 10}


def store_of(inputs=0, build=build, size=10):
    store = stored("text", inputs, build, input_bytes=size)
    return {name: bytes(content) for name, content in store.files.items()}, store.facts


WHOLE = ({"content": b"0123456789", "empty": b""}, {"count": 10})


def entries():
    return sorted((cache.cache_folder() / "stores").iterdir())


def test_a_store_is_built_once_for_each_input_and_version(monkeypatch):
    assert store_of() == store_of(build=pytest.fail) == store_of(1) == WHOLE
    monkeypatch.setattr(stores, "FORMAT_VERSION", stores.FORMAT_VERSION + 1)
    store_of()
    assert len(entries()) == 3


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("content", lambda old: old[:-1]),
        ("content", lambda old: old.replace(b"5", b"4")),
        ("content", None),
        ("facts.json", lambda old: old[:-1]),
        ("facts.json", lambda old: old.replace(b'"count": 10', b'"count": 11')),
        ("facts.json", lambda old: b"[]"),
        ("facts.json", None),
        (".checksums", lambda old: b"{}"),
        (".checksums", None),
    ],
)
def test_a_damaged_store_is_built_again(name, damage, caplog):
    store_of()
    path = entries()[0] / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert store_of() == store_of(build=pytest.fail) == WHOLE
    assert "is damaged" in caplog.text


def test_a_killed_build_is_never_served_and_the_next_build_clears_it_away():
    program = (
        "import os; from gptcli.data.corpus.stores import stored\n"
        "stored('text', 0, lambda space: (space.create('content'), os.kill(os.getpid(), 9)), input_bytes=1)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert {path.suffix for path in entries()} == {".partial", ".lock"}
    store_of("another")
    assert [path.suffix for path in entries()] == [""]
    assert store_of() == WHOLE


def test_runs_that_start_at_once_share_one_build():
    builds, together = [], threading.Barrier(3)

    def slow_build(workspace):
        builds.append(build(workspace))
        time.sleep(0.1)
        store_of("another")  # its pruning must leave this build alone
        return builds[0]

    def run(_):
        together.wait()
        return store_of(build=slow_build)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [WHOLE] * 3
    assert len(builds) == 1
    assert [path.suffix for path in entries()] == ["", ""]


@pytest.mark.parametrize("problem", ["full", "not writable"])
def test_without_room_a_small_store_stays_in_memory_and_a_large_one_is_refused(problem, monkeypatch, caplog):
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if problem == "full":
        monkeypatch.setattr(Path, "write_text", no_space)
    else:  # permissions would not stop root
        monkeypatch.setenv("GPTCLI_CACHE", write("a-file", ""))
    assert store_of() == WHOLE
    assert "keeps its text in memory" in caplog.text
    with pytest.raises(RunError, match=r"Could not write to the cache.*GPTCLI_CACHE"):
        store_of(size=1 << 30)
    assert problem != "full" or entries() == []


def test_a_slow_build_says_how_much_it_has_written(monkeypatch):
    heard = queue.Queue()

    def slow_build(workspace):
        workspace.scratch().seek(2 * 10**7)
        assert "Preparing the text: 0.02 GB written so far." in iter(lambda: heard.get(timeout=60), None)
        return build(workspace)

    monkeypatch.setattr(stores, "_SECONDS_BETWEEN_NOTES", 0.01)
    monkeypatch.setattr(stores.notes, "info", heard.put)
    assert store_of(build=slow_build) == WHOLE


def test_changed_text_is_not_served_stale_even_with_the_same_size_and_time():
    options = DataConfig(path=write("a.txt", "a" * 100))
    assert read_corpus(options).val == ["a" * 10]
    before = Path("a.txt").stat()
    write("a.txt", "a" * 99 + "b")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_corpus(options).val == ["a" * 9 + "b"]


def test_the_settings_are_part_of_the_key_and_the_name_is_not():
    content = '{"text": "0123456789", "body": "abcdefghij"}'
    assert read_corpus(DataConfig(path=write("a.jsonl", content))).val == ["9"]
    assert read_corpus(DataConfig(path="a.jsonl", text_field="body")).val == ["j"]
    assert read_corpus(DataConfig(path=write("a.md", content))).val == ['hij"}']
    before = entries()
    assert read_corpus(DataConfig(path=write("b.jsonl", content))).val == ["9"]
    assert entries() == before
    book = "*** START OF THE PROJECT GUTENBERG EBOOK A ***\n" + "Call me early. " * 9
    for name in ("a.txt", "b.txt"):  # the second comes from the first one's store
        book_remarks = read_corpus(
            DataConfig(path=write(name, "The Project Gutenberg eBook\n" + book))
        ).remarks
        assert book_remarks[0][1].endswith(f"as in {name}.")


def test_a_resumed_run_finds_the_stores_that_it_began_with():
    interrupted()
    before = entries()
    gptcli.train(resume="run")
    assert entries() == before


def test_a_cache_inside_the_data_folder_is_not_read_as_data(monkeypatch):
    monkeypatch.setenv("GPTCLI_CACHE", "cache")
    write("a.txt", prose())
    assert read_corpus(DataConfig(path=".")).fingerprint == read_corpus(DataConfig(path=".")).fingerprint


def test_a_file_that_changes_while_it_is_read_is_refused_and_not_cached():
    class ChangingReader(DocumentReader):
        def read(self, **options):
            write("a.txt", prose(seed=1))
            return super().read(**options)

    options = DataConfig(path=write("a.txt", prose()))
    with pytest.raises(InputError, match=r"a\.txt changed while it was being read"):
        load_corpus(options, ChangingReader(options.path, options), DocumentReader([], options))
    assert entries() == []


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_nothing_in_a_store_is_open_or_mapped_when_it_is_renamed(monkeypatch):
    """Windows refuses to rename a folder otherwise."""
    rename, in_use = Path.rename, []

    def checked_rename(folder, target):
        held = Path("/proc/self/maps").read_text() + str(psutil.Process().open_files())
        in_use.append(folder.name in held)
        return rename(folder, target)

    monkeypatch.setattr(Path, "rename", checked_rename)
    tokenize(read_corpus(DataConfig(path=write("a.txt", prose()))), byte_tokenizer(), None, 1)
    assert in_use == [False, False]


def test_without_locks_two_builds_of_one_store_do_not_meet(monkeypatch):
    def no_locks(*arguments, **options):
        raise NotImplementedError

    def overtaken(workspace):
        facts = build(workspace)
        assert store_of() == WHOLE
        return facts

    monkeypatch.setattr("filelock.FileLock.acquire", no_locks)
    assert store_of(build=overtaken) == WHOLE
    assert [path.suffix for path in entries()] == [""]
