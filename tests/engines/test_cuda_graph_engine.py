"""The CUDA engine against the torch engine. On the CPU, a stand-in takes the place of the capture."""

import contextlib

import pytest
import torch

from gptcli import runtime
from gptcli.config.schema import SamplingConfig, ScoringConfig
from gptcli.engines.base import Feed
from gptcli.engines.cuda_graph_engine import CudaGraphEngine, StaticEngine
from gptcli.engines.cuda_graphs import Graphs
from gptcli.engines.select import open_engine
from gptcli.engines.torch_engine import TorchEngine
from gptcli.engines.unpacked import unpacked
from gptcli.evaluation.text import score_text
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import text_prompt
from gptcli.generation.sequence import Sample
from gptcli.model import quantized
from gptcli.quantization.quantize import quantize_checkpoint
from tests.devices import on_cpu_and_cuda
from tests.support import ALL_FAMILIES, prose, tiny_checkpoint


def engines(checkpoint, device):
    reference = TorchEngine(checkpoint.build_module().to(device))
    return CudaGraphEngine(checkpoint, torch.device(device)), reference


def generate(engine, checkpoint):
    options = SamplingConfig(temperature=0, max_tokens=45, num_samples=2, batch_size=3, ignore_eos=True)
    prompts = [text_prompt(text, checkpoint, options) for text in ("The", "A grey heron crosses the river")]
    events = Decoder(engine, checkpoint).run(prompts, options)
    return [event.token_ids for event in events if isinstance(event, Sample)]


@on_cpu_and_cuda
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_steps_give_the_logits_of_the_torch_engine(device, family, recordings):
    calls = [[Feed(0, 0, [5, 6, 7]), Feed(2, 0, [8] * 6)], [Feed(1, 0, [9])]]
    calls += [[Feed(0, 3 + n, [n]), Feed(1, 1 + n, [2 * n]), Feed(2, 6 + n, [3 * n])] for n in range(12)]
    calls += [[Feed(2, 18 + n, [n]), Feed(0, 15 + n, [n])] for n in range(14)]  # one slot idle
    calls += [[Feed(1, 13, [1])], [Feed(2, 4, [1])], [Feed(2, 5, [2, 3], outputs=2)], [Feed(2, 7, [4])]]
    calls += [[Feed(2, 8, [5] * 247)], [Feed(2, 255, [6])], [Feed(2, 256, [7]), Feed(1, 14, [8])]]
    calls += [[Feed(2, 257 + n, [n])] for n in range(2)]
    results = []
    for engine in engines(tiny_checkpoint(family, context=300), device):
        cache = engine.new_cache(3, 300)
        results.append([engine.forward(cache, feeds) for feeds in calls])
        with pytest.raises(ValueError, match="301 tokens do not fit"):
            engine.forward(cache, [Feed(2, 300, [1])])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)
    assert len(recordings) == 2  # for 256 and 300 visible positions


@on_cpu_and_cuda
def test_batches_and_text_beyond_the_context(device, recordings):
    checkpoint = tiny_checkpoint()
    ours, reference = engines(checkpoint, device)
    assert generate(ours, checkpoint) == generate(reference, checkpoint)
    assert recordings


@on_cpu_and_cuda
def test_a_later_call_records_nothing_and_sees_nothing_of_the_earlier_one(device, recordings):
    checkpoint = tiny_checkpoint()
    ours, reference = engines(checkpoint, device)

    def run(engine, cache, tokens):
        return [engine.forward(cache, [Feed(0, place, [token])]) for place, token in enumerate(tokens)]

    run(ours, ours.new_cache(1, 20), range(20))
    cache, expected = ours.new_cache(1, 9), run(reference, reference.new_cache(1, 9), range(50, 59))
    torch.testing.assert_close(run(ours, cache, range(50, 55)), expected[:5], rtol=0, atol=1e-3)
    assert len(recordings) == 1
    run(ours, ours.new_cache(1, 9), range(9))  # a cache that is in use is not handed out again
    torch.testing.assert_close(ours.forward(cache, [Feed(0, 5, [55])]), expected[5], rtol=0, atol=1e-3)


@on_cpu_and_cuda
def test_bf16_weights_generate_in_bf16_and_score_in_float32(device, recordings, monkeypatch):
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    checkpoint = tiny_checkpoint()
    checkpoint.weights = {name: weight.bfloat16() for name, weight in checkpoint.weights.items()}
    results = []
    for engine in engines(checkpoint, device):
        cache = engine.new_cache(1, 32)
        engine.forward(cache, [Feed(0, 0, list(range(30)))])
        logits = engine.forward(cache, [Feed(0, 30, [7])])
        results.append((logits, score_text(engine, checkpoint, [[prose(10)]], ScoringConfig()), cache))
    (narrow, our_score, cache), (exact, reference_score, _) = results
    torch.testing.assert_close(narrow, exact, rtol=0, atol=0.3)
    assert cache.storage.cache.states["attention"].keys.dtype == torch.bfloat16
    assert cache.storage.module.frequencies.dtype == torch.float32
    assert our_score.loss == pytest.approx(reference_score.loss, rel=1e-6)


