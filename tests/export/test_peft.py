"""Adapters in PEFT's layout, in both directions, against PEFT itself."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.export.huggingface import export_huggingface
from gptcli.export.peft import export_peft
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.checkpoint.peft_adapters import (
    assert_same_logits,
    make_base,
    peft,
    their_adapter,
    their_model,
    transformers,
)
from tests.pretrained import CHAT_TEMPLATE, edit_json, our_logits, some_ids
from tests.support import hub_folder
from tests.training.tiny_runs import records_file, text_file, train

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"lora_targets": ["k_proj", "up_proj"], "lora_alpha": 12}),
        ("modern", {}),
        ("qwen2", {}),
        ("gemma3", {}),
        ("gpt2", {}),
        ("gpt2", {"lora_targets": ["attn.c_proj"]}),
        ("granite", {}),
        ("granite4", {}),
        ("lfm2", {}),
        ("lfm2", {"lora_targets": ["conv.out_proj", "w3"]}),
        ("lfm2", {"lora_targets": ["o_proj", "up_proj", "mlp.down_proj"]}),
        ("qwen3_5", {}),
        ("qwen3_5", {"lora_targets": ["q_proj", "in_proj_z", "in_proj_a"]}),
    ],
)
def test_peft_loads_our_adapters(cli, family, settings):
    make_base(family)
    train(**{"from": "base"}, lora=4, **settings)
    assert cli("export", "-m", "run", "--format", "peft", "--out", "adapter").status == 0
    theirs = peft.PeftModel.from_pretrained(their_model(), "adapter")
    assert_same_logits(load_model("run"), theirs)
    assert_same_logits(load_model("adapter"), theirs)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, settings.get("lora_alpha", 4))


def test_peft_finds_the_base_by_itself():
    make_base()
    train(**{"from": "base"}, lora=4)
    export_peft(load_model("run"), Path("adapter"))
    assert_same_logits(load_model("run"), peft.AutoPeftModelForCausalLM.from_pretrained("adapter"))


def test_a_fused_adapter_comes_apart_into_the_bases_own_layers():
    make_base()
    train(**{"from": "base"}, lora=4)
    export_peft(load_model("run"), Path("adapter"))
    tensors = safetensors.torch.load_file("adapter/adapter_model.safetensors")
    a, b = (
        [tensors[f"base_model.model.model.layers.0.self_attn.{x}_proj.lora_{part}.weight"] for x in "qkv"]
        for part in "AB"
    )
    assert torch.equal(a[0], a[1]) and torch.equal(a[0], a[2])
    assert [tuple(part.shape) for part in b] == [(32, 4), (16, 4), (16, 4)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 16}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}}),
        ("modern", {"target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_proj", "c_attn"]}),
        *((family, {"target_modules": "all-linear"}) for family in ("granite4", "lfm2", "qwen3_5")),
    ],
)
def test_we_load_pefts_adapters_and_can_write_them_again(family, settings):
    make_base(family)
    theirs = their_adapter(**settings)
    assert_same_logits(load_model("adapter"), theirs)
    export_peft(load_model("adapter"), Path("again"))
    assert_same_logits(load_model("adapter"), peft.PeftModel.from_pretrained(their_model(), "again"))


def test_adapters_on_top_of_adapters_export_as_one_for_the_first_base():
    make_base()
    their_adapter()
    train("second", **{"from": "adapter"}, lora=2)
    train("third", **{"from": "second"}, lora=3, lora_targets=["down_proj"])
    train("fourth", **{"from": "third"}, lora=2)
    train("fifth", **{"from": "fourth"}, lora=2)  # three of these runs give their adapters the same names
    export_peft(load_model("fifth"), Path("all"))
    assert peft.PeftConfig.from_pretrained("all").base_model_name_or_path == "./base"
    assert_same_logits(load_model("fifth"), peft.PeftModel.from_pretrained(their_model(), "all"))


def test_every_command_takes_an_adapter(cli):
    make_base()
    theirs = their_adapter()
    commands = {
        "token_ids": ("generate", "The", "--temperature", "0", "--max-tokens", "8"),
        "loss": ("eval", text_file(sentences=3)),
    }

    def outputs(*model):
        assert cli("inspect", "model", *model).status == 0
        return [
            cli(*command, *model, "--device", "cpu", "--json").json[key] for key, command in commands.items()
        ]

    assert outputs("-m", "adapter") == outputs("-m", "base", "--adapter", "adapter") != outputs("-m", "base")
    assert cli("export", "-m", "base", "--adapter", "adapter", "--format", "hf", "--out", "whole").status == 0
    assert_same_logits(load_model("whole"), theirs)
    ids = some_ids(load_model("base"), 8)
    assert torch.equal(
        gptcli.load("base", adapter="adapter", device="cpu").module(ids), our_logits(load_model("whole"), ids)
    )


def test_an_export_has_the_tokens_that_its_run_had(cli):
    make_base(vocab_size=600)
    their_adapter()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["The miller"])
    tokenizer.save_pretrained("adapter")
    train(**{"from": "adapter"}, lora=2)
    export_peft(load_model("run"), Path("out"))
    run, out = (cli("eval", "text.txt", "-m", model, "--json").json for model in ("run", "out"))
    assert (out["tokens"], out["loss"]) == (run["tokens"], pytest.approx(run["loss"], abs=1e-4))
    assert transformers.AutoTokenizer.from_pretrained("out").encode("The miller") == [len(tokenizer) - 1]


def test_the_chat_template_and_tokenizer_beside_an_adapter_are_used():
    make_base()
    train(
        data=records_file({"instruction": f"Say {n}", "output": "ab"} for n in range(30)),
        **{"from": "base"},
        lora=2,
    )
    export_peft(load_model("run"), Path("adapter"))
    assert load_model("adapter").chat_template == DEFAULT_TEMPLATE

    assert load_without_weights("adapter").chat_template == DEFAULT_TEMPLATE

    tokenizer = transformers.AutoTokenizer.from_pretrained("base", eos_token="<|end|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained("adapter")
    tuned = load_model("adapter")
    assert (tuned.chat_template, tuned.tokenizer.end_id) == (CHAT_TEMPLATE, tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type: IA3"),
        ({"lora_alpha": "big"}, "lora_alpha: big"),
        ({"alpha_pattern": {r"(.|.|.)*\d": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "-m BASE --adapter adapter"),
        ({"base_model_name_or_path": "./gone"}, "adapter needs its base model, ./gone"),
        ({"base_model_name_or_path": "adapter"}, "holds adapters that depend on it"),
        ({"base_model_name_or_path": "wider"}, "does not fit .*wider"),
    ],
)
def test_a_bad_config_is_refused(changes, message):
    make_base()
    make_base(name="wider", width=64)
    their_adapter()
    edit_json(Path("adapter/adapter_config.json"), **changes)
    with pytest.raises(InputError, match=message):
        load_model("adapter")


def test_a_pickled_adapter_and_a_model_without_adapters_are_refused():
    make_base()
    their_adapter()
    Path("adapter/adapter_model.safetensors").rename("adapter/adapter_model.bin")
    with pytest.raises(InputError, match="is a pickle"):
        load_model("adapter")
    with pytest.raises(InputError, match="base has no adapters to export"):
        export_peft(load_model("base"), Path("out"))
    with pytest.raises(InputError, match="holds no adapters"):
        load_model("adapter", "base")


def test_an_exported_adapter_notices_another_base(caplog):
    make_base()
    train(**{"from": "base"}, lora=2)
    export_peft(load_model("run"), Path("adapter"))
    export_huggingface(load_model("base"), Path("narrow"), "bf16")
    load_model("narrow", "adapter")
    assert "narrow has other weights" in caplog.text
    shutil.rmtree("base")
    Path("narrow").rename("base")
    with pytest.raises(InputError, match="base has changed"):
        load_model("adapter")


@pytest.mark.slow
@pytest.mark.parametrize("model_id", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_published_models_in_both_directions(model_id):
    Path("base").symlink_to(hub_folder(model_id))
    theirs = their_adapter(std=0.02, target_modules="all-linear")
    assert_same_logits(load_model("adapter"), theirs)

    data = records_file({"prompt": f"{n}?", "completion": " The miller"} for n in range(12))
    train(data=data, **{"from": "base"}, lora=8, steps=2, lr=1e-3, batch_size=2)
    export_peft(load_model("run"), Path("ours"))
    assert sum(file.stat().st_size for file in Path("ours").iterdir()) < 15e6
    assert_same_logits(load_model("run"), peft.PeftModel.from_pretrained(their_model(), "ours"))
