"""A server with several models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptcli.checkpoint.format import save_checkpoint
from gptcli.errors import InputError
from tests.rigged import loaded
from tests.serve.serving import refusal, serving_models, several, until
from tests.support import tiny_checkpoint, tiny_classifier

GREEDY = {"prompt": "The", "temperature": 0, "max_tokens": 8}


def text(served, **body):
    return served.complete(**GREEDY | body)["choices"][0]["text"]


def test_each_model_answers_under_its_name_and_is_loaded_once_when_first_asked_for():
    checkpoints = {"runs/a": tiny_checkpoint(), "b": tiny_checkpoint("gpt2"), "c": tiny_classifier()}
    expected = {
        name: loaded(checkpoints[name]).generate("The", temperature=0, max_tokens=8)[0].text
        for name in ("runs/a", "b")
    }
    assert expected["runs/a"] != expected["b"]
    loads = []
    with serving_models(several(checkpoints, loads.append)) as served, ThreadPoolExecutor() as pool:
        assert [card["id"] for card in served.http.get("/v1/models").json()["data"]] == list(checkpoints)
        assert served.http.get("/v1/models/a").json()["id"] == "runs/a"
        assert served.http.get("/health").json()["status"] == "ok"
        assert refusal(served.post(model="d", **GREEDY)) == (404, "model") and not loads
        names = ["b", "runs/a"] * 3
        assert list(pool.map(lambda name: text(served, model=name), names)) == [expected[n] for n in names]
        assert text(served) == text(served, model="a") == expected["runs/a"]
        assert sorted(loads) == ["b", "runs/a"]
        assert served.complete("/v1/classify", model="c", input="Hello")["model"] == "c"
        assert served.http.get("/playground/settings", params={"model": "b"}).json()["model"] == "b"
        shown = [served.complete("/playground/next", model=name)["candidates"] for name in ("a", "b")]
        assert shown[0] != shown[1]


def test_a_last_part_that_two_models_share_names_neither():
    with serving_models(several(dict.fromkeys(("a/best", "b/best")))) as served:
        assert refusal(served.post(model="best", **GREEDY)) == (404, "model")


def test_a_slow_or_failed_load_leaves_the_others_serving_and_is_tried_again():
    loads, may_fail = [], threading.Event()

    def before_load(name):
        loads.append(name)
        if loads == ["a", "b"]:
            assert may_fail.wait(60)
            raise InputError("It is damaged.")

    models = several({"a": tiny_checkpoint(), "b": tiny_checkpoint()}, before_load)
    with serving_models(models) as served, ThreadPoolExecutor() as pool:
        first = text(served)
        waiting = pool.submit(served.post, model="b", **GREEDY)
        until(lambda: "b" in loads)
        assert text(served) == first
        may_fail.set()
        assert refusal(waiting.result()) == (500, "model") and "It is damaged." in waiting.result().text
        assert text(served, model="b") == first


def test_the_server_stops_without_waiting_for_a_load():
    began, may_end = threading.Event(), threading.Event()
    models = several({"a": tiny_checkpoint()}, lambda name: (began.set(), may_end.wait(60)))
    with serving_models(models) as served:
        connection = served.begin(**GREEDY)
        assert began.wait(60)
    with connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 503")
    may_end.set()
    until(lambda: all(thread.name != "gptcli-load" for thread in threading.enumerate()))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-m", "runs/typo"], "no folder runs/typo"),
        (["-m", "typo.gguf"], "typo.gguf is missing"),
        (["-m", "ollama:typo"], "Ollama has no model typo"),
        (["-m", "other", "--adapter", "tuned"], "--adapter is for one model"),
    ],
)
def test_a_mistake_stops_the_start(cli, tmp_path, monkeypatch, flags, reason):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    save_checkpoint(tmp_path / "model", tiny_checkpoint())
    result = cli("serve", "--port", 0, "-m", "model", *flags)
    assert result.status == 2 and reason in result.err
