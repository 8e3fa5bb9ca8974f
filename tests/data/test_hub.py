"""Datasets, models and vocabularies from a local stand-in for the Hub, through the real client."""

import hashlib
import http.server
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

COMMIT = "c" * 40
FILES = {
    "README.md": "About.",
    "logo.png": "no",
    "en/train-00000-of-00001.jsonl": '{"text": "a"}',
    "en/validation-00000-of-00001.jsonl": '{"text": "b"}',
    "en/test-00000-of-00001.jsonl": '{"text": "c"}',
    "fr/train.txt": "0123456789",
}
# The client reads its address and its cache's place when it is imported, so it gets a process of its own.
PROGRAM = """
import json, sys, time
import gptcli
from gptcli.config.schema import DataConfig
from gptcli.config.urls import Url
from gptcli.data.corpus import read_corpus
from gptcli.errors import GptcliError
from gptcli.storage import hub
from gptcli.tokenizer.named import named_tokenizer

def read(path):
    if path == "a model":
        hub.list_files("owner/set")
        return (hub.download("owner/set", ["README.md"]) / "README.md").read_text()
    if path == "a vocabulary":
        return named_tokenizer("gpt2").kind
    url = Url("hf://datasets/" + path.removeprefix("pin of "))
    corpus = read_corpus(DataConfig(path=url))
    return url.pinned() if path.startswith("pin of ") else [list(corpus.training.documents()), corpus.val]

time.sleep = lambda seconds: None
for path in sys.argv[1:]:
    try:
        print(json.dumps(read(path)))
    except GptcliError as error:
        print(json.dumps(str(error)))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = self.path.split("?")[0], self.server
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit = next((commit for commit in server.commits if commit in path), list(server.commits)[-1])
        body = server.commits[commit].get(name, "").encode()
        if path.startswith("/api/") and "owner/x" not in path:
            files = [{"rfilename": file} for file in server.commits[commit]]
            body = json.dumps({"id": "owner/set", "sha": commit, "siblings": files}).encode()
        status = 200 if body and self.headers["Authorization"] == "Bearer stand-in" else 404
        status = next(server.failures["file" if revision else "listing"], status)
        self.send_response(status)
        if status == 403:
            self.send_header("X-Error-Message", "The token lacks read access")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.server.fetched += [name] * (name in FILES)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    def read(*paths, **more):
        settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        settings |= {"HF_TOKEN": "stand-in", "no_proxy": "*", **more}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM, *paths], env=settings)
        return [json.loads(line) for line in output.splitlines()]

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.read, server.commits = [], read, {COMMIT: FILES}
        server.failures = {"listing": iter(()), "file": iter(())}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_dataset_is_fetched_once_by_its_splits_and_is_then_there_offline(hub):
    splits, again, file, whole, no_path, no_set, malformed = hub.read(
        "owner/set/en",
        "owner/set@v1/en/",
        "owner/set/fr/train.txt",
        "owner/set",
        "owner/set/e",
        "owner/x",
        "set",
    )
    assert splits == again == [["a"], ["b"]]
    assert file == [["012345678"], ["9"]]
    assert "several subsets: en, fr. Name one, as in hf://datasets/owner/set/en." in whole
    assert "The dataset has: README.md, en, fr, logo.png." in no_path
    assert "hf auth login" in no_set and "OWNER/NAME" in malformed
    assert hub.fetched == [
        "en/train-00000-of-00001.jsonl",
        "en/validation-00000-of-00001.jsonl",
        "fr/train.txt",
    ]

    cached, missing = hub.read("owner/set/en", "owner/set/en/test-00000-of-00001.jsonl", HF_HUB_OFFLINE="1")
    assert cached == splits and "is not cached" in missing


def test_a_pinned_dataset_stays_as_it_was_also_offline_or_with_no_cache(hub):
    [pinned] = hub.read("pin of owner/set/fr")
    assert pinned == f"hf://datasets/owner/set/fr#commit={COMMIT}"
    hub.commits["d" * 40] = {"fr/train.txt": "abcdefghij"}
    both, expected = ["owner/set/fr", f"owner/set/fr#commit={COMMIT}"], [["j"], ["9"]]
    assert [val for _, val in hub.read(*both)] == expected
    assert [val for _, val in hub.read(*both, HF_HUB_OFFLINE="1")] == expected
    for folder in (os.environ["GPTCLI_CACHE"], "hub"):
        shutil.rmtree(folder)
    assert [val for _, val in hub.read(*both)] == expected


def test_a_listing_without_a_checksum_serves_offline_and_a_damaged_one_does_not(hub):
    pinned, key = f"owner/set/fr#commit={COMMIT}", hashlib.sha256(f"owner/set@{COMMIT}".encode()).hexdigest()
    online, entry = hub.read(pinned), Path(os.environ["GPTCLI_CACHE"], "downloads", f"{key}.json")
    entry.write_bytes(entry.read_bytes().replace(b"fr/train.txt", b"fr/train.txu"))
    assert hub.read(pinned) == online
    entry.write_text(json.dumps([COMMIT, list(FILES)]))
    assert hub.read(pinned, HF_HUB_OFFLINE="1") == online


@pytest.mark.parametrize("stage", ["listing", "file"])
@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "HTTP 403 Forbidden: The token lacks read access"), (429, "too many requests")],
)
def test_a_refusal_of_the_hub_is_given_as_it_is(hub, stage, status, cause):
    hub.failures[stage] = itertools.repeat(status)
    for message in hub.read("owner/set/fr", "a model", "a vocabulary"):
        assert cause in message and "spelling" not in message and "network" not in message


def test_too_many_requests_are_retried(hub):
    hub.failures = {"listing": itertools.cycle([429, 429, 200]), "file": itertools.cycle([429, 429, 200])}
    assert hub.read("owner/set/fr", "a model") == [[["012345678"], ["9"]], "About."]


def test_a_hub_cache_that_cannot_be_written_is_named(hub):
    Path("a-file").touch()  # permissions would not stop root
    for message in hub.read("owner/set/fr", "a model", HF_HUB_CACHE="a-file/hub"):
        assert "in a-file/hub: Not a directory. HF_HOME moves" in message
