import base64
import errno
import gzip
import hashlib
import http.server
import json
import os
import pickle
import shutil
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate
from pathlib import Path

import pytest

import gptcli
from gptcli import InputError, RunError
from gptcli.checkpoint.runs import RunFolder
from gptcli.checkpoint.versioned import _checksum
from gptcli.config.schema import DataConfig
from gptcli.config.urls import Url
from gptcli.data.documents import DocumentReader
from gptcli.storage.cache import cache_folder
from tests.faults.failing_disk import FailingDisk
from tests.support import prose
from tests.training.tiny_runs import config_file, interrupted, same_weights, settings, text_file, train

BODY = '{"text": "café"}\n'.encode()
CHECKSUM = hashlib.sha256(BODY).hexdigest()
SECRET = "s3cr3t"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.logins.append(base64.b64decode(self.headers.get("Authorization", "")[6:]).decode())
        headers = {"Content-Type": "text/html" if self.path.startswith("/page") else "text/plain"}
        headers |= {"Content-Length": len(server.body) + 10 * (self.path == "/cut")} | server.headers
        status = server.statuses.pop(0) if server.statuses else 404 if self.path == "/missing" else 200
        if self.path in server.redirects:
            status, headers["Location"] = 302, server.redirects[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(server.body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.logins, server.statuses, server.headers = [], [], [], {}
        server.body, server.redirects, server.url = BODY, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as server:
        yield server


@pytest.fixture
def go_offline(monkeypatch):
    def unreachable(*arguments):
        raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))

    return lambda: monkeypatch.setattr(socket.socket, "connect", unreachable)


def with_secrets(server, secret=SECRET):
    return server.url.replace("//", f"//ann:{secret}@") + f"/a.txt?raw=1&sig={secret}"


def read(url):
    return ["".join(chunks) for chunks in DocumentReader([url], DataConfig()).read(by_line=False)]


def cached_files():
    return [path for path in cache_folder().rglob("*") if path.is_file() and path.suffix != ".json"]


def all_that_was_written():
    paths = [*Path().rglob("*"), *cache_folder().rglob("*")]
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths)


def test_a_pinned_url_needs_no_request_and_its_name_gives_the_format(server):
    url = f"{server.url}/my café.jsonl?raw=1"
    assert read(url) == read(f"{url}#sha256={CHECKSUM.upper()}") == ["café"]
    assert server.requests == ["/my%20caf%C3%A9.jsonl?raw=1"]
    assert read(f"{server.url}/a.md") == [BODY.decode()]


def test_a_cached_copy_that_fails_the_checksum_is_fetched_again(server):
    read(f"{server.url}/a.jsonl")
    cached_files()[0].write_text("damaged")
    assert read(f"{server.url}/a.jsonl#sha256={CHECKSUM}") == ["café"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (f"/a.txt#sha256={'0' * 64}", f"checksum {CHECKSUM}, not 000"),
        ("/a.txt#sha256=abc", "64 hexadecimal digits"),
        ("/missing", "Could not download .*/missing: HTTP 404 Not Found"),
        ("/cut", "closed early"),
    ],
)
def test_a_failed_download_is_refused_and_leaves_nothing(server, path, message):
    with pytest.raises(InputError, match=message):
        read(server.url + path)
    assert cached_files() == []


def test_a_packed_file_keeps_its_bytes_if_the_server_calls_the_packing_an_encoding(server):
    server.body, server.headers = gzip.compress(BODY), {"Content-Encoding": "gzip"}
    assert read(f"{server.url}/a.jsonl.gz#sha256={hashlib.sha256(server.body).hexdigest()}") == ["café"]


def test_a_malformed_url_is_refused():
    with pytest.raises(InputError, match="Could not download"):
        read("http://[#part")


def test_a_web_page_in_place_of_the_file_is_refused(server):
    assert read(f"{server.url}/page.jsonl") == ["café"]  # only its type is wrong
    server.body = b"<!DOCTYPE html><p>Sign in</p>"
    with pytest.raises(InputError, match=r"gives a web page.*link to the raw file"):
        read(f"{server.url}/page.txt")
    assert read(f"{server.url}/page.html") == [server.body.decode()]


def test_two_downloads_of_one_url_at_once_both_end_whole(server):
    server.body = b"word " * 400_000
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, [f"{server.url}/a.txt"] * 2)) == [[server.body.decode()]] * 2
    assert len(cached_files()) == 1


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://h.test/a@b/c.csv?format=csv&gid=0", "https://h.test/a@b/c.csv?format=csv&gid=0"),
        ("https://h.test:8080/a@b.txt", "https://h.test:8080/a@b.txt"),
        ("http://[::1]:80/a@b.txt", "http://[::1]:80/a@b.txt"),
        ("https://h.test/a?sv=1&sig=s3cr3t&dl=1#sha256=ab", "https://h.test/a?dl=1&***#sha256=ab"),
        ("https://h.test/a?X-Amz-Signature=s3cr3t", "https://h.test/a?***"),
        ("https://h.test/a?s3cr3t==", "https://h.test/a?***"),
        ("https://h.test/a?raw=1;key=s3cr3t", "https://h.test/a?***"),
        ("https://h.test/a#access_token=s3cr3t", "https://h.test/a"),
        ("HTTPS://s3cr3t@h.test/a", "HTTPS://***@h.test/a"),
        ("https://ann@home:s3@cr3t@h.test/a", "https://***@h.test/a"),
        ("https://ann:s3/c?r#3t@h.test/a", "https://***@h.test/a"),
        ("hf://datasets/o/n@v1/a#b.txt", "hf://datasets/o/n@v1/a#b.txt"),
    ],
)
def test_the_text_of_a_url_has_no_secret(given, shown):
    url = Url(given)
    assert (url, Url(str(url)), json.dumps(url)) == (shown, shown, f'"{shown}"')
    assert pickle.loads(pickle.dumps(url)).address == url.address  # as the other ranks get it


