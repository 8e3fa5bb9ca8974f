"""A job that writes a table meets kills, a failing disk, other settings and other writers."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gptcli.api import completing
from gptcli.api.loaded import LoadedModel
from gptcli.api.tables import TableJob, in_batches
from gptcli.cli.meter import Meter
from gptcli.config.schema import DataConfig, WithModel
from gptcli.data.tables import Table, Template
from gptcli.generation.scheduler import Scheduler
from tests.faults.failing_disk import FailingDisk
from tests.rigged import saved
from tests.support import tiny_checkpoint

COMMAND = ["generate", "-m", "model", "--prompts", "in.csv", "--template", "Q {text}", "--max-tokens", "8"]
JOURNAL = Path(".out.csv.job/rows")
posix = pytest.mark.skipif(os.name == "nt", reason="Windows has neither these signals nor these permissions")


def write_rows(count):
    Path("in.csv").write_text("id,text\n" + "".join(f"{n:03},{'x' * (n % 7)}\n" for n in range(count)))


@pytest.fixture
def job(cli, monkeypatch):
    """Runs the command. `at` has something to do when a number of rows are done."""
    saved()
    write_rows(20)

    def command(*more, out="out.csv", at=None):
        actions = dict(at or {})
        with monkeypatch.context() as patch:
            patch.setattr(
                Meter,
                "show",
                lambda _, share, status: actions.pop(int(status.split()[0].replace(",", "")), int)(),
            )
            return cli(*COMMAND, "--out", out, *more)

    return command


def interrupt():
    raise KeyboardInterrupt


def same(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_job_that_is_interrupted_again_and_again_equals_an_unbroken_one(job, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    flags, out = ["--seed", 1, "--num-samples", 2], f"out.{suffix}"
    job(*flags, out=f"whole.{suffix}")
    for done, slots in ((1, 2), (8, 5), (20, 1)):
        stopped = job(*flags, "--batch-size", slots, out=out, at={done: interrupt})
        assert stopped.status == 130 and "carries on" in stopped.err and not Path(out).exists()
    assert "20 of 20 rows are done" in job(*flags, out=out).err
    assert same(out, f"whole.{suffix}")


def test_on_torch_a_job_carries_on_with_the_batches_of_an_unbroken_one(job, monkeypatch):
    monkeypatch.setattr(completing, "_TORCH_STRETCH", 8)
    batches, step = [], Scheduler.step

    def watched(self):
        batches.append({each.index: (slot, len(each.window)) for each, slot in self._active.items()})
        return step(self)

    monkeypatch.setattr(Scheduler, "step", watched)
    flags = ["--seed", 1, "--engine", "torch", "--batch-size", 3]
    job(*flags, out="whole.csv")
    unbroken = batches.copy()
    job(*flags, at={12: interrupt})
    batches.clear()
    job(*flags)
    assert min(batches[0]) == 8 and batches == unbroken[-len(batches) :] and same("out.csv", "whole.csv")


def test_an_unset_seed_is_drawn_once_for_each_job(job):
    job(at={3: interrupt})
    shutil.copytree(JOURNAL.parent, ".twin.csv.job")
    job(at={9: interrupt})
    for out in ("out.csv", "twin.csv", "other.csv"):
        job(out=out)
    assert same("out.csv", "twin.csv") and not same("out.csv", "other.csv")


@pytest.mark.parametrize("damage", [lambda rows: rows[:-1], lambda rows: rows[:90] + b"\0" + rows[91:]])
def test_the_rows_from_a_torn_line_on_are_done_again(job, damage):
    job("--seed", 1, out="whole.csv")
    job("--seed", 1, at={9: interrupt})
    JOURNAL.write_bytes(damage(JOURNAL.read_bytes()))
    assert job("--seed", 1).status == 0 and same("out.csv", "whole.csv")


@posix
def test_real_kills(job):
    write_rows(3000)
    job("--seed", 1, out="whole.csv")
    command = [sys.executable, "-m", "gptcli", *COMMAND, "--seed", "1", "--out", "out.csv"]
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        size = JOURNAL.stat().st_size if JOURNAL.exists() else 0
        with subprocess.Popen(command) as process:
            while process.poll() is None and not (JOURNAL.exists() and JOURNAL.stat().st_size > size):
                time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            rival = job("--seed", 1)
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
        assert rival.status == 2 and "Another process" in rival.err
        assert process.returncode == status and not Path("out.csv").exists()
    assert "Carrying on" in job("--seed", 1).err and same("out.csv", "whole.csv")


@pytest.mark.parametrize(
    ("suffix", "code"), [("csv", errno.ENOSPC), ("csv", errno.EIO), ("parquet", errno.ENOSPC)]
)
def test_a_disk_that_fails_at_each_stage(job, suffix, code):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    write_rows(3)
    out, whole = f"disk/out.{suffix}", f"whole.{suffix}"

    def attempt(failing_from):
        shutil.rmtree("disk", ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            disk = FailingDisk(patch, "disk", code, failing_from)
            return job("--seed", 1, out=out), disk.stages

    job("--seed", 1, out=whole)
    _, stages = attempt(None)
    assert {stage.split()[0] for stage in stages} >= {"mkdir", "write", "chmod", "fsync", "replace", "unlink"}
    for stage in range(len(stages)):
        failed, _ = attempt(stage)
        assert failed.status == 0 or (failed.status == 1 and os.strerror(code) in failed.err), stages[stage]
        assert same(out, whole) if Path(out).exists() else failed.status, stages[stage]
        assert job("--seed", 1, out=out).status == 0 and same(out, whole), stages[stage]


@pytest.mark.parametrize("is_finished", [False, True])
def test_other_input_models_or_settings_are_not_mixed_in(job, is_finished):
    Path("schema.json").write_text('{"type": "boolean"}')
    flags = ["--json-schema", "schema.json"]
    job(*flags, at={} if is_finished else {5: interrupt})
    kept = Path("out.csv") if is_finished else JOURNAL
    before = kept.read_bytes()

    def refusal(*more):
        finished = job(*flags, *more)
        assert finished.status == 2 and kept.read_bytes() == before
        return finished.err

    assert "temperature was 1.0" in refusal("--temperature", 0.5)
    assert "template was 'Q {text}'" in refusal("--template", "A {text}")
    assert "seed was unset" in refusal("--seed", 1)
    assert "the model was another" in refusal("--quantize", "int8")
    assert "the model was another" in refusal("-m", saved(tiny_checkpoint(seed=1), "other"))
    assert job(*flags, "-m", shutil.copytree("model", "moved"), at={5: interrupt}).status != 2
    write_rows(21)
    assert "the input was another" in refusal()
    Path("schema.json").write_text('{"type": "null"}')
    assert "json_schema" in refusal()


def test_an_input_that_changes_under_the_job_gives_no_output(job):
    finished = job(at={5: lambda: write_rows(21)})
    assert finished.status == 1 and "changed" in finished.err and not Path("out.csv").exists()
    assert job().status == 0


def test_a_finished_job_is_left_alone_and_so_is_any_other_file(job):
    out = Path("out.csv")
    first, stamp = job(), out.stat().st_mtime_ns
    again = job()
    assert (again.status, again.out, out.stat().st_mtime_ns) == (0, first.out, stamp) and not JOURNAL.exists()
    out.write_text("edited")
    assert job().status == 2 and out.read_text() == "edited"
    out.unlink()
    late = job("--temperature", 0, at={5: lambda: out.write_text("mine")})
    assert late.status == 2 and "exists already" in late.err and out.read_text() == "mine"
    out.rename("mine.csv")
    assert job(out="mine.csv").status == 2 and Path("mine.csv").read_text() == "mine"
    assert "20 of 20 rows are done" in job("--temperature", 0).err


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644, 0o400])
def test_the_output_is_no_more_readable_than_the_input(job, mode):
    Path("in.csv").chmod(mode)
    umask = os.umask(0o022)
    try:
        job()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(Path("out.csv").stat().st_mode) == mode | 0o200
    assert stat.S_IMODE(JOURNAL.parent.stat().st_mode) == 0o700


def test_work_in_batches_gets_the_batches_of_an_unbroken_run(job):
    model = LoadedModel(WithModel(model="model"))
    work = in_batches(Template("{text}").fill, lambda texts: [{"batch": "/".join(texts)} for _ in texts], 4)

    def run(out, stop=None):
        table_job = TableJob(Table("in.csv", DataConfig(), ["text"]), out)
        return table_job.run(model, {}, {"batch": str}, work, lambda done, _: done == stop and interrupt(), 4)

    assert run("whole.csv").failed == 3
    with pytest.raises(KeyboardInterrupt):
        run("out.csv", stop=6)
    run("out.csv")
    assert same("out.csv", "whole.csv")
