"""The policy gives the logits of the weights that are being trained."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gptcli import runtime
from gptcli.checkpoint.format import save_checkpoint
from gptcli.engines.base import Feed
from gptcli.model.lora import add_lora
from gptcli.training import policy
from gptcli.training.backends import choosing
from gptcli.training.building import build_objective
from gptcli.training.planning import memory
from gptcli.training.policy import Policy
from gptcli.training.state import TrainState
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import files, planned, same_weights, settings, text_file, train

TOKENS = [5, 9, 2, 7, 7, 30]


@pytest.fixture(autouse=True)
def base():
    save_checkpoint(Path("base"), tiny_checkpoint())


def begin(**keys):
    plan, method = planned(settings(**{"from": "base"} | keys), text_file())
    state = TrainState(plan, choosing.open_backend(build_objective(plan, method), plan.execution))
    method.prepare(state)
    return state, method


def update(state, method):
    state.progress.step += 1
    state.backend.loss_and_gradients(method.next_batch(state))
    state.clip_and_step(state.progress.step, 1.0)
    state.update_average(state.progress.step)


def policy_logits(state):
    """The last token is read through the cache."""
    with Policy(state).engine() as engine:
        cache = engine.new_cache(1, len(TOKENS))
        first = engine.forward(cache, [Feed(0, 0, TOKENS[:-1], len(TOKENS) - 1)])
        return engine.name, np.concatenate([first, engine.forward(cache, [Feed(0, len(first), TOKENS[-1:])])])


def module_logits(state):
    """From a module of its own, as the native backend takes a LoRA run's frozen matrices away."""
    module = tiny_checkpoint().build_module()
    if rank := state.plan.config.train.lora:
        add_lora(module, rank, seed=0)
    assert not module.load_state_dict(state.trained, strict=False).unexpected_keys
    with torch.no_grad():
        return module(torch.tensor([TOKENS]))[0].numpy()


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("keys", [{"average": 0.9}, {"lora": 2, "lora_dropout": 0.5}])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_policy_follows_each_update_and_writes_nothing(engine, keys, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(policy, "_MOST_WEIGHTS_TO_MERGE", 0)
        monkeypatch.setattr(policy, "_MOST_WEIGHTS_TO_COPY", 0)
    state, method = begin(engine=engine, **keys)
    assert state.plan.draws_samples == (engine == "torch" or not is_large)
    _, last = policy_logits(state)
    on_disk = files(), files(os.environ["GPTCLI_CACHE"])
    for _ in range(2):
        update(state, method)
        name, logits = policy_logits(state)
        np.testing.assert_allclose(logits, module_logits(state), atol=2e-4)
        assert name == engine and abs(logits - last).max() > 0.01 and state.objective.model.training
        last = logits
    assert (files(), files(os.environ["GPTCLI_CACHE"])) == on_disk


@pytest.mark.parametrize("keys", [{}, {"lora": 2}])
def test_the_policy_is_native_on_a_cpu_where_torch_takes_the_steps(keys, monkeypatch):
    monkeypatch.setattr(choosing, "_obstacle", lambda *_: "this stands for a CPU on which torch is faster")
    state, method = begin(**keys)
    update(state, method)
    name, logits = policy_logits(state)
    assert (state.plan.execution.engine, name) == ("torch", "native")
    np.testing.assert_allclose(logits, module_logits(state), atol=2e-4)


def test_the_policy_shares_a_module_whose_frozen_matrices_are_in_16_bits(monkeypatch):
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    monkeypatch.setattr(choosing, "_obstacle", lambda *_: "this stands for a GPU")
    monkeypatch.setattr(memory.Footprint, "has_narrow_base", True)
    state, method = begin(lora=2, precision="bf16")
    update(state, method)
    with Policy(state).engine() as engine:
        assert engine.module is state.objective.model and not state.plan.start.base_weights
    expected = module_logits(state)
    np.testing.assert_allclose(policy_logits(state)[1], expected, atol=0.03 * abs(expected).max())


def test_sampling_from_the_module_changes_nothing_that_a_run_learns(monkeypatch):
    keys = {"from": "base", "engine": "torch", "average": 0.5}
    train("sampled", **keys)
    monkeypatch.setattr("gptcli.training.planning.planner.is_cheap_to_sample", lambda *_: False)
    train("silent", **keys)
    assert Path("sampled/samples.jsonl").read_text() and not Path("silent/samples.jsonl").read_text()
    assert same_weights("sampled", "silent")


@pytest.mark.parametrize("targets", [[], ["q_proj", "v_proj", "down_proj"]])
@pytest.mark.parametrize("in_int8", [False, True])
def test_a_live_policy_follows_the_adapters_without_merging_them(targets, in_int8, monkeypatch):
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    monkeypatch.setattr(policy, "_NARROWEST_IN_INT8", 1)
    keys = {"from": "base", "lora": 3, "lora_targets": targets, "lr": 0.1, "precision": "fp32"}
    plan, method = planned(settings(**keys), text_file())
    live = policy.LivePolicy(
        replace(plan, execution=replace(plan.execution, precision="bf16")) if in_int8 else plan
    )
    state = TrainState(plan, choosing.open_backend(build_objective(plan, method), plan.execution))
    method.prepare(state)
    before, engines = policy_logits(state)[1], set()
    for _ in range(2):
        update(state, method)
        with live.engine(state) as engine:
            found = engine.forward(engine.new_cache(1, len(TOKENS)), [Feed(0, 0, TOKENS, len(TOKENS))])
        merged, engines = policy_logits(state)[1], engines | {engine}
        error = np.linalg.norm(found - merged) / np.linalg.norm(merged - before)
        # Rounding to int8 makes up to a tenth of the change, and stale adapters would make half or more.
        assert 1e-3 < error < 0.25 if in_int8 else error < 1e-3
    assert len(engines) == 1