def test_urls_that_differ_only_in_what_is_hidden_stay_apart(server):
    server.headers = {"ETag": '"the same for both"'}
    assert read(f"{server.url}/a.jsonl?id=1") == ["café"]
    server.body = b'{"text": "tea"}'
    assert read(f"{server.url}/a.jsonl?id=2") == ["tea"]


def test_a_password_goes_to_its_own_server_and_to_no_other(server):
    with serving() as other:
        server.redirects = {"/a.jsonl": "/b.jsonl", "/b.jsonl": f"{other.url}/c.jsonl"}
        assert read(server.url.replace("//", "//ann:p%40ss/é@") + "/a.jsonl") == ["café"]
    assert (server.logins, other.logins) == (["ann:p@ss/é"] * 2, [""])


@pytest.mark.parametrize("login", ["", "ann:own"])
def test_no_password_is_taken_from_netrc(server, login, monkeypatch):
    Path("netrc").write_text("default login bob password private")
    monkeypatch.setenv("NETRC", "netrc")
    with serving() as other:
        server.redirects = {"/a.jsonl": "/b.jsonl", "/b.jsonl": f"{other.url}/c.jsonl"}
        assert read(server.url.replace("//", f"//{login}@" if login else "//") + "/a.jsonl") == ["café"]
    assert (server.logins, other.logins) == ([login] * 2, [""])


def test_a_secret_is_in_nothing_that_a_run_writes_or_prints(server, cli):
    server.body, url, events = prose(60).encode(), with_secrets(server), []
    interrupted(data=url)
    assert (server.requests, server.logins) == ([f"/a.txt?raw=1&sig={SECRET}"], [f"ann:{SECRET}"])
    gptcli.train(resume="run", on_event=events.append)
    commands = [
        ("train", text_file(), "--val", url + "2", "-c", config_file(), "--dry-run", "--json"),
        ("train", url, "-c", config_file(), "--json"),
        ("train", "--from", "run", "--steps", 1, "--out", "further"),
        ("inspect", "run", "run", "further", "--out", "report.html", "--json"),
        ("runs", ".", "--json"),
        ("eval", url, "-m", "run", "--json"),
    ]
    server.redirects = {f"/a.txt?raw=1&sig={SECRET}2": "/val.txt"}
    results = [cli(*command) for command in commands]
    assert [result.status for result in results] == [0] * len(commands), results
    assert results[3].json["copying_unknown"] is None
    assert "/a.txt?raw=1&***" in results[4].out
    assert SECRET not in repr([results, events])
    assert SECRET.encode() not in all_that_was_written()


@pytest.mark.parametrize("trouble", ["refused", "offline", "empty", "bad port", "bad redirect"])
def test_a_secret_is_in_no_error(server, cli, go_offline, trouble):
    url, server.body, server.statuses = with_secrets(server), b"", [403] * (trouble == "refused")
    if trouble == "offline":
        go_offline()
    if trouble == "bad port":
        url = url.replace("/a.txt", "x/a.txt")
    if trouble == "bad redirect":
        server.redirects = {f"/a.txt?raw=1&sig={SECRET}": f"gopher:?sig={SECRET}"}
    result = cli("train", url)
    assert result.status == 2 and "/a.txt?raw=1&***" in result.err and SECRET not in result.err
    assert ("signature may be missing, wrong or out of date" in result.err) == (trouble == "refused")


def test_no_command_shows_a_secret(server, cli):
    server.body, url = prose(60).encode(), with_secrets(server)
    train()
    results = [
        cli("inspect", "data", url, "--out", "data.html", "--json"),
        cli("generate", "--prompts", url, "-m", "run", "--max-tokens", 1),
        cli("eval", url, "-m", "run", "--task", "answer"),
        cli("generate", "The", "-m", url),
    ]
    assert [result.status for result in results] == [0, 0, 2, 2]
    assert SECRET not in repr(results) and SECRET.encode() not in all_that_was_written()


