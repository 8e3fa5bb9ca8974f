import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pretrained import CHAT_TEMPLATE
from tests.support import ROOT, prose
from tests.training.tiny_runs import (
    chat,
    config_file,
    files,
    make_base,
    metrics,
    records_file,
    same_weights,
    saved_steps,
    text_file,
)

FIELDS = {"run", "steps", "best_step", "tokens", "parameters", "seconds", "tokens_per_second"}
FIELDS |= {"train_loss", "val_loss", "val_bits_per_byte", "stop_reason"}


def test_json_has_the_documented_fields_and_agrees_with_eval(cli):
    done = cli("train", text_file(), "-c", config_file(), "--device", "cpu", "--json")
    assert (done.status, len(done.json_lines)) == (0, 1)
    assert done.json.keys() >= FIELDS
    score = cli("eval", "--device", "cpu", "--json").json
    assert (score["loss"], score["bits_per_byte"]) == (done.json["val_loss"], done.json["val_bits_per_byte"])


def test_it_prints_its_plan_a_sample_and_the_next_command(cli):
    done = cli("train", text_file(), "-c", config_file(), "--out", "my run")
    assert "1 layer, width 32, 2 heads, context 16" in done.err
    assert "10 steps of 4 sequences" in done.err
    assert done.err.splitlines()[-1].startswith("Next: gptcli generate -m 'my run'")
    again = cli("train", "--resume", "my run", "--json")
    assert "has finished already" in again.err
    assert again.json["sample"].strip() in done.out
    assert f"{again.json['val_bits_per_byte']:.4f} bits/byte" in done.out


@pytest.mark.parametrize("source", ["file", "stdin", "from"])
def test_the_resolved_config_reruns_from_anywhere(source, cli, monkeypatch):
    arguments = {"file": ["text.txt"], "stdin": ["-"], "from": ["--from", "base"]}[source]
    text_file(sentences=150)
    if source == "from":
        cli("train", "text.txt", "-c", config_file(), "--out", "base")
    first = cli(
        "train", *arguments, "--steps", 6, "--device", "cpu", "--out", "first", stdin=prose(150).encode()
    )
    assert first.status == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = cli("train", "-c", "../first/config.yaml", "--out", "again")
    assert again.status == 0
    assert "warning" not in again.err
    assert same_weights("../first", "again")
    assert metrics("../first") == metrics("again")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "There is no file or folder missing.txt"),
        (["short.txt"], "short.txt"),
        (["text.txt", "--val", "missing.txt"], "missing.txt"),
        (["text.txt", "--set", "model.width=30", "--set", "model.heads=4"], "must be divisible"),
        (["text.txt", "--set", "model.width=30", "--set", "model.heads=2"], "must be even"),
        (["text.txt", "--set", "model.width=1e7"], "GB of memory"),
        (["text.txt", "--set", "model.layers=1e12"], "GB of memory"),
        (["text.txt", "--set", "model.mlp_width=1e12"], "GB of memory"),
        (["text.txt", "--set", "model.context=1e9"], "needs 1,000,000,001"),
        (["text.txt", "--set", "train.batch_size=1e12"], "Lower train.batch_size"),
        (["text.txt", "--set", "train.precision=fp16", "--device", "cpu"], "fp16 is for GPUs"),
        (["text.txt", "--device", "cuda"], "There is no device cuda here. Available:"),
        (["text.txt", "--lora", "4"], "Name one with --from"),
        (["text.txt", "--from", "runs/nothing"], "There is no folder runs/nothing"),
        (["text.txt", "--resume-if-exists"], "needs --out"),
        (["--val", "text.txt"], "--val needs training text"),
        (["--resume", "nothing"], "no run to resume"),
    ],
)
def test_a_refusal_writes_nothing(arguments, message, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    text_file()
    Path("short.txt").write_text("ab")
    before = files()
    done = cli("train", *arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert files() == before


def test_a_run_that_diverges_exits_with_1(cli):
    done = cli("train", text_file(), "-c", config_file(lr=1e30, optimizer="adamw"), "--json")
    assert (done.status, done.out) == (1, "")
    assert "diverged at step" in done.err


def test_the_default_run_needs_no_text_and_exports(cli):
    assert cli("train", "--steps", 3, "--json").json["run"] == str(Path("runs/python"))
    assert cli("export", "--format", "gguf", "--quantize", "int4", "--out", "model.gguf").status == 0
    assert Path("model.gguf").read_bytes()[:4] == b"GGUF"
    assert cli("export", "--format", "hf", "--out", "hf").status == 0
    ours, exported = (
        cli("generate", "The", "-m", name, "--seed", 1, "--max-tokens", 8, "--json").json
        for name in ("runs/python", "hf")
    )
    assert ours["token_ids"] == exported["token_ids"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_run_and_ends_the_process(number, status, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = ["train", text_file(), "-c", config_file(steps=10**6, eval_every=50), "--out", "run", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "gptcli", *command], **pipes) as process:
        try:
            assert any("validation loss" in line for line in process.stderr)
            process.send_signal(number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == status
    assert f'"steps": {saved_steps()[-1]},' in out
    assert '"stop_reason": "signal"' in out
    assert "gptcli train --resume run" in err
    assert metrics()[-1]["step"] == saved_steps()[-1]


def test_epochs_and_the_learning_rate_have_flags(cli):
    make_base(CHAT_TEMPLATE)
    data = records_file([chat(f"{n} and {n}?", f"It is {2 * n}.") for n in range(40)])
    arguments = ["--from", "base", "--set", "train.batch_size=4", "--out", "run", "--json"]
    assert cli("train", data, *arguments, "--epochs", 2, "--lr", 0.002).json["steps"] == 2 * 36 // 4
    assert max(line["lr"] for line in metrics(having="lr")) == pytest.approx(0.002)
