"""The timing behind `auto` is made once, is recorded, stands up to noise, and leaves a run as it is."""

import json
import os
import random
from pathlib import Path

import pytest
import torch

from gptcli.checkpoint.locating import load_model
from gptcli.errors import InputError
from gptcli.kernels import training as kernels
from gptcli.storage.cache import cache_folder
from gptcli.training.backends import timing
from gptcli.training.planning import memory
from tests.training.tiny_runs import train


@pytest.fixture(autouse=True)
def nothing_timed_yet():
    timing.pass_seconds.cache_clear()
    yield
    timing.pass_seconds.cache_clear()


@pytest.mark.parametrize(("speed_up", "winner"), [(0.6, 0), (1.0, 0), (1.35, 0), (2.0, 1), (4.0, 1)])
def test_noise_does_not_change_the_choice(speed_up, winner):
    """One pass in three takes up to twice its time, and the first takes ten times."""

    def choose(noise):
        now, runs = 0.0, [0, 0]

        def run(number, seconds):
            nonlocal now
            runs[number] += 1
            now += seconds * (10 if runs[number] == 1 else noise.choice([1, 1, noise.uniform(1, 2)]))

        seconds = timing.best_times([lambda: run(0, 1), lambda: run(1, 1 / speed_up)], lambda: now)
        return timing.fastest(dict(enumerate(seconds)))

    assert {choose(random.Random(seed)) for seed in range(300)} == {winner}


@pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
def test_a_run_is_the_same_whether_it_times_the_machine_or_finds_the_timing(monkeypatch):
    timed, best_times = [], timing.best_times
    monkeypatch.setattr(timing, "best_times", lambda trials: timed.append(trials) or best_times(trials))
    for name in ("empty", "filled"):
        timing.pass_seconds.cache_clear()
        summary = train(name, steps=4, precision="auto", model={"width": 64, "dropout": 0.1})
        assert len(timed) == 1
        for entry in (cache_folder() / "timings").iterdir():
            os.utime(entry, (0, 0))  # however old it is
    first, second = (
        json.loads(Path(name, "run.json").read_text())["timings"] for name in ("empty", "filled")
    )
    assert first == second and {f"{summary.engine} {summary.precision}", "torch fp32"} <= first.keys()
    weights = [dict(load_model(name).weights) for name in ("empty", "filled")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
@pytest.mark.parametrize(("engine", "precision"), [("auto", "int16"), ("native", "bf16"), ("native", "fp16")])
def test_a_large_model_is_refused_a_precision_that_no_candidate_has(engine, precision, monkeypatch):
    """The estimate of its memory asks for the fastest candidate before the request is checked."""
    monkeypatch.setenv("GPTCLI_TRAINING_KERNELS", "baseline")
    monkeypatch.setattr(memory, "suits_replicas", lambda *_: False)
    with pytest.raises(InputError, match=precision):
        train(engine=engine, precision=precision, model={"width": 64})
