import dataclasses
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gptcli.checkpoint.adapters import Adapters, Base
from gptcli.checkpoint.format import load_checkpoint, save_checkpoint
from gptcli.checkpoint.huggingface.tensors import from_transformers, to_transformers
from gptcli.checkpoint.weights import as_array
from gptcli.engines.base import Feed
from gptcli.errors import InputError
from gptcli.model.architecture import DeltaSizes, RopeScaling
from gptcli.model.lora_targets import AdapterSpec
from gptcli.quantization.quantize import quantize_checkpoint
from tests.support import ALL_FAMILIES, tiny_checkpoint, tiny_classifier

_inference = pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")

from gptcli.engines.native_engine import NativeEngine, native_arrays  # noqa: E402

KERNELS = _inference.usable_kernels()
ODD = {"width": 37, "heads": 6, "kv_heads": 2, "head_dim": 18, "mlp_width": 71, "vocab_size": 333}
YARN = RopeScaling(kind="yarn", factor=4, original_context=8, fast_turns=2, amplitude=1.2)
WIDE_DELTA = DeltaSizes(key_heads=1, value_heads=3, key_dim=21, value_dim=70)
VARIANTS = [
    *((family, sizes) for family in ALL_FAMILIES for sizes in ({}, ODD)),
    ("modern", {"rope_scaling": YARN, "bias": True, "tied_head": True}),
    ("modern", {"norm_first": False, "mlp": "gelu", "norm_eps": 0.1}),
    ("gpt2", {"bias": False, "qk_norm": True, "head_dim": 5, "kv_heads": 1}),
    ("gemma3", {"sliding_window": 1, "sliding_layers": (0, 1)}),
    ("qwen2", {"sliding_window": 17, "sliding_layers": (1,)}),
    ("llama", {"width": 3, "heads": 1, "kv_heads": 1, "head_dim": 2, "mlp_width": 1, "layers": 1}),
    ("lfm2", {"mixers": ("short_conv",), "conv_size": 1, "width": 70}),
    ("qwen3_5", {"mixers": ("attention", "short_conv", "delta_net"), "layers": 3, "delta_sizes": WIDE_DELTA}),
]


@pytest.fixture(autouse=True)
def _read_even_tiny_models_in_place(monkeypatch):
    monkeypatch.setattr("gptcli.engines.native_engine._FEWEST_IN_PLACE", 0)


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(320), k=count)


def all_logits(engine, tokens):
    return engine.forward(engine.new_cache(1, len(tokens)), [Feed(0, 0, tokens, len(tokens))])


def stored_as(kind, checkpoint):
    if kind in ("bfloat16", "float16", "float32"):
        weights = {name: weight.to(getattr(torch, kind)) for name, weight in checkpoint.weights.items()}
        return dataclasses.replace(checkpoint, weights=weights)
    return quantize_checkpoint(checkpoint, kind) if kind else checkpoint


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_float_logits_match_torch(family, changes, kernels):
    checkpoint, tokens = tiny_checkpoint(family, **changes), some_tokens(32)
    expected = checkpoint.build_module()(torch.tensor([tokens]))[0]
    found = all_logits(NativeEngine(checkpoint, 2, kernels), tokens)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_16_bit_weights_give_the_bits_of_their_float32_copy(family, changes, kind):
    checkpoint, tokens = stored_as(kind, tiny_checkpoint(family, **changes)), some_tokens(32)
    for kernels in KERNELS:
        engine, copy = (
            NativeEngine(each, 2, kernels) for each in (checkpoint, stored_as("float32", checkpoint))
        )
        expected = all_logits(copy, tokens)
        for count in (1, 2, 7, 32):
            assert np.array_equal(all_logits(engine, tokens[:count]), expected[:count])


def test_16_bit_matrices_are_read_where_they_lie_even_if_we_stack_them():
    checkpoint, tokens = stored_as("bfloat16", tiny_checkpoint("qwen2", **ODD)), some_tokens(9)
    stored = {n: as_array(w.clone()) for n, w in to_transformers(checkpoint.weights, checkpoint.arch).items()}
    apart = dataclasses.replace(checkpoint, weights=from_transformers(stored, checkpoint.arch, "theirs"))
    found = [array for array in native_arrays(apart).values() if array.ndim > 1]
    assert sorted(a.ctypes.data for a in found) == sorted(
        a.ctypes.data for a in stored.values() if a.ndim > 1
    )
    assert np.array_equal(*(all_logits(NativeEngine(each, 2), tokens) for each in (checkpoint, apart)))


