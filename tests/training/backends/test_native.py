"""The native loss and gradients against autograd on the plain module."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gptcli.data.batches import IGNORED
from gptcli.kernels import training as kernels
from gptcli.model.architecture import RopeScaling
from gptcli.model.lora import add_lora
from gptcli.training.backends.native import matches_module
from gptcli.training.backends.native_model import NativeModel
from tests.support import tiny_model

pytestmark = pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
INSTRUCTION_SETS = kernels.instruction_sets() if kernels.extension() else []
FAMILIES = ["modern", "llama", "gpt2", "classic", "qwen2", "gemma3"]

SHAPES = {
    "whole vectors": ({"width": 64, "head_dim": 32}, 15, 32),
    "ragged": (
        {"width": 21, "head_dim": 6, "mlp_width": 37, "vocab_size": 67, "heads": 6, "kv_heads": 2},
        3,
        13,
    ),
    "several blocks deep": ({"mlp_width": 530, "vocab_size": 1101, "context": 270}, 2, 263),
    "one token": ({}, 1, 1),
}
# How far a gradient may be from autograd's, as a share of its length. A wrong layout gives about 1.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.04, "int16": 0.003, "int8": 0.2}
# A ReLU's gradient jumps wherever rounding moves its input across zero.
RELU_TOLERANCES = {"fp32": 2.5e-4, "bf16": 0.15, "int16": 0.05, "int8": 0.5}

both_schedules = pytest.mark.parametrize("replicas", [True, False], ids=["replicas", "shared"])


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("GPTCLI_TRAINING_KERNELS", request.param)
    return request.param


def require(*formats):
    if kernels.instruction_set(*formats) != kernels.instruction_sets()[0]:
        pytest.skip(f"this instruction set has no {' with '.join(formats)}")


def batch_for(module, sequences=4, time=11, padded=True):
    generator = torch.Generator().manual_seed(time)
    tokens = torch.randint(module.arch.vocab_size, (sequences, time + 1), generator=generator)
    targets = tokens[:, 1:].clone()
    targets[0, 1:4] = IGNORED
    if padded:
        for row in range(1, sequences, 2):
            targets[row, time // (row + 1) :] = IGNORED
    return tokens[:, :-1], targets


def adapted(module, rank=3, **options):
    add_lora(module, rank, seed=0, **options)
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.data.normal_(0, 0.3 * module.arch.width**-0.5, generator=generator)
    return module.eval()


def tamed(module):
    """Sharp attention multiplies any rounding, so narrow formats are compared on matrices of unit gain."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 2:
            parameter.data *= (
                parameter.shape[1] ** -0.5 / 0.3 if name.startswith(("blocks.", "head.")) else 0.5
            )
    return module


def results(module, backward):
    module.zero_grad()
    torch.manual_seed(7)
    loss = backward().detach()
    return {"loss": loss} | {name: p.grad.clone() for name, p in module.named_parameters() if p.requires_grad}


def through(loss):
    (loss / 3).backward()
    return loss


def plain_losses(module, inputs, targets):
    return F.cross_entropy(module(inputs).transpose(1, 2), targets, reduction="none")


def fused(native, batch):
    return results(native.model, lambda: native.loss(*batch, gradient_scale=1 / 3))


