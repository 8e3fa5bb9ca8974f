import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli import InputError
from gptcli.checkpoint.locating import load_model
from gptcli.data.batches import IGNORED
from gptcli.model.lora import adapter_specs, add_lora
from gptcli.model.transformer import Transformer
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.pretrained import CHAT_TEMPLATE, our_logits, some_ids
from tests.support import prose, tiny_model
from tests.training.tiny_runs import (
    Watched,
    chat,
    last_weights,
    make_base,
    metrics,
    planned,
    records_file,
    train,
    tune,
)

ANSWER = "The miller"
QUESTIONS = [f"Who crosses bridge {number}?" for number in range(30)]


SHAPES = {
    "messages": lambda question: chat(question, ANSWER),
    "instruction": lambda question: {"instruction": "Say:", "input": question, "output": ANSWER},
    "completion": lambda question: {"prompt": question, "completion": ANSWER},
}


@pytest.fixture
def machine():
    return Watched()


def scored_rows(machine):
    return [row[row != IGNORED].tolist() for batch in machine.batches for row in batch.targets]


@pytest.mark.parametrize("shape", SHAPES)
def test_only_answers_are_learned(shape, machine):
    tokenizer = make_base().tokenizer
    summary = tune(map(SHAPES[shape], QUESTIONS), machine=machine)
    answer = [*tokenizer.encode(ANSWER), tokenizer.end_id]
    assert scored_rows(machine) == [answer] * 40
    assert summary.tokens == 40 * len(answer)
    assert "crosses bridge" in tokenizer.decode(machine.batches[0].inputs[0])
    assert summary.val_loss < metrics()[0]["val_loss"] / 2
    assert summary.val_loss == pytest.approx(metrics()[-1]["val_loss"], rel=1e-3)
    assert summary.val_loss == gptcli.load("run").evaluate().loss
    assert load_model("run").chat_template == (None if shape == "completion" else DEFAULT_TEMPLATE)


@pytest.mark.parametrize("template", [None, CHAT_TEMPLATE], ids=["default", "its own"])
def test_the_tuned_model_chats(template, cli):
    make_base(template)
    summary = tune(map(SHAPES["messages"], QUESTIONS), steps=40, eval_every=40)
    assert load_model("run").chat_template == (template or DEFAULT_TEMPLATE)
    reply = cli("generate", "Who crosses bridge 77?", "-m", "run", "--temperature", 0, "--json").json
    assert (reply["text"], reply["finish_reason"]) == (ANSWER, "eos")
    assert summary.sample.startswith("Who crosses bridge")


def test_every_answer_of_a_conversation_is_scored(machine):
    tokenizer = make_base().tokenizer
    tune([chat(question, "one", "And?", "two") for question in QUESTIONS], steps=1, machine=machine)
    assert tokenizer.decode(scored_rows(machine)[0]) == "onetwo"


def test_examples_without_an_answer_are_counted_and_left_out(machine, caplog):
    make_base()
    validation = records_file([chat("Who?"), chat("Who else?", ANSWER)], "val.jsonl")
    data = records_file([*map(chat, QUESTIONS), chat("Who now?", ANSWER)])
    train("run", data, machine=machine, val=validation, micro_batch_size=1, **{"from": "base"})
    assert "Left out 31 examples with no assistant's answer" in caplog.text
    assert all(scored_rows(machine))
    assert np.isfinite([line["train_loss"] for line in metrics(having="train_loss")]).all()


def test_data_without_any_answer_is_refused():
    make_base()
    with pytest.raises(InputError, match=r"No training example in records\.jsonl has an assistant's answer"):
        tune(map(chat, QUESTIONS))
    assert not Path("run").exists()


def test_answers_that_are_all_empty_are_refused():
    make_base()
    with pytest.raises(InputError, match=r"records\.jsonl has nothing to learn from\. Left out: 30"):
        tune(chat(question, "") for question in QUESTIONS)
    assert not Path("run").exists()


