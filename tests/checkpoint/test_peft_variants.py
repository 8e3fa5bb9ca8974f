"""PEFT adapters that are more than plain LoRA, or that lie beside other files, against PEFT itself."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.huggingface import files
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.export.huggingface import export_huggingface
from gptcli.export.peft import export_peft
from tests.checkpoint.peft_adapters import (
    assert_same_logits,
    make_base,
    peft,
    their_adapter,
    their_model,
    transformers,
)
from tests.pretrained import edit_json, hub_tokenizer, our_logits, some_ids
from tests.training.tiny_runs import interrupted, same_weights, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::Warning:peft")

ROWS = hub_tokenizer("smollm").vocab_size
TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [None, ROWS + 3], ids=["", "resized"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "target_modules": ["k_proj", "v_proj", "down_proj", *TABLES]},
        {"modules_to_save": TABLES},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm", "up_proj"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": TABLES},
        {"trainable_token_indices": [4, 1]},
        {"trainable_token_indices": {"embed_tokens": [4, 1]}},
        {"trainable_token_indices": {"embed_tokens": [4, 1], "lm_head": [2]}},
        {"trainable_token_indices": {"lm_head": [2]}},
    ],
    ids=str,
)
def test_changes_to_the_embedding_and_the_head(settings, rows, tied):
    make_base(tied_head=tied)
    theirs = their_adapter(rows=rows, **settings)
    assert_same_logits(load_model("adapter"), theirs)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"], "rows": ROWS + 3},
        {"target_modules": ["lm_head"], "rows": ROWS + 3},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "trainable_token_indices": [4, 1]},
    ],
    ids=str,
)
def test_an_adapter_that_stores_only_one_of_the_two_loads_as_in_peft(settings, tied):
    make_base(tied_head=tied)
    their_adapter(**settings)
    base = their_model()
    base.resize_token_embeddings(settings.get("rows"))
    assert_same_logits(load_model("adapter"), peft.PeftModel.from_pretrained(base, "adapter"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_dora": True, "target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"alpha_pattern": {r".*\.layers\.(0|1)\.(?!mlp).*(q_proj|k_proj)$": 64, "proj": 1}}),
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_fc", "wpe"]}),
        ("gpt2", {"bias": "all", "modules_to_save": ["c_proj", "ln_f", "wte"]}),
        ("qwen2", {"bias": "lora_only"}),
        ("qwen2", {"lora_bias": True, "lora_alpha": 12}),
        ("gemma3", {"modules_to_save": ["input_layernorm"], "target_modules": ["q_proj", "embed_tokens"]}),
    ],
    ids=str,
)
def test_changes_to_the_blocks(family, settings):
    make_base(family)
    theirs = their_adapter(**settings)
    assert_same_logits(load_model("adapter"), theirs)


def test_an_adapter_that_stores_its_head_both_frozen_and_trained():
    make_base(tied_head=False)
    theirs = their_adapter(rows=ROWS + 3, trainable_token_indices=[4, 1], modules_to_save=["lm_head"])
    assert_same_logits(load_model("adapter"), theirs)


def test_a_head_stays_tied_if_it_can():
    make_base(tied_head=True, vocab_size=ROWS + 8)
    theirs = their_adapter(rows=ROWS, trainable_token_indices=[4, 1])
    assert_same_logits(model := load_model("adapter"), theirs)
    assert (model.arch.tied_head, model.arch.vocab_size) == (True, ROWS)


def test_a_resized_adapter_brings_its_tokens():
    make_base()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<crate>"])
    their_adapter(rows=ROWS + 1)
    tokenizer.save_pretrained("adapter")
    for model in (load_model("adapter"), load_without_weights("adapter")):
        assert (model.tokenizer.encode("<crate>"), model.arch.vocab_size) == ([ROWS], ROWS + 1)


def test_tokens_that_only_the_tokenizers_settings_add_are_kept():
    make_base(vocab_size=ROWS + 8)
    their_adapter()
    added = {ROWS: {"content": "<done>", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "<done>"}
    Path("adapter/tokenizer_config.json").write_text(json.dumps(settings))
    assert load_model("adapter").tokenizer.end_id == ROWS


def test_a_control_token_without_a_row_is_left_out_as_for_gemma():
    make_base("gemma3")
    theirs = their_adapter()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained("adapter")
    assert_same_logits(load_model("adapter"), theirs)
    assert load_without_weights("adapter").tokenizer.vocab_size == ROWS


def test_training_goes_on_from_such_an_adapter_and_only_a_peft_export_is_refused(cli):
    make_base(tied_head=True)
    their_adapter(rows=ROWS + 3, use_dora=True, modules_to_save=["lm_head"])
    train("whole", **{"from": "adapter"}, lora=2)
    interrupted(**{"from": "adapter"}, lora=2)
    gptcli.train(resume="run")
    assert same_weights("run", "whole")
    for model in ("adapter", "run"):
        refused = cli("export", "-m", model, "--format", "peft", "--out", "out")
        assert refused.status == 2 and "more than plain LoRA" in refused.err and not Path("out").exists()
        assert cli("export", "-m", model, "--format", "hf", "--out", f"{model}-hf").status == 0
        assert_same_logits(load_model(model), their_model(f"{model}-hf"))


def test_the_quantised_cache_tells_such_adapters_apart():
    make_base()
    logprobs = []
    for std in (0.1, 0.2):
        their_adapter(std, use_dora=True)
        model = gptcli.load("adapter", quantize="int8", device="cpu")
        logprobs.append(model.generate("The", temperature=0, max_tokens=1)[0].logprobs)
    assert logprobs[0] != logprobs[1]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ("llama", {"lora_bias": True}, r"q_proj\.bias, which has no place in"),
        ("gemma3", {"modules_to_save": ["q_norm"]}, r"q_norm\.weight, which has no place in"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(family, settings, message):
    make_base(family)
    their_adapter(**settings)
    with pytest.raises(InputError, match=message):
        load_model("adapter")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", (1,), "does not fit"),
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", (2, 32), "does not fit"),
        ("model.embed_tokens.weight", (ROWS + 1, 31), "does not fit"),
        ("model.norm.lora_E", (4,), "lora_E is of a kind that is not implemented"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(name, shape, message):
    make_base(tied_head=False)
    their_adapter()
    path = Path("adapter/adapter_model.safetensors")
    tensors = safetensors.torch.load(path.read_bytes()) | {f"base_model.model.{name}": torch.ones(shape)}
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(InputError, match=message):
        load_model("adapter")


def test_an_adapter_for_another_revision_of_a_hub_model_is_refused(monkeypatch):
    make_base()
    theirs = their_adapter()
    monkeypatch.setattr(files, "hub_model_folder", lambda model_id: Path("base"))  # its commit is "base"
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="them/model", revision="v2")
    with pytest.raises(InputError, match="hf download them/model --revision v2"):
        load_model("adapter")
    assert_same_logits(load_model("base", "adapter"), theirs)
    edit_json(Path("adapter/adapter_config.json"), revision="base")
    assert_same_logits(load_model("adapter"), theirs)


def beside_the_adapter(model, dtype="f32"):
    export_huggingface(load_model(model), Path("both"), dtype)
    shutil.copytree("adapter", "both", dirs_exist_ok=True)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "rows": ROWS + 3}], ids=str)
@pytest.mark.parametrize("model", ["base", "adapter"])
def test_an_adapter_beside_a_model_is_applied_once(model, settings):
    make_base()
    theirs = their_adapter(**settings)
    beside_the_adapter(model)
    assert_same_logits(load_model("both"), theirs)


def test_a_model_that_was_merged_in_bf16_is_recognised():
    make_base()
    their_adapter(std=0.01)
    beside_the_adapter("adapter", "bf16")
    export_huggingface(load_model("adapter"), Path("alone"), "bf16")
    ids = some_ids(load_model("base"), 16)
    assert torch.equal(our_logits(load_model("both"), ids), our_logits(load_model("alone"), ids))


@pytest.mark.parametrize("named", [None, "./gone", "both", "other"])
def test_without_a_base_to_compare_that_folder_is_refused(named):
    make_base()
    make_base(name="other", seed=1)
    theirs = their_adapter()
    beside_the_adapter("adapter")
    edit_json(Path("both/adapter_config.json"), base_model_name_or_path=named)
    with pytest.raises(InputError, match=r"both holds a model and an adapter.*--adapter FOLDER"):
        load_model("both")
    assert_same_logits(load_model("base", "both"), theirs)


def test_a_recorded_hash_settles_it_without_the_base():
    make_base()
    their_adapter()
    beside_the_adapter("base")
    interrupted(**{"from": "both"}, lora=2)
    export_peft(load_model("run"), Path("ours"))
    theirs = peft.PeftModel.from_pretrained(their_model(), "ours")
    shutil.copytree("base", "ours", dirs_exist_ok=True)
    Path("base").rename("elsewhere")
    run, ours = load_model("run"), load_model("ours")
    Path("elsewhere").rename("base")
    assert_same_logits(run, theirs)
    assert_same_logits(ours, theirs)
