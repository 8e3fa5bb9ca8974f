import shutil
from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.runs import RunFolder
from tests.support import ROOT
from tests.training.tiny_runs import files, interrupted, saved_steps, text_file, train


def overtrained(out="runs/a", **changes):
    """A finished run whose best checkpoint is not its last: the validation text is unlike the rest."""
    Path("other.txt").write_text("ZQ9#XJ7@" * 20)
    summary = train(out, val="other.txt", **changes)
    assert saved_steps(out) == [summary.best_step, summary.steps]
    return summary


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_each_run_is_listed_with_its_state_and_left_as_it_is(cli):
    summary = train("runs/done")
    interrupted("runs/sweep/stopped")
    shutil.copytree("runs/sweep/stopped", "runs/busy")
    shutil.copytree("runs/done", "runs/broken")
    weights = RunFolder(Path("runs/broken")).checkpoint(summary.best_step) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    Path("runs/notes").mkdir()
    Path("runs/notes/circle").symlink_to("..")
    Path("runs/todo.txt").write_text("not a run")
    before = files("runs")

    with RunFolder(Path("runs/busy")).locked():
        listed, shown = cli("runs", "--json"), cli("runs")
        refused = cli("runs", "--clean", "runs/broken", "runs/busy", "runs/sweep/stopped", "runs/notes")
    rows = {row["run"]: row for row in listed.json_lines}
    assert {name: row["state"] for name, row in rows.items()} == {
        "runs/broken": "damaged",
        "runs/busy": "training",
        "runs/done": "finished",
        "runs/sweep/stopped": "unfinished",
    }
    assert rows["runs/done"] == {
        "run": "runs/done",
        "state": "finished",
        "data": "text.txt",
        "parameters": summary.parameters,
        "steps": 10,
        "val_bits_per_byte": summary.val_bits_per_byte,
        "val_accuracy": None,
        "val_reward": None,
        "bytes": size("runs/done"),
        "problem": None,
    }
    stopped = rows["runs/sweep/stopped"]
    assert (stopped["parameters"], stopped["val_bits_per_byte"]) == (summary.parameters, None)
    assert stopped["steps"] == saved_steps("runs/sweep/stopped")[-1]
    assert listed.status == 0 and str(weights) in listed.err
    assert [line.split()[:3] for line in shown.out.splitlines()[1:]] == [
        [name, row["state"], "text.txt"] for name, row in rows.items()
    ]
    assert (refused.status, refused.out) == (2, "")
    for said in ("is damaged", "is training", "is unfinished", "is not a run"):
        assert said in refused.err
    assert files("runs") == before
    assert cli("runs", "runs/done", "--json").json_lines == [rows["runs/done"]]


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "validation.jsonl", "checkpoints"])
def test_a_run_that_has_lost_a_part_is_damaged(cli, name):
    train("runs/a")
    Path("runs/a", name).rename("elsewhere")
    row = cli("runs", "--json").json
    assert row["state"] == "damaged" and name in row["problem"]


def test_no_runs_is_no_error_but_a_wrong_name_is(cli):
    empty = cli("runs", "--json")
    assert (empty.status, empty.out) == (0, "") and "no run" in empty.err
    assert cli("runs", "nowhere").status == cli("runs", "--clean").status == 2
    assert cli("runs", "--clean", "nowhere").status == 2
    assert not files()


def test_a_cleaned_run_keeps_its_best_checkpoint_and_works_as_before(cli):
    summary = overtrained()
    own = [Path("runs/a/notes.md"), Path("runs/a/checkpoints/step-000004.backup/model.safetensors")]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    commands = [
        ("eval", "-m", "runs/a", "--json"),
        ("generate", "-m", "runs/a", "--seed", 1, "--max-tokens", 5),
        ("inspect", "run", "runs/a", "--json"),
        ("train", "--resume", "runs/a", "--json"),
    ]
    before, size_before = [cli(*command) for command in commands], size("runs/a")

    cleaned = cli("runs", "--clean", "runs/a", "--json")
    assert (cleaned.status, cleaned.err) == (0, "")
    assert cleaned.json["freed_bytes"] == size_before - size("runs/a") > 0
    assert (cleaned.json["state"], cleaned.json["steps"]) == ("finished", summary.steps)
    assert saved_steps("runs/a") == [summary.best_step]
    assert not list(Path("runs/a").rglob("trainer.safetensors"))
    assert [path.read_text() for path in own] == ["mine", "mine"]
    assert [cli(*command) for command in commands] == before
    further = cli("train", "--from", "runs/a", "--steps", 1, "--batch-size", 2, "--out", "runs/b")
    assert further.status == 0 and "warning" not in further.err
    assert "nothing to remove" in cli("runs", "--clean", "runs/a").out


def test_a_cleaned_lora_run_gives_the_same_scores(cli):
    train("base")
    train("runs/a", text_file("more.txt", seed=1), **{"from": "base", "lora": 2})
    before = cli("eval", "--json")
    assert cli("runs", "--clean", "runs/a").status == 0
    assert cli("eval", "--json") == before and len(saved_steps("runs/a")) == 1


def test_nothing_is_removed_if_the_best_weights_fail_their_checksum(cli):
    summary = overtrained()
    weights = RunFolder(Path("runs/a")).checkpoint(summary.best_step) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    before = files("runs")
    finished = cli("runs", "--clean", "runs/a")
    assert finished.status == 2 and "checksum" in finished.err and files("runs") == before


@pytest.mark.parametrize("reason", ["it holds notes.txt", "was started from it"])
def test_a_checkpoint_that_the_user_still_needs_is_kept(cli, reason):
    summary = overtrained()
    last = RunFolder(Path("runs/a")).checkpoint(summary.steps)
    if "notes" in reason:
        (last / "notes.txt").write_text("mine")
    else:
        interrupted("runs/b", **{"from": str(last), "lora": 2})
    before = files(last)
    finished = cli("runs", "--clean", "runs/a")
    assert finished.status == 0 and reason in finished.err and files(last) == before


def test_a_run_of_format_1_is_listed_and_cleaned(cli):
    shutil.copytree(ROOT / "tests/formats/version_1", "old")
    assert cli("runs", "old", "--json").json["state"] == "unfinished"
    summary = gptcli.train("old/text.txt", resume="old/run")
    assert cli("runs", "--clean", "old/run").status == 0
    assert gptcli.load("old/run").evaluate().loss == pytest.approx(summary.val_loss, rel=1e-4)
