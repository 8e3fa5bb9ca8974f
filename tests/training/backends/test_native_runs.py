"""Whole runs in the native kernels: every objective against PyTorch, and resuming in every format."""

from pathlib import Path

import pytest
import torch

from gptcli import InputError
from gptcli.checkpoint.format import save_checkpoint
from gptcli.config.loading import load_config
from gptcli.kernels import training as kernels
from gptcli.model.architecture import FAMILIES, Architecture
from gptcli.training.backends.base import Execution
from gptcli.training.planning import memory
from tests.support import tiny_checkpoint
from tests.training.test_resuming import assert_resumed_equals_unbroken
from tests.training.tiny_runs import metrics, records_file, train

pytestmark = pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")

NO_DROPOUT = {"dropout": 0.0}  # the two engines draw different masks
ANSWERS = [{"prompt": f"{n}+1", "completion": f"{n + 1}" * (1 + n % 3)} for n in range(30)]
PAIRS = [{"prompt": f"{n}+1", "chosen": f"{n + 1}", "rejected": "no" * (1 + n % 2)} for n in range(30)]
# Records (or plain text), and the settings of the model and of training.
OBJECTIVES = {
    "answers": (ANSWERS, {}, {"lora": 2}),
    "dpo": (PAIRS, {}, {"lora": 2}),
    "distillation": (None, {}, {"teacher": "base"}),
    "future tokens": (None, {"future_tokens": 1}, {"heads_only": False}),
    "heads only": (None, {"future_tokens": 1}, {}),
}


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3_5"])
def test_every_objective_trains_as_it_does_in_torch(family):
    save_checkpoint(Path("base"), tiny_checkpoint(family))
    for name, (records, model, changes) in OBJECTIVES.items():
        data, changes = records and records_file(records), changes | {"from": "base", "steps": 3}
        for engine in ("auto", "torch"):
            summary = train(f"{name} {engine}", data, model=model | NO_DROPOUT, engine=engine, **changes)
            assert summary.engine == {"auto": "native"}.get(engine, engine)
        found, expected = (metrics(f"{name} {engine}", "grad_norm") for engine in ("auto", "torch"))
        assert len(found) == 3 and found == [pytest.approx(step, rel=2e-3) for step in expected], name


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "lora": 2},
        {"precision": "int16"},
        {"precision": "int16", "lora": 2},
        {"lora": 2, "quantize": "int8"},
        {"lora": 2, "quantize": "int8", "lora_dropout": 0.1},
    ],
    ids=str,
)
def test_narrow_formats_resume_bit_for_bit(changes):
    if kernels.instruction_set(changes.get("precision", "fp32")) is None:
        pytest.skip(f"this CPU has no {changes['precision']}")
    train("base", steps=4)
    assert_resumed_equals_unbroken(engine="native", **changes | {"from": "base"})


@pytest.mark.parametrize("changes", [{"engine": "torch"}, {"compile": True}], ids=str)
def test_int16_is_refused_where_pytorch_would_train(changes):
    with pytest.raises(
        InputError, match=r"train\.precision=int16 needs the native.*Set train\.precision=auto"
    ):
        train(precision="int16", **changes)
    assert not Path("run").exists()


def test_a_billion_weights_fit_8_gb_in_int8_and_not_in_fp32(monkeypatch):
    monkeypatch.setattr("gptcli.runtime.total_memory", lambda _: 8 * 10**9)
    shape = {"vocab_size": 128_256, "context": 512, "layers": 16, "width": 2048, "mlp_width": 8192}
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 64, "tied_head": True}
    arch, cpu = Architecture(**FAMILIES["llama"] | shape | heads), torch.device("cpu")

    def fitting(**changes):
        config = load_config({"train": {"from": "base", "lora": 8, "precision": "fp32"} | changes})
        return memory.Footprint(config, arch, cpu).size_passes(Execution(), 1, 512).micro_batch_size

    assert fitting(quantize="int8") >= 1
    with pytest.raises(InputError, match=r"needs about 1[12] GB"):
        fitting()
