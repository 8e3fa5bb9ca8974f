"""Learning from a reward: GRPO's loss is TRL's, its runs resume exactly, and its code runs only if asked."""

import json
import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.runs import RunFolder
from gptcli.data.batches import IGNORED
from gptcli.errors import InputError, RewardError
from gptcli.export.huggingface import export_huggingface
from gptcli.model.lora import add_lora
from gptcli.training.building import train_state
from gptcli.training.machine import Machine
from gptcli.training.methods import grpo
from gptcli.training.methods.grpo import advantages, drift_costs
from gptcli.training.planning.describing import estimate
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import (
    Watched,
    low,
    make_base,
    metrics,
    planned,
    records_file,
    same_weights,
    settings,
    train,
)

RECORDS = [{"prompt": f"the river {n}", "wanted": "aeiou"[n % 5], "answer": n} for n in range(20)]
KEYS = {"from": "base", "model": {"dropout": 0.0}, "batch_size": 2, "group_size": 4, "max_tokens": 5}
KEYS |= {"steps": 6, "eval_every": 2, "precision": "fp32", "threads": 1}
CHECKS = """\
from pathlib import Path
Path("ran").touch()

def low(completion_ids, trainer_state, **columns):
    if Path(f"fail-{trainer_state.global_step}-{len(completion_ids)}").exists():
        raise KeyError("broken")
    return [-sum(ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def base():
    save_checkpoint(Path("base"), tiny_checkpoint(context=48))
    Path("checks.py").write_text(CHECKS)


def learn(out="run", reward="checks.py:low", **changes):
    return train(out, records_file(RECORDS), reward=reward, **KEYS | changes)


def test_the_held_out_reward_rises():
    summary = learn(reward=low, steps=30, eval_every=10, group_size=8, lr=0.02)
    assert summary.val_reward > summary.start_val_reward + 10 and summary.seconds_per_step > 0
    evaluations = metrics(having="val_reward")
    assert summary.best_step == max(evaluations, key=lambda line: line["val_reward"])["step"]
    assert {"reward", "length", "useful_groups"} <= metrics(having="lr")[0].keys()
    held_out = [json.loads(line) for line in Path("run/validation.jsonl").read_text().splitlines()]
    assert len(held_out) == 2 and all(record in RECORDS for record in held_out)


def test_advantages_leave_out_replies_without_a_reward():
    found = advantages(np.array([[1, 0, np.nan], [0.1, 0.1, 0.1], [np.nan, 2, np.nan]]))
    assert found == pytest.approx(np.array([[0.7071, -0.7071, 0], [0, 0, 0], [0, 0, 0]]), abs=1e-3)


@pytest.mark.parametrize("engine", ["torch", "native"])
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("kl_beta", [0.0, None])
def test_the_gradient_is_that_of_cross_entropy_weighted_by_the_advantage(engine, lora, kl_beta):
    changes = {"engine": engine, "lora": lora, "reward": low, "temperature": 0.8, "kl_beta": kl_beta}
    keys = settings(**KEYS | changes)
    plan, method = planned(keys | {"data.prompts_only": True}, records_file(RECORDS))
    method.check_before_starting()
    with train_state(plan, method, Machine()) as state:
        method.prepare(state)
        batch = method.next_batch(state)
        state.backend.loss_and_gradients(batch)

    module = tiny_checkpoint(context=48).build_module()
    if lora:
        add_lora(module, lora, seed=0)
    inputs, targets, weights, _ = map(torch.from_numpy, batch)
    losses, sharpened = (
        F.cross_entropy(module(inputs).mT / temperature, targets, reduction="none", ignore_index=IGNORED)
        for temperature in (0.8, 0.8 * 0.7)
    )
    penalty = 0.07 * (sharpened - losses).detach() if kl_beta is None else 0  # the default one
    ((losses * (weights[:, None] - penalty)).sum() / batch.drawn).backward()
    for name, weight in state.trained.items():
        torch.testing.assert_close(weight.grad, module.get_parameter(name).grad, atol=1e-4, rtol=1e-3)
    assert max(weight.grad.abs().max() for weight in state.trained.values()) > 0.01


def test_a_drift_costs_the_better_replies_what_their_reward_does_not_account_for():
    rewards = [[1, 1, 0, 0, np.nan], [1, 1, 1, 1, 1], [-9, -9, 2, 3, 4], [1, 0, 0, 0, 0], [1, 1, 0, 0, 0]]
    drifts = [[9, 5, -1, 8, 70], [3, 0, 0, 0, 0], [0, 7, 4, 9, 8], [9, 0, 0, 5, 0], [99, 0, 0, 0, 0.0]]
    expected = np.zeros((5, 5))
    expected[0, :2], expected[2, 2:], expected[4, :2] = (0.4, -0.4), (-0.2, 0.4, -0.2), (2, -2)
    found = drift_costs(advantages(np.array(rewards)), np.array(drifts))
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("engine", ["torch", "native"])
def test_a_drift_is_a_replys_log_probability_less_the_first_models(engine, monkeypatch):
    seen = []
    monkeypatch.setattr(grpo, "drift_costs", lambda groups, drifts: seen.append(drifts) or 0 * drifts)
    learn(reward=low, steps=3, lr=0.02, temperature=0.8, engine=engine)
    assert abs(seen[0]).max() < 1e-3 and abs(seen[2]).max() > 0.1


def test_a_group_that_scores_alike_is_not_in_the_batch():
    def second_group(completion_ids, **columns):
        return [0] * 4 + list(range(4)) if len(completion_ids) == 8 else low(completion_ids)

    learn(reward=second_group, steps=1, machine=(machine := Watched()))
    (batch,) = machine.batches
    assert len(batch.inputs) == 4 and batch.scored < batch.terms


@pytest.mark.parametrize("engine", ["torch", "native"])
def test_a_run_in_which_no_group_differs_stops_early_and_says_what_to_try(engine, caplog):
    with caplog.at_level(logging.WARNING):
        summary = learn(
            reward=lambda completions: [0] * len(completions), steps=99, batch_size=10, engine=engine
        )
    assert (summary.stop_reason, summary.steps, summary.best_step) == ("early_stop", 4, 0)
    assert "partial credit" in caplog.text


@pytest.mark.parametrize(
    ("step", "samples", "saved", "changes"),
    [
        (0, 2, 0, {}),  # in the first evaluation
        (3, 8, 3, {"lora": 2, "kl_beta": 0.1}),
        (4, 2, 4, {"kl_beta": 0.1, "engine": "torch"}),
        (6, 2, 4, {"lora": 2}),  # in the last evaluation
    ],
)
def test_a_run_whose_reward_raised_resumes_to_the_same_end(step, samples, saved, changes):
    unbroken = learn("unbroken", **changes)
    (sign := Path(f"fail-{step}-{samples}")).touch()
    with pytest.raises(RewardError, match=f"checks.py, line 6: .*KeyError(.|\n)*saved at step {saved}"):
        learn(**changes)
    sign.unlink()
    resumed = gptcli.train(resume="run", reward="checks.py:low")
    assert same_weights("run", "unbroken") and metrics("run") == metrics("unbroken")
    assert (resumed.val_reward, resumed.start_val_reward) == (unbroken.val_reward, unbroken.start_val_reward)


def test_only_a_command_that_names_the_reward_runs_it():
    Path("fail-3-8").touch()
    with pytest.raises(RewardError):
        learn()
    Path("fail-3-8").unlink(), Path("ran").unlink()
    with pytest.raises(InputError, match=r"--resume run --reward .*checks\.py:low"):
        gptcli.train(resume="run")
    with pytest.raises(InputError, match="Give a checker"):
        gptcli.train(start_from="run", steps=1)
    with pytest.raises(InputError, match="cannot become"):
        gptcli.train(resume="run", reward="answer")
    gptcli.load("run").generate("the", max_tokens=2)
    assert not Path("ran").exists()
    gptcli.train(config="run/config.yaml", out="again")
    assert Path("ran").exists()


def test_a_resume_runs_no_stored_reward_in_place_of_the_one_that_is_named():
    Path("fail-3-8").touch()
    with pytest.raises(RewardError):
        learn()
    Path("ran").unlink()
    record = (folder := RunFolder(Path("run"))).read_record()
    folder.write_record(record.model_copy(update={"requested": {"train.reward": ["answer"]}}))
    with pytest.raises(InputError, match="cannot become"):
        gptcli.train(resume="run", reward="answer")
    assert not Path("ran").exists()


def test_a_finished_run_trains_further_on_its_own_prompts(caplog):
    learn(steps=1)
    with caplog.at_level("INFO", "gptcli"):
        gptcli.train(resume="run")
    assert f"--from run --reward {Path('checks.py').resolve()}:low" in caplog.text
    keys = {"start_from": "run", "reward": low, "config": {"train": {"steps": 1, "max_tokens": 5}}}
    gptcli.train(out="further", **keys)
    assert Path("further/validation.jsonl").read_text() == Path("run/validation.jsonl").read_text()
    records_file(RECORDS[1:])
    with pytest.raises(InputError, match="has changed since"):
        gptcli.train(out="changed", **keys)
    with pytest.raises(InputError, match="Name both"):
        gptcli.train(start_from="base", reward=low)


@pytest.mark.parametrize(("unscored", "best"), [(0, 2), (2, 0)])
def test_an_evaluation_without_any_reward_is_not_the_best(unscored, best):
    def reward(completion_ids, trainer_state):
        is_unscored = (trainer_state.global_step, len(completion_ids)) == (unscored, 2)
        return [None, None] if is_unscored else low(completion_ids)

    assert learn(reward=reward, steps=2).best_step == best


def test_a_dry_run_counts_the_sampler_and_the_reference_weights(cli):
    def memory(*more):
        words = ["train", records_file(RECORDS), "--from", "base", "--reward", "checks.py:low", *more]
        return cli(*words, "--dry-run", "--json").json["memory_per_device"]

    weights = 4 * tiny_checkpoint(context=48).arch.matrix_parameters
    assert memory() - memory("--set", "train.kl_beta=0") == 2 * weights
    assert not Path("ran").exists()

    plan, method = planned(
        settings(**KEYS | {"reward": low}) | {"data.prompts_only": True}, records_file(RECORDS)
    )
    plan = replace(plan, execution=replace(plan.execution, engine="native"))
    without = replace(plan, extras=replace(plan.extras, draws_replies=False))
    assert (
        estimate(plan, method, 1).memory_per_device - estimate(without, method, 1).memory_per_device
        == weights
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 1}, "at least 2"),
        ({"reward": "checks.py"}, "FILE.py:NAME"),
        ({"reward": "checks.py:lwo"}, "has no function lwo. It has: low"),
        ({"reward": "gone.py:low"}, "Cannot read the reward file"),
        ({"max_tokens": 47}, "leaves room for a reply"),
        ({"teacher": "base"}, "Leave out"),
    ],
)
def test_bad_settings_are_refused_before_a_run_is_made(changes, message):
    with pytest.raises(InputError, match=message):
        learn(**changes)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"engine": "native", "lora": 2}, {"engine": "torch", "kl_beta": 0.1}])
def test_two_ranks_equal_one(changes):
    def run(out, nproc):
        config = settings(**KEYS | changes | {"batch_size": 3, "steps": 3})
        gptcli.train(RECORDS, config=config, reward=lambda **given: low(**given), out=out, nproc=nproc)
        return [(line["reward"], line["grad_norm"]) for line in metrics(out, having="lr")]

    assert np.array(run("two", 2)) == pytest.approx(np.array(run("one", 1)), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", "native"])
@pytest.mark.parametrize("kl_beta", [0.0, 0.3])
def test_the_loss_and_the_gradients_are_trls(engine, kl_beta, monkeypatch):
    """TRL is given our replies to score and learn from, and the weights of the same moment."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    def reward(completion_ids, **columns):  # one group is alike, and one reply has no score
        return [1.0] * 4 + [None, *low(completion_ids[5:])]

    shutil.rmtree("base")
    make_base()
    keys = settings(**KEYS | {"engine": engine, "reward": reward, "kl_beta": kl_beta, "temperature": 0.8})
    plan, method = planned(keys | {"data.prompts_only": True}, records_file(RECORDS))
    method.check_before_starting()
    with train_state(plan, method, Machine()) as state:
        state.backend.loss_and_gradients(method.next_batch(state))
        state.clip_and_step(1, 1.0)  # away from the reference
        export_huggingface(state.checkpoint(), Path("now"), "f32")
        rollouts = method.draw_step(state)
        rollouts[6] = rollouts[6]._replace(token_ids=rollouts[6].token_ids[:2])  # of another length
        monkeypatch.setattr(method, "draw_step", lambda state: rollouts)
        loss = state.backend.loss_and_gradients(method.next_batch(state))
        gradients = {name: weight.grad for name, weight in state.trained.items()}
        export_huggingface(replace(plan.checkpoint(), weights=gradients), Path("gradients"), "f32")

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    arguments = {"per_device_train_batch_size": 8, "num_generations": 4, "beta": kl_beta, "temperature": 0.8}
    arguments |= {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    trainer = trl.GRPOTrainer(
        load("now"), reward, trl.GRPOConfig("trl", **arguments), datasets.Dataset.from_list(RECORDS)
    )
    trainer.current_gradient_accumulation_steps = 1
    if kl_beta:
        trainer.ref_model.load_state_dict(load("base").state_dict())
    drawn = iter([[each.token_ids for each in rollouts]])
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *given, **more: (next(drawn), None, None))
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([{"prompt": each.record.text} for each in rollouts])
    (theirs := trainer._compute_loss(trainer.model, inputs)).backward()

    assert loss.item() == pytest.approx(theirs.item(), abs=1e-4) and abs(theirs.item()) > 0.01
    for name, ours in load("gradients").named_parameters():
        wanted = trainer.model.get_parameter(name).grad
        assert (ours - wanted).norm() < 1e-3 * wanted.norm()