def test_without_its_copy_a_run_resumes_when_the_url_is_named_again(server):
    server.body = prose(60).encode()
    train("whole", with_secrets(server))
    interrupted(data=with_secrets(server))
    shutil.rmtree(cache_folder())
    with pytest.raises(InputError, match=r"Give the whole URL again.*gptcli train TEXT --resume run"):
        gptcli.train(resume="run")
    gptcli.train(with_secrets(server, "renewed"), resume="run")
    assert same_weights("whole", "run") and server.logins[-1] == "ann:renewed"


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", "a date of this second", None])
def test_a_url_is_fetched_again_when_it_has_changed(server, caplog, validator):
    def publish(text, version):
        server.body = text.encode()
        server.headers = {
            "ETag": {"ETag": f'"{version}"'},
            "Last-Modified": {"Last-Modified": formatdate(1e9 - version, usegmt=True)},  # even an older one
            "a date of this second": {"Last-Modified": now, "Date": now},
        }.get(validator, {})

    url, now = f"{server.url}/a.txt", formatdate(time.time() + 60, usegmt=True)
    caplog.set_level("INFO", "gptcli")
    publish("old", 1)
    assert read(url) == read(url) == ["old"]
    assert caplog.text.count("Downloading") == (1 if validator in ("ETag", "Last-Modified") else 2)
    publish("new", 2)
    assert read(url) == ["new"]


def test_offline_the_copy_is_used_and_its_date_is_given(server, go_offline, caplog):
    read(f"{server.url}/a.jsonl")
    os.utime(cached_files()[0], (0, time.mktime((2020, 3, 4, 5, 6, 0, 0, 0, -1))))
    go_offline()
    assert read(f"{server.url}/a.jsonl") == ["café"]
    assert "Network is unreachable. Using the copy of 2020-03-04 05:06." in caplog.text


@pytest.mark.parametrize("named_again", [False, True])
def test_a_run_keeps_its_text_when_the_url_changes(server, named_again):
    server.body, url = prose(60).encode(), f"{server.url}/a.txt"
    train("whole", url)
    interrupted(data=url)
    server.body = prose(60, seed=1).encode()
    train("newer", url)
    gptcli.train(url if named_again else None, config=settings(), out="run", resume_if_exists=True)
    assert same_weights("whole", "run") and not same_weights("newer", "run")


def test_a_run_of_the_first_release_keeps_its_copy_and_stops_showing_its_secret(server, cli):
    server.body, url = prose(60).encode(), f"{server.url}/a.txt?sig={SECRET}"
    train("whole", url)
    interrupted(data=url)
    run = RunFolder(Path("run"))
    run.config.write_text(run.config.read_text().replace(run.read_config().data.path[0], url))
    record = run.read_record().model_dump(exclude={"place"})
    record["requested"]["data.path"] = [url]
    Path("run/run.json").write_text(json.dumps(record | {"checksum": _checksum(record)}))
    shutil.rmtree(cache_folder())
    (cache_folder() / "downloads").mkdir(parents=True)
    (cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()).write_bytes(server.body)

    server.body = b"changed"
    assert read(url) == ["changed"]
    results = [cli("runs", "run", "--json"), cli("train", "--resume", "run")]
    results.append(cli("inspect", "run", "run", "--json"))
    assert same_weights("whole", "run") and results[2].json["copying_unknown"] is None
    assert SECRET not in repr(results) + Path("run/run.json").read_text()


def test_too_many_requests_are_retried_after_the_wait_that_the_server_asks_for(server, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.statuses = [429] * 5
    with pytest.raises(InputError, match=r"HTTP 429 Too Many Requests\. Try again later"):
        read(f"{server.url}/a.jsonl")
    server.statuses, server.headers = [429], {"Retry-After": 7}
    assert read(f"{server.url}/a.jsonl") == ["café"]
    assert waits == [1, 2, 4, 8, 7]


@pytest.mark.parametrize(("code", "advice"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "Set GPTCLI_CACHE")])
def test_a_failed_write_at_any_stage_is_blamed_on_the_disk(server, monkeypatch, code, advice):
    failed = []
    for stage in range(20):
        shutil.rmtree(cache_folder(), ignore_errors=True)
        with monkeypatch.context() as patch:
            disk = FailingDisk(patch, cache_folder(), code, failing_from=stage)
            try:
                assert read(f"{server.url}/a.jsonl") == ["café"]
            except RunError as error:
                assert f"the cache in {cache_folder()}: {os.strerror(code)}. {advice}" in str(error)
                failed.append(disk.stages[stage].split()[0])
    assert {"mkdir", "write", "replace"} <= set(failed)


def test_a_read_only_cache_serves_a_copy_only_while_it_is_current(server, monkeypatch):
    server.headers = {"ETag": '"1"'}
    read(f"{server.url}/a.jsonl")
    FailingDisk(monkeypatch, cache_folder(), errno.EROFS, failing_from=0)
    assert read(f"{server.url}/a.jsonl") == ["café"]
    server.body, server.headers = b'{"text": "tea"}', {"ETag": '"2"'}
    with pytest.raises(RunError, match="Read-only file system"):
        read(f"{server.url}/a.jsonl")


def test_a_full_temporary_folder_is_named(cli, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copyfileobj", no_room)
    result = cli("train", "-", stdin=b"text")
    assert result.status == 1 and f"{tempfile.gettempdir()}: No space left on device" in result.err
