"""What loads and what is refused. tests/export/test_transformers.py compares the numbers."""

import errno
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import torch
from huggingface_hub import constants, errors
from safetensors.torch import load_file, save_file

from gptcli.checkpoint.format import load_checkpoint, save_checkpoint
from gptcli.checkpoint.huggingface import load_huggingface
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.without_weights import load_without_weights
from gptcli.errors import InputError, RunError
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.chat_sandbox import render
from tests.pretrained import CHAT_TEMPLATE, MIXED, edit_json, hub_tokenizer
from tests.support import tiny_checkpoint, tiny_tokenizer


@pytest.fixture
def make_folder(tmp_path):
    def make(family="llama", tokenizer=None, **changes):
        export_huggingface(tiny_checkpoint(family, tokenizer, **changes), tmp_path / "model")
        return tmp_path / "model"

    return make


def rewrite_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "mistral"}, "mistral"),
        ("llama", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.*has no place"),
        ("llama", {"num_hidden_layers": 10**7}, "layers.2.*is missing"),
        ("modern", {"use_sliding_window": True}, "use_sliding_window"),
        ("modern", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("modern", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ("qwen2", {"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"sliding_window": None}, "sliding_window"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "only as linear"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "has Mamba layers"),
        ("granite4", {"layer_types": ["linear_attention", "full_attention"]}, "has Mamba layers"),
        ("granite4", {"num_local_experts": 4}, "has experts"),
        ("granite4", {"position_embedding_type": "nope"}, "without rotary positions"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"conv_L_cache": 4}, "conv.weight has shape"),
        ("lfm2", {"layer_types": ["conv"]}, "1 entries for 2 layers"),
        ("lfm2", {"layer_types": ["full_attention"] * 2}, "no layer is a convolution"),
        ("lfm2", {"model_type": "lfm2_moe"}, "lfm2_moe"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "multiple of its key heads"),
        ("qwen3_5", {"linear_key_head_dim": 10**30}, "key_dim is out of range"),
        ("qwen3_5", {"partial_rotary_factor": 0.4}, "rotary_dim must be even"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(make_folder, family, changes, named):
    folder = make_folder(family)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        load_huggingface(folder)


def test_an_unknown_option_is_named_in_a_note(make_folder, caplog):
    folder = make_folder()
    load_huggingface(folder)
    assert not caplog.messages
    edit_json(folder / "config.json", logit_softcap=30)
    load_huggingface(folder)
    assert "logit_softcap" in caplog.text


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_truncated_file_is_refused(make_folder, name):
    path = make_folder() / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=name.split(".")[0]):
        load_huggingface(path.parent)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(make_folder, name):
    path = make_folder() / name
    path.unlink()
    with pytest.raises(InputError, match=name):
        load_huggingface(path.parent)


def test_pickled_weights_are_refused(make_folder):
    folder = make_folder()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin is a pickle"):
        load_huggingface(folder)


def test_a_tokenizer_with_code_is_refused(make_folder):
    folder = make_folder()
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["code.Tokenizer", None]})
    with pytest.raises(InputError, match="never runs"):
        load_huggingface(folder)


@pytest.mark.parametrize("shard", ["../model.safetensors", "weights.bin", "absent.safetensors", 3])
def test_a_bad_shard_is_refused(make_folder, shard):
    folder = make_folder()
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(InputError, match=r"not a safetensors file|absent\.safetensors is missing"):
        load_huggingface(folder)


def test_integer_weights_are_refused(make_folder):
    folder = make_folder()
    rewrite_weights(folder, lambda tensors: {name: tensor.char() for name, tensor in tensors.items()})
    with pytest.raises(InputError, match="int8"):
        load_huggingface(folder)


def test_the_first_gpt2_files_have_short_names_masks_and_no_tokenizer_json(make_folder):
    folder = make_folder("gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 32, 32)}
    rewrite_weights(
        folder, lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | masks
    )
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    loaded = load_huggingface(folder)
    torch.testing.assert_close(loaded.weights, tiny_checkpoint("gpt2").weights, rtol=0, atol=0)
    assert loaded.tokenizer.pieces == tiny_tokenizer().pieces
    assert loaded.tokenizer.encode(MIXED[0]) == tiny_tokenizer().encode(MIXED[0])
    assert loaded.tokenizer.start_id == loaded.tokenizer.end_id == tiny_tokenizer().end_id


@pytest.mark.parametrize(("offset", "tied"), [(0, True), (1, False)])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(make_folder, offset, tied):
    folder = make_folder(tied_head=True)
    rewrite_weights(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + offset})
    assert load_huggingface(folder).arch.tied_head == tied


def test_roles_stops_and_template_come_from_the_files_and_survive_a_checkpoint(make_folder, tmp_path):
    folder = make_folder(tokenizer=hub_tokenizer("first"))
    templates = [{"name": "rag", "template": "x"}, {"name": "default", "template": CHAT_TEMPLATE}]
    edit_json(
        folder / "tokenizer_config.json",
        bos_token=None,
        eos_token={"content": "</s>"},
        chat_template=templates,
    )
    edit_json(folder / "generation_config.json", eos_token_id=[3, 2])
    save_checkpoint(tmp_path / "saved", load_huggingface(folder))
    loaded = load_checkpoint(tmp_path / "saved")
    assert (loaded.tokenizer.start_id, loaded.tokenizer.end_id, loaded.tokenizer.stop_ids) == (1, 2, {2, 3})
    assert loaded.chat_template == CHAT_TEMPLATE


@pytest.fixture
def hub(make_folder, tmp_path, monkeypatch):
    """Stands in for the Hub's client: it offers one folder, and records what is asked of it."""
    hub = SimpleNamespace(folder=make_folder(), requests=[], failure=None)
    repository = tmp_path / "cache" / "models--some--model"

    def repo_info(model_id, **options):
        hub.requests.append("list")
        if hub.failure:
            raise hub.failure
        return SimpleNamespace(
            sha="abc",
            siblings=[
                SimpleNamespace(rfilename=path.relative_to(hub.folder).as_posix())
                for path in hub.folder.rglob("*.*")
            ],
        )

    def download(model_id, name, **options):
        hub.requests.append(name)
        for part in ("refs", "snapshots/abc"):
            (repository / part).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text("abc")
        (hub.snapshot / name).parent.mkdir(exist_ok=True)
        return shutil.copy(hub.folder / name, hub.snapshot / name)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    hub.snapshot = repository / "snapshots" / "abc"
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    (hub.folder / "pytorch_model.bin").touch()
    assert load_huggingface("some/model").source == "some/model"
    assert not {"pytorch_model.bin", "README.md"} & set(hub.requests)
    hub.requests.clear()
    load_huggingface("some/model")
    assert hub.requests == []


@pytest.mark.parametrize("load", [load_huggingface, load_without_weights])
def test_the_template_for_tools_is_downloaded(hub, load):
    (hub.folder / "chat_template.jinja").write_text("plain")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    template = load("someone/model").chat_template
    assert [render(template, {"tools": tools}) for tools in (None, [{}])] == ["plain", "with tools"]


def test_an_interrupted_download_of_shards_is_finished(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "one.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "one.safetensors"}})
    )
    load_huggingface("some/model")
    (hub.snapshot / "one.safetensors").unlink()
    assert load_huggingface("some/model").arch == tiny_checkpoint("llama").arch


def test_a_model_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(hub.folder / "config.json", model_type="bert")
    with pytest.raises(InputError, match="bert"):
        load_huggingface("some/model")
    assert hub.requests == ["list", "config.json"]


def answered(error, status):
    return error("", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (answered(errors.RepositoryNotFoundError, 401), InputError, "Check the spelling"),
        (answered(errors.GatedRepoError, 403), InputError, "is gated"),
        (answered(errors.HfHubHTTPError, 503), InputError, "cannot be reached .HTTP 503"),
        (ConnectionError(), InputError, "cannot be reached"),
        (errors.OfflineModeIsEnabled(), InputError, "HF_HUB_OFFLINE"),
        (OSError(errno.ENOSPC, "No space left on device"), RunError, "No space left"),
    ],
)
def test_hub_failures_are_explained(hub, failure, kind, message):
    hub.failure = failure
    with pytest.raises(kind, match=message):
        load_huggingface("some/model")


@pytest.mark.parametrize("name", ["", "a/b/c", "../model", "two words"])
def test_what_cannot_be_an_id_is_not_looked_up(hub, name):
    with pytest.raises(InputError, match=r"There is no folder|is not a model"):
        load_model(name)
    assert hub.requests == []


def declare_added_tokens(folder, first, **tokens):
    described = {str(first + at): {"content": f"<{name}>"} | tokens[name] for at, name in enumerate(tokens)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=described)


@pytest.mark.parametrize("gap", [0, 2])
@pytest.mark.parametrize("style", ["gpt2", "qwen", "first"])
def test_tokens_only_in_added_tokens_decoder_are_read_as_transformers_reads_them(make_folder, style, gap):
    transformers = pytest.importorskip("transformers")
    size = hub_tokenizer(style).vocab_size
    folder = make_folder(tokenizer=hub_tokenizer(style), vocab_size=size + 8)
    declare_added_tokens(
        folder, size + gap, plain={}, greedy={"lstrip": True, "rstrip": True}, eot={"special": True}
    )
    edit_json(folder / "tokenizer_config.json", eos_token="<eot>")
    ours, theirs = load_huggingface(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    text = "The<plain> miller  <greedy>  paints"
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert {size, size + 1} < set(ours.encode(text))
    assert ours.end_id == ours.control_tokens["<eot>"] == theirs.eos_token_id == size + 2


def test_an_added_token_without_an_embedding_is_left_out_with_a_warning(make_folder, caplog):
    size = tiny_tokenizer().vocab_size
    folder = make_folder(vocab_size=size + 1)
    declare_added_tokens(folder, size, fits={}, beyond={})
    assert load_huggingface(folder).tokenizer.pieces[size:] == [b"<fits>"]
    assert "no embedding for them: <beyond>." in caplog.text


def test_gemmas_image_token_needs_no_row_in_the_embedding(make_folder):
    folder = make_folder("gemma3", hub_tokenizer("gemma"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<image_soft_token>"])
    backend.save(str(folder / "tokenizer.json"))
    assert load_huggingface(folder).tokenizer.pieces == hub_tokenizer("gemma").pieces
