"""Training with CUDA graphs against training without. On the CPU, a stand-in replays the passes."""

from types import SimpleNamespace

import pytest
import torch

from gptcli.training.backends.graphed import GraphedBackend
from gptcli.training.backends.pytorch import TorchBackend
from tests.devices import on_cpu_and_cuda, on_cuda
from tests.rigged import saved
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import (
    WithTorch,
    chat,
    labelled_rows,
    last_weights,
    low,
    make_base,
    records_file,
    run_on,
    settings,
    text_file,
    train,
)

CHATS = [chat(f"Count to {n}.", "one " * n) for n in range(1, 25)]
PAIRS = [{"prompt": f"Count to {n}.", "chosen": "one " * n, "rejected": "no"} for n in range(1, 25)]
PROMPTS = [{"prompt": "Count" + " on" * n} for n in range(1, 13)]
DRAWS = {"group_size": 2, "max_tokens": 5}


@pytest.fixture
def free_bytes(monkeypatch):
    card = {"free": 2**30}
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 2**20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card["free"] << 10, 0))
    properties = SimpleNamespace(multi_processor_count=100)
    real = torch.cuda.get_device_properties
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda at=None: properties if str(at) == "cpu" else real(at)
    )
    return card


def trained(kind, device, records=None, data=None, **keys):
    data = {"path": records_file(records) if records else text_file()} | (data or {})
    config = settings(device=device, precision="fp32", steps=8, batch_size=5, lr=1e-3, **keys)
    run_on(WithTorch(kind), config | {"data": data}, kind.__name__)
    return last_weights(kind.__name__)


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("records", "data", "keys"),
    [
        pytest.param(None, None, {"micro_batch_size": 2}, id="text in micro-batches"),
        pytest.param(None, None, {"from": "base", "teacher": "base"}, id="distillation"),
        pytest.param(CHATS, None, {"from": "base", "lora": 2}, id="lora"),
        pytest.param(PAIRS, None, {"from": "base"}, id="dpo"),
        pytest.param(PROMPTS, None, {"from": "base", "reward": low, "kl_beta": 0.1} | DRAWS, id="grpo"),
        pytest.param(PROMPTS, None, {"from": "base", "teacher": "lfm2"} | DRAWS, id="a teacher's prompts"),
        pytest.param(CHATS, None, {"from": "qwen3_5"}, id="delta rule"),
        pytest.param(labelled_rows(), {"label_field": "who"}, {"from": "base"}, id="classifier"),
    ],
)
def test_graphs_and_their_padding_change_no_weight(device, records, data, keys, recordings, free_bytes):
    base = make_base()
    for family in ("lfm2", "qwen3_5"):
        saved(tiny_checkpoint(family, base.tokenizer, context=64), family)
    keys |= {"model": {"dropout": 0.0}, "optimizer": "adamw"}
    plain, graphed = (trained(kind, device, records, data, **keys) for kind in (TorchBackend, GraphedBackend))
    torch.testing.assert_close(graphed, plain, rtol=0, atol=2e-4)
    assert recordings


@on_cpu_and_cuda
def test_a_run_that_fits_only_without_padding_goes_on_without_graphs(device, recordings, free_bytes):
    class Cramped(GraphedBackend):
        def loss(self, inputs, targets):
            total = super().loss(inputs, targets)
            if self.model.training and len(inputs) > 5:
                total.backward()  # which leaves gradients behind
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return total

    make_base()
    keys = {"from": "base", "micro_batch_size": 5, "model": {"dropout": 0.0}, "optimizer": "adamw"}
    plain, cramped = (trained(kind, device, CHATS, **keys) for kind in (TorchBackend, Cramped))
    torch.testing.assert_close(cramped, plain, rtol=0, atol=2e-4)


def test_nothing_is_recorded_on_a_full_card(recordings, free_bytes):
    free_bytes["free"] = 1
    trained(GraphedBackend, "cpu")
    assert not recordings


@on_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gpu_records_by_default_and_draws_the_same_dropout(device, precision, recordings):
    keys = {"device": device, "precision": precision, "model": {"dropout": 0.3, "future_tokens": 2}}
    graphed = train("graphed", **keys)
    assert len(recordings) >= 2  # one is for the last sample
    assert graphed.train_loss == pytest.approx(
        train(machine=WithTorch(TorchBackend), **keys).train_loss, rel=1e-3
    )
