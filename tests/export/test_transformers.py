"""Tiny models against transformers, each direction alone: a round trip would hide a mistake made twice."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from gptcli.checkpoint.huggingface import load_huggingface
from gptcli.checkpoint.huggingface.tensors import to_transformers
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from tests.pretrained import (
    CHAT_TEMPLATE,
    CONVERSATION,
    EXPORTED_FAMILIES,
    MIXED,
    ROPE_SCALINGS,
    definition,
    hub_tokenizer,
    our_logits,
    some_ids,
)
from tests.support import learn_bpe, prose, tiny_checkpoint
from tests.tokenizer.superwords import superwords

transformers = pytest.importorskip("transformers")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
GEMMA_ROPE = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    }
}

GRANITE = {
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 3.0,
    "rms_norm_eps": 0.1,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 10, "norm_eps": 0.01}
QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}


def their_tiny_model(model_type, options):
    shape = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type != "gpt2":
        shape |= {"num_key_value_heads": 2, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(model_type, max_position_embeddings=64, **shape | options)
    return with_large_weights(transformers.AutoModelForCausalLM.from_config(config))


def with_large_weights(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(0.5 if parameter.ndim == 1 else 0, 0.3, generator=generator)
        if name.endswith("A_log"):  # some heads must remember past the end of a chunk
            parameter.data = torch.linspace(-6, 1, len(parameter))
    return model


def save_with_tokenizer(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text(definition("gpt2"), encoding="utf-8")


def assert_same_logits(checkpoint, model):
    ids = some_ids(checkpoint)
    with torch.no_grad():
        torch.testing.assert_close(our_logits(checkpoint, ids), model.eval()(ids).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("documents", ["file", "line"])
def test_an_export_keeps_what_a_document_was(documents, tmp_path):
    export_huggingface(replace(tiny_checkpoint("llama"), documents=documents), tmp_path / "out")
    assert load_huggingface(tmp_path / "out").documents == documents


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 48, "layer_norm_epsilon": 0.01}),
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.01}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"beta_fast": 2.0, "attention_factor": 1.5}}),
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN, "sliding_window": 8}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("gemma3_text", GEMMA | {"num_hidden_layers": 7}),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 7, "sliding_window_pattern": 2}),
        ("gemma3_text", GEMMA | {"layer_types": ["full_attention", "sliding_attention"], **GEMMA_ROPE}),
        ("granite", GRANITE),
        ("granite", GRANITE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("granitemoehybrid", GRANITE_4),
        ("lfm2", LFM2),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
        ),
        ("qwen3_5_text", QWEN_3_5),
        ("qwen3_5_text", QWEN_3_5 | {"linear_num_key_heads": 6, "linear_conv_kernel_dim": 2}),
        ("qwen3_5_text", QWEN_3_5 | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    ],
)
def test_import_from_bf16_shards(model_type, options, tmp_path, caplog):
    save_with_tokenizer(their_tiny_model(model_type, options).bfloat16(), tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_logits(load_huggingface(tmp_path), reference)
    assert not [record.message for record in caplog.records if record.name == "gptcli"]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("granitemoehybrid", GRANITE_4 | {"logits_scaling": 1.0}), ("lfm2", LFM2), ("qwen3_5_text", QWEN_3_5)],
)
def test_gradients_over_several_chunks(model_type, options, tmp_path):
    theirs = their_tiny_model(model_type, options)
    save_with_tokenizer(theirs, tmp_path)
    checkpoint = load_huggingface(tmp_path)
    ours, ids = checkpoint.build_module(), some_ids(checkpoint, 300).view(2, -1)
    losses = [F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]) for logits in (ours(ids), theirs(ids).logits)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    gradients = {name: weight.grad for name, weight in ours.named_parameters()}
    found = to_transformers(gradients, checkpoint.arch, plain_norms=True)
    expected = {name: weight.grad for name, weight in theirs.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_qwen_with_vision_gives_its_language_model(tied, tmp_path, caplog):
    options = QWEN_3_5 | {"num_hidden_layers": 2, "full_attention_interval": 2, "eos_token_id": 2}
    text = their_tiny_model("qwen3_5_text", options).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    model = with_large_weights(transformers.Qwen3_5ForConditionalGeneration(config))
    save_with_tokenizer(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.zeros(32, 64)}
    save_file({name: tensor.clone() for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    with caplog.at_level("INFO", "gptcli"):
        checkpoint = load_huggingface(tmp_path)
    assert_same_logits(checkpoint, model)
    assert checkpoint.tokenizer.end_id == 2
    (note,) = (record.message for record in caplog.records if record.name == "gptcli")
    assert "vision" in note and "mtp" in note


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"tied_head": tied}) for family in EXPORTED_FAMILIES for tied in (False, True)),
        *((family, {}) for family in ("granite", "granite4", "lfm2", "qwen3_5")),
        ("lfm2", {"mixers": ("short_conv",)}),
        ("gpt2", {"bias": False}),
        ("llama", {"bias": True}),
        ("qwen2", {"sliding_window": 9, "sliding_layers": (0,)}),
        ("gemma3", {"rope_scaling": ROPE_SCALINGS["linear"], "head_dim": 16}),
        ("modern", {"head_dim": 32, "heads": 3, "kv_heads": 1, "vocab_size": 333, "rope_theta": 99.0}),
        *(("llama", {"rope_scaling": scaling}) for scaling in ROPE_SCALINGS.values()),
    ],
)
def test_export(family, changes, tmp_path):
    checkpoint = tiny_checkpoint(family, context=64, **changes)
    export_huggingface(checkpoint, tmp_path / "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(checkpoint, model)
    # The export has the older spelling of RoPE's settings, which the import must read too.
    assert_same_logits(load_huggingface(tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *product(["modern", "llama", "gpt2"], ["bpe", "superword", "byte", "char", "smollm", "first"]),
        ("qwen2", "qwen"),
        ("gemma3", "gemma"),
    ],
)
def test_exported_tokenizers_and_templates(family, kind, tmp_path):
    own = {
        "bpe": lambda: learn_bpe([prose(), *MIXED * 9], 500),
        "superword": superwords,
        "byte": byte_tokenizer,
        "char": lambda: learn_alphabet([*MIXED, str(CONVERSATION), "SUA"]),
    }
    tokenizer, template = (
        (own[kind](), DEFAULT_TEMPLATE) if kind in own else (hub_tokenizer(kind), CHAT_TEMPLATE)
    )
    export_huggingface(replace(tiny_checkpoint(family, tokenizer), chat_template=template), tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text in MIXED:
        assert theirs(text).input_ids == tokenizer.prompt_prefix + tokenizer.encode(text)
        assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text
    assert (theirs.bos_token_id, theirs.eos_token_id) == (tokenizer.start_id, tokenizer.end_id)
    prompt = theirs.apply_chat_template(CONVERSATION[:4], add_generation_prompt=True, return_dict=False)
    assert ChatFormat(tokenizer, template).prompt(CONVERSATION[:4]) == prompt


@pytest.mark.parametrize("template", [None, DEFAULT_TEMPLATE], ids=["plain", "chat"])
def test_the_model_cards_example_runs(template, tmp_path, monkeypatch, capsys):
    export_huggingface(replace(tiny_checkpoint(), chat_template=template), tmp_path / "bard")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec((tmp_path / "bard" / "README.md").read_text().split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.strip()