def test_the_report_shows_the_rewards_and_the_best_and_worst_replies(cli):
    summary = learn()
    report = json.loads(cli("inspect", "run", "run", "--json").out)
    assert (report["val_reward"], report["start_val_reward"]) == (
        summary.val_reward,
        summary.start_val_reward,
    )
    scores = [reply["reward"] for reply in report["replies"]]
    assert scores == sorted(scores, reverse=True) and np.mean(scores) == pytest.approx(summary.val_reward)
    assert "the worst held-out replies" in cli("inspect", "run", "run").out
    assert cli("inspect", "run", "run", "--out", "report.html").status == 0
    assert all(
        text in Path("report.html").read_text() for text in ("Best and worst replies", "Useful groups")
    )


def test_inspect_data_counts_the_prompts_that_training_reads(cli):
    words = ["inspect", "data", records_file(RECORDS), "-m", "base", "--set", "data.prompts_only=true"]
    found = json.loads(cli(*words, "--json").out.splitlines()[-1])
    assert (found["training_examples"], found["validation_examples"]) == (18, 2)
    assert "the river 7" in cli(*words, "--limit", "20").out and cli(*words, "--out", "data.html").status == 0


@pytest.mark.parametrize("temperature", [1.0, 0.001])
def test_a_model_with_one_reply_for_all_prompts_is_warned_of(temperature, caplog):
    held_out = records_file([{"prompt": "a", "n": n} for n in range(99)] + RECORDS, "held.jsonl")
    learn(steps=1, val=held_out, temperature=temperature, max_tokens=2)
    assert ("loophole" in caplog.text) == (temperature < 1)
