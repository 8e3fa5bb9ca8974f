import dataclasses
import sys

import pytest
import torch

from gptcli import runtime
from gptcli.checkpoint.format import WEIGHTS, load_checkpoint, save_checkpoint
from gptcli.errors import InputError
from gptcli.model.quantized import QuantizedLinear, pack, unpack
from gptcli.model.shapes import BITS
from gptcli.quantization.calibration import LayerStatistics
from gptcli.quantization.quantize import EXTRA_BITS, packing_for, quantize_checkpoint, quantize_matrix
from tests.support import ALL_FAMILIES, hub_folder, shared_file, tiny_checkpoint

TOKENS = torch.arange(5, 37)[None]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rounded(matrix, statistics, bits, bias=None):
    layer = QuantizedLinear(*matrix.shape, packing_for(bits))
    layer.load_state_dict(quantize_matrix(matrix, bias, statistics, bits))
    return layer


def layer_for(matrix, inputs, bits, bias=None):
    return rounded(matrix, LayerStatistics.of(inputs[None]), bits, bias)


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


def same_weights(first, second):
    return first.weights.keys() == second.weights.keys() and all(
        torch.equal(tensor, second.weights[name]) for name, tensor in first.weights.items()
    )


@pytest.mark.parametrize("bits", BITS)
def test_packing_loses_nothing_and_wastes_nothing(bits):
    codes = torch.randint(2**bits, (48, 5, 32), dtype=torch.uint8)
    assert pack(codes, bits).nbytes == codes.numel() * bits // 8
    assert torch.equal(unpack(pack(codes, bits)), codes)


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.088), (5, 0.045), (6, 0.024), (7, 0.012), (8, 0.006)])
@pytest.mark.parametrize("shape", [(37, 70), (2001, 300)])
def test_a_layer_is_as_close_as_its_bits_allow(shape, bits, limit):
    matrix, bias, x = normal(*shape), normal(shape[0], seed=1), normal(64, shape[1], seed=2)
    layer = layer_for(matrix, x, bits, bias)
    assert error(layer(x), x @ matrix.T + bias) < limit
    rows = torch.randperm(shape[0]).view(1, -1)
    assert error(layer.read_rows(rows), matrix[rows]) < limit


def test_constant_parts_of_inputs_and_rows_meet_no_rounding():
    varying_rows, varying_inputs = normal(200, 64), normal(50, 64, seed=1)
    matrix, x = varying_rows + 30 * normal(64, seed=2), varying_inputs + 30 * normal(64, seed=3)
    mistake = layer_for(matrix, x, 4)(x) - x @ matrix.T
    assert mistake.norm() < 0.1 * (varying_inputs @ varying_rows.T).norm()


def test_a_column_with_large_inputs_gets_more_precision():
    matrix, x = normal(200, 64), normal(50, 64, seed=1)
    x[:, 3] *= 100
    assert error(layer_for(matrix, x, 4)(x), x @ matrix.T) < 0.03


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_byte_for_each_scale_serves_rows_that_differ_a_thousandfold(size):
    matrix = normal(64, 256) * size * torch.logspace(0, -3, 64)[:, None]
    matrix = torch.cat((matrix, -matrix))  # so that the rows have no part in common
    found = layer_for(matrix, normal(64, 256, seed=1), 6).read_rows(torch.arange(128))
    assert ((found - matrix).norm(dim=1) / matrix.norm(dim=1)).max() < 0.04


def test_zeros_stay_zeros():
    x = normal(4, 40)
    assert not layer_for(torch.zeros(20, 40), torch.zeros(4, 40), 4)(x).any()


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.04), ("int4", 0.4)])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_quantised_model_predicts_much_the_same(family, kind, limit):
    checkpoint = tiny_checkpoint(family)
    quantised = quantize_checkpoint(checkpoint, kind)
    if (family, kind) == ("qwen3_5", "int8"):  # a random DeltaNet doubles the effect of any rounding
        limit *= 2
    assert 0 < error(quantised.build_module()(TOKENS), checkpoint.build_module()(TOKENS)) < limit
    assert same_weights(checkpoint, tiny_checkpoint(family))


def test_int4_spends_its_extra_bits_where_errors_matter():
    checkpoint = tiny_checkpoint("llama", layers=4)
    for layer in (0, 1, 3):  # these blocks now hardly count
        for name in ("attention.out", "mlp.down"):
            checkpoint.weights[f"blocks.{layer}.{name}.weight"] *= 1e-3
    weights = quantize_checkpoint(checkpoint, "int4").weights
    codes = {name: tensor for name, tensor in weights.items() if name.endswith(".codes")}
    assert len(codes.pop("embedding.codes")) == len(codes.pop("head.codes")) == 6
    assert {len(tensor) >= 6 for name, tensor in codes.items() if name.startswith("blocks.2.")} == {True}
    assert {len(tensor) for name, tensor in codes.items() if not name.startswith("blocks.2.")} <= {4, 5}
    bits = sum(map(torch.numel, codes.values())) / sum(tensor[0].numel() for tensor in codes.values())
    assert bits == pytest.approx(4 + EXTRA_BITS, abs=0.05)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_model_in_bfloat16_is_calibrated_as_well(family):
    checkpoint = tiny_checkpoint(family)
    checkpoint.weights = {name: tensor.bfloat16() for name, tensor in checkpoint.weights.items()}
    quantised = quantize_checkpoint(checkpoint, "int4")
    assert error(quantised.build_module()(TOKENS), checkpoint.build_module()(TOKENS)) < 0.4


