"""The kernels' convolution, delta rule, attention gate and multipliers, against autograd on the module."""

import sys

import psutil
import pytest
import torch

from gptcli.config.loading import load_config
from gptcli.data.batches import IGNORED
from gptcli.model.architecture import DeltaSizes
from gptcli.training.backends.native import NativeBackend, matches_module
from gptcli.training.backends.native_model import NativeModel
from gptcli.training.planning import memory
from tests.support import tiny_model
from tests.training.backends.test_native import (  # noqa: F401
    INSTRUCTION_SETS,
    SHAPES,
    TOLERANCES,
    adapted,
    assert_close,
    assert_matches_autograd,
    batch_for,
    both_schedules,
    fused,
    instruction_set,
    plain_losses,
    pytestmark,
    require,
    results,
    tamed,
    through,
    two_threads,
)

hybrids = pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
all_families = pytest.mark.parametrize("family", ["granite", "lfm2", "qwen3_5"])
on_each_instruction_set = pytest.mark.usefixtures("instruction_set")


def with_long_memory(module):
    """Random heads forget within a few tokens, which would hide a wrong state between chunks."""
    for name, parameter in module.named_parameters():
        if name.endswith("a_log"):
            parameter.data.copy_(torch.linspace(-6, 1, len(parameter)))
    return module


def hybrid(family, **changes):
    return with_long_memory(tiny_model(family, **{"context": 100} | changes))


@on_each_instruction_set
@all_families
@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_gradients_match_autograd(shape, family):
    changes, sequences, time = SHAPES[shape]
    module = hybrid(family, **changes)
    batch = batch_for(module, sequences, time)
    expected = results(module, lambda: through(plain_losses(module, *batch).sum()))
    for replicas in (True, False):
        assert_close(fused(NativeModel(module, replicas=replicas), batch), expected)


@on_each_instruction_set
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"mixers": ("short_conv",), "conv_size": 1}),
        ("lfm2", {"conv_size": 7, "bias": True, "norm_first": False, "positions": "learned"}),
        ("qwen3_5", {"delta_sizes": DeltaSizes(key_heads=1, value_heads=3, key_dim=37, value_dim=5)}),
        ("qwen3_5", {"delta_sizes": DeltaSizes(key_heads=2, value_heads=2, key_dim=128, value_dim=128)}),
        ("qwen3_5", {"mixers": ("delta_net", "short_conv"), "delta_sizes": None, "sandwich_norm": True}),
        ("qwen3_5", {"qk_norm": False, "head_dim": 256, "rotary_dim": 64, "qkv_bias": True}),
    ],
)
def test_other_sizes_and_switches(family, changes):
    module = tamed(hybrid(family, **changes))
    assert_matches_autograd(NativeModel(module, replicas=False), batch_for(module, 4, 65))


@pytest.mark.parametrize(("a_log", "dt_bias"), [(-20.0, 0.0), (3.0, 100.0), (0.0, -100.0)])
def test_heads_may_keep_everything_or_nothing(a_log, dt_bias):
    module = hybrid("qwen3_5")
    module.blocks[0].delta_net.a_log.data[::2] = a_log
    module.blocks[0].delta_net.dt_bias.data[::2] = dt_bias
    assert_matches_autograd(NativeModel(module), batch_for(module, 2, 100))


@all_families
@pytest.mark.parametrize("lora", [None, {}, {"targets": ["all-linear"]}, {"rank": 70}], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16"])
def test_adapters_and_narrow_formats_match_autograd(precision, lora, family, monkeypatch):
    if precision == "int16" and "avx2" in INSTRUCTION_SETS:
        monkeypatch.setenv("GPTCLI_TRAINING_KERNELS", "avx2")
    require(precision)
    module = tamed(hybrid(family, norm_eps=0.01))  # or the norm of a faint read magnifies its rounding
    module = module if lora is None else adapted(module, **lora)
    for quantize in [None] if lora is None else [None, "int8"]:
        native = NativeModel(module, precision, quantize, replicas=False)
        assert_matches_autograd(native, batch_for(module, 4, 70), TOLERANCES[quantize or precision])


@hybrids
def test_frozen_weights_may_stay_in_bfloat16(family):
    module = adapted(hybrid(family).bfloat16().float())
    expected = fused(NativeModel(module), batch := batch_for(module))
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    assert_close(fused(NativeModel(module, consume=True), batch), expected, tolerance=0)


@hybrids
@both_schedules
def test_packed_sequences_give_what_each_gives_alone(family, replicas):
    module = hybrid(family)
    native, (inputs, targets) = NativeModel(module, replicas=replicas), batch_for(module, 8, 70, padded=False)
    for row, length in enumerate([33, 1, 2, 64, 0, 31, 3, 70]):
        targets[row, length:] = IGNORED

    def one_by_one():
        return sum(native.loss(inputs[[row]], targets[[row]], gradient_scale=1 / 3) for row in range(8))

    assert_close(fused(native, (inputs, targets)), results(module, one_by_one), 1e-5)


@hybrids
def test_neither_threads_nor_checkpointing_change_a_bit(family):
    module = hybrid(family, dropout=0.1, layers=4).train()
    batch, found = batch_for(module, 6, 70), []
    for threads, options in [(1, {}), (2, {}), (3, {"checkpointing": True}), (2, {"longest_kept": 40})]:
        torch.set_num_threads(threads)
        found.append(fused(NativeModel(module, replicas=False, **options), batch))
        assert_close(found[-1], found[0], tolerance=0)


@hybrids
def test_the_trunk_serves_a_teacher_and_a_loss_in_torch(family):
    module = hybrid(family)
    native, (inputs, targets) = NativeModel(module), batch_for(module, 4, 70)
    found = results(module, lambda: through(native.token_losses(native.hidden(inputs), targets).sum()))
    assert_close(found, fused(native, (inputs, targets)))
    torch.testing.assert_close(
        NativeModel(module.requires_grad_(False)).hidden(inputs), module.hidden(inputs), atol=1e-4, rtol=1e-4
    )


@all_families
def test_the_backend_takes_these_families_and_their_probes(family):
    arch = tiny_model(family).arch
    assert NativeBackend.supports(arch)
    assert matches_module(arch)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory otherwise")
@pytest.mark.parametrize("mixer", ["short_conv", "delta_net"])
def test_the_plan_knows_what_a_mixer_keeps(mixer, monkeypatch):
    sizes = DeltaSizes(key_heads=8, value_heads=8, key_dim=32, value_dim=32)
    module = adapted(
        tiny_model("qwen3_5", mixers=(mixer,), layers=24, width=256, context=1024, delta_sizes=sizes)
    )
    monkeypatch.setattr(memory.Footprint, "_native_precision", "fp32")
    planned = memory.Footprint(load_config({}), module.arch, torch.device("cpu")).kept(1024)
    native, resident = NativeModel(module, replicas=False), []
    for time in (1, 1024):
        native.loss(*batch_for(module, 1, time), gradient_scale=1.0)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[1] - resident[0] == pytest.approx(planned, rel=0.3)