def assert_close(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * (tensor.norm() + 0.01), name


def assert_matches_autograd(native, batch, tolerance=1e-4):
    expected = results(native.model, lambda: through(plain_losses(native.model, *batch).sum()))
    assert_close(fused(native, batch), expected, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_gradients_match_autograd(shape, family, instruction_set):
    changes, sequences, time = SHAPES[shape]
    module = tiny_model(family, **changes)
    batch = batch_for(module, sequences, time)
    expected = results(module, lambda: through(plain_losses(module, *batch).sum()))
    for replicas in (True, False):
        assert_close(fused(NativeModel(module, replicas=replicas), batch), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", ["ragged", "several blocks deep"])
@pytest.mark.parametrize(
    ("lora", "precision", "quantize"),
    [
        (True, "fp32", None),
        (True, "fp32", "int8"),
        (False, "bf16", None),
        (True, "bf16", None),
        (True, "bf16", "int8"),
        (False, "int16", None),
        (True, "int16", None),
        (True, "int16", "int8"),
    ],
)
def test_adapters_and_narrow_formats_match_autograd(
    lora, precision, quantize, shape, family, instruction_set
):
    require(precision, quantize or precision)
    changes, sequences, time = SHAPES[shape]
    module = tamed(tiny_model(family, **changes))
    module = adapted(module) if lora else module
    tolerance = (RELU_TOLERANCES if module.arch.mlp == "relu" else TOLERANCES)[quantize or precision]
    native = NativeModel(module, precision, quantize, replicas=shape == "ragged")
    assert_matches_autograd(native, batch_for(module, sequences, time), tolerance)


@pytest.mark.parametrize(
    ("targets", "rank"), [(["k_proj", "up_proj"], 5), (["all-linear"], 21), (["all-linear"], 70)]
)
@pytest.mark.parametrize(("threads", "sequences"), [(1, 5), (3, 1), (2, 9)])
def test_adapters_of_any_rank_match_autograd_as_they_change(
    targets, rank, threads, sequences, instruction_set
):
    torch.set_num_threads(threads)
    module = adapted(tiny_model("qwen2", mlp_width=800, layers=1), rank, alpha=5, targets=targets)
    native, batch = NativeModel(module, replicas=False), batch_for(module, sequences, 32)
    for _ in range(2):
        assert_matches_autograd(native, batch)
        for parameter in native.trained:
            parameter.data *= 0.8


def test_an_outlier_among_the_activations_spoils_only_its_own_group(instruction_set):
    module = adapted(tamed(tiny_model("llama", width=512, layers=1)))
    module.blocks[0].mlp_norm.weight.data[5] = 3000
    module.blocks[0].mlp.up.weight.data[:, 5] = 0
    batch = batch_for(module)
    with torch.no_grad():
        expected = module.hidden(batch[0])
        found = NativeModel(module, quantize="int8").hidden(batch[0])
    assert (found - expected).norm() < 0.5 * expected.norm()  # one scale for the row would lose the whole MLP


@pytest.mark.parametrize("family", FAMILIES)
def test_frozen_weights_may_stay_in_bfloat16(family):
    module = adapted(tiny_model(family, mlp_width=600).bfloat16().float())
    batch = batch_for(module)
    expected = fused(NativeModel(module), batch)
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    assert_close(fused(NativeModel(module), batch), expected, tolerance=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"bias": False}),
        ("modern", {"bias": True, "tied_head": True, "norm_first": False}),
        ("llama", {"rope_scaling": RopeScaling(kind="linear", factor=2.0, amplitude=1.2)}),
        ("gemma3", {"context": 600, "sliding_window": 300, "sliding_layers": (0,), "kv_heads": 1}),
        ("gemma3", {"context": 600, "sliding_window": 1, "sliding_layers": (1,)}),
    ],
)
@both_schedules
def test_switches_outside_the_families(family, changes, replicas):
    module = tiny_model(family, **changes)
    assert_matches_autograd(NativeModel(module, replicas=replicas), batch_for(module, 2, module.arch.context))


@pytest.mark.parametrize("frozen", ["embedding", "head", "norm", "blocks.0", "blocks.1.attention.qkv"])
def test_any_part_may_be_frozen(frozen):
    module = tiny_model()
    module.get_submodule(frozen).requires_grad_(False)
    assert_matches_autograd(NativeModel(module), batch_for(module))


@pytest.mark.parametrize("replicas", [True, False, None])
def test_buffers_follow_changes_of_batch_threads_and_weights(replicas):
    module = tiny_model()
    native = NativeModel(module, replicas=replicas)
    for threads, sequences, time in [(1, 2, 9), (3, 7, 32), (2, 90, 25), (4, 2, 20), (8, 1, 20)]:
        torch.set_num_threads(threads)
        assert_matches_autograd(native, batch_for(module, sequences, time))
        module.blocks[0].mlp.up.weight.data.mul_(0.9)


