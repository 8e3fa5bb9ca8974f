"""Query and key biases as large as Qwen2.5's, in every narrow format, against float32."""

import math
from dataclasses import replace

import pytest
import torch

from gptcli import runtime
from gptcli.data.batches import Batch
from gptcli.kernels import training as kernels
from gptcli.model import biases
from gptcli.quantization.calibration import calibrate
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import open_backend
from gptcli.training.methods.distillation import DistillationLoss
from gptcli.training.objective import Objective
from gptcli.training.precision import attention_in_fp32
from tests.support import tiny_checkpoint, tiny_model
from tests.training.backends.test_native import adapted, tamed

TOKENS = torch.randint(320, (4, 33), generator=torch.Generator().manual_seed(0)).numpy()
HEAD_DIM = 32


def with_biases(lengths=(140, 460)):
    """The middle layer's heads get biases of these lengths, in the rotary pair that turns most slowly.

    As in a trained model, they add much to every score and little to the differences between scores.
    """
    module = tamed(tiny_model("qwen2", layers=3, width=64, head_dim=HEAD_DIM, rope_theta=1e6))
    qkv, slowest = module.blocks[1].attention.qkv, [HEAD_DIM // 2 - 1, HEAD_DIM - 1]
    heads = qkv.bias.data.view(-1, HEAD_DIM)
    heads[:4, slowest], heads[4:6, slowest] = (length / math.sqrt(2) for length in lengths)
    qkv.weight.data.view(len(heads), HEAD_DIM, -1)[4:6, slowest] *= 0.05
    return module


def loss_and_gradient(objective, **execution):
    backend = open_backend(objective, Execution(micro_batch_size=4, **execution))
    loss = backend.loss_and_gradients(Batch(TOKENS[:, :-1], TOKENS[:, 1:])).item()
    return loss, torch.cat([w.grad.flatten() for w in objective.parameters() if w.requires_grad])


def errors(make_objective, **execution):
    """How far the loss is from that in float32, and how far the cosine of the two gradients is from 1."""
    loss, gradient = loss_and_gradient(make_objective(), **execution)
    exact_loss, exact_gradient = loss_and_gradient(make_objective())
    return abs(loss - exact_loss), 1 - torch.cosine_similarity(gradient, exact_gradient, dim=0).item()


def require(engine, *formats):
    if engine == "native" and not (kernels.extension() and kernels.instruction_set(*formats)):
        pytest.skip(f"the kernels have no {formats[0]} on this CPU")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("engine", "precision"), [("torch", "bf16"), ("torch", "fp16"), ("native", "bf16"), ("native", "int16")]
)
def test_sixteen_bits_give_the_loss_and_gradient_of_float32(engine, precision, lora, monkeypatch):
    require(engine, precision)
    monkeypatch.setattr("gptcli.training.precision._FIRST_SCALE", 1.0)  # of fp16's loss

    def found():
        return errors(
            lambda: Objective(adapted(with_biases()) if lora else with_biases()),
            engine=engine,
            precision=precision,
        )

    loss_error, angle_error = found()
    assert loss_error < 0.004 and angle_error < 0.002
    monkeypatch.setattr(biases, "is_large", lambda *_: False)
    assert found()[1] > 0.05 or precision == "int16"  # whose attention is in fp32 in any case


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16"])
def test_int8_is_as_close_to_float32_as_it_is_without_them(precision):
    require("native", precision, "int8")
    how = {"engine": "native", "precision": precision, "quantize": "int8"}
    large, small = (
        errors(lambda: Objective(adapted(with_biases(lengths))), **how)  # noqa: B023
        for lengths in ((140, 460), (1, 1))
    )
    assert large[0] < 0.03 and large[1] < 4 * small[1] < 0.02


def test_a_teacher_is_not_rounded_either(monkeypatch):
    def angle_error():
        return errors(lambda: DistillationLoss(with_biases((1, 1)), with_biases(), 1.0), precision="bf16")[1]

    assert angle_error() < 0.001
    monkeypatch.setattr(biases, "is_large", lambda *_: False)
    assert angle_error() > 0.01


def test_calibration_in_bf16_sees_the_inputs_of_float32(monkeypatch):
    checkpoint = replace(tiny_checkpoint(), arch=with_biases().arch, weights=with_biases().state_dict())

    def spread(has_bf16):
        monkeypatch.setattr(runtime, "has_bf16", lambda device: has_bf16)
        spreads = calibrate(checkpoint, torch.from_numpy(TOKENS[:, :-1]), lambda _, inputs: inputs.spread)
        return spreads["blocks.1.attention.out"]

    torch.testing.assert_close(spread(True), spread(False), rtol=0.02, atol=0)
    monkeypatch.setattr(biases, "is_large", lambda *_: False)
    assert not torch.allclose(spread(True), spread(False), rtol=0.1, atol=0)


def test_only_the_layers_with_large_query_or_key_biases_leave_the_narrow_format():
    for lengths in ((140, 1), (1, 460)):
        assert attention_in_fp32(with_biases(lengths)) == ["blocks.1.attention"]
    module = with_biases((1, 1))
    module.blocks[0].attention.qkv.bias.data[-HEAD_DIM:] = 100  # of the values
    assert attention_in_fp32(module) == attention_in_fp32(tiny_model("gpt2")) == []
