"""The file itself. test_llama_cpp.py runs it."""

import shlex
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch

from gptcli.export.gguf import export_gguf, llama_cpp_command
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.support import tiny_checkpoint


def exported(checkpoint, folder, **options):
    export_gguf(checkpoint, folder / "model.gguf", **options)
    return gguf.GGUFReader(folder / "model.gguf")


@pytest.mark.parametrize(
    ("options", "matrix", "head", "error"),
    [
        ({"dtype": "f32"}, "F32", "F32", 0),
        ({}, "F16", "F16", 1e-3),
        ({"dtype": "bf16"}, "BF16", "BF16", 5e-3),
        ({"dtype": "int8"}, "Q8_0", "Q8_0", 1e-2),
        ({"dtype": "int4"}, "Q4_0", "Q8_0", 0.15),
    ],
)
def test_number_formats(options, matrix, head, error, tmp_path):
    checkpoint = tiny_checkpoint()
    tensors = {tensor.name: tensor for tensor in exported(checkpoint, tmp_path, **options).tensors}
    names = ("blk.1.ffn_down.weight", "output.weight", "output_norm.weight")
    assert [tensors[name].tensor_type.name for name in names] == [matrix, head, "F32"]
    values = torch.tensor(gguf.dequantize(tensors[names[0]].data, tensors[names[0]].tensor_type))
    torch.testing.assert_close(values, checkpoint.weights["blocks.1.mlp.down.weight"], rtol=0, atol=error)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_q4_0_is_closer_on_the_calibration_text_than_plain_rounding(family, tmp_path):
    checkpoint, text = tiny_checkpoint(family), "The miller paints the river. " * 500
    Path("a.txt").write_text(text)
    tensors = exported(checkpoint, tmp_path, dtype="int4", calibration="a.txt").tensors
    (stored,) = (tensor for tensor in tensors if tensor.name == "blk.1.ffn_down.weight")
    module, seen = checkpoint.build_module().requires_grad_(False), []
    layer = module.blocks[1].mlp.down
    layer.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    module(torch.tensor(checkpoint.tokenizer.encode(text)[:32])[None])
    ours, plain = (
        (seen[0] @ (torch.tensor(gguf.dequantize(data, stored.tensor_type)) - layer.weight).T).norm()
        for data in (stored.data, gguf.quantize(layer.weight.numpy(), stored.tensor_type))
    )
    assert ours < 0.7 * plain


@pytest.mark.parametrize("family", ["gpt2", "llama", "modern"])
def test_packed_rows_are_split_and_reordered_as_floats_are(family, tmp_path):
    checkpoint = tiny_checkpoint(family, layers=1)
    exact = exported(checkpoint, tmp_path / "f32", dtype="f32").tensors
    packed = exported(checkpoint, tmp_path / "int4", dtype="int4").tensors
    for expected, found in zip(exact, packed, strict=True):
        difference = torch.tensor(gguf.dequantize(found.data, found.tensor_type) - expected.data)
        assert found.name == expected.name and difference.square().mean().sqrt() < 0.05, found.name


def test_rows_that_do_not_fill_blocks_stay_in_f16(tmp_path, caplog):
    tensors = exported(tiny_checkpoint(mlp_width=48), tmp_path, dtype="int8").tensors
    halves = [tensor.name for tensor in tensors if tensor.tensor_type.name == "F16"]
    assert halves == ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]
    assert "2 matrices stay in f16" in caplog.text


def test_our_bpe_names_its_split_and_adds_no_bos(tmp_path):
    fields = exported(tiny_checkpoint(vocab_size=333), tmp_path).fields
    assert fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert fields["tokenizer.ggml.add_bos_token"].contents() is False
    assert len(fields["tokenizer.ggml.tokens"].contents()) == 333


def test_a_chat_model_keeps_its_template_and_the_token_that_ends_a_turn(tmp_path):
    checkpoint = replace(tiny_checkpoint(tokenizer=hub_tokenizer("gpt2")), chat_template=CHAT_TEMPLATE)
    fields = exported(checkpoint, tmp_path).fields
    assert fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    assert [fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("bos", "eos", "eot")] == [
        1,
        2,
        3,
    ]


def test_the_command_quotes_the_path_and_keeps_within_the_context():
    checkpoint = tiny_checkpoint(context=8)
    words = shlex.split(llama_cpp_command(checkpoint, Path("it's [here].gguf")))
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    assert (flags["-m"], flags["-c"]) == ("it's [here].gguf", "8")
    assert int(flags["-n"]) + len(checkpoint.tokenizer.encode(flags["-p"])) == 8


@pytest.mark.parametrize(("style", "architecture"), [("qwen", "qwen3"), ("gpt2", "dots1")])
def test_only_qwens_split_is_called_qwen3_since_ollama_assumes_it(style, architecture, tmp_path):
    fields = exported(tiny_checkpoint(tokenizer=hub_tokenizer(style)), tmp_path).fields
    assert fields["general.architecture"].contents() == architecture