def test_shared_passes_give_the_same_bits_with_any_number_of_threads():
    module = tiny_model(dropout=0.1).train()
    native, batch, found = NativeModel(module, replicas=False), batch_for(module, 30, 32), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        found.append(fused(native, batch))
        assert_close(found[-1], found[0], tolerance=0)


@both_schedules
@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_packed_sequences_give_what_each_gives_alone(family, replicas):
    module = tiny_model(family)
    native, (inputs, targets) = NativeModel(module, replicas=replicas), batch_for(module, 8, 30)
    targets[4] = IGNORED

    def one_by_one():
        return sum(native.loss(inputs[[row]], targets[[row]], gradient_scale=1 / 3) for row in range(8))

    assert_close(fused(native, (inputs, targets)), results(module, one_by_one), 1e-5)


@both_schedules
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["classic", "gemma3"])
def test_checkpointing_changes_no_bit(family, lora, replicas):
    module = tiny_model(family, dropout=0.2, layers=3)
    module = (adapted(module) if lora else module).train()
    found, expected = (
        fused(NativeModel(module, checkpointing=on, replicas=replicas), batch_for(module))
        for on in (True, False)
    )
    assert_close(found, expected, tolerance=0)


@both_schedules
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_trunk_and_the_head_serve_a_loss_that_weighs_each_sequence(family, lora, replicas):
    module = adapted(tiny_model(family)) if lora else tiny_model(family)
    native, (inputs, targets) = NativeModel(module, replicas=replicas), batch_for(module, 20, 32)

    def preference(losses):
        sums = losses.sum(1) / 50
        return through(-F.logsigmoid(sums[::2] - sums[1::2]).sum())

    found = results(module, lambda: preference(native.token_losses(native.hidden(inputs), targets)))
    assert_close(found, results(module, lambda: preference(plain_losses(module, inputs, targets))))


def test_the_trunk_adds_to_the_gradients_of_a_head_in_torch_even_if_all_forwards_come_first():
    module = tiny_model("gpt2")
    native, (inputs, targets) = NativeModel(module), batch_for(module)

    def in_halves():
        halves = [native.hidden(inputs[:2]), native.hidden(inputs[2:], torch.tensor([11, 3]))]
        assert not halves[1][1, 3:].any()
        logits = module.logits(torch.cat(halves)).transpose(1, 2)
        return through(F.cross_entropy(logits, targets, reduction="sum"))

    assert_close(results(module, in_halves), fused(native, (inputs, targets)))


def kept_by_dropout(seed, rows, columns, rate):
    def scramble(x, shifts, factors):
        for shift, factor in zip(shifts, (*factors, 1), strict=True):
            x = (x ^ x >> shift) * factor
        return x

    wide = (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
    starts = scramble(scramble(np.array([seed], np.uint64), *wide) + np.arange(rows, dtype=np.uint64), *wide)
    counters = starts.astype(np.uint32)[:, None] + np.arange(columns, dtype=np.uint32)
    return scramble(counters, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35)) >= int(rate * 2**32)


