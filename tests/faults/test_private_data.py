"""Nobody can read a copy of a file who cannot read the file."""

import os
from pathlib import Path

import pytest

import gptcli
from gptcli.storage.cache import cache_folder, remembered
from tests.data.test_download import serving
from tests.support import prose
from tests.training.tiny_runs import config_file, text_file, train

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def _usual_umask(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return Path(path).stat().st_mode & 0o777


def test_every_kind_of_entry_in_the_cache_is_private():
    (cache_folder() / "stores").mkdir(0o755, parents=True)  # as an earlier gptcli left it
    with serving() as server:
        server.body = prose(9, seed=1).encode()
        train(val=f"{server.url}/val.txt")
    gptcli.load("run", quantize="int8")
    remembered("tokenizers", "key", lambda: b"tables")
    assert {"stores", "downloads", "quantized", "tokenizers"} <= {
        path.name for path in cache_folder().iterdir()
    }
    assert [path for path in cache_folder().rglob("*") if mode(path) & 0o077] == []


@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        ("book/b.txt", 0o644, 0o755),
        ("book/b.txt", 0o640, 0o750),
        ("book/b.txt", 0o600, 0o700),
        ("book", 0o700, 0o700),
    ],
)
def test_a_run_is_as_private_as_the_most_private_of_its_files(path, given, expected):
    Path("book").mkdir()
    text_file("book/a.txt")
    text_file("book/b.txt", seed=1)
    Path(path).chmod(given)
    train(data="book")
    assert (mode("run"), mode("run/validation.jsonl")) == (expected, 0o644 & expected)


def test_the_copies_of_piped_text_are_private(cli):
    assert cli("train", "-", "-c", config_file(), "--out", "run", stdin=prose(60).encode()).status == 0
    assert (mode("run/piped"), mode("run/validation.jsonl")) == (0o600, 0o600)


@pytest.mark.parametrize(("query", "expected"), [("", 0o644), ("?sig=1", 0o600)])
def test_the_validation_text_of_a_url_is_private_if_that_has_a_secret(query, expected):
    with serving() as server:
        server.body = prose(60).encode()
        train(data=f"{server.url}/a.txt{query}")
    assert mode("run/validation.jsonl") == expected


@pytest.mark.parametrize("command", [["train", "--config"], ["train", "--resume"], ["inspect", "run"]])
def test_a_url_in_the_place_of_a_path_is_refused_without_its_secrets(cli, command):
    finished = cli(*command, "https://me:hunter2@localhost/a.yaml?sig=c0ffee")
    assert finished.status == 2 and "***@localhost/a.yaml?***" in finished.err
    assert "hunter2" not in finished.err and "c0ffee" not in finished.err
