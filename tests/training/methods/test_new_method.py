"""A new method is one class and one line in the table. This toy one learns from a reward."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.data.batches import Batch
from gptcli.engines.base import Feed
from gptcli.training import methods
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import Objective
from gptcli.training.policy import Policy
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import config_file, interrupted, metrics, same_weights, text_file, train

KEYS = {"from": "base", "batch_size": 16, "lr": 0.02, "steps": 12}


@dataclass(frozen=True)
class Rollouts(Batch):
    advantages: np.ndarray

    def select(self, rows, length=None):
        return Rollouts(self.inputs[rows, :length], self.targets[rows, :length], self.advantages[rows])


class ReinforceLoss(Objective):
    def forward(self, run, inputs, targets, advantages):
        return (run.token_losses(run.hidden(inputs), targets)[:, 0] * advantages).sum()


class EvenTokens(Method):
    """The model writes one token after a prompt of one, and is rewarded if its id is even."""

    name, maximises = "even_tokens", "reward"

    def describe(self):
        return {"reward": "for even ids"}

    def objective(self, model, plan):
        return ReinforceLoss(model)

    def next_batch(self, state):
        random = np.random.default_rng([self.config.train.seed, state.progress.sequences])
        chances = next_token_chances(state)
        tokens = random.choice(len(chances), (state.plan.batch_size, 1), p=chances)
        self.rewards = (tokens[:, 0] % 2 == 0).astype(np.float32)
        return Rollouts(np.ones_like(tokens), tokens, self.rewards - self.rewards.mean())

    def step_figures(self):
        return {"reward": float(self.rewards.mean())}

    def evaluate(self, state):
        """The loss rises with the reward, so the two disagree on which step is best."""
        reward = float(next_token_chances(state)[::2].sum())
        return reward, {"reward": reward}

    def score(self, engine, checkpoint, plan):
        return super().score(engine, checkpoint, plan) | {
            "figures": {"reward": chances_of(engine)[::2].sum()}
        }


def chances_of(engine):
    (logits,) = engine.forward(engine.new_cache(1, 1), [Feed(0, 0, [1])])
    return torch.tensor(logits).double().softmax(0).numpy()


def next_token_chances(state):
    with Policy(state).engine() as engine:
        return chances_of(engine)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", [EvenTokens, *methods.METHODS])
    save_checkpoint(Path("base"), tiny_checkpoint())


@pytest.mark.parametrize("keys", [{"engine": "native", "lora": 2}, {"engine": "torch"}])
def test_it_trains_on_its_own_batches_and_resumes_exactly(keys):
    summary = train("unbroken", **KEYS | keys)
    rewards = {line["step"]: line["reward"] for line in metrics("unbroken", "val_loss")}
    assert rewards[summary.best_step] == max(rewards.values()) > rewards[0] + 0.05
    assert summary.figures["reward"] == pytest.approx(max(rewards.values()), abs=1e-4)
    assert all("reward" in line for line in metrics("unbroken", "train_loss"))

    interrupted(**KEYS | keys)
    gptcli.train(resume="run")
    assert same_weights("unbroken", "run") and metrics("unbroken") == metrics("run")
    assert gptcli.train(resume="run").figures == summary.figures  # as run.json has them


def test_the_command_shows_its_plan_and_its_figures(cli):
    shown = cli("train", text_file(), "-c", config_file(**KEYS), "--out", "run")
    assert "reward     for even ids" in shown.err and ", reward 0." in shown.err and ", reward " in shown.out
    assert "reward" in json.loads(cli("train", "--resume", "run", "--json").out)["figures"]
