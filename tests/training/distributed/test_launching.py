"""Whole runs on several ranks: starting, resuming at another number, and losing one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

import gptcli
from gptcli.training.distributed.ranks import RankLost, Ranks
from tests.training.tiny_runs import (
    config_file,
    files,
    interrupted,
    last_weights,
    metrics,
    same_weights,
    saved_steps,
    settings,
    signal_at,
    text_file,
    train,
)

EXACT = {"model": {"dropout": 0.0}, "optimizer": "muon", "token_splitting": 0.2, "token_noise": 0.1}
GPTCLI = [sys.executable, "-m", "gptcli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def losses(run):
    return [line["train_loss"] for line in metrics(run, "train_loss")]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def has_saved():
    return any(Path("run/checkpoints").glob("step-*"))


@pytest.mark.parametrize(
    ("first", "second", "parallel"),
    [
        (2, 1, "ddp"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 2, "fsdp"), (2, 3, "fsdp")]),
    ],
)
def test_a_run_resumes_at_another_number_of_ranks_with_the_same_data(first, second, parallel):
    unbroken = train("unbroken", **EXACT)
    config = settings(**EXACT, parallel=parallel)
    with pytest.raises(gptcli.Interrupted):
        gptcli.train("text.txt", config=config, out="run", nproc=first, on_event=signal_at(5))
    resumed = gptcli.train(resume="run", nproc=second)
    assert losses("run") == pytest.approx(losses("unbroken"), abs=1e-4)
    assert resumed.val_loss == pytest.approx(unbroken.val_loss, abs=1e-4)
    torch.testing.assert_close(last_weights("run"), last_weights("unbroken"), rtol=0, atol=1e-3)
    assert {path.suffix for path in Path("run/checkpoints").glob("*/*")} == {".json", ".safetensors"}
    assert not psutil.Process().children()


@pytest.mark.slow
def test_rank_0_notices_a_worker_that_dies():
    def kill_worker(event):
        if isinstance(event, gptcli.Stepped) and event.step == 6:
            psutil.Process().children()[-1].kill()

    with pytest.raises(RankLost, match="--resume"):
        gptcli.train(text_file(), config=settings(), out="run", nproc=2, on_event=kill_worker)
    assert gptcli.train(resume="run").steps == 10


@pytest.mark.slow
def test_a_signal_to_a_worker_saves_the_run_and_a_divergence_leaves_no_process(capfd):
    def signal_worker(event):
        if isinstance(event, gptcli.Stepped) and event.step == 5:
            psutil.Process().children()[-1].terminate()

    with pytest.raises(gptcli.Interrupted) as caught:
        gptcli.train(text_file(), config=settings(), out="run", nproc=2, on_event=signal_worker)
    assert caught.value.signal == signal.SIGTERM and saved_steps()[-1] == caught.value.summary.steps < 10

    with pytest.raises(gptcli.RunError, match="diverged"):
        gptcli.train(text_file(), config=settings(lr=1e30, optimizer="adamw"), out="lost", nproc=2)
    assert not psutil.Process().children() and not capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_rank_that_waits_for_rank_0_ends_at_a_signal(number):
    """torchrun sends one when rank 0 has refused the data, and waits half a minute for it to work."""
    with socket.create_server(("127.0.0.1", 0)) as silent_rank_0:
        silent_rank_0.settimeout(120)
        place = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(silent_rank_0.getsockname()[1])}
        with subprocess.Popen([*GPTCLI, "train"], env=os.environ | place) as worker:
            try:
                with silent_rank_0.accept()[0]:
                    worker.send_signal(number)
                    assert worker.wait(20) == -number
            finally:
                worker.kill()


@pytest.mark.parametrize(("backend", "fails"), [("nccl", True), ("nccl", False), ("gloo", True)])
def test_after_a_failure_nccl_is_aborted_before_it_is_waited_for(backend, fails, monkeypatch):
    calls = Mock(**{"name.return_value": backend})
    monkeypatch.setattr(torch.distributed, "init_process_group", Mock())
    monkeypatch.setattr(torch.distributed, "is_initialized", Mock(side_effect=[False, True]))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", calls.destroy)
    monkeypatch.setattr(torch.distributed, "rendezvous", lambda *_, **__: iter([(Mock(), 1, 2)]))
    monkeypatch.setattr(torch.distributed, "PrefixStore", Mock())
    with suppress(KeyboardInterrupt), Ranks(1, 2, group=calls).joined():
        if fails:
            raise KeyboardInterrupt
    made = [call[0] for call in calls.method_calls if call[0] != "name"]
    assert made == ["abort"] * (fails and backend == "nccl") + ["destroy"]


@pytest.mark.slow
def test_workers_end_with_a_rank_0_that_dies():
    command = [*GPTCLI, "train", text_file(), "-c", config_file(steps=10**6), "--out", "run", "--nproc", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as rank_0:
        wait_for(has_saved)
        (worker,) = psutil.Process(rank_0.pid).children()
        rank_0.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_only_rank_0_prints_and_its_clock_stops_all():
    config = config_file(steps=None, time=20, eval_every=50)
    command = [*GPTCLI, "train", "-", "-c", config, "--nproc", "2", "--json"]
    done = subprocess.run(command, input=Path(text_file(sentences=4000)).read_bytes(), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stop_reason"] == "time"
    assert done.stderr.count(b"tokenizer ") == 1 and b"2 ranks (ddp)" in done.stderr
    assert os.listdir("runs") == ["stdin"]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_torchrun_restarts_from_the_last_checkpoint(victim):
    config = config_file(steps=150, eval_every=10)
    gptcli.train(text_file(), config=config, out="unbroken", nproc=2)
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "-m", "gptcli", "train", "text.txt"]
    command += ["-c", config, "--out", "run", "--resume-if-exists", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for(has_saved)
            workers = psutil.Process(launcher.pid).children()
            next(w for w in workers if w.environ().get("RANK") == str(victim)).send_signal(signal.SIGKILL)
            out, err = launcher.communicate(timeout=300)
        finally:
            launcher.terminate()
    assert launcher.returncode == 0, err
    assert "resumed at step" in err and json.loads(out)["steps"] == 150
    assert same_weights("run", "unbroken")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nproc", "0"], "--nproc should be from 1"),
        (["--nproc", "2", "--set", "model.width=1e7"], "GB of memory"),
        (["--nproc", "2", "--device", "cuda:7"], "cannot share --device cuda:7"),
    ],
)
def test_bad_usage_is_refused_before_any_rank_starts(arguments, message, cli):
    done = cli("train", text_file(), *arguments)
    assert done.status == 2 and message in done.err
    assert not Path("runs").exists()


def test_each_rank_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("gptcli.runtime.try_device", lambda device: None)
    assert Ranks(5, 8, 1, 2).device("auto") == torch.device("cuda", 1)
    with pytest.raises(gptcli.InputError, match="3 ranks need as many GPUs"):
        Ranks.on_this_machine(3).device("cuda")
    with pytest.raises(gptcli.InputError, match="cannot share --device cuda:1"):
        Ranks.on_this_machine(2).device("cuda:1")


def test_a_dry_run_tells_the_plan_and_writes_only_the_stores_that_the_run_then_uses(cli):
    arguments = ["train", text_file(), "-c", config_file(batch_size=8), "--out", "run", "--json"]
    before = files()
    plan = cli(*arguments, "--dry-run").json
    spread = cli(*arguments, "--dry-run", "--nproc", "4").json
    words = cli(*arguments[:-1], "--dry-run").out
    stores = set(Path(os.environ["GPTCLI_CACHE"], "stores").iterdir())
    assert files() == before and stores

    summary = cli(*arguments).json
    assert set(Path(os.environ["GPTCLI_CACHE"], "stores").iterdir()) == stores
    assert (plan["parameters"], plan["steps"]) == (summary["parameters"], summary["steps"])
    assert plan["tokens"] == pytest.approx(summary["tokens"], rel=0.02)
    assert plan["estimated_seconds"] > 0 and plan["memory_per_device"] > 16 * plan["parameters"]
    assert (spread["ranks"], spread["micro_batch_size"], spread["config"]["train"]["parallel"]) == (
        4,
        2,
        "ddp",
    )
    assert f"{plan['parameters']:,} parameters" in words and "a device" in words


def test_a_dry_run_plans_a_resume_and_leaves_the_run_as_it_is(cli):
    summary = interrupted()
    before = files()
    assert cli("train", "--resume", "run", "--dry-run", "--json").json["parameters"] == summary.parameters
    assert files() == before
