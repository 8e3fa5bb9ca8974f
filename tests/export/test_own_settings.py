"""A model's own generation settings, named templates and end tokens, as they load and in every export."""

import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import pytest

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.export.gguf import export_gguf
from gptcli.quantization.quantize import calibration_windows
from gptcli.quantization.quantized_cache import quantize_once
from gptcli.tokenizer.chat_sandbox import render
from tests.checkpoint.peft_adapters import make_base, peft, their_adapter, their_model, transformers
from tests.export.unlearned_end import ANSWER, ending_with_its_own_token
from tests.pretrained import CHAT_TEMPLATE, CONVERSATION, edit_json, hub_tokenizer
from tests.rigged import saved
from tests.support import tiny_checkpoint

OWN = {"temperature": 0.4, "top_k": 30, "top_p": 0.85, "repetition_penalty": 1.15}
FORMATS = Path(__file__).parent.parent / "formats"


@pytest.fixture
def tuned():
    """An adapter whose base samples in its own way, and which was trained on chats."""
    make_base()
    edit_json(Path("base/generation_config.json"), do_sample=True, pad_token_id=3, **OWN)
    edit_json(Path("base/tokenizer_config.json"), pad_token="<unk>")
    their_adapter()
    generate = OWN | {"chat": True, "system": "Be brief."}
    return saved(replace(load_model("adapter"), generate=generate, chat_template=CHAT_TEMPLATE))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"pad_token_id": 2, "temperature": None}, {}),
        ({"do_sample": True} | OWN, OWN),
        ({"do_sample": True, "min_p": 0.1, "max_new_tokens": 9}, {"temperature": 1, "min_p": 0.1}),
        ({"do_sample": False} | OWN, {"temperature": 0, "repetition_penalty": 1.15}),
        ({"temperature": 0.4}, {"temperature": 0}),  # transformers does not sample unless it is told to
        ({"repetition_penalty": 1.1, "stop_strings": "END"}, {"repetition_penalty": 1.1, "stop": ["END"]}),
        ({"do_sample": True, "temperature": 0.4, "top_k": -1, "draft": "x"}, {"temperature": 0.4}),
    ],
)
def test_the_file_means_what_it_means_to_transformers(cli, stored, expected):
    make_base()
    edit_json(Path("base/generation_config.json"), **stored)
    assert load_model("base").generate == expected
    assert cli("export", "-m", "base", "--format", "hf", "--out", "out").status == 0
    assert load_model("out").generate == expected
    theirs = transformers.GenerationConfig.from_pretrained("out")
    theirs.validate(strict=True)
    assert bool(theirs.do_sample) == bool(expected.get("temperature"))


def test_settings_beside_an_adapter_replace_its_bases(tuned):
    assert load_model("adapter").generate == OWN
    path = Path("adapter/generation_config.json")
    path.write_text('{"eos_token_id": [2, 3]}')
    model = load_model("adapter")
    assert (model.generate, model.tokenizer.stop_ids) == (OWN, {2, 3})
    path.write_text('{"do_sample": false}')
    model = load_model("adapter")
    assert (model.generate, model.tokenizer.stop_ids) == ({"temperature": 0}, {2})


@pytest.mark.parametrize("flags", [["hf"], ["peft"], ["gptcli"], ["gptcli", "--quantize", "int8"]], ids=str)
def test_a_folder_keeps_them(cli, tuned, flags):
    assert cli("export", "-m", tuned, "--out", "out", "--format", *flags).status == 0
    model = load_model("out")
    assert (model.generate, model.tokenizer.pad_id) == (load_model(tuned).generate, 3)
    if flags[0] != "gptcli":
        theirs = transformers.GenerationConfig.from_pretrained("out").to_dict()
        assert theirs.items() >= (OWN | {"do_sample": True, "pad_token_id": 3}).items()


def test_the_quantised_cache_keeps_them(tuned):
    for _ in ("made", "read"):
        assert quantize_once(load_model(tuned), "int8", 1).generate == load_model(tuned).generate


def test_gguf_keeps_them(cli, tuned):
    assert "-sys 'Be brief.'" in cli("export", "-m", tuned, "--format", "gguf", "--out", "a.gguf").out
    fields = {name: field.contents() for name, field in gguf.GGUFReader("a.gguf").fields.items()}
    sampling = {name.rpartition(".")[2]: fields[name] for name in fields if ".sampling." in name}
    expected = {"temp": 0.4, "top_k": 30, "top_p": 0.85, "penalty_repeat": 1.15, "penalty_last_n": 32}
    assert (sampling, fields["tokenizer.ggml.padding_token_id"]) == (pytest.approx(expected), 3)


