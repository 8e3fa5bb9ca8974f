"""The recipes, sample data and scripts that come with the project run as they are."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gptcli.config.loading import load_config, recipes
from tests.support import ROOT, prose

SMALL = [
    "--set",
    "model.layers=1",
    "--set",
    "model.context=16",
    "--set",
    "train.batch_size=2",
    "--steps",
    "2",
]


def test_the_recipes_are_found_by_name():
    assert {"shakespeare", "shakespeare-char", "classic", "gpt2"} <= recipes().keys()


@pytest.mark.parametrize("recipe", recipes())
def test_a_recipe_trains_and_samples_on_a_path_that_replaces_its_url(cli, recipe):
    assert "#sha256=" in load_config(recipe).data.path[0]
    Path("text.txt").write_text("ROMEO:\n" + prose(), encoding="utf-8")
    offline = ["--set", "tokenizer.kind=byte", "--set", "model.width=96"] if recipe == "gpt2" else []
    trained = cli("train", "text.txt", "-c", recipe, *SMALL, *offline, "--json")
    assert (trained.status, trained.json["steps"]) == (0, 2)
    sample = cli("generate", "-c", recipe, "--max-tokens", "3", "--ignore-eos", "--json")
    assert len(sample.json["token_ids"]) == 3


def test_the_sample_data_is_read(cli):
    data = ROOT / "data"
    assert cli("train", str(data / "fables.txt"), "--steps", "2", "--set", "model.context=80").status == 0
    assert cli("eval", str(data / "notes.jsonl"), "--json").json["bytes"] == sum(
        len(json.loads(line)["text"].encode()) for line in (data / "notes.jsonl").read_bytes().splitlines()
    )
    assert cli("eval", str(data / "choices.jsonl"), "--task", "choice", "--json").json["examples"] == 3
    assert len(cli("generate", "--prompts", str(data / "prompts.txt"), "--json").json_lines) == 3
    assert cli("train", str(data / "chats.jsonl"), "--from", "runs/fables", "--steps", "2").status == 0


def test_the_ci_example_passes_a_good_model_and_stops_at_a_missed_gate():
    Path("text.txt").write_text(prose(), encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def job(gate):
        command = [ROOT / "scripts" / "ci_example.sh", "text.txt", "run", gate, "40"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    status, (summary, score, sample) = job("2")
    assert (status, summary["steps"], sample["seed"]) == (0, 40, 1)
    assert score["bits_per_byte"] == pytest.approx(summary["val_bits_per_byte"])
    assert job("0.01") == (3, [summary, score])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default torch has no CUDA")
@pytest.mark.parametrize(
    ("has_card", "named", "is_reachable", "indexes"),
    [
        (False, "", True, ["https://download.pytorch.org/whl/cpu"]),
        (False, "", False, ["https://download.pytorch.org/whl/cpu"]),
        (True, "", True, []),
        (False, "file:///mine", True, ["file:///mine"]),
    ],
)
def test_the_setup_takes_the_build_of_torch_that_suits_the_machine(has_card, named, is_reachable, indexes):
    for name in ["scripts/setup.sh", "pyproject.toml", "CMakeLists.txt", "constraints.txt"]:
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    stand_ins = {
        "python": f'echo "$*" >> calls; case "$*" in *--index-url*) exit {int(not is_reachable)};; esac',
        "pip": "",
        "nvidia-smi": f"exit {int(not has_card)}",
    }
    for folder in ("gptcli/kernels", ".venv/bin"):
        Path(folder).mkdir(parents=True)
    for name, script in stand_ins.items():
        Path(".venv/bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path(".venv/bin", name).chmod(0o755)
    environment = {"PATH": f"{Path('.venv/bin').resolve()}:{os.environ['PATH']}", "TORCH_INDEX_URL": named}
    finished = subprocess.run(
        ["scripts/setup.sh"], env=environment, capture_output=True, text=True, check=True
    )
    calls = Path("calls").read_text()
    assert re.findall(r"--index-url (\S+)", calls) == indexes and "--editable ." in calls
    assert ("cannot be reached" in finished.stderr) != is_reachable
