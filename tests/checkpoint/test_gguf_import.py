"""Loading GGUF files that we wrote. test_gguf_converted.py has those that llama.cpp wrote."""

import json
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import gptcli
from gptcli.checkpoint.huggingface.files import needed_files
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.engines.base import Feed
from gptcli.errors import InputError
from gptcli.model.architecture import RopeScaling
from gptcli.quantization.repacking import repack
from tests.checkpoint.gguf_files import LAYOUTS, portable, written
from tests.pretrained import CHAT_TEMPLATE, MIXED, ROPE_SCALINGS, our_logits, some_ids
from tests.support import prose, tiny_checkpoint
from tests.tokenizer.superwords import superwords

LLAMA_3 = RopeScaling(kind="llama3", factor=32.0, original_context=8192)


def assert_same_logits(found, expected):
    ids = some_ids(expected, 32)
    torch.testing.assert_close(our_logits(found, ids), our_logits(expected, ids), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in LAYOUTS),
        ("modern", {"style": "qwen", "tied_head": True}),
        ("gpt2", {"bias": False}),
        ("llama", {"bias": True, "rope_scaling": ROPE_SCALINGS["linear"]}),
    ],
)
def test_an_export_loads_as_the_same_model(family, changes):
    checkpoint = portable(family, **changes)
    assert_same_logits(load_model(written(checkpoint)), checkpoint)


def test_llama_3s_scaling_is_recovered_from_its_factors():
    checkpoint = portable(head_dim=64, context=131072, rope_theta=500_000.0, rope_scaling=LLAMA_3)
    assert load_model(written(checkpoint)).arch.rope_scaling == LLAMA_3