@on_cpu_and_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_too_large_for_float32_scores_in_bf16(dtype, device, recordings, monkeypatch, caplog):
    checkpoint = tiny_checkpoint()
    checkpoint.weights = {name: weight.to(dtype) for name, weight in checkpoint.weights.items()}
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    monkeypatch.setattr(runtime, "total_memory", lambda device: 4 * checkpoint.arch.matrix_parameters)
    with caplog.at_level("INFO"):
        ours, exact = (
            score_text(engine, checkpoint, [[prose(10)]], ScoringConfig()).loss
            for engine in engines(checkpoint, device)
        )
    assert ours == pytest.approx(exact, rel=0.01) and ours != pytest.approx(exact, rel=1e-6)
    assert "in bfloat16" in caplog.text


@on_cpu_and_cuda
def test_large_query_and_key_biases_generate_in_float32(device, recordings, monkeypatch):
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    checkpoint = tiny_checkpoint("qwen2")
    checkpoint.weights["blocks.0.attention.qkv.bias"].fill_(30)
    checkpoint.weights = {name: weight.bfloat16() for name, weight in checkpoint.weights.items()}
    feeds = [Feed(0, 0, list(range(30)))]
    ours, exact = (one.forward(one.new_cache(1, 32), feeds) for one in engines(checkpoint, device))
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-3)


@on_cpu_and_cuda
def test_a_graph_outlives_one_that_was_recorded_before_it(device, recordings):
    ones = torch.ones(64, 2**15, device=device)  # cuBLAS splits so long a sum, and needs its workspace

    def product(graphs):
        return graphs.run("product", lambda matrix: matrix @ matrix.T, ones)

    first, second = Graphs(ones.device), Graphs(ones.device)
    product(first), product(first), product(second), product(second)
    del first
    torch.cuda.empty_cache()
    assert (product(second) == 2**15).all() and len(recordings) == 2


def test_a_capture_that_fails_costs_only_a_warning(caplog, monkeypatch):
    def refuse(graphs, work):
        raise RuntimeError("operation not permitted when stream is capturing\nand pages more")

    monkeypatch.setattr(Graphs, "record", refuse)
    checkpoint = tiny_checkpoint()
    ours, reference = engines(checkpoint, "cpu")
    assert generate(ours, checkpoint) == generate(reference, checkpoint)
    assert len(caplog.messages) == 1
    assert caplog.messages[0].endswith("slower: operation not permitted when stream is capturing")


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_step_reads_no_value_back(family, monkeypatch):
    """A capture forbids that, and on the meta device it fails too."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which knows no meta
    module = tiny_checkpoint(family).build_module().to("meta")
    engine = StaticEngine(module, 2, 32)
    assert engine.head(engine.states(engine.cache, [Feed(1, 0, [7])])).shape == (1, 320)


@pytest.mark.parametrize(("options", "name"), [({}, "cuda"), ({"engine": "torch"}, "torch")])
def test_it_is_the_default_on_a_gpu(options, name, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)
    monkeypatch.setattr(runtime, "total_memory", lambda device: 2**30)
    checkpoint = tiny_checkpoint()
    assert open_engine(checkpoint, device=torch.device("cuda"), threads=1, **options).name == name


@on_cpu_and_cuda
@pytest.mark.parametrize(("family", "kind"), [("modern", "int8"), ("gpt2", "int4")])
def test_quantised_weights_are_unpacked_once_and_give_the_same_logits(
    device, family, kind, recordings, monkeypatch
):
    def run(engine):
        cache = engine.new_cache(1, 8)
        return [
            engine.forward(cache, [feed])
            for feed in (Feed(0, 0, [5, 300, 7], 3), Feed(0, 3, [8]), Feed(0, 4, [9]))
        ]

    checkpoint = quantize_checkpoint(tiny_checkpoint(family), kind)
    ours, reference = engines(checkpoint, device)
    expected = run(reference)
    monkeypatch.setattr(quantized, "unpack", None)  # so that unpacking again fails
    torch.testing.assert_close(run(ours), expected, rtol=0, atol=1e-3)
    assert recordings


def test_the_unpacked_step_reads_no_value_back():
    module = unpacked(quantize_checkpoint(tiny_checkpoint("gpt2"), "int8").build_module()).to("meta")
    engine = StaticEngine(module, 2, 32)
    assert engine.head(engine.states(engine.cache, [Feed(1, 0, [7])])).shape == (1, 320)


@pytest.mark.parametrize(
    ("memory", "name", "note"), [(2**30, "cuda", "unpacked once"), (2**17, "torch", "for every token")]
)
def test_a_gpu_says_how_it_runs_quantised_weights(memory, name, note, monkeypatch, caplog):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)
    monkeypatch.setattr(runtime, "total_memory", lambda device: memory)
    with caplog.at_level("INFO"):
        assert (
            open_engine(quantize_checkpoint(tiny_checkpoint(), "int8"), device="cuda", threads=1).name == name
        )
    assert note in caplog.text
