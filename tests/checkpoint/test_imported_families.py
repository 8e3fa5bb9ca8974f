"""The imported families from end to end. tests/export/ compares their logits with the other programs'."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.export.huggingface import export_huggingface
from tests.pretrained import CHAT_TEMPLATE, CONVERSATION, hub_tokenizer, our_logits, some_ids
from tests.support import prose, tiny_checkpoint
from tests.training.tiny_runs import Watched, records_file, train

pytestmark = pytest.mark.parametrize(
    "base", ["qwen2", "gemma3", "granite4", "lfm2", "qwen3_5"], indirect=True
)


@pytest.fixture
def base(request):
    tokenizer = hub_tokenizer("gemma" if request.param == "gemma3" else "qwen")
    checkpoint = tiny_checkpoint(request.param, tokenizer, context=128)
    export_huggingface(replace(checkpoint, chat_template=CHAT_TEMPLATE), Path("base"))
    return "base"


def test_the_first_gradients_are_autograds(base):
    machine = Watched()
    train(machine=machine, model={"dropout": 0.0}, steps=1, **{"from": base})
    module, (inputs, targets) = load_model(base).build_module(), map(torch.as_tensor, machine.batches[0])
    assert inputs.shape[1] > (module.arch.sliding_window or 0)
    F.cross_entropy(module(inputs).flatten(0, 1), targets.flatten()).backward()
    expected = {name: weight.grad for name, weight in module.named_parameters()}
    torch.testing.assert_close(machine.gradients[0], expected, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("lora", [{}, {"lora": 4}], ids=["full", "lora"])
def test_a_chat_fine_tune_learns_and_exports(base, lora, cli):
    transformers = pytest.importorskip("transformers")
    chats = records_file([{"messages": CONVERSATION}] * 8)
    train(
        data=chats,
        val=records_file([{"messages": CONVERSATION[:3]}], "val.jsonl"),
        steps=20,
        **{"from": base},
        **lora,
    )
    assert gptcli.load("run").evaluate(chats).loss < 0.8 * gptcli.load(base).evaluate(chats).loss
    assert cli("export", "-m", "run", "--format", "hf", "--out", "out").status == 0
    tuned = load_model("run")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")(some_ids(tuned)).logits
    torch.testing.assert_close(our_logits(tuned, some_ids(tuned)), theirs, rtol=0, atol=1e-3)


def test_a_stored_quantised_model_scores_nearly_alike(base, cli, placement):
    Path("a.txt").write_text(prose(30), encoding="utf-8")
    assert cli("export", "-m", base, "--format", "gptcli", "--quantize", "int8", "--out", "int8").status == 0
    assert load_model("int8").arch == load_model(base).arch
    exact, rounded = (gptcli.load(name, **placement).evaluate("a.txt").loss for name in (base, "int8"))
    assert rounded == pytest.approx(exact, rel=0.01) and rounded != exact


@pytest.mark.parametrize("lora", [{}, {"lora": 4}], ids=["full", "lora"])
def test_examples_in_one_batch_train_as_they_do_alone_on_torch(base, lora):
    records = [{"prompt": prose(n, seed=n), "completion": prose(1, seed=9 + n)} for n in (1, 2, 4, 5)]
    data = {"data": records_file(records), "val": records_file(records[:1], "val.jsonl"), "from": base}
    machines = {size: Watched() for size in (1, 4)}
    for size, machine in machines.items():
        settings = {"steps": 1, "batch_size": 4, "micro_batch_size": size, "engine": "torch"} | lora
        train(f"by-{size}", machine=machine, model={"dropout": 0.0}, **data, **settings)
    alone, together = (machine.gradients[0] for machine in machines.values())
    assert any(gradient.any() for gradient in alone.values())
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-3)
