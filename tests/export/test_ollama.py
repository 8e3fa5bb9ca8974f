"""The Modelfile, and in the slow tests a real Ollama: on loopback, with its own folder and no cloud."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.chat_sandbox import render
from gptcli.tokenizer.chat_separators import jinja_prompter
from gptcli.tokenizer.chat_thinking import with_default_thinking
from gptcli.tokenizer.chat_tools import with_own_calls, with_tools_as_text
from tests.checkpoint.gguf_files import LAYOUTS
from tests.checkpoint.test_ollama_store import GO_TEMPLATES
from tests.export.unlearned_end import ANSWER, ending_with_its_own_token
from tests.pretrained import CHAT_TEMPLATE, CONVERSATION, GEMMA_LAYOUT, MIXED, hub_tokenizer
from tests.serve.scripted import LFM2_TAGS, TOOLS, chat_tokenizer, published
from tests.support import ROOT, hub_folder, prose, tiny_checkpoint

# As Gemma's does, it begins with BOS, puts the system text into the first question, and trims.
FOLDING_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for message in messages[1 if system else 0 :] %}"
    "{% if (message.role == 'user') != loop.index is odd %}{{ raise_exception('Take turns.') }}{% endif %}"
    "{{ message.role + '\\n' + (system if loop.first else '') + message.content | trim + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
OWN_SYSTEM_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ '<s>system\\nSay \"hi\" \\\\ {{ café }}<|end|>\\n' }}{% endif %}"
    + CHAT_TEMPLATE
)
AWKWARD_SYSTEM = 'Quote """this""" \\ {{ .System }}\n\tand 👩‍👩‍👧"'
SHAPE = {"width": 64, "head_dim": 16, "context": 256}


def saved(family="llama", style="smollm", template=None, **changes):
    checkpoint = tiny_checkpoint(family, hub_tokenizer(style), **SHAPE | changes)
    head = checkpoint.weights.get("head.weight", checkpoint.weights["embedding.weight"])
    for token, piece in enumerate(checkpoint.tokenizer.pieces):
        head[token] *= (
            bool(piece) and piece.isascii() and piece.decode().isprintable()
        )  # so that it writes text
    save_checkpoint(Path("model"), replace(checkpoint, chat_template=template))
    return "model"


def export(cli, model, *flags):
    return cli("export", "-m", model, "--format", "ollama", "--out", "My model", *flags)


def test_a_base_model_gets_its_prompt_as_it_is(cli):
    result = export(cli, saved(), "--set", "generate.temperature=0.5", "--set", "generate.stop=[THE END]")
    assert "ollama create my-model -f 'My model/Modelfile' && ollama run my-model" in result.out
    assert Path("My model/model.gguf").read_bytes().startswith(b"GGUF")
    assert Path("My model/Modelfile").read_text().splitlines() == [
        "FROM ./model.gguf",
        'TEMPLATE "{{ .Prompt }}"',
        'PARAMETER stop "</s>"',
        'PARAMETER stop "THE END"',
        "PARAMETER num_ctx 256",
        "PARAMETER temperature 0.5",
        "PARAMETER top_k 0",
        "PARAMETER top_p 1.0",
        "PARAMETER min_p 0.0",
        "PARAMETER repeat_penalty 1.0",
        "PARAMETER num_predict 256",
    ]


def test_a_chat_model_gets_its_stop_token_and_system_message(cli):
    assert export(cli, saved(template=CHAT_TEMPLATE), "--system", "Be brief.").err == ""
    lines = Path("My model/Modelfile").read_text().splitlines()
    assert {'SYSTEM """Be brief."""', 'PARAMETER stop "<|end|>"'} < set(lines)
    assert r'{{- else if eq $roles "user assistant" }}{{ "<|end|>\n<s>assistant\n" }}' in lines


@pytest.mark.parametrize(("flags", "expected"), [([], ["Be brief."]), (["--system", "Mine"], ["Mine"])])
def test_a_run_keeps_its_one_system_prompt(cli, flags, expected):
    assert export(cli, ROOT / "tests/formats/version_2_defaults/finished", *flags).status == 0
    assert re.findall('SYSTEM """(.*)"""', Path("My model/Modelfile").read_text()) == expected


@pytest.mark.parametrize(("system", "is_kept"), [("Be brief.", True), (AWKWARD_SYSTEM, False), ("", False)])
def test_no_jinja_template_is_left_that_would_lose_the_system_prompt(cli, system, is_kept):
    """Newer versions of Ollama prefer the file's template if it mentions tools, as this one does."""
    assert export(cli, saved(template=DEFAULT_TEMPLATE), "--system", system).status == 0
    assert (load_model("My model/model.gguf").chat_template is not None) == is_kept


