"""Future-token heads: what they compute, how they train, and how they are scored and stored."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.model.future import FutureHeads
from gptcli.training.methods.future_tokens import FutureTokensLoss
from gptcli.training.objective import Objective
from tests.support import prose, tiny_checkpoint, tiny_model
from tests.training.tiny_runs import interrupted, loss_function, same_weights, text_file, train

TWO = {"future_tokens": 2}


def random_heads(arch, count=2):
    heads = FutureHeads(arch, count)
    generator = torch.Generator().manual_seed(1)
    for tensor in heads.state_dict().values():
        tensor.normal_(0.0, 0.3, generator=generator)
    heads.scale.abs_().add_(0.5)
    return heads


def slow_logits(model, heads, tokens, place, ahead):
    """For the token at `place`, from the model's state `ahead + 1` places before and the tokens between."""
    state = model.hidden(tokens[None, : place - ahead])[0, -1]
    for index in range(ahead):
        state = heads(index, state, model.embedding(tokens[place - ahead + index]))
    return model.logits(state)


def slow_losses(model, heads, tokens, ahead):
    places = range(ahead + 1, len(tokens))
    logits = torch.stack([slow_logits(model, heads, tokens, place, ahead) for place in places])
    return F.cross_entropy(logits, tokens[ahead + 1 :], reduction="none")


def test_the_chain_is_a_joint_distribution_in_which_each_token_matters():
    model = tiny_model(vocab_size=4)
    heads = random_heads(model.arch)
    texts = [torch.tensor([1, *trigram]) for trigram in torch.cartesian_prod(*[torch.arange(4)] * 3)]
    steps = torch.tensor(
        [
            [slow_logits(model, heads, t, k + 1, k).softmax(-1)[t[k + 1]].item() for k in range(3)]
            for t in texts
        ]
    ).view(4, 4, 4, 3)
    assert steps.prod(-1).sum() == pytest.approx(1)
    assert steps[..., 2].std(0).min() > 0 and steps[..., 2].std(1).min() > 0


def test_the_objective_adds_each_heads_loss_on_the_right_token():
    model = tiny_model().train()
    heads = random_heads(model.arch)
    tokens = torch.randint(320, (9,), generator=torch.Generator().manual_seed(0))
    own, first, second = (slow_losses(model, heads, tokens, ahead).sum() for ahead in range(3))
    objective = FutureTokensLoss(Objective(model), heads)
    totals = loss_function(objective)(tokens[None, :-1], tokens[None, 1:]), own + 0.3 * (first + second) / 2
    found, expected = ([total, *torch.autograd.grad(total, list(objective.parameters()))] for total in totals)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["modern", "gpt2"])
def test_eval_reports_their_loss(family, placement):
    checkpoint = tiny_checkpoint(family)
    model, heads = checkpoint.build_module(), random_heads(checkpoint.arch)
    save_checkpoint(Path("model"), dataclasses.replace(checkpoint, future=heads.state_dict()))
    Path("short.txt").write_text(prose(2))
    tokens = torch.tensor([checkpoint.tokenizer.start_id, *checkpoint.tokenizer.encode(prose(2))][:33])
    Path("short.txt").write_text(checkpoint.tokenizer.decode(tokens.tolist()))
    expected = [slow_losses(model, heads, tokens, ahead).mean().item() for ahead in range(3)]
    score = gptcli.load("model", **placement).evaluate("short.txt")
    assert [score.loss, *score.future_losses] == pytest.approx(expected, abs=1e-3)
    rounded = gptcli.load("model", quantize="int8", **placement).evaluate("short.txt")
    assert rounded.future_losses == pytest.approx(expected[1:], rel=0.02)


def test_they_train_with_the_model_and_resume_exactly():
    keys = {"model": TWO, "steps": 60, "eval_every": 30, "optimizer": "muon"}
    summary = train("unbroken", **keys)
    assert max(summary.val_future_losses) < 3.5 < torch.tensor(257.0).log()
    assert gptcli.load("unbroken").evaluate().future_losses == pytest.approx(
        summary.val_future_losses, abs=1e-4
    )
    interrupted(**keys)
    gptcli.train(resume="run")
    assert same_weights("run", "unbroken")
    torch.testing.assert_close(load_model("run").future, load_model("unbroken").future, rtol=0, atol=0)


def test_they_train_afterwards_on_a_frozen_model():
    base = train("base", steps=60, eval_every=60)
    keys = {"from": "base", "model": TWO, "eval_every": 20}
    short = train("short", steps=1, **keys)
    interrupted(steps=40, **keys)
    longer = gptcli.train(resume="run")
    assert same_weights("base", "run") and longer.val_loss == base.val_loss
    assert longer.best_step == 40
    assert all(
        new < old - 0.2 for new, old in zip(longer.val_future_losses, short.val_future_losses, strict=True)
    )


@pytest.mark.parametrize(
    ("count", "lora", "heads", "model_changes"),
    [(None, None, 2, True), (0, None, 0, True), (1, None, 1, True), (3, None, 3, False), (3, 2, 3, True)],
)
def test_training_further_keeps_them_unless_told_otherwise(count, lora, heads, model_changes):
    train("base", model=TWO)
    train(model={"future_tokens": count}, lora=lora, **{"from": "base"})
    assert load_model("run").future_tokens == heads
    assert same_weights("base", "run") != model_changes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.heads_only=true"], "needs --from"),
        (["train.heads_only=true", "train.from=base"], "nothing to train"),
        (["model.future_tokens=9"], "model.future_tokens should be less than or equal to 8"),
        (["model.future_tokens=4", "model.context=4"], "less than the context"),
    ],
)
def test_what_is_refused(settings, message, cli):
    save_checkpoint(Path("base"), tiny_checkpoint())
    done = cli("train", text_file(), *(word for setting in settings for word in ("--set", setting)))
    assert done.status == 2 and message in done.err
