"""`--time`, on a clock that moves only when the run does something."""

import time
from types import SimpleNamespace

import pytest

import gptcli
from gptcli.api import training as api
from gptcli.training import hardware, job, loop, schedule, starting
from gptcli.training.learner import Learner
from tests.training.tiny_runs import interrupted, metrics, same_weights, train


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, step=1.0, first_step=None, sequence=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now, time=time.time)
    for module in (job, loop, schedule, starting):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(api, "clock", fake)
    monkeypatch.setattr(hardware, "measure_flops", lambda *_: 1e6)
    update, mean_loss = Learner.update, Learner.mean_loss

    def slow_update(self, step, rate_scale):
        clock.now += (step == 1 and clock.first_step) or clock.step
        return update(self, step, rate_scale)

    def slow_mean_loss(self, batch):
        clock.now += clock.sequence * len(batch.inputs)
        return mean_loss(self, batch)

    monkeypatch.setattr(Learner, "update", slow_update)
    monkeypatch.setattr(Learner, "mean_loss", slow_mean_loss)
    return clock


def rates():
    return [line["lr"] / 0.01 for line in metrics(having="lr")]


def test_without_time_the_clock_decides_nothing(clock, monkeypatch):
    monkeypatch.setattr(hardware, "measure_flops", pytest.fail)
    train("steady")
    clock.step, clock.first_step, clock.sequence = 0.001, 1e6, 1e4
    train("erratic")
    assert same_weights("steady", "erratic")
    assert metrics("steady") == metrics("erratic")


def test_the_schedule_is_spread_over_the_time(clock):
    summary = train(steps=None, time=30.5, eval_every=1)  # so it learns at once that scoring is free
    assert (summary.stop_reason, summary.steps, summary.seconds) == ("time", 30, 30)
    assert rates()[2:6] == pytest.approx([2.5 / 6, 3.5 / 6, 4.5 / 6, 5.5 / 6], abs=0.02)
    assert rates()[8:14] == [1] * 6
    assert rates()[15:] == sorted(rates()[15:], reverse=True)
    assert 0 < rates()[-1] < 0.1


def test_time_before_the_first_step_counts(clock):
    def slow_start(event):
        clock.now += 10 * isinstance(event, gptcli.Started)

    assert train(steps=None, time=30.5, on_event=slow_start).steps == 20
    assert rates()[1] < 0.5  # yet it takes nothing from the warm-up


def test_scoring_the_starting_model_takes_nothing_from_the_warm_up(clock):
    train("base")
    clock.sequence = 0.5
    train(**{"from": "base"}, steps=None, time=100, eval_every=1000)
    assert rates()[1] < 0.2


@pytest.mark.parametrize(("steps", "reason", "taken"), [(10, "steps", 10), (1000, "time", 20)])
def test_whichever_budget_runs_out_first(clock, steps, reason, taken):
    summary = train(steps=steps, time=20.5)
    assert (summary.stop_reason, summary.steps) == (reason, taken)
    assert rates()[-1] < 0.15


def test_time_is_kept_for_the_final_score(clock):
    clock.sequence = 0.1
    summary = train(steps=None, time=40, eval_every=10)
    assert 33 < summary.seconds < 38  # the score itself takes no time on this clock


def test_a_slow_first_step_does_not_end_the_run(clock):
    clock.first_step = 15
    assert train(steps=None, time=40, eval_every=1000).steps >= 18


def test_a_resumed_run_gets_the_time_that_was_left(clock):
    assert interrupted(steps=None, time=20.5, at=6).seconds == 6
    clock.now += 1e5
    summary = gptcli.train(resume="run")
    assert (summary.stop_reason, summary.steps, summary.seconds) == ("time", 20, 20)


def test_a_budget_that_scoring_uses_up_is_explained(clock, caplog):
    clock.sequence = 1.0
    assert train(steps=None, time=20).steps >= 1
    assert "Give more --time, or a shorter --val" in caplog.text
