from dataclasses import replace

import pytest
import torch

from gptcli.errors import InputError, RunError
from gptcli.export.gguf import export_gguf
from gptcli.export.huggingface import export_huggingface
from gptcli.model.future import FutureHeads
from gptcli.tokenizer.learning import learn_alphabet
from tests.pretrained import ROPE_SCALINGS, hub_tokenizer
from tests.support import tiny_checkpoint

each_format = pytest.mark.parametrize("export", [export_huggingface, export_gguf])


def assert_refused(export, checkpoint, folder, reason, **options):
    with pytest.raises(InputError, match=reason):
        export(checkpoint, folder / "new" / "out", **options)
    assert not list(folder.iterdir())


@each_format
@pytest.mark.parametrize("name", ["source", "source/config.json", "source/config.json/out", "dangling"])
def test_nothing_is_overwritten(export, name, tmp_path):
    export_huggingface(tiny_checkpoint(), tmp_path / "source")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match="--out"):
        export(tiny_checkpoint("gpt2"), tmp_path / name)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@each_format
@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("classic", {}, "sinusoidal"),
        ("llama", {"norm": "layer"}, "mix of"),
        ("llama", {"mlp": "relu"}, "mix of"),
        ("modern", {"bias": True}, "bias"),
        ("llama", {"sliding_window": 8, "sliding_layers": (0,)}, "sliding window"),
        ("llama", {"scaled_embedding": True}, "mix of"),
        ("gpt2", {"kv_heads": 2}, "kv_heads"),
        ("gpt2", {"head_dim": 16}, "width"),
    ],
)
def test_a_model_that_the_format_lacks(export, family, changes, reason, tmp_path):
    assert_refused(export, tiny_checkpoint(family, **changes), tmp_path, reason)


def test_gguf_needs_attention_in_some_layer(tmp_path):
    assert_refused(export_gguf, tiny_checkpoint("lfm2", mixers=("short_conv",)), tmp_path, "in no layer")


@each_format
def test_a_quantised_checkpoint(export, tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.quantization = "int8"
    assert_refused(export, checkpoint, tmp_path, "quantised")


@each_format
def test_values_beyond_f16(export, tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["head.weight"][0, 0] = -70_000
    assert_refused(export, checkpoint, tmp_path, "70000.*bf16", dtype="f16")
    export(checkpoint, tmp_path / "out", dtype="bf16")


@each_format
def test_nan_weights(export, tmp_path):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["norm.weight"][3] = float("nan")
    assert_refused(export, checkpoint, tmp_path, "NaN", dtype="f32")


def test_what_only_gguf_lacks(tmp_path):
    assert_refused(export_gguf, tiny_checkpoint(tokenizer=learn_alphabet(["abc"])), tmp_path, "every byte")
    assert_refused(export_gguf, tiny_checkpoint(tokenizer=hub_tokenizer("spaced")), tmp_path, "split text")
    assert_refused(export_gguf, tiny_checkpoint("gemma3"), tmp_path, "every sixth")
    assert_refused(export_gguf, tiny_checkpoint("gemma3", sliding_layers=(0, 1)), tmp_path, "rope_local")
    assert_refused(
        export_gguf, tiny_checkpoint("qwen2", sliding_window=8, sliding_layers=(1,)), tmp_path, "window"
    )
    for scaling in (ROPE_SCALINGS["llama3"], replace(ROPE_SCALINGS["yarn"], fast_turns=8.0)):
        assert_refused(export_gguf, tiny_checkpoint(rope_scaling=scaling), tmp_path, "RoPE scaling")


@each_format
def test_a_write_that_fails_leaves_nothing(export, tmp_path):
    resource = pytest.importorskip("resource")
    checkpoint, limits = tiny_checkpoint(width=128), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # it ends within the weights
    try:
        with pytest.raises(RunError, match="Could not write"):
            export(checkpoint, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@each_format
def test_future_token_heads_are_left_out_with_a_note(export, tmp_path, caplog):
    def exported(checkpoint, folder):
        export(checkpoint, folder / "out")
        return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    checkpoint = tiny_checkpoint()
    plain = exported(checkpoint, tmp_path / "plain")
    assert "future-token" not in caplog.text
    heads = FutureHeads(checkpoint.arch, 2).state_dict()
    future = {name: torch.ones_like(tensor) for name, tensor in heads.items()}
    assert exported(replace(checkpoint, future=future), tmp_path / "heads") == plain
    assert "future-token heads are left out" in caplog.text