def test_the_result_depends_on_neither_threads_nor_random_state_nor_mode():
    checkpoint = tiny_checkpoint(width=256, mlp_width=700, layers=1)
    state = torch.get_rng_state()
    with runtime.torch_threads(1):
        first = quantize_checkpoint(checkpoint, "int4")
    assert torch.equal(torch.get_rng_state(), state)
    with runtime.torch_threads(3), torch.inference_mode():
        assert same_weights(first, quantize_checkpoint(checkpoint, "int4"))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_stored_model_comes_back_the_same(tmp_path, kind):
    checkpoint = tiny_checkpoint("gpt2")
    checkpoint.weights = {name: tensor.bfloat16() for name, tensor in checkpoint.weights.items()}
    quantised = quantize_checkpoint(checkpoint, kind)
    save_checkpoint(tmp_path / "stored", quantised)
    loaded = load_checkpoint(tmp_path / "stored")
    assert loaded.quantization == kind and same_weights(loaded, quantised)
    assert quantize_checkpoint(loaded, kind) is loaded
    with pytest.raises(InputError, match=f"stored as {kind}"):
        quantize_checkpoint(loaded, "int4" if kind == "int8" else "int8")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_native_engine_reads_a_stored_model_in_its_file(tmp_path):
    native = pytest.importorskip("gptcli.engines.native_engine", exc_type=ImportError)
    save_checkpoint(tmp_path / "stored", quantize_checkpoint(tiny_checkpoint(), "int4"))
    arrays = native.native_arrays(load_checkpoint(tmp_path / "stored"))
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path / "stored" / WEIGHTS) in line]
    for name in arrays.keys() - {"frequencies"}:
        assert any(int(start, 16) <= arrays[name].ctypes.data < int(end, 16) for start, end in spans), name


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_broken_weights_are_refused(value, kind):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["blocks.1.mlp.up.weight"][3, 4] = value
    with pytest.raises(InputError, match="cannot be quantised"):
        quantize_checkpoint(checkpoint, kind)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("head.codes", lambda codes: codes[:3]),
        ("head.codes", lambda codes: codes[:, 1:]),
        ("head.codes", lambda codes: codes.flatten()[0]),
        ("head.codes", lambda codes: codes.float()),
        ("head.scales", lambda scales: scales.bfloat16()),
    ],
)
def test_damaged_tensors_are_refused_by_name(name, damage):
    quantised = quantize_checkpoint(tiny_checkpoint(), "int8")
    quantised.weights[name] = damage(quantised.weights[name])
    with pytest.raises(InputError, match=name):
        quantised.build_module()


def test_weights_that_belie_the_manifest_are_refused():
    with pytest.raises(InputError, match="missing"):
        dataclasses.replace(tiny_checkpoint(), quantization="int8").check()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_lose_little(model):
    from gptcli.checkpoint.huggingface import load_huggingface
    from gptcli.engines.base import Feed
    from gptcli.engines.select import open_engine

    checkpoint = load_huggingface(hub_folder(model))
    tokens = checkpoint.tokenizer.encode(shared_file("wikitext2_test.txt").read_text("utf-8")[:4000])[:512]

    def log_probabilities(quantize=None, **options):
        model = quantize_checkpoint(checkpoint, quantize) if quantize else checkpoint
        engine = open_engine(model, device=torch.device("cpu"), threads=2, **options)
        logits = engine.forward(engine.new_cache(1, 512), [Feed(0, 0, tokens, 512)])
        return torch.from_numpy(logits).log_softmax(-1)

    exact = log_probabilities(engine="torch")
    for kind, most_nats in ((None, 1e-5), ("int8", 0.01), ("int4", 0.08)):
        divergence = (exact.exp() * (exact - log_probabilities(quantize=kind))).sum(-1).mean()
        assert divergence < most_nats, kind


def test_a_column_that_is_massive_in_the_first_token_is_rounded_finely():
    matrix, x = normal(64, 256), normal(128, 256, seed=1)
    x[0, 3] = 1e5
    unaware = layer_for(matrix, x[1:], 8)
    errors = [error(layer(x[:1]), x[:1] @ matrix.T) for layer in (layer_for(matrix, x, 8), unaware)]
    assert errors[0] < 0.1 * errors[1]
    assert error(layer_for(matrix, x, 8)(x[1:]), x[1:] @ matrix.T) < 0.02