@pytest.mark.parametrize(("dtype", "kind"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_floats_keep_their_type(dtype, kind):
    checkpoint, name = portable(), "blocks.1.attention.qkv.weight"
    assert torch.equal(
        load_model(written(checkpoint, dtype)).weights[name], checkpoint.weights[name].to(kind)
    )


@pytest.mark.parametrize(
    "style", ["gpt2", "smollm", "qwen", "llama3", "prepend", "gemma", "own", "superword"]
)
def test_the_tokenizer_gives_the_same_ids(style):
    own = {"own": lambda: None, "superword": superwords}
    checkpoint = tiny_checkpoint(tokenizer=own[style]()) if style in own else portable(style=style)
    expected, found = checkpoint.tokenizer, load_without_weights(written(checkpoint)).tokenizer
    for text in [*MIXED, prose(9), "<s> is text, and <think> is a token"]:
        assert found.encode_prompt(text) == expected.encode_prompt(text)
    assert (found.pieces, found.end_id) == (expected.pieces, expected.end_id)


def test_the_template_settings_and_stop_tokens_come_back():
    own = {"chat": True, "system": "Be brief.", "temperature": 0.7, "top_k": 9, "stop": ["END"]}
    checkpoint = replace(portable(template=CHAT_TEMPLATE), generate=own, documents="line", answer_end=2)
    found = load_model(written(checkpoint))
    assert (found.chat_template, found.generate, found.documents) == (CHAT_TEMPLATE, own, "line")
    assert (found.tokenizer.stop_ids, found.answer_end) == ({2, 3}, 2)


def with_random_blocks(kind):
    """A change that fills the first MLP's last matrix with blocks of this type, and the weights of those."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(2000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    rows = np.resize(blocks[(peaks > 0.1) & (peaks < 100)], (64, 256 // weights * size))

    def change(writer):
        del writer.tensors[0]["blk.0.ffn_down.weight"]
        writer.add_tensor("blk.0.ffn_down.weight", rows, raw_dtype=kind)

    return change, torch.from_numpy(gguf.dequantize(rows, kind))


@pytest.mark.parametrize(
    ("kinds", "bits", "error"),
    [
        ("TQ1_0 TQ2_0", 4, 1e-6),
        ("Q2_K IQ2_XXS IQ1_S", 4, 0.1),
        ("Q4_K Q4_1", 4, 5e-4),
        ("Q5_K Q5_1", 5, 5e-4),
        ("Q3_K IQ3_S", 5, 0.05),
        ("IQ4_NL IQ4_XS", 6, 0.025),
        ("Q6_K", 7, 0.012),
    ],
)
def test_each_block_type_is_decoded_and_repacked_closely(kinds, bits, error):
    checkpoint = portable(layers=1, mlp_width=256)
    for kind in kinds.split():
        change, expected = with_random_blocks(gguf.GGMLQuantizationType[kind])
        found = load_model(written(checkpoint, change=change, name=f"{kind}.gguf"))
        assert torch.equal(found.weights["blocks.0.mlp.down.weight"], expected)
        layer = repack(found).build_module().blocks[0].mlp.down
        assert layer.packing.bits == bits
        assert (layer.read_rows(torch.arange(64)) - expected).norm() < error * expected.norm(), kind


def all_stored_as(kind):
    def quantize(writer):
        for name, info in list(writer.tensors[0].items()):
            if info.tensor.ndim == 2:
                del writer.tensors[0][name]
                stored = gguf.GGMLQuantizationType[kind]
                writer.add_tensor(name, gguf.quantize(info.tensor, stored), raw_dtype=stored)

    return quantize


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_plain_blocks_are_repacked_without_any_change(kind):
    found = load_model(written(portable("qwen2"), change=all_stored_as(kind)))
    packed = repack(found)
    layer = packed.build_module().blocks[1].attention.qkv
    assert torch.equal(
        layer.read_rows(torch.arange(layer.rows)), found.weights["blocks.1.attention.qkv.weight"]
    )
    assert_same_logits(packed, found)


@pytest.mark.parametrize(("kind", "bits"), [("Q4_1", 4), ("Q5_1", 5), ("Q5_0", 5), ("Q6_K", 7)])
def test_every_kernel_runs_a_repacked_model_alike_for_few_tokens_and_many(kind, bits):
    native = pytest.importorskip("gptcli.engines.native_engine", exc_type=ImportError)
    plain = written(portable(context=64), change=all_stored_as(kind.replace("Q6_K", "Q8_0")))
    found = load_model(plain)
    found.weights.block_types = {name: [kind] for name in found.weights}  # gguf cannot write Q6_K
    packed = repack(found)
    assert len(packed.weights["embedding.codes"]) == bits
    ids = list(range(40, 90))
    expected = packed.build_module()(torch.tensor([ids]))[0].detach().numpy()
    for kernels in native._inference.usable_kernels():
        engine = native.NativeEngine(packed, 1, kernels)
        many, few, one = (
            engine.forward(engine.new_cache(1, n), [Feed(0, 0, ids[:n], n)]) for n in (50, 7, 1)
        )
        assert np.median(np.linalg.norm(many - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.15
        assert np.array_equal(few, many[:7]) and np.array_equal(one, many[:1])


@pytest.mark.parametrize("family", ["gpt2", "granite", "lfm2", "qwen3_5"])
def test_a_repacked_model_has_the_files_logits(family):
    found = load_model(written(portable(family), "int8"))
    assert_same_logits(repack(found), found)


def test_a_quantised_file_runs_packed_and_needs_no_torch_the_second_time():
    name = written(portable(), "int8")
    model = gptcli.load(name, device="cpu", threads=1)
    assert (model._loaded.engine.name, model._loaded.checkpoint.quantization) == ("native", "int8")
    script = (
        "import gptcli, json, sys\n"
        f"model = gptcli.load({name!r}, device='cpu', threads=1)\n"
        "text = model.generate('The', temperature=0, max_tokens=9)[0].text\n"
        "print(json.dumps([text, 'torch' in sys.modules]))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert json.loads(output) == [model.generate("The", temperature=0, max_tokens=9)[0].text, False]


def test_a_quantised_file_is_fine_tuned_and_exported(cli):
    name = written(portable(context=32), "int8")
    Path("a.txt").write_text(prose(200), encoding="utf-8")
    flags = ["--steps", 3, "--lora", 2, "--threads", 1, "--engine", "torch", "--set", "train.batch_size=2"]
    assert (trained := cli("train", "a.txt", "--from", name, "--out", "run", *flags)).status == 0, trained.err
    tuned = load_model(name, "run")
    assert_same_logits(tuned, load_model("run"))
    assert not torch.equal(
        our_logits(tuned, some_ids(tuned, 9)), our_logits(load_model(name), some_ids(tuned, 9))
    )
    assert gptcli.load(name, adapter="run")._loaded.checkpoint.quantization is None  # or the adapter is lost
    assert cli("export", "-m", name, "--format", "hf", "--out", "hf").status == 0
    assert_same_logits(load_model("hf"), load_model(name))


def test_stacked_layers_are_cut_and_those_for_images_skipped(caplog):
    def stack(writer):
        parts = [writer.tensors[0].pop(f"blk.0.attn_{part}.weight").tensor for part in "qkv"]
        writer.add_tensor("blk.0.attn_qkv.weight", np.concatenate(parts))
        writer.add_tensor("v.patch_embd.weight", np.zeros(4, np.float32))

    with caplog.at_level("INFO", "gptcli"):
        assert_same_logits(load_model(written(portable(), change=stack)), portable())
    assert "skipping 1 tensors" in caplog.text


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba', which is not implemented"),
        ({"general.type": "adapter"}, "no whole model"),
        ({"split.count": 2}, "llama-gguf-split"),
        ({"llama.expert_count": 8}, "llama.expert_count to 8"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.block_count": None}, "lacks the model's block_count"),
        ({"llama.block_count": 2**30}, "cannot hold"),
        ({"llama.block_count": 3}, "blk.2.* is missing"),
        ({"llama.block_count": 1}, "blk.1.* has no place"),
        ({"llama.embedding_length": 32}, "implies weights of shape"),
        ({"llama.attention.key_length": 2**30}, "rotary_dim|out of range"),
        ({"tokenizer.ggml.model": "bert"}, "only BPE"),
        ({"tokenizer.ggml.pre": "tekken"}, "'tekken', which is not implemented"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "not a list of str"),
    ],
)
def test_what_would_run_wrongly_is_refused(metadata, reason):
    with pytest.raises(InputError, match=f"model.gguf.*({reason})"):
        load_model(written(portable(), metadata=metadata))


def start(keys=1, tensors=0, version=3):
    return b"GGUF" + struct.pack("<IQQQ", version, tensors, keys, 1) + b"k"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a GGUF file"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (start(version=1), "version 1"),
        (start(keys=2**60), "limit of 65,536"),
        (start(tensors=2**60), "limit of 65,536"),
        (start() + struct.pack("<IQ", 8, 2**60), "limit of 128 MiB"),
        (start() + struct.pack("<IIQ", 9, 8, 2**60), "limit of 4,194,304"),
        (start() + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (start() + struct.pack("<IQ", 8, 50) + b"short", "ends within its header"),
        (start(0, 1) + struct.pack("<I", 2**30), "dimensions"),
        (start(0, 1) + struct.pack("<IQIQ", 1, 2**60, 0, 0), "past the file's end"),
        (start(0, 1) + struct.pack("<IQIQ", 1, 32, 999, 0), "no tensor type 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_oversized_header_is_refused(content, reason):
    Path("model.gguf").write_bytes(content)
    with pytest.raises(InputError, match=f"model.gguf.*{reason}"):
        load_model("model.gguf")


def test_a_file_that_is_cut_short_anywhere_is_refused():
    whole = Path(written(portable())).read_bytes()
    for length in (*range(5, 20_000, 997), len(whole) - 40):
        Path("cut").write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short"):
            load_model("cut")


def test_a_folder_or_a_repository_of_gguf_files_names_one():
    Path("folder").mkdir()
    written(portable(), name="folder/a.gguf")
    with pytest.raises(InputError, match=r"Did you mean folder.a\.gguf"):
        load_model("folder")
    with pytest.raises(InputError, match=r"has a\.gguf.*download it"):
        needed_files(["README.md", "a.gguf"], "some/model-GGUF")
