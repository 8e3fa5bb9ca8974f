"""Running a model on the native engine imports no torch, whose import would be most of a short command."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gptcli.export.huggingface import export_huggingface
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.rigged import saved, with_heads
from tests.support import ROOT, prose, tiny_checkpoint, tiny_classifier
from tests.training.tiny_runs import interrupted

pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")

# An import of torch ends the process, with a traceback that shows who asked for it.
WITHOUT_TORCH = """
import json, os, sys, traceback

def refuse_torch(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "torch":
        traceback.print_stack()
        os._exit(70)

sys.addaudithook(refuse_torch)
"""
COMMANDS = """
from gptcli.cli.main import run
sys.exit(any(run(line) for line in json.loads(sys.argv[1])))
"""


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", os.fspath(ROOT))


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_without_torch(cli, *lines):
    """Each command prints there what it prints here, where torch is loaded and the cache gets filled."""
    expected = [cli(*line) for line in lines]
    assert all(finished.status == 0 and finished.out for finished in expected), expected
    assert python(WITHOUT_TORCH + COMMANDS, json.dumps(lines)) == "".join(each.out for each in expected)


def generate(*more):
    return ["generate", "The miller", "--max-tokens", "8", "--seed", "1", *more]


def published():
    return replace(
        tiny_checkpoint("llama", hub_tokenizer("smollm"), context=256), chat_template=CHAT_TEMPLATE
    )


def test_the_guard_notices_torch():
    with pytest.raises(AssertionError, match="refuse_torch"):
        python(WITHOUT_TORCH + COMMANDS, json.dumps([generate("-m", saved(), "--engine", "torch")]))


def test_every_way_to_generate(cli):
    saved(with_heads(tiny_checkpoint()))
    ways = [
        ["--top-k", "9", "--top-p", "0.9", "--repetition-penalty", "1.2", "--num-samples", "3"],
        ["--heal"],
        ["--joint", "2"],
        ["--beams", "3"],
        ["--regex", "[a-z ]{3}"],
        ["--quantize", "int8"],
        *(["--draft", draft, "--temperature", "0"] for draft in ("lookup", "heads", "model")),
    ]
    assert_same_without_torch(cli, *(generate("-m", "model", *way) for way in ways))


def test_every_way_to_classify(cli):
    saved(published(), "chat"), saved(tiny_classifier())
    Path("rows.csv").write_text("text,label\nThe miller,card\nNobody,cash\n")
    assert_same_without_torch(
        cli,
        ["classify", "The miller", "-m", "model", "--json"],
        ["classify", "--rows", "rows.csv", "-m", "model", "--quantize", "int8"],
        ["classify", "The miller", "-m", "chat", "--choice", "yes", "--choice", "no"],
        ["eval", "rows.csv", "-m", "model"],
    )
    table = ["classify", "--rows", "rows.csv", "-m", "model", "--out", "done.csv"]
    assert "2 rows" in python(WITHOUT_TORCH + COMMANDS, json.dumps([table]))


def test_every_kind_of_model(cli, monkeypatch):
    saved()
    interrupted(lora=2, **{"from": "model"})
    assert (
        cli("export", "-m", "model", "--format", "gptcli", "--quantize", "int8", "--out", "int8").status == 0
    )
    export_huggingface(published(), Path("hf"), "bf16")
    assert_same_without_torch(
        cli,
        generate("-m", "int8"),
        generate("-m", "run"),  # which has only adapters
        generate("-m", "model", "--adapter", "run", "--quantize", "int8"),
        generate("-m", "hf", "--chat"),
        generate("-m", "hf", "--quantize", "int8"),
    )


def test_a_cached_hub_model_needs_no_network(cli, monkeypatch):
    repository = Path("hub/models--owner--name")
    export_huggingface(published(), repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    expected = cli(*generate("-m", repository / "snapshots" / "abc", "--quantize", "int8")).out
    monkeypatch.setenv("HF_HUB_CACHE", "hub")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    offline = "sys.addaudithook(lambda event, _: event.startswith('socket.') and os._exit(71))"
    line = generate("-m", "owner/name", "--quantize", "int8")
    assert python(WITHOUT_TORCH + offline + COMMANDS, json.dumps([line])) == expected


def test_every_task_of_eval(cli):
    saved(with_heads(tiny_checkpoint(context=64)))
    Path("a.txt").write_text(prose(12))
    Path("answer.jsonl").write_text('{"prompt": "Who?", "completion": " The miller"}')
    Path("preference.jsonl").write_text('{"prompt": "Who?", "chosen": "The miller", "rejected": "Nobody"}')
    Path("last-word.jsonl").write_text('{"text": "The miller paints the river"}')
    Path("choice.jsonl").write_text((ROOT / "data" / "choices.jsonl").read_text().splitlines()[0])
    tasks = [[f"{task}.jsonl", "--task", task] for task in ("answer", "preference", "last-word", "choice")]
    lines = [*tasks, ["a.txt"], ["a.txt", "--quantize", "int8", "--baseline", "model"]]
    assert_same_without_torch(cli, *(["eval", "-m", "model", *line] for line in lines))


def test_the_python_api_until_the_module_is_taken():
    Path("a.txt").write_text(prose(12))
    saved()
    script = """
import sys, gptcli
model = gptcli.load("model")
(sample,) = model.generate("The", seed=1, max_tokens=8)
assert "".join(model.stream("The", seed=1, max_tokens=8)) == sample.text
model.evaluate("a.txt")
assert "torch" not in sys.modules

module = model.module
import torch
logits = module(torch.tensor([model.tokenizer.encode("The")]))[:, -1]
assert isinstance(gptcli.sampling.probabilities(logits), torch.Tensor)
assert model.generate("The", temperature=0, max_tokens=1)[0].token_ids == [logits.argmax()]
module.head.weight.data[7] = 100 * module.head.weight.data[logits.argmax()]
assert model.generate("The", temperature=0, max_tokens=1)[0].token_ids == [7]
"""
    python(script)


def test_the_server(cli):
    pytest.importorskip("fastapi", reason="the extra `serve` is not installed")
    httpx = pytest.importorskip("httpx")
    assert cli(*generate("-m", saved(published()), "--quantize", "int8")).status == 0  # fills the cache
    line = ["serve", "-m", "model", "--quantize", "int8", "--port", "0", "--json"]
    command = [sys.executable, "-c", WITHOUT_TORCH + COMMANDS, json.dumps([line])]
    call = {"tools": [{"type": "function", "name": "f"}], "tool_choice": "required"}
    requests = {
        "/v1/responses": {"input": "Hi", "max_output_tokens": 4, "presence_penalty": 1} | call,
        "/v1/completions": {"prompt": "The", "max_tokens": 4, "n": 2, "echo": True, "logprobs": 2},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("/").status_code == 200
                assert http.post("/playground/next", json={"prompt": "The"}).status_code == 200
                for path, body in requests.items():
                    assert http.post(path, json=body).json()["usage"]["total_tokens"]
        finally:
            process.kill()
