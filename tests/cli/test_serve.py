import importlib.util
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from gptcli.serve.address import listen
from tests.rigged import saved

pytest.importorskip("fastapi", reason="the extra `serve` is not installed")
httpx = pytest.importorskip("httpx")


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("GPTCLI_API_KEY", raising=False)


@contextmanager
def started(*arguments, program=("-m", "gptcli")):
    command = [sys.executable, *program, "serve", "--port", "0", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_what_generate_writes_until_a_signal(cli, monkeypatch, number):
    settings = ["-m", saved(), "--seed", "7", "--set", "generate.top_k=5", "--set", "generate.max_tokens=9"]
    monkeypatch.setenv("GPTCLI_API_KEY", "sesame")
    with started(*settings) as (process, bound), httpx.Client(base_url=bound["url"], trust_env=False) as http:
        assert bound == {"url": bound["url"], "host": "127.0.0.1", "port": bound["port"], "model": "model"}
        assert http.get("/v1/models").status_code == 401
        http.headers["authorization"] = "Bearer sesame"
        assert http.get("/v1/models", headers={"host": "example.test"}).status_code == 403
        (choice,) = http.post("/v1/completions", json={"prompt": "The"}).json()["choices"]
        assert choice["text"] == cli("generate", "The", *settings, "--json").json["text"]

        endless = {"n": 15, "max_tokens": 4096, "ignore_eos": True, "stream": True, "logprobs": 20}
        with http.stream("POST", "/v1/completions", json=endless):  # and never read
            process.send_signal(number)
            assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 128 + number


def test_sigterm_ends_a_server_whose_work_never_ends():
    endless = """
from gptcli.cli.main import main
from gptcli.tokenizer.base import Tokenizer

def encode_prompt(self, text, sound=Tokenizer.encode_prompt):
    if text == "spin":
        print("spinning", flush=True)
    while text == "spin":
        pass
    return sound(self, text)

Tokenizer.encode_prompt = encode_prompt
main()
"""
    with ThreadPoolExecutor(1) as pool, started("-m", saved(), program=("-c", endless)) as (process, bound):
        url = bound["url"] + "/v1/completions"
        reply = pool.submit(httpx.post, url, json={"prompt": "spin"}, timeout=60, trust_env=False)
        assert process.stdout.readline() == "spinning\n"
        process.terminate()
        assert (process.wait(timeout=30), process.stderr.read()) == (143, "")
        assert reply.result().status_code == 503


def test_connections_send_small_writes_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        finished = cli("serve", "-m", "runs/none", "--port", taken.getsockname()[1])
    assert (
        (finished.status, finished.out) == (2, "") and "in use" in finished.err and "--port" in finished.err
    )


@pytest.mark.parametrize(("more", "warned"), [([], True), (["--api-key", "sesame"], False)])
def test_another_host_without_a_key_gets_a_warning(cli, monkeypatch, more, warned):
    from gptcli.serve import address

    monkeypatch.setattr(address, "is_loopback", lambda host: False)  # no test listens beyond loopback
    assert ("--api-key" in cli("serve", "--port", 0, *more).err) == warned


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--api-key", ""], "--api-key"),
        (["--port", "70000"], "--port"),
        (["--host", "a" * 70], "--host"),
        (["--set", "generate.beams=2"], "generate.beams"),
        (["--set", "generate.joint=2"], "generate.joint"),
        (["--set", "generate.max_tokens=5000"], "4,096"),
    ],
)
def test_refusals(cli, arguments, words):
    finished = cli("serve", *arguments)
    assert (finished.status, finished.out) == (2, "") and words in finished.err


def test_a_draft_that_the_model_lacks_is_refused_at_the_start(cli):
    finished = cli("serve", "-m", saved(), "--port", 0, "--draft", "heads")
    assert (finished.status, finished.out) == (2, "") and "no heads" in finished.err


def test_the_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    finished = cli("serve")
    assert finished.status == 2 and 'pip install ".[serve]"' in finished.err