@pytest.mark.parametrize(
    ("opening", "chat", "adds_bos"), [("<s>", True, True), ("<unk>", True, False), ("<unk>", False, True)]
)
def test_gguf_adds_no_bos_to_chats_that_were_learned_without(opening, chat, adds_bos):
    model = tiny_checkpoint("llama", hub_tokenizer("llama3"))
    model = replace(model, chat_template=CHAT_TEMPLATE.replace("<s>", opening), generate={"chat": chat})
    export_gguf(model, Path("a.gguf"))
    assert gguf.GGUFReader("a.gguf").fields["tokenizer.ggml.add_bos_token"].contents() == adds_bos


def test_int4_is_calibrated_on_windows_that_begin_with_bos():
    windows = calibration_windows(tiny_checkpoint("llama", hub_tokenizer("llama3")), None)
    assert windows.shape == (32, 32) and windows[:, 0].tolist() == [1] * 32


def test_a_modelfile_keeps_them_unless_the_user_sets_others(cli, tuned):
    flags = ["--set", "generate.temperature=1", "--format", "ollama"]
    assert cli("export", "-m", tuned, *flags, "--out", "out").status == 0
    parameters = ("temperature 1.0", "top_k 30", "top_p 0.85", "repeat_penalty 1.15", "repeat_last_n 32")
    expected = {'SYSTEM """Be brief."""', *(f"PARAMETER {each}" for each in parameters)}
    assert expected < set(Path("out/Modelfile").read_text().splitlines())


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("version_1_examples/run", {"chat": True}),
        ("version_2_defaults/finished", {"chat": True, "system": "Be brief."}),
        ("version_2_defaults/finished/checkpoints/step-000004", {"chat": True, "system": "Be brief."}),
        ("version_2_defaults/text", {}),
        ("version_2_defaults/int8", {}),
    ],
)
def test_an_older_run_is_known_to_chat_by_its_validation_examples(model, expected, monkeypatch):
    folder, _, name = model.partition("/")
    monkeypatch.chdir(FORMATS / folder)
    assert load_model(name).generate == expected


def test_an_older_run_loads_though_its_validation_examples_are_damaged(caplog):
    shutil.copytree(FORMATS / "version_2_defaults/finished", "run")
    Path("run/validation.jsonl").write_text("{")
    assert load_model("run").generate == {} and "add --chat" in caplog.text


@pytest.mark.parametrize("kind", ["hf", "peft", "gptcli"])
def test_an_export_stops_at_the_token_that_the_model_ends_with(cli, kind):
    checkpoint = ending_with_its_own_token()
    assert cli("export", "-m", saved(checkpoint), "--format", "hf", "--out", "base").status == 0
    edit_json(Path("base/generation_config.json"), gptcli_answer_end=None)
    their_adapter(std=0)
    run = saved(replace(load_model("adapter"), answer_end=checkpoint.answer_end), "run")
    assert cli("export", "-m", run, "--format", kind, "--out", "out").status == 0
    assert load_model("out").answer_end == checkpoint.answer_end
    sample = gptcli.load("out", device="cpu").generate("?", chat=True, temperature=0, max_tokens=9)[0]
    assert sample.text == ANSWER
    if kind != "gptcli":
        theirs = their_model("out") if kind == "hf" else peft.AutoPeftModelForCausalLM.from_pretrained("out")
        inputs = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
            CONVERSATION[1:2], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        written = theirs.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :].tolist()
        assert written == [*checkpoint.tokenizer.encode(ANSWER), checkpoint.answer_end]


TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
LISTING = "{% macro name(tool) %}{{ tool.function.name }}{% endmacro %}{{ name(tools[0]) }}"


@pytest.mark.parametrize("in_files", [True, False])
@pytest.mark.parametrize(("start", "end"), [("", ""), ("\n", "\n"), ("  ", "\n  "), ("\n\n ", "x\r\n\n")])
def test_the_template_for_tools_renders_a_chat_with_tools(cli, in_files, start, end):
    make_base()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    named = {"default": CHAT_TEMPLATE, "tool_use": LISTING + CHAT_TEMPLATE, "rag": "unused"}
    tokenizer.chat_template = {name: start + text + end for name, text in named.items()}
    tokenizer.save_pretrained("base", save_jinja_files=in_files)
    assert Path("base/additional_chat_templates").exists() == in_files
    assert cli("export", "-m", saved(load_model("base")), "--format", "hf", "--out", "out").status == 0
    exported = transformers.AutoTokenizer.from_pretrained("out")
    for tools in (None, TOOLS):
        expected = tokenizer.apply_chat_template(CONVERSATION, tools=tools, tokenize=False)
        assert ("tide" in expected) == bool(tools)
        assert (
            render(load_model("base").chat_template, {"messages": CONVERSATION, "tools": tools}) == expected
        )
        assert exported.apply_chat_template(CONVERSATION, tools=tools, tokenize=False) == expected
