"""A full disk or a denied write, at each stage. `pytest -s` prints the stages."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import gptcli
from gptcli.checkpoint.format import load_checkpoint
from tests.faults.failing_disk import FailingDisk
from tests.training.tiny_runs import (
    config_file,
    files,
    interrupted,
    metrics,
    same_weights,
    saved_steps,
    text_file,
    train,
)

FAULTS = pytest.mark.parametrize(
    "code", [errno.ENOSPC, pytest.param(errno.EACCES, marks=pytest.mark.slow)], ids=["full", "denied"]
)
SHORT = {"steps": 3, "eval_every": 1}


class Stop(BaseException):
    pass


def assert_as_unbroken(run="run"):
    assert same_weights("whole", run)
    assert metrics("whole") == metrics(run)


def names(run):
    return {path.relative_to(run) for path in files(run)}


@FAULTS
def test_each_stage_of_a_save_and_its_pruning(code, caplog):
    train("whole", **SHORT)
    interrupted("start", at=1, **SHORT)
    earlier = files("start/checkpoints/step-000001").values()

    def save_step_two(failing_from=None):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("start", "run")
        disks = []
        caplog.clear()

        def listener(event):
            if isinstance(event, gptcli.Stepped) and event.step == 2:
                disks.append(FailingDisk(patch, "run", code, failing_from))
            elif isinstance(event, gptcli.Stepped):
                patch.undo()
                raise Stop

        with pytest.MonkeyPatch.context() as patch, pytest.raises((gptcli.RunError, Stop)) as caught:
            gptcli.train(resume="run", on_event=listener)
        return disks[0].stages, caught.value

    stages, _ = save_step_two()
    print(len(stages), "stages:", *stages, sep="\n  ")
    assert {stage.split()[0] for stage in stages} >= {
        "write",
        "save_file",
        "fsync",
        "replace",
        "rename",
        "rmdir",
    }
    resumed = set()
    for number, stage in enumerate(stages):
        _, ending = save_step_two(number)
        if isinstance(ending, Stop):  # only the pruning failed
            assert 2 in saved_steps(), stage
            assert saved_steps() == [2] or "Could not remove the old checkpoint" in caplog.text, stage
        else:
            assert str(ending).startswith(f"Could not write run{os.sep}"), stage
            assert str(ending).count(os.strerror(code)) == 1, stage
            assert sorted(files("run/checkpoints/step-000001").values()) == sorted(earlier), stage
            assert code != errno.ENOSPC or not list(Path("run").rglob("*.partial")), stage
        left = frozenset((path, len(content or b"")) for path, content in files("run/checkpoints").items())
        if (state := (left, len(Path("run/metrics.jsonl").read_bytes().splitlines()))) not in resumed:
            resumed.add(state)  # many stages leave the same behind
            gptcli.train(resume="run")
            assert_as_unbroken()
            assert names("run") == names("whole"), stage


@pytest.mark.slow
@FAULTS
def test_each_write_of_a_whole_run(code, cli):
    command = ("train", text_file(), "-c", config_file(steps=2, eval_every=1), "--resume-if-exists", "--out")
    with pytest.MonkeyPatch.context() as patch:
        stages = FailingDisk(patch, "whole").stages
        assert cli(*command, "whole").status == 0
    for number, stage in enumerate(stages):
        shutil.rmtree("run", ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            FailingDisk(patch, "run", code, number)
            failed = cli(*command, "run")
        if failed.status:
            assert os.strerror(code) in failed.err.splitlines()[-1], stage
        else:
            assert ".lock" in stage or (
                ".partial" in stage and stage.startswith(("rmdir", "unlink"))
            )  # tidying up
        assert cli(*command, "run").status == 0, stage
        assert_as_unbroken()
        assert names("run") == names("whole"), stage
    print(len(stages), "stages")


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
def test_a_real_disk_that_fills_at_any_point(small_disk):
    train("whole", **SHORT)
    interrupted("start", at=1, **SHORT)
    run, ballast, failures = small_disk / "run", small_disk / "ballast", 0
    for room in range(0, 1 << 20, 8192):
        shutil.copytree("start", run)
        ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        try:
            gptcli.train(resume=run)
            break
        except gptcli.RunError as error:
            assert str(error).startswith(f"Could not write {run}")
            assert str(error).endswith(": No space left on device.")
            failures += 1
        assert not list(run.rglob("*.partial"))
        load_checkpoint(run / "checkpoints" / f"step-{saved_steps(run)[-1]:06d}")
        ballast.unlink()
        gptcli.train(resume=run)
        assert_as_unbroken(run)
        shutil.rmtree(run)
    assert_as_unbroken(run)
    assert failures > 10
    print(failures, "sizes were too small")