@pytest.mark.parametrize("micro_batch_size", [1, 3, 8])
def test_micro_batches_of_unequal_answers_give_the_gradient_of_one_batch(micro_batch_size, machine):
    module = make_base().build_module()
    records = [chat(question, "no " * (1 + index % 7)) for index, question in enumerate(QUESTIONS)]
    summary = tune(records, steps=1, batch_size=8, micro_batch_size=micro_batch_size, machine=machine)
    assert len(set(map(len, scored_rows(machine)))) > 2
    inputs, targets = map(torch.from_numpy, machine.batches[0])
    loss = F.cross_entropy(module(inputs).flatten(0, 1), targets.flatten())
    loss.backward()
    assert summary.train_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(
        machine.gradients[0], {name: weight.grad for name, weight in module.named_parameters()}
    )


@pytest.mark.parametrize("family", ["modern", "gpt2"])
@torch.no_grad()
def test_lora_starts_unchanged_and_merges_to_the_same_function(family):
    module, ids = tiny_model(family), torch.arange(32)[None]
    before = module(ids)
    add_lora(module, rank=2, seed=0)
    assert torch.equal(module(ids), before)
    for weight in module.parameters():
        if weight.requires_grad:
            weight.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    plain = Transformer(module.arch).eval()
    weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    for name, spec in adapter_specs(module).items():
        spec.merge(weights[f"{spec.layer}.weight"], weights.pop(f"{name}.a"), weights.pop(f"{name}.b"))
    plain.load_state_dict(weights)
    assert not torch.allclose(module(ids), before, atol=0.1)
    torch.testing.assert_close(plain(ids), module(ids), rtol=0, atol=1e-4)


def test_a_lora_run_changes_only_the_matrices_and_exports_merged(cli):
    base = make_base()
    summary = tune(map(SHAPES["messages"], QUESTIONS), lora=2)
    assert summary.val_loss < metrics()[0]["val_loss"] - 1
    assert summary.val_loss == pytest.approx(metrics()[-1]["val_loss"], rel=1e-3)  # merged, and adapted
    for name, weight in last_weights("run").items():
        change = weight - base.weights[name]
        if name.startswith("blocks.") and weight.ndim == 2:
            assert torch.linalg.matrix_rank(change, atol=1e-5) == 2
        else:
            assert not change.any()

    Path("base").rename("gone")
    assert cli("export", "-m", "run", "--format", "hf", "--out", "exported").status == 0
    assert json.loads(Path("exported/config.json").read_text())["model_type"] == "llama"
    tuned, exported = load_model("run"), load_model("exported")
    assert torch.equal(our_logits(exported, some_ids(tuned)), our_logits(tuned, some_ids(tuned)))
    assert exported.chat_template == DEFAULT_TEMPLATE


def test_adapters_on_a_base_in_bfloat16_score_as_their_merged_file_does():
    make_base(numbers="bf16")
    summary = tune(map(SHAPES["messages"], QUESTIONS), lora=2)
    Path("base").rename("gone")
    assert summary.val_loss < metrics()[0]["val_loss"] - 1
    assert summary.val_loss == pytest.approx(gptcli.load("run").evaluate().loss, rel=1e-5)


@pytest.mark.parametrize("shared", [True, False])
def test_a_long_prompt_that_the_examples_share_does_not_shrink_the_batch(shared):
    make_base(context=1024)
    prompts = [f"{prose(25, 0 if shared else seed)[:700]} {text}" for seed, text in enumerate(QUESTIONS)]
    data = records_file(map(SHAPES["completion"], prompts))
    plan, _ = planned({"train": {"from": "base", "device": "cpu"}}, data)
    assert plan.batch_size == 16 if shared else plan.batch_size < 8


@pytest.mark.parametrize("lora", [None, 4])
def test_plain_text_with_the_derived_settings(lora):
    make_base()
    Path("text.txt").write_text("The miller crosses the river at dawn. " * 200)
    summary = gptcli.train("text.txt", start_from="base", lora=lora, steps=8, device="cpu", out="run")
    assert summary.val_loss < gptcli.load("base").evaluate("run/validation.jsonl").loss
