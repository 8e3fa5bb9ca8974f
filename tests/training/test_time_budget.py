"""`--time`, on a clock that moves only when the run does something."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import gptcli
from gptcli.kernels import training as kernels
from gptcli.training.machine import Machine
from gptcli.training.planning.sizing import Extras
from gptcli.training.schedule import Budget
from tests.support import prose
from tests.training.tiny_runs import (
    interrupted,
    metrics,
    planned,
    run_on,
    same_weights,
    settings,
    text_file,
    train,
)


class Slow(Machine):
    """Each step takes `step` seconds, and each validation sequence `sequence`. Nothing else takes any."""

    def __init__(self):
        self.time, self.step, self.first_step, self.sequence, self.speed = 1000.0, 1.0, None, 0.0, 1e9

    def now(self):
        return self.time

    def flops(self, device, train, ranks):
        assert train.time is not None, "only a time budget may time the machine"
        return self.speed

    def backend(self, objective, execution):
        backend = super().backend(objective, execution)
        step, validate = backend.loss_and_gradients, backend.validation_loss

        def slow_step(batch):
            self.time, self.first_step = self.time + (self.first_step or self.step), None
            return step(batch)

        def slow_validation(batch):
            self.time += self.sequence * len(batch.inputs)
            return validate(batch)

        backend.loss_and_gradients, backend.validation_loss = slow_step, slow_validation
        return backend


@pytest.fixture
def clock():
    return Slow()


def rates():
    return [line["lr"] / 0.01 for line in metrics(having="lr")]


def test_without_time_the_clock_decides_nothing(clock):
    train("steady", machine=clock)
    clock.step, clock.first_step, clock.sequence = 0.001, 1e6, 1e4
    train("erratic", machine=clock)
    assert same_weights("steady", "erratic")
    assert metrics("steady") == metrics("erratic")


def test_the_schedule_is_spread_over_the_time(clock):
    summary = train(
        machine=clock, steps=None, time=30.5, eval_every=1
    )  # so it learns at once that scoring is free
    assert (summary.stop_reason, summary.steps, summary.seconds) == ("time", 30, 30)
    assert rates()[2:6] == pytest.approx([2.5 / 6, 3.5 / 6, 4.5 / 6, 5.5 / 6], abs=0.02)
    assert rates()[8:14] == [1] * 6
    assert rates()[15:] == sorted(rates()[15:], reverse=True)
    assert 0 < rates()[-1] < 0.1


def test_time_before_the_first_step_counts(clock):
    def slow_start(event):
        clock.time += 10 * isinstance(event, gptcli.Started)

    assert train(machine=clock, steps=None, time=30.5, on_event=slow_start).steps == 20
    assert rates()[1] < 0.5  # yet it takes nothing from the warm-up


def test_scoring_the_starting_model_takes_nothing_from_the_warm_up(clock):
    train("base")
    clock.sequence = 0.5
    train(machine=clock, **{"from": "base"}, steps=None, time=100, eval_every=1000)
    assert rates()[1] < 0.2


@pytest.mark.parametrize(("steps", "reason", "taken"), [(10, "steps", 10), (1000, "time", 20)])
def test_whichever_budget_runs_out_first(clock, steps, reason, taken):
    summary = train(machine=clock, steps=steps, time=20.5)
    assert (summary.stop_reason, summary.steps) == (reason, taken)
    assert rates()[-1] < 0.15


def test_time_is_kept_for_the_final_score(clock):
    clock.sequence = 0.1
    summary = train(machine=clock, steps=None, time=40, eval_every=10)
    assert 36 < summary.seconds < 39  # the score itself takes no time on this clock


def test_an_evaluation_is_left_out_if_the_last_one_would_then_end_late(clock):
    plan, _ = planned(settings(steps=None, time=1000, eval_every=1), text_file())
    budget = Budget(plan, clock.now, clock.now())
    with budget.timing("evaluate"):
        clock.time += 10
    answers = []
    for left in (20, 5):  # seconds, beyond those that are kept for the end
        clock.time += 1000 - budget.reserve - left - budget.elapsed - 1
        next(budget.steps())
        clock.time += 1
        budget.spend(1)
        answers.append(budget.is_time_to_evaluate())
    assert answers == [True, False]


def test_time_is_kept_for_merging_adapters_if_there_is_no_final_score(clock):
    train("base", steps=2)

    def kept(**changes):
        plan, _ = planned(settings(**{"from": "base"}, time=100, **changes), text_file())
        budget = Budget(replace(plan, extras=Extras(has_final_score=False)), clock.now, clock.now())
        with budget.timing("evaluate"):
            pass
        return budget.reserve

    assert kept(lora=2) > kept()


def test_more_is_kept_when_the_steps_are_narrower_than_the_final_score():
    if kernels.instruction_set("fp32") is None:
        pytest.skip("the training kernels are not built")
    train("base", steps=2)

    def kept(name, **changes):
        clock = Slow()
        clock.sequence = 0.1
        changes |= {"from": "base", "lora": 2, "steps": None, "time": 60, "eval_every": 10}
        return 60 - train(name, machine=clock, engine="native", **changes).seconds

    assert kept("narrow", quantize="int8") > 1.5 * kept("plain")


def test_a_slow_first_step_does_not_end_the_run(clock):
    clock.first_step = 15
    assert train(machine=clock, steps=None, time=40, eval_every=1000).steps >= 18


def test_a_resumed_run_gets_the_time_that_was_left(clock):
    assert interrupted(machine=clock, steps=None, time=20.5, at=6).seconds == 6
    clock.time += 1e5
    summary = run_on(clock, resume="run")
    assert (summary.stop_reason, summary.steps, summary.seconds) == ("time", 20, 20)


def test_a_resume_adds_no_step_limit_to_a_time_budget(clock):
    clock.speed = 1e3
    interrupted(machine=clock, steps=None, time=20.5)
    clock.speed, events = 1e15, []
    run_on(clock, resume="run", on_event=events.append)
    assert events[0].config.train.steps is None


def test_a_long_validation_text_is_sized_to_the_budget(clock, caplog):
    Path("long.txt").write_text(prose(3000, seed=1), encoding="utf-8")
    clock.step, clock.sequence = 0.12, 0.01  # a sequence costs a third of training on it
    clock.speed = 4 * 16 * 1e5 / clock.step
    summary = train(machine=clock, val="long.txt", steps=None, time=40, eval_every=50)
    kept = int(re.search(r"scores only the first ([\d,]+) of the", caplog.text)[1].replace(",", ""))
    assert 2000 < kept < Path("long.txt").stat().st_size / 10
    score = gptcli.load("run").evaluate()
    assert score.loss == summary.val_loss and kept - 4 < score.bytes <= kept
    final_score = 2 * score.tokens / 16 * clock.sequence
    assert summary.seconds + final_score == pytest.approx(40, rel=0.05)
    assert summary.steps * clock.step > 0.75 * 40


def test_val_bytes_limits_the_final_score_and_holds_over_a_resume():
    interrupted(data=text_file(sentences=300), val_bytes=300)
    summary = gptcli.train(resume="run")
    score = gptcli.load("run").evaluate()
    assert score.loss == summary.val_loss and 296 < score.bytes <= 300


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ({"steps": None}, 0.001, "more would only memorise it"),
        ({"steps": 10}, 1.0, "its 10 steps came first"),
        ({"steps": None, "patience": 1, "eval_every": 1, "lr": 9.0}, 1.0, "no longer fell"),
        ({"steps": None}, 100.0, "cannot be cut short. Give more --time"),
    ],
)
def test_a_run_that_ends_far_from_its_budget_says_why(changes, step, words, clock, caplog):
    clock.step = step
    with caplog.at_level("INFO", "gptcli"):
        train(data=text_file(sentences=12), machine=clock, time=50, batch_size=64, **changes)
    assert re.search(f"The run took [\\d.]+ s of its 50 s.*{words}", caplog.text)


def test_a_run_that_keeps_to_its_budget_says_nothing_of_it(clock, caplog):
    with caplog.at_level("INFO", "gptcli"):
        train(machine=clock, steps=None, time=20.5)
    assert "The run took" not in caplog.text