@pytest.mark.parametrize(("rank", "is_beside"), [(2, True), (30, False)])
def test_small_adapters_stay_beside_a_16_bit_base(rank, is_beside):
    base, tokens = stored_as("bfloat16", tiny_checkpoint(**ODD)), some_tokens(20)
    specs = {
        f"blocks.0.mlp.up.{n}": AdapterSpec("blocks.0.mlp.up", 71 * n, 71 * n + 71, 0.1) for n in range(2)
    }
    shapes = {"a": (rank, 37), "b": (71, rank)}
    weights = {f"{name}.{part}": torch.randn(shapes[part]) for name in specs for part in "ab"}
    adapters = Adapters(Base("base"), specs, weights)
    once = base.with_adapters(adapters, "once")
    assert ("blocks.0.mlp.up.bfloat16.0" in native_arrays(once)) == is_beside
    twice = once.with_adapters(adapters, "twice")
    for model, engine in [
        (once, NativeEngine(once, 2)),
        (twice, NativeEngine(twice, 2)),
        (twice, NativeEngine(once, 2, adapters=adapters)),
    ]:
        expected = model.build_module()(torch.tensor([tokens]))[0]
        found = torch.from_numpy(all_logits(engine, tokens))
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("family", ["modern", "gpt2"])
def test_a_wide_classifier_runs_in_shorts_that_are_nearly_exact_in_any_batch(family, kernels):
    checkpoint = tiny_classifier(family=family, **ODD | {"width": 259, "context": 160})
    tokens = some_tokens(160)
    exact = all_logits(NativeEngine(dataclasses.replace(checkpoint, classes=None, classifier={}), 1), tokens)
    found = all_logits(NativeEngine(checkpoint, 2, kernels), tokens)
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert 5e-5 < error < 5e-3 if kernels.startswith("avx") else error < 5e-5
    assert np.array_equal(all_logits(NativeEngine(checkpoint, 1, kernels), tokens[:7]), found[:7])
    checkpoint.weights["blocks.0.mlp.up.weight"][70, 258] = torch.nan
    assert np.isnan(all_logits(NativeEngine(checkpoint, 1, kernels), tokens[:2])).all()


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_a_state_matches_torch_across_passes_and_chunks(family):
    checkpoint, tokens = tiny_checkpoint(family, context=300), some_tokens(300)
    expected = checkpoint.build_module()(torch.tensor([tokens]))[0]
    found = all_logits(NativeEngine(checkpoint, 2), tokens)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_quantised_logits_match_torch_but_for_rounded_inputs(family, changes, kind):
    checkpoint = tiny_checkpoint(family, **changes)
    for name, weight in checkpoint.weights.items():
        if name.startswith("blocks.") and weight.ndim == 2:
            weight *= 0.4  # so that the layers do not amplify the rounding
    checkpoint, tokens = quantize_checkpoint(checkpoint, kind), some_tokens(32)
    expected = checkpoint.build_module()(torch.tensor([tokens]))[0]
    for kernels in KERNELS:
        found = all_logits(NativeEngine(checkpoint, 2, kernels), tokens)
        errors = (torch.from_numpy(found) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 0.04 and errors.max() < 0.1


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", [None, "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("family", ["modern", "gpt2", "gemma3", "lfm2", "qwen3_5"])
def test_logits_have_the_same_bits_however_tokens_are_fed(family, kind, kernels):
    checkpoint = stored_as(kind, tiny_checkpoint(family, **ODD, context=540))
    texts = [some_tokens(length, seed=length) for length in (540, 67, 19)]  # the first takes three pages
    lone = NativeEngine(checkpoint, 1, kernels)
    cache = lone.new_cache(1, 540)
    expected = [
        np.concatenate([lone.forward(cache, [Feed(0, at, [token])]) for at, token in enumerate(text)])
        for text in texts
    ]

    rng = random.Random(0)
    for threads in (1, 2, 5):
        engine = NativeEngine(checkpoint, threads, kernels)
        assert np.array_equal(all_logits(engine, texts[0]), expected[0])
        cache, done = engine.new_cache(3, 540), [0, 0, 0]
        while slots := [slot for slot in rng.sample(range(3), 3) if done[slot] < len(texts[slot])]:
            feeds, wanted = [], []
            for slot in slots:
                start = max(0, done[slot] - rng.randrange(3))  # at times going back, as drafting does
                tokens = texts[slot][start : done[slot] + rng.randint(1, 30)]
                done[slot] = start + len(tokens)
                feeds.append(Feed(slot, start, tokens, rng.randint(0, len(tokens))))
                wanted.append(expected[slot][done[slot] - feeds[-1].outputs : done[slot]])
            assert np.array_equal(engine.forward(cache, feeds), np.concatenate(wanted))
            assert np.array_equal(engine.logits(engine.hidden(cache, feeds)), np.concatenate(wanted))


@pytest.mark.parametrize("kind", [None, "int8"])
def test_a_copied_slot_continues_like_its_source(kind):
    engine, tokens = NativeEngine(stored_as(kind, tiny_checkpoint(**ODD)), 1), some_tokens(30)
    cache = engine.new_cache(2, 32)
    engine.forward(cache, [Feed(0, 0, tokens[:19] + some_tokens(9, 1), 0), Feed(1, 0, some_tokens(32, 2), 0)])
    cache.copy(0, 1, 19)
    assert np.array_equal(
        engine.forward(cache, [Feed(1, 19, tokens[19:], 11)]), all_logits(engine, tokens)[19:]
    )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", [None, "int4"])
@pytest.mark.parametrize("family", ["modern", "classic"])
def test_nan_in_the_weights_reaches_the_logits(family, kind, kernels):
    checkpoint = stored_as(kind, tiny_checkpoint(family))
    part = {None: "weight", "int8": "scales", "int4": "bias"}[kind]  # int4's scales are bytes
    checkpoint.weights[f"blocks.0.mlp.up.{part}"].view(-1)[0] = torch.nan
    assert np.isnan(all_logits(NativeEngine(checkpoint, 1, kernels), [1, 2])).all()


@pytest.mark.parametrize(
    ("feeds", "complaint"),
    [
        ([Feed(2, 0, [1])], "slot"),
        ([Feed(-1, 0, [1])], "slot"),
        ([Feed(0, 0, [1]), Feed(0, 1, [1])], "slot"),
        ([Feed(0, -1, [1])], "cache"),
        ([Feed(0, 39, [1, 2])], "cache"),
        ([Feed(0, 2**63 - 1, [1])], "cache"),
        ([Feed(0, 32, [1])], "context"),
        ([Feed(0, 0, [320])], "vocabulary"),
        ([Feed(0, 0, [-1])], "vocabulary"),
        ([Feed(0, 0, [1], 2)], "outputs"),
    ],
)
def test_bad_feeds_are_refused(feeds, complaint):
    engine = NativeEngine(tiny_checkpoint("gpt2"), 1)
    with pytest.raises(ValueError, match=complaint):
        engine.forward(engine.new_cache(2, 40), feeds)


def test_a_refused_feed_leaves_a_recurrent_slot_as_it_was():
    engine, tokens = NativeEngine(tiny_checkpoint("qwen3_5"), 1), some_tokens(20)
    cache = engine.new_cache(2, 32)
    engine.forward(cache, [Feed(0, 0, tokens[:19])])
    for bad in (
        Feed(0, 5, [320]),
        Feed(0, 20, [1]),
        Feed(2, 0, [1]),
        Feed(0, 19, [1] * 14),
        Feed(0, 0, [1], 2),
    ):
        with pytest.raises(ValueError):
            engine.forward(cache, [bad])
    assert np.array_equal(engine.forward(cache, [Feed(0, 19, tokens[19:])]), all_logits(engine, tokens)[19:])
    with pytest.raises(ValueError, match="another model"):
        engine.forward(NativeEngine(tiny_checkpoint("lfm2"), 1).new_cache(1, 4), [Feed(0, 0, [1])])


def test_bad_caches_and_hidden_states_are_refused():
    engine = NativeEngine(tiny_checkpoint(), 1)
    with pytest.raises(ValueError, match="another model"):
        engine.forward(NativeEngine(tiny_checkpoint(layers=1), 1).new_cache(1, 4), [Feed(0, 0, [1])])
    for copy in [(0, 2, 1), (-1, 0, 1), (0, 1, 5), (0, 1, -1)]:
        with pytest.raises(ValueError, match="outside"):
            engine.new_cache(2, 4).copy(*copy)
    with pytest.raises(ValueError, match="slot"):
        engine.new_cache(0, 4)
    with pytest.raises(MemoryError):
        engine.new_cache(2**40, 2**40)
    with pytest.raises(ValueError, match="size"):
        engine.logits(np.zeros((2, 31), np.float32))


@pytest.mark.parametrize("kind", [None, "float16", "int4"])
def test_the_cpp_checks_every_tensor_itself(kind):
    checkpoint = stored_as(kind, tiny_checkpoint("gpt2"))
    arrays = native_arrays(checkpoint)
    for name in arrays.keys() - {"frequencies"}:
        cut = arrays[name][:3] if name.endswith(".codes") else arrays[name][:-1]  # 4 to 8 planes would do
        for wrong in (cut, arrays[name].astype("float64")):
            with pytest.raises(ValueError, match=name.removesuffix("0")):  # a part is named by its first row
                _inference.Model(checkpoint.arch, 1.0, arrays | {name: wrong}, "portable", 1)
    for size in (2**40, 2**70):
        with pytest.raises(ValueError, match="out of range"):
            _inference.Model(dataclasses.replace(checkpoint.arch, width=size), 1.0, arrays, "portable", 1)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name():
    checkpoint = tiny_checkpoint()
    checkpoint.weights["head.weight"] = torch.zeros(3, 32)
    with pytest.raises(InputError, match=r"head\.weight"):
        NativeEngine(checkpoint, 1)


def test_python_threads_can_share_an_engine():
    engine, texts = NativeEngine(tiny_checkpoint(), 2), [some_tokens(32, seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: all_logits(engine, text), texts))
    assert all(
        np.array_equal(logits, all_logits(engine, text)) for logits, text in zip(found, texts, strict=True)
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_does_without_the_lost_threads():
    engine, tokens = NativeEngine(tiny_checkpoint(), 3), some_tokens(32)
    expected = all_logits(engine, tokens)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            same = all((all_logits(engine, tokens) == expected).all() for _ in range(5))
            del engine
            os._exit(0 if same else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_change_to_mapped_weights_reaches_the_engine_and_not_the_file(kind, tmp_path):
    save_checkpoint(tmp_path / "model", stored_as(kind, tiny_checkpoint()))
    (file,) = (tmp_path / "model").glob("*.safetensors")
    stored, checkpoint = file.read_bytes(), load_checkpoint(tmp_path / "model", mapped=True)
    before = all_logits(NativeEngine(checkpoint, 1), [1, 2])
    checkpoint.weights["head.scales" if kind == "int8" else "head.weight"].neg_()
    assert not np.allclose(all_logits(NativeEngine(checkpoint, 1), [1, 2]), before)
    assert file.read_bytes() == stored


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("changes", [{}, {"head_dim": 5}, {"sliding_window": 300, "sliding_layers": (1,)}])
def test_the_8_bit_cache_matches_torch_beyond_its_first_page(changes, kernels):
    checkpoint, tokens = tiny_checkpoint("gpt2", context=600, **changes), some_tokens(600)
    # A few channels of the keys are often huge, in every position alike.
    keys = checkpoint.arch.heads * checkpoint.arch.head_dim
    checkpoint.weights["blocks.0.attention.qkv.bias"][keys + 1] = 100
    checkpoint = quantize_checkpoint(checkpoint, "int8")
    expected = checkpoint.build_module()(torch.tensor([tokens]))[0]
    found = torch.from_numpy(all_logits(NativeEngine(checkpoint, 2, kernels), tokens))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[256:].median() < min(0.05, 1.5 * errors[:256].median())


@pytest.mark.parametrize(("family", "kind"), [("modern", None), ("modern", "int8"), ("qwen3_5", "int8")])
def test_slots_that_share_pages_give_the_bits_of_separate_ones(family, kind):
    """Slots copy each other and go back at random, so that each writes into pages that others still read."""
    layers = len(ALL_FAMILIES[family].get("mixers", ["attention"]))
    engine = NativeEngine(stored_as(kind, tiny_checkpoint(family, context=700, layers=layers)), 2)
    rng, cache, held = random.Random(0), engine.new_cache(4, 700), [[] for _ in range(4)]
    for turn in range(80):
        source, slot = rng.sample(range(4), 2)
        length = rng.choice([rng.randint(0, len(held[source])), min(len(held[source]), 512)])
        start = rng.randint(0, len(os.path.commonprefix([held[source][:length], held[slot]])))  # noqa: RUF071
        cache.copy(source, slot, length, start)
        held[slot] = held[source][:length]
        for each in (source, slot):
            start = min(max(len(held[each]) - rng.choice([0, 0, 3, 200]), 0), 699)
            held[each][start:] = some_tokens(min(rng.choice([1, 40, 300]), 700 - start), seed=turn)
            found = engine.forward(cache, [Feed(each, start, held[each][start:])])
            assert np.array_equal(found[0], all_logits(engine, held[each])[-1])


def test_a_copied_prefix_is_stored_once():
    engine = NativeEngine(tiny_checkpoint(context=700), 1)
    cache = engine.new_cache(8, 700)
    engine.forward(cache, [Feed(0, 0, some_tokens(600))])
    for slot in range(1, 8):
        cache.copy(0, slot, 600)
    engine.forward(cache, [Feed(slot, 600, [slot]) for slot in range(8)])
    assert cache.memory.pages_in_use == 2 + 8  # two whole pages for all, and each slot's last