def test_what_ollama_will_do_differently_is_said(cli):
    assert "strips white space" in export(cli, saved(style="gemma", template=FOLDING_TEMPLATE)).err


@pytest.mark.parametrize(
    ("template", "flags", "reason"),
    [
        (None, ["--system", "Hi"], "no chat template"),
        ("{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}", [], "in the same way"),
        ("{{ messages[-1].content }}", [], "in the same way"),
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
            ["--system", "Hi"],
            "no system",
        ),
        (CHAT_TEMPLATE, ["--set", 'generate.stop=["\\t"]'], "stop text"),
    ],
)
def test_what_a_modelfile_cannot_hold_is_refused(cli, template, flags, reason):
    result = export(cli, saved(template=template), *flags)
    assert result.status == 2 and reason in result.err
    assert not Path("My model").exists()


class Ollama:
    def __init__(self, environment):
        self.environment = environment
        self.client = httpx.Client(
            base_url=f"http://{environment['OLLAMA_HOST']}", timeout=300, trust_env=False
        )

    def create(self, cli, model, *flags):
        result = export(cli, model, *flags)
        assert result.status == 0, result.err
        self.create_from_modelfile()

    def create_from_modelfile(self):
        command = ["ollama", "create", "mine", "-f", "My model/Modelfile"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def ask(self, route, count=1, **fields):
        options = {"temperature": 0, "num_predict": count, "num_thread": 1}
        reply = self.client.post(
            f"/api/{route}", json={"model": "mine", "stream": False, "options": options} | fields
        )
        assert reply.is_success, reply.text
        return reply.json()

    def rendered(self, messages):
        return self.ask("chat", messages=messages, _debug_render_only=True)["_debug_info"][
            "rendered_template"
        ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, log, ready, environment=None):
    """A server, from the moment that its log has the text `ready`."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on the PATH")
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + 300
            while ready not in log.read_text(errors="replace"):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    environment |= {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with running(["ollama", "serve"], home / "server.log", f"Listening on {host}", environment):
        yield Ollama(environment)


def assert_read_back_with_ollamas_prompts(
    ollama, monkeypatch, conversations=(CONVERSATION[:4], CONVERSATION[1:2])
):
    monkeypatch.setenv("OLLAMA_MODELS", ollama.environment["OLLAMA_MODELS"])
    model = load_model("ollama:mine")
    prompt, system = jinja_prompter(model.chat_template, model.tokenizer.roles), model.generate.get("system")
    for messages in conversations:
        lead = [{"role": "system", "content": system}] if system and messages[0]["role"] != "system" else []
        assert prompt(lead + messages) == "<s>" * len(model.tokenizer.prompt_prefix) + ollama.rendered(
            messages
        )
    return model


def is_greedy(text, model, prompt, count):
    """Whether this is our greedy text, or leaves it at a near tie, which f16 weights may break otherwise."""
    (sample,) = gptcli.load(model).generate(prompt, temperature=0, max_tokens=count)
    if text == sample.text:
        return True
    checkpoint, ids = load_model(model), sample.token_ids
    same = sum(text.startswith(checkpoint.tokenizer.decode(ids[:end])) for end in range(1, len(ids) + 1))
    logits = checkpoint.build_module()(torch.tensor([checkpoint.tokenizer.encode(prompt) + ids[:same]]))
    first, second = logits[0, -2:].topk(2).values.T  # their token may begin with ours
    return (first - second).min() < 0.02


@pytest.mark.slow
def test_a_default_run_has_the_same_ids_and_greedy_text(ollama, cli):
    Path("a.txt").write_text(prose(1500).replace("winter", "1984") + "\n".join(MIXED * 30), encoding="utf-8")
    assert cli("train", "a.txt", "--steps", 150, "--set", "model.context=128", "--out", "run").status == 0
    ollama.create(cli, "run")
    tokenizer = load_model("run").tokenizer
    assert len(tokenizer.encode(" 1984")) == 1  # Qwen's split would make it five
    for prompt in [*MIXED, "In 1984", "The miller.\n\nThe café's cat", "'Tis 1234567"]:
        reply = ollama.ask("generate", 12, prompt=prompt)
        assert reply["prompt_eval_count"] == len(tokenizer.encode(prompt))
        assert reply["context"] == tokenizer.encode(prompt + reply["response"])
    for prompt in (
        "The miller",
        "Nobody crosses the river at dawn.\n\nOur",
        "The old ferry paints two boats in 1984",
        "The café's",
    ):
        assert is_greedy(ollama.ask("generate", 20, prompt=prompt)["response"], "run", prompt, 20)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["own", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_chat_fine_tune_gives_the_same_answers(ollama, cli, base):
    answers = {"Who paints the orchard?": "The miller", "When?": "At dawn.", "Room 101?": "Two boats"}
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in answers.items()
    ]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats * 20))
    Path("val.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    if base == "own":
        Path("a.txt").write_text(prose(600), encoding="utf-8")
        assert cli("train", "a.txt", "--steps", 40, "--set", "model.context=64", "--out", "own").status == 0
        flags = ["--from", "own", "--steps", 100, "--lr-scale", 10, "--val", "val.jsonl"]
    else:
        flags = ["--from", hub_folder(base), "--steps", 2, "--lora", 8, "--set", "train.batch_size=2"]
    trained = cli("train", "chats.jsonl", *flags, "--out", "run")
    assert trained.status == 0, trained.err
    ollama.create(cli, "run")
    tuned, model = load_model("run"), gptcli.load("run")
    texts = set()
    for question in answers:
        messages = [{"role": "user", "content": question}]
        reply = ollama.ask("chat", 12, messages=messages)
        text = model.generate(question, chat=True, temperature=0, max_tokens=12)[0].text
        assert reply["message"]["content"] == text
        texts.add(text)
        assert reply["prompt_eval_count"] == len(
            ChatFormat(tuned.tokenizer, tuned.chat_template).prompt(messages)
        )

    assert len(texts) > 1 and all(texts)


@pytest.mark.slow
def test_an_answer_stops_at_the_token_that_the_model_ends_with(ollama, cli):
    save_checkpoint(Path("model"), replace(ending_with_its_own_token(), generate={"repetition_penalty": 1.1}))
    ollama.create(cli, "model")
    reply = ollama.ask("chat", 9, messages=CONVERSATION[1:2])
    assert (reply["message"]["content"], reply["done_reason"]) == (ANSWER, "stop")


@pytest.mark.slow
@pytest.mark.parametrize("style", ["llama3", "gemma"])
def test_a_template_without_bos_gets_none(ollama, cli, style):
    template = CHAT_TEMPLATE.replace("<s>", "<unk>")
    ollama.create(cli, saved(style=style, template=template))
    expected = ChatFormat(hub_tokenizer(style), template).prompt(CONVERSATION[:2])
    assert ollama.ask("chat", messages=CONVERSATION[:2])["prompt_eval_count"] == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize("system", [None, 'Say "no"\nand no more. ', AWKWARD_SYSTEM])
@pytest.mark.parametrize(
    ("style", "template"),
    [("smollm", OWN_SYSTEM_TEMPLATE), ("gpt2", DEFAULT_TEMPLATE), ("gemma", FOLDING_TEMPLATE)],
    ids=["own system", "default", "folding"],
)
def test_the_prompt_is_ours(ollama, cli, monkeypatch, style, template, system):
    ollama.create(cli, saved(style=style, template=template), *(["--system", system] if system else []))
    tokenizer = hub_tokenizer(style)
    assert_read_back_with_ollamas_prompts(ollama, monkeypatch)
    for messages in (CONVERSATION[:2], CONVERSATION[:4], CONVERSATION[1:2], CONVERSATION[1:4]):
        has_own = system is None or messages[0]["role"] == "system"
        whole = messages if has_own else [{"role": "system", "content": system}, *messages]
        text = render(template, {"messages": whole, "add_generation_prompt": True} | tokenizer.roles)
        assert "<s>" * len(tokenizer.prompt_prefix) + ollama.rendered(messages) == text
        expected = ChatFormat(tokenizer, template).prompt(whole)
        assert ollama.ask("chat", messages=messages)["prompt_eval_count"] == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "style", "changes"),
    [
        ("modern", "qwen", {}),
        ("modern", "gpt2", {"tied_head": True}),
        ("qwen2", "qwen", {}),
        ("gemma3", "gemma", GEMMA_LAYOUT | {"tied_head": False}),
        ("gpt2", "gpt2", {"tied_head": False}),
        ("granite", "smollm", {}),
        ("lfm2", "llama3", LAYOUTS["lfm2"]),
        ("qwen3_5", "qwen", LAYOUTS["qwen3_5"]),
    ],
)
def test_each_family_picks_the_same_next_token(ollama, cli, family, style, changes):
    """The prompts are longer than the sliding window."""
    ollama.create(cli, saved(family, style, **changes), "--dtype", "f32")
    if family == "gemma3":  # Ollama 0.24 attends to one token more than transformers and llama.cpp do
        shutil.rmtree("model")
        saved(family, style, **changes, sliding_window=12)
    model = gptcli.load("model")
    for seed in range(3):
        reply = ollama.ask("generate", prompt=prose(4, seed), logprobs=True)
        sample = model.generate(prose(4, seed), temperature=0, max_tokens=1)[0]
        assert reply["response"] == sample.text
        assert reply["logprobs"][0]["logprob"] == pytest.approx(sample.logprobs[0], abs=0.05)


@pytest.mark.slow
def test_a_short_run_with_the_defaults_gets_its_own_tokens(ollama, cli):
    text = "In 1999 they had 2 boats:\n    one,\n\n    two. "
    Path("a.txt").write_text(text * 30 + prose(5000), encoding="utf-8")
    assert "lfm2," in cli("train", "a.txt", "--steps", 300, "--device", "cpu", "--out", "run").err
    ollama.create(cli, "run", "--dtype", "f32")
    reply = ollama.ask("generate", prompt=text, logprobs=True)
    (sample,) = gptcli.load("run").generate(text, temperature=0, max_tokens=1)
    assert (reply["response"], reply["prompt_eval_count"]) == (sample.text, sample.prompt_tokens)
    assert reply["logprobs"][0]["logprob"] == pytest.approx(sample.logprobs[0], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("template", GO_TEMPLATES, ids=["by turns", "whole"])
def test_a_modelfile_that_was_written_by_hand_is_read_as_ollama_reads_it(ollama, cli, monkeypatch, template):
    assert export(cli, saved(template=CHAT_TEMPLATE), "--dtype", "f32").status == 0
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template}"""', "SYSTEM Be kind.", "PARAMETER temperature 0"]
    lines += ["PARAMETER repeat_penalty 1", "MESSAGE user Who?", "MESSAGE assistant Nobody."]
    Path("My model/Modelfile").write_text("\n".join(lines), encoding="utf-8")
    ollama.create_from_modelfile()
    assert_read_back_with_ollamas_prompts(ollama, monkeypatch, [CONVERSATION[1:2], CONVERSATION[1:4]])
    reply = ollama.ask("chat", 6, messages=CONVERSATION[1:2])["message"]["content"]
    assert gptcli.load("ollama:mine").generate(CONVERSATION[1]["content"], max_tokens=6)[0].text == reply


TEMPLATES_WITH_TOOLS = {
    "default": lambda: DEFAULT_TEMPLATE,
    "tools as text": lambda: with_tools_as_text(CHAT_TEMPLATE),
    "qwen3": lambda: published("qwen3"),
    "qwen3.5": lambda: published("qwen3_5_nothink"),
    "qwen3.5 taught to reason": lambda: with_default_thinking(published("qwen3_5_nothink"), True),
    "lfm2 taught to call": lambda: with_own_calls(chat_tokenizer("control", LFM2_TAGS), published("lfm2")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES_WITH_TOOLS)
def test_a_template_that_mentions_tools_gives_our_prompt_in_old_and_new_versions(ollama, cli, name):
    """Ollama 0.33 leaves such a template to llama-server, and turns thinking on. This test does the same."""
    template, roles = TEMPLATES_WITH_TOOLS[name](), hub_tokenizer("smollm").roles
    ollama.create(cli, saved(template=template))
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    calling = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "wet"}]
    plain, port = [CONVERSATION[1:2], CONVERSATION[:4]], free_port()
    requests = [{"messages": messages} for messages in plain]
    requests.append({"messages": CONVERSATION[1:2] + calling, "tools": TOOLS[:1]})
    expected = [render(template, {"add_generation_prompt": True} | roles | each) for each in requests]
    assert [ollama.rendered(messages) for messages in plain] == expected[:2]

    command = ["llama-server", "-m", "My model/model.gguf", "--port", str(port), "-t", "1", "--offline"]
    with running(command, Path("log"), "listening on"), httpx.Client(trust_env=False, timeout=60) as client:
        for request, prompt in zip(requests, expected, strict=True):
            request |= {"chat_template_kwargs": {"enable_thinking": True}}
            reply = client.post(f"http://127.0.0.1:{port}/apply-template", json=request)
            assert reply.json() == {"prompt": prompt}
