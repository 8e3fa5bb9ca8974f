import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.rigged import loaded, reciting
from tests.serve.serving import Gate, head, refusal, serving, until
from tests.support import ROOT, tiny_checkpoint

LONG = {"max_tokens": 4096, "ignore_eos": True}


def test_a_crowd_shares_steps_and_each_gets_the_text_it_would_alone():
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    model = loaded(tiny_checkpoint(context=256), engine="native", threads=1)
    requests = [
        {"prompt": "A heron. " * 4 * seed, "seed": seed, "temperature": 0.5 + seed / 8, "top_k": 10 * seed}
        | {"max_tokens": 20 + seed, "ignore_eos": True}
        for seed in range(8)
    ]
    alone = [model.generate(**request)[0] for request in requests]
    gate = Gate(model)
    with serving(model=model, batch_size=6) as served, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda request: served.complete(**request, logprobs=0), requests)
        until(lambda: sum(map(served.http.get("/health").json().get, ["busy", "queued"])) == 8)
        gate.open()
        choices = [reply["choices"][0] for reply in replies]
    assert [choice["text"] for choice in choices] == [sample.text for sample in alone]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [each.logprobs for each in alone]
    assert max(gate.batches) == 6


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_drafts_save_passes_and_change_no_reply(draft):
    model = loaded(reciting(list(b"abcdefga")), device="cpu", threads=1)
    request = {
        "prompt": ["abcdefgabc", "ef"],
        "temperature": 0,
        "max_tokens": 60,
        "echo": True,
        "logprobs": 1,
    }
    gate = Gate(model)
    gate.open()
    results = []
    for how in ("none", model.name if draft == "model" else draft):
        with serving(model=model, draft=how) as served:
            gate.batches.clear()
            choices = served.complete(**request)["choices"]
            results.append(
                ([(each["text"], each["logprobs"]["tokens"]) for each in choices], len(gate.batches))
            )
    (plain, passes), (drafted, fewer) = results
    assert drafted == plain and fewer < passes


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_dropped_client_leaves_it_or_its_slot(stream):
    with serving(batch_size=1, limits={"queue": 2}) as served:
        gate = Gate(served.model)
        running = served.begin(stream=stream, **LONG)
        served.await_health(slots=1, busy=1)
        queued = served.begin(stream=stream, n=2, **LONG)
        served.await_health(busy=1, queued=2)
        response = served.post(stream=stream)
        assert refusal(response) == (429, None) and response.headers["retry-after"]
        queued.close()
        served.await_health(busy=1, queued=0)
        running.close()
        served.await_health(busy=0)
        gate.open()
        assert served.complete(max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert len(gate.batches) <= 1 + 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_let_go(stream):
    with serving(limits={"patience_seconds": 0.3, "open_requests": 1}) as served:
        gate = Gate(served.model)
        with served.begin(stream=stream, n=4, max_tokens=250, ignore_eos=True, logprobs=20) as stalled:
            served.await_health(busy=4)
            assert refusal(served.post()) == (429, None)
            gate.open()
            until(lambda: served.http.get("/v1/models").status_code == 200)
            served.await_health(busy=0)
            received = b"".join(iter(lambda: stalled.recv(1 << 16), b""))
    assert received.startswith(b"HTTP/1.1 200") and b"[DONE]" not in received and b'"usage"' not in received


def test_a_client_that_leaves_halfway_through_its_body_is_forgotten(caplog):
    with serving(limits={"open_requests": 1}) as served:
        with served.connect() as connection:
            connection.sendall(head("Content-Length: 10") + b"{")
            until(lambda: served.http.get("/v1/models").status_code == 429)
        until(lambda: served.http.get("/v1/models").status_code == 200)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_broken_weights_and_lack_of_memory_fail_the_request_but_not_the_server():
    def out_of_memory(*given):
        raise MemoryError

    with serving() as served:
        engine, forward = served.model._loaded.engine, served.model._loaded.engine.forward
        for broken, words in [
            (lambda *given: forward(*given) * float("nan"), "NaN"),
            (out_of_memory, "memory"),
        ]:
            engine.forward = broken
            for response in (
                served.post(n=2),
                served.post(prompt=[1, 2], echo=True, logprobs=0, max_tokens=0),
                served.post("/playground/next", prompt=words),
            ):
                assert refusal(response) == (500, None) and words in response.text
            with pytest.raises(Exception, match=words):
                list(served.client().completions.create(model=served.model.name, prompt="", stream=True))
        engine.forward = forward
        assert served.complete()["choices"]
        served.await_health(status="ok", busy=0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_worker_shows_and_leaves_no_one_waiting():
    with serving() as served:
        served.model._loaded.engine.forward = lambda *given: 1 / 0
        for path in ("/v1/completions", "/v1/completions", "/playground/next"):
            assert refusal(served.post(path)) == (503, None)
        health = served.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "down")


@pytest.mark.slow
def test_a_small_load_leaves_it_healthy():
    model = loaded(replace(tiny_checkpoint(context=1024), chat_template=DEFAULT_TEMPLATE)).name
    script = [sys.executable, ROOT / "scripts/benchmarks/serve_load.py", "--model", model, "--threads", "1"]
    done = subprocess.run([*script, "--requests", "200", "--clients", "8"], capture_output=True, text=True)
    assert done.returncode == 0 and "tool call" in done.stdout, done.stdout + done.stderr


def test_a_stuck_step_fails_requests_and_the_health_check_until_it_ends():
    model = loaded(device="cpu", threads=1)
    gate = Gate(model)
    with serving(model=model, limits={"step_seconds": 1}) as served:
        stuck = served.post(prompt="a")
        assert stuck.status_code == 503 and "stuck" in stuck.text
        assert served.http.get("/health").status_code == served.post(prompt="a").status_code == 503
        gate.open()
        served.await_health(status="ok")
        assert served.post(prompt="a").status_code == 200


def test_a_stuck_prompt_fails_requests_and_the_health_check_until_it_ends():
    model, released = loaded(device="cpu", threads=1), threading.Event()
    model.tokenizer.encode_prompt = lambda text: released.wait(60) and [1]
    with serving(model=model, limits={"text_seconds": 1}) as served:
        assert served.post(prompt="a").status_code == served.http.get("/health").status_code == 503
        released.set()
        served.await_health(status="ok")
        assert served.post(prompt="a").status_code == 200
