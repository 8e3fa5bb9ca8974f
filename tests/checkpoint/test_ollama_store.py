"""Loading from Ollama's store. The export's slow tests compare the prompts with a real Ollama's."""

import json

import pytest

from gptcli.checkpoint.locating import load_model
from gptcli.errors import InputError
from gptcli.tokenizer.chat import ChatFormat
from gptcli.tokenizer.chat_separators import jinja_prompter
from tests.checkpoint.gguf_files import add_to_store, portable, written
from tests.pretrained import CHAT_TEMPLATE, CONVERSATION

MINE = "registry.ollama.ai/library/mine/latest"
LIKE_THE_FILES = "{{- range .Messages }}<s>{{ .Role }}\n{{ .Content }}<|end|>\n{{ end }}<s>assistant\n"
# Go templates in the manners of Ollama's library, and their prompts for CONVERSATION[:4].
GO_TEMPLATES = {
    "{{ if .System }}[{{ .System }}] {{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}<|end|>": (
        "[Be brief.] Q: Who paints the orchard?\nA: The miller 🙂<|end|>Q: When?\nA: "
    ),
    """{{- /* a "comment" */ -}}
{{- if or .System .Tools }}<s>{{ with .System }}{{ . }}{{ end }}
{{- range .Tools }}{{ json . }}{{ end }}
{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
{{- if eq .Role "user" "tool" }}{{ `"U" ` }}{{ .Content | print }}{{ "\\u00e9é\\n" }}
{{- else if and (ne .Role "system") (gt (len .Content) 0) }}A {{ (index $.Messages $i).Content }}
{{- if not $last }}<|end|>{{ end }}
{{- else }}{{ continue }}
{{- end }}
{{- if and $last (not $.IsThinkSet) }}A {{ end }}
{{- end }}""": '<s>Be brief.\n"U" Who paints the orchard?éé\nA The miller 🙂<|end|>"U" When?éé\nA ',
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def add(place=MINE, own=CHAT_TEMPLATE, style="smollm", **layers):
        return add_to_store(tmp_path / "store", place, written(portable(style=style, template=own)), **layers)

    return add


def prompt(model, messages=CONVERSATION[:4]):
    return jinja_prompter(model.chat_template, model.tokenizer.roles)(messages)


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (MINE, ["mine", "Mine:latest", "library/mine"]),
        ("registry.ollama.ai/me/qwen2.5/0.5b", ["me/qwen2.5:0.5b"]),
        ("hf.co/Some/Model-GGUF/Q4_K_M", ["hf.co/Some/Model-GGUF:q4_k_m"]),
    ],
)
def test_a_model_is_found_by_its_name(stored, place, names):
    stored(place)
    assert all(load_model(f"ollama:{name}").source == f"ollama:{name}" for name in names)


def test_the_system_prompt_and_settings_apply(stored, cli):
    params = {"temperature": 0, "repeat_penalty": 1.2, "stop": ["<s>", "END"], "num_ctx": 9, "mirostat": 1}
    stored(system="Be brief.", params=params)
    model = load_model("ollama:mine")
    own = {"chat": True, "system": "Be brief.", "temperature": 0, "repetition_penalty": 1.2, "stop": ["END"]}
    assert (model.generate, model.tokenizer.stop_ids) == (own, {1, 2, 3})
    found = cli("generate", "Hi", "-m", "ollama:mine", "--max-tokens", 6)
    flags = ["--chat", "--system", "Be brief.", "--temperature", 0, "--repetition-penalty", 1.2]
    assert found.out == cli("generate", "Hi", "-m", "model.gguf", "--max-tokens", 6, *flags).out != ""
    assert "also sets mirostat, which" in found.err


@pytest.mark.parametrize(("template", "expected"), GO_TEMPLATES.items(), ids=["by turns", "whole"])
@pytest.mark.parametrize(("style", "bos"), [("smollm", ""), ("llama3", "<s>")])
def test_a_go_template_takes_the_place_of_the_files(stored, template, expected, style, bos):
    stored(template=template, style=style)
    model = load_model("ollama:mine")
    assert prompt(model) == bos + expected.removeprefix(bos)
    rendered = ChatFormat(model.tokenizer, model.chat_template).render(CONVERSATION)
    answers = [text for text, is_scored in rendered.stretches if is_scored]
    assert answers == ["The miller 🙂<|end|>", "At dawn.<|end|>"]


@pytest.mark.parametrize(
    "layers",
    [
        {},
        {"template": LIKE_THE_FILES},
        {"template": "{{ .Prompt }}"},
        {"template": "Q: {{ .Prompt }}", "config": {"renderer": "qwen3.5"}},
    ],
)
def test_the_files_template_stays_where_ollama_prompts_alike(stored, layers):
    stored(**layers)
    assert load_model("ollama:mine").chat_template == CHAT_TEMPLATE


def test_a_base_model_only_continues_text(stored):
    stored(own=None, template="{{ .Prompt }}")
    model = load_model("ollama:mine")
    assert (model.chat_template, model.generate) == (None, {})


def test_a_modelfiles_messages_begin_each_chat(stored):
    stored(messages=CONVERSATION[1:3])
    assert prompt(load_model("ollama:mine"), [CONVERSATION[0], CONVERSATION[3]]) == prompt(
        load_model("model.gguf")
    )


@pytest.mark.parametrize(
    "template", ["{{ if }}", "{{ .Prompt", "{{ html .Prompt }}", "{{ " + "(" * 5000 + "}}"]
)
def test_a_template_that_cannot_be_read_gives_way_with_a_warning(stored, caplog, template):
    stored(template=template)
    assert load_model("ollama:mine").chat_template == CHAT_TEMPLATE
    assert "cannot use its Modelfile's TEMPLATE" in caplog.text


def test_refusals(stored):
    manifest = stored(adapter=b"GGUF")
    for name, reason in [("mine", "has an adapter"), ("other", "It has mine:latest"), ("../x", "not a name")]:
        with pytest.raises(InputError, match=reason):
            load_model(f"ollama:{name}")
    outside = {"mediaType": "application/vnd.ollama.image.system", "digest": "../../model.gguf"}
    for text in ("{", json.dumps({"config": outside, "layers": [outside]})):
        manifest.write_text(text)
        with pytest.raises(InputError, match="latest is damaged"):
            load_model("ollama:mine")
