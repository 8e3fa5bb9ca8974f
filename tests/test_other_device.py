"""Whole commands on a device that is not the CPU, where a stray CPU tensor is an error."""

import contextlib
import math
from pathlib import Path

import pytest
import torch

import gptcli
from gptcli.config.schema import SamplingConfig
from gptcli.engines.cuda_graph_engine import CudaGraphEngine
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import text_prompt
from tests.pretend_device import DEVICE, PretendDevice
from tests.rigged import saved, with_heads
from tests.support import ALL_FAMILIES, tiny_checkpoint
from tests.training.tiny_runs import (
    chat,
    interrupted,
    labelled_rows,
    make_base,
    records_file,
    text_file,
    train,
)

CHATS = [chat(f"Count to {n}.", "one " * n) for n in range(1, 13)]
PAIRS = [{"prompt": f"Count to {n}.", "chosen": "one " * n, "rejected": "no"} for n in range(1, 13)]


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: None)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *devices, **kind: contextlib.nullcontext())
    with PretendDevice() as mode:
        yield mode


def test_the_device_has_the_rules_of_a_gpu():
    here = torch.ones(2)
    there = here.to(DEVICE) * torch.tensor(2)
    assert (here.device.type, there.device, there.cpu().numpy().tolist()) == ("cpu", DEVICE, [2, 2])
    with pytest.raises(RuntimeError, match="on the device and on the CPU"):
        there[:1] + here
    with pytest.raises(TypeError, match="cannot become an array"):
        there.numpy()


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        pytest.param(None, {"optimizer": "muon", "average": 0.5}, id="muon"),
        pytest.param(None, {"optimizer": "adamw", "model": {"future_tokens": 2}}, id="future tokens"),
        pytest.param(None, {"from": "base", "heads_only": True, "model": {"future_tokens": 2}}, id="heads"),
        pytest.param(None, {"precision": "fp16", "activation_checkpointing": True}, id="loss scaling"),
        pytest.param(None, {"from": "base", "teacher": "base"}, id="distillation"),
        pytest.param(
            [{"prompt": f"The miller {number}"} for number in range(12)],
            {"from": "base", "teacher": "base", "max_tokens": 3},
            id="a teacher on prompts",
        ),
        pytest.param(
            [{"prompt": f"The miller {number}"} for number in range(12)],
            {"from": "base", "reward": lambda completion_ids: map(sum, completion_ids), "max_tokens": 3}
            | {"lora": 2, "kl_beta": 0.1, "group_size": 2},
            id="a reward",
        ),
        pytest.param(CHATS, {"from": "base"}, id="fine-tuning"),
        pytest.param(CHATS, {"from": "base", "lora": 2}, id="lora"),
        pytest.param(PAIRS, {"from": "base"}, id="dpo"),
        pytest.param(PAIRS, {"from": "base", "lora": 2}, id="dpo with lora"),
    ],
)
def test_train(pretend, records, settings):
    make_base()
    summary = train(data=records and records_file(records), device=str(DEVICE), steps=2, **settings)
    assert summary.steps == 2
    assert pretend.products


@pytest.mark.parametrize("records", [None, PAIRS], ids=["muon and an average", "dpo with lora"])
def test_resume(records):
    make_base()
    keys = {"from": "base", "lora": 2} if records else {"optimizer": "muon", "average": 0.5}
    interrupted(data=records and records_file(records), at=1, device=str(DEVICE), steps=3, **keys)
    assert gptcli.train(resume="run").steps == 3


@pytest.mark.parametrize("lora", [None, 2])
def test_a_classifier_is_probed_trained_and_scored(lora):
    rows, base = labelled_rows(), saved(tiny_checkpoint(layers=5))
    there, here = (
        gptcli.train(rows, label="who", start_from=base, lora=lora, steps=2, device=device)
        for device in (str(DEVICE), "cpu")
    )
    assert math.isclose(there.val_loss, here.val_loss, rel_tol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"lora": 2}])
def test_samples_during_a_run_are_drawn_from_the_weights_on_the_device(settings):
    make_base()
    keys, texts = {"from": "base", "model": {"dropout": 0.0}, "steps": 2, "eval_every": 1} | settings, []
    for name, device in (("there", str(DEVICE)), ("here", "cpu")):
        train(name, device=device, **keys)
        texts.append(Path(name, "samples.jsonl").read_text())
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(
    "options", [{"top_p": 0.9, "num_samples": 2}, {"draft": "lookup"}, {"draft": "heads"}, {"draft": "model"}]
)
def test_generate(pretend, options):
    name = saved(with_heads(tiny_checkpoint()))
    texts = [
        [each.text for each in model.generate(["The", "A grey heron"], seed=1, max_tokens=40, **options)]
        for model in (gptcli.load(name, device=device, engine="torch") for device in (str(DEVICE), "cpu"))
    ]
    assert texts[0] == texts[1]
    assert pretend.products


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"repetition_penalty": 1.2, "frequency_penalty": 1}])
def test_the_cuda_engine_steps_and_narrows(pretend, recordings, settings):
    checkpoint = tiny_checkpoint("gemma3", vocab_size=2000)
    options = SamplingConfig(seed=1, max_tokens=16, **settings)
    drawn = []
    for device in (DEVICE, torch.device("cpu")):
        decoder = Decoder(CudaGraphEngine(checkpoint, device), checkpoint)
        *_, sample = decoder.run([text_prompt("The", checkpoint, options)], options)
        drawn.append(sample.token_ids)
    assert drawn[0] == drawn[1]
    assert pretend.products


@pytest.mark.parametrize(
    ("family", "quantize"), [*((name, None) for name in ALL_FAMILIES), ("modern", "int8")]
)
def test_eval(pretend, family, quantize):
    name, text = saved(tiny_checkpoint(family)), text_file()
    there, here = (
        gptcli.load(name, device=device, engine="torch", quantize=quantize).evaluate(text).loss
        for device in (str(DEVICE), "cpu")
    )
    assert math.isclose(there, here, rel_tol=1e-4)
    assert pretend.products
