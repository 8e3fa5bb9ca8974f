"""What holds for every command. The tests that start a process are those where a real one matters."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.main import get_command

import gptcli
from gptcli.cli.main import build_app
from gptcli.kernels import training
from tests.rigged import reciting, saved
from tests.support import ROOT, prose

COMMANDS = ["train", "generate", "eval", "export"]


def start(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdin=subprocess.DEVNULL, **pipes)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_examples(cli, command):
    finished = cli(command, "--help")
    assert finished.status == 0 and f"gptcli {command} " in finished.out.partition("Examples:")[2]


def test_no_flag_has_its_own_name_as_its_metavar():
    """Typer 0.27 would then spell the flag in capitals."""
    commands, alike = [get_command(build_app())], []
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        flags = [flag for flag in command.params if flag.opts == [f"--{flag.name}"]]
        alike += [(command.name, flag.name) for flag in flags if flag.name.upper() == flag.metavar]
    assert len(commands) > len(COMMANDS) and not alike


def version_report(cli):
    first, *others = cli("--version").out.splitlines()
    assert first == f"gptcli {gptcli.__version__}"
    return dict(re.split("  +", line) for line in others)


def test_the_version_names_torch_the_device_and_the_kernels_in_use(cli, monkeypatch):
    inference = pytest.importorskip("gptcli.kernels._inference")
    monkeypatch.setenv("GPTCLI_TRAINING_KERNELS", slowest := training.instruction_sets()[-1])
    report = version_report(cli)
    assert (report["torch"], report["training kernels"]) == (torch.__version__, slowest)
    assert report["inference kernels"] == inference.usable_kernels()[0]
    assert report["device"].startswith("cpu, ") != torch.cuda.is_available()


def test_the_version_says_when_the_kernels_are_missing(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gptcli.kernels._inference", None)
    monkeypatch.setattr(training, "extension", lambda: None)
    report = version_report(cli)
    assert report["inference kernels"] == report["training kernels"] == "none, so PyTorch does their work"


def test_bad_usage(cli):
    finished = cli("generate", "--temprature", 1)
    assert (finished.status, finished.out) == (2, "") and "--temperature" in finished.err


def test_help_completion_and_config_errors_need_no_torch():
    Path("c.yaml").write_text("model:\n  n_layer: 2\n")
    lines = [["--help"], *([command, "--help"] for command in COMMANDS)]
    lines += [[command, "-c", "c.yaml"] for command in ("train", "generate", "eval")]
    lines += [["export", "--format", "hf", "--out", "c.yaml"]]
    script = f"""
import os, sys
from gptcli.cli.main import run
statuses = [run(line) for line in {lines}]
os.environ.update(_GPTCLI_COMPLETE="complete_bash", COMP_WORDS="gptcli generate --temp", COMP_CWORD="2")
run([])
print(statuses, "torch" in sys.modules)
"""
    out, _ = start("-c", script).communicate(timeout=60)
    assert out.decode().splitlines()[-2:] == ["--temperature", f"{[0] * 5 + [2] * 4} False"]


def test_debug_shows_the_traceback(cli, monkeypatch):
    monkeypatch.setenv("GPTCLI_DEBUG", "1")
    with pytest.raises(gptcli.InputError, match="top_p"):
        cli("generate", "--top-p", 2)


@pytest.mark.parametrize(("no_color", "label"), [("", "\x1b[31merror: \x1b[0m"), ("1", "error: ")])
def test_colour_is_for_terminals_that_want_it(cli, monkeypatch, no_color, label):
    monkeypatch.setenv("NO_COLOR", no_color)
    assert cli("generate", "--top-p", 2).err.startswith("error: --top-p")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli("generate", "--top-p", 2).err.startswith(f"{label}--top-p")


def test_a_message_may_quote_what_cannot_be_printed(cli):
    Path("p.jsonl").write_text('{"\\ud800": 1}')
    finished = cli("generate", "--prompts", "p.jsonl")
    assert finished.status == 2 and "found are: \ufffd." in finished.err


def test_an_ascii_locale_does_not_change_the_output():
    model = saved(reciting([*"é中🙂".encode(), 256]))
    Path("c.yaml").write_text("generate:\n  prompt: é\n", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = start("-m", "gptcli", "generate", "-m", model, "-c", "c.yaml", **locale)
    assert (*process.communicate(timeout=60), process.returncode) == ("é中🙂\n".encode(), b"", 0)


@pytest.mark.parametrize(
    ("end", "status"),
    [
        pytest.param(lambda process: process.stdout.close(), 0, id="closed pipe"),
        pytest.param(lambda process: process.send_signal(signal.SIGTERM), 143, id="SIGTERM"),
    ],
)
def test_a_closed_pipe_or_a_signal_ends_generation_quietly(end, status):
    with start("-m", "gptcli", "generate", "a", "-m", saved(reciting(b"aba")), "--max-tokens=1e9") as process:
        try:
            assert process.stdout.read(5) == b"ababa"
            end(process)
            assert (process.wait(timeout=60), process.stderr.read()) == (status, b"")
        finally:
            process.kill()


def test_ctrl_c_exits_with_130(cli, monkeypatch):
    monkeypatch.setattr(
        "gptcli.generation.logits.TokenChooser.choose",
        lambda *arguments, **settings: signal.default_int_handler(signal.SIGINT, None),
    )
    assert cli("generate", "-m", saved()).status == 130


def test_generate_and_eval_need_no_flags_after_train(cli):
    assert cli("generate").status == cli("eval").status == 2
    Path("my [old] café.txt").write_bytes(prose().replace("\n", "\r\n").encode("utf-16"))
    trained = cli("train", "my [old] café.txt", "--steps", 2, "--json").json
    sample, score = cli("generate", "--max-tokens", 3, "--json"), cli("eval", "--json")
    assert sample.json["model"] == score.json["model"] == trained["run"]
    assert sample.err == f"Using {trained['run']}, the newest run.\n"
    assert score.err == sample.err + f"Scoring the validation text of {trained['run']}.\n"
    assert score.json["loss"] == pytest.approx(trained["val_loss"], rel=1e-4)

    clean = cli("train", "-", "--steps", 2, "--json", stdin=prose().encode()).json
    assert (clean["train_loss"], clean["val_loss"]) == (trained["train_loss"], trained["val_loss"])