@both_schedules
@pytest.mark.parametrize("family", ["modern", "classic", "gemma3"])
def test_dropout_acts_where_the_module_has_it(family, replicas, monkeypatch):
    torch.manual_seed(7)
    seeds, masks = itertools.count(int(torch.randint(2**62, ()))), []

    def with_the_native_masks(x, rate, *_):
        masks.append(kept_by_dropout(next(seeds), x.shape[0] * x.shape[1], x.shape[2], rate))
        return x * torch.from_numpy(masks[-1]).view_as(x) / (1 - rate)

    monkeypatch.setattr(F, "dropout", with_the_native_masks)
    module = tiny_model(family, dropout=0.25).train()
    assert_matches_autograd(NativeModel(module, replicas=replicas), batch_for(module, 24, 32, padded=False))
    kept = np.stack(masks)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(3):  # neighbouring sites, rows and columns are independent
        assert (kept & np.roll(kept, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.01)


@both_schedules
@pytest.mark.parametrize(
    ("targets", "rank"), [(["q_proj", "v_proj"], 1), (["all-linear"], 20), (["up_proj"], 40)]
)
def test_adapters_on_parts_of_a_matrix_each_have_their_own_dropout(targets, rank, replicas, monkeypatch):
    module = adapted(tiny_model("qwen2"), rank, alpha=5, targets=targets, dropout=0.3)
    native, batch = NativeModel(module, replicas=replicas), batch_for(module, 12, 32, padded=False)
    assert_matches_autograd(native, batch)
    torch.manual_seed(7)
    seeds = itertools.count(int(torch.randint(2**62, ())) + 2 * module.arch.layers + 1)

    def with_the_native_masks(x, rate, *_):
        kept = kept_by_dropout(next(seeds), x.shape[0] * x.shape[1], x.shape[2], rate) if rate else None
        return x if kept is None else x * torch.from_numpy(kept).view_as(x) / (1 - rate)

    monkeypatch.setattr(F, "dropout", with_the_native_masks)
    module.train()
    assert_matches_autograd(native, batch)


def test_a_seed_gives_the_same_bits_and_evaluation_has_no_dropout():
    module = tiny_model(dropout=0.3).train()
    native, batch = NativeModel(module), batch_for(module, 16, 32)
    first = fused(native, batch)
    assert_close(fused(native, batch), first, tolerance=0)
    assert native.loss(*batch) != first["loss"]
    module.eval()
    torch.testing.assert_close(native.loss(*batch), plain_losses(module, *batch).sum())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["blocks.0.attention.qkv.weight", "blocks.1.mlp.up.weight"])
@pytest.mark.parametrize(
    ("precision", "quantize"), [("fp32", None), ("bf16", None), ("int16", None), ("fp32", "int8")]
)
def test_a_diverged_weight_shows_in_the_loss(family, name, precision, quantize):
    require(precision, quantize or precision)
    module = adapted(tiny_model(family)) if quantize else tiny_model(family)
    module.get_parameter(name).data[0, 0] = torch.nan
    assert NativeModel(module, precision, quantize).loss(*batch_for(module)).isnan()


def test_huge_activations_stay_finite():
    module = tiny_model("llama")
    for weight in (module.head.weight, module.blocks[0].mlp.up.weight):
        weight.data *= 200
    assert_matches_autograd(NativeModel(module), batch_for(module))


@pytest.mark.parametrize(("which", "token"), [(0, 320), (0, IGNORED), (1, 320), (1, -1)])
def test_tokens_outside_the_vocabulary_are_refused(which, token):
    module = tiny_model()
    batch = batch_for(module)
    batch[which][0, -1] = token
    with pytest.raises(IndexError, match="vocabulary"):
        NativeModel(module).loss(*batch)


def test_shapes_that_disagree_are_refused():
    module = tiny_model()
    inputs, targets = batch_for(module)
    with pytest.raises(ValueError, match="differ in shape"):
        NativeModel(module).loss(inputs, targets[:, 1:])
    with pytest.raises(ValueError, match="longer than the context"):
        NativeModel(module).loss(*batch_for(module, 1, 33))
    module.head.bias = torch.nn.Parameter(torch.zeros(320))
    with pytest.raises(ValueError, match=r"head\.bias is not part"):
        NativeModel(module).loss(inputs, targets)
    module.head.weight.data = torch.zeros(319, 32)
    with pytest.raises(ValueError, match="wrong shape"):
        NativeModel(module).loss(inputs, targets)


def test_the_probe_tells_a_changed_module_from_the_stock_one(monkeypatch):
    arch = tiny_model().arch
    assert matches_module(arch)
    monkeypatch.setattr(F, "silu", F.relu)
    assert not matches_module(arch)


@pytest.mark.parametrize("family", FAMILIES)
def test_int16_attends_to_far_tokens_within_the_rounding_of_bf16(family):
    require("int16", "bf16")
    module = adapted(tamed(tiny_model(family, context=600)))
    native = NativeModel(module, "int16", replicas=False)
    assert_matches_autograd(native, batch_for(module, 2, 530), TOLERANCES["bf16"])
