"""The timing behind `auto` is made once, is recorded, stands up to noise, and leaves a run as it is."""

import json
import random
from pathlib import Path

import pytest
import torch

from gptcli.checkpoint.locating import load_model
from gptcli.kernels import training as kernels
from gptcli.training.backends import timing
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
    first, second = (
        json.loads(Path(name, "run.json").read_text())["timings"] for name in ("empty", "filled")
    )
    assert first == second and {f"{summary.engine} {summary.precision}", "torch fp32"} <= first.keys()
    weights = [dict(load_model(name).weights) for name in ("empty", "filled")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
