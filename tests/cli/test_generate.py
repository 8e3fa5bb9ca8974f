import dataclasses
import io
import json
import sys
from pathlib import Path

import pytest
import torch

from gptcli.cli.main import run
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from gptcli.tokenizer.learning import learn_alphabet
from tests.rigged import reciting, saved
from tests.support import tiny_checkpoint

END = 256


@pytest.fixture
def generate(cli):
    """After ">" this model says "word" and ends."""
    saved(reciting([*b">word", END]))
    return lambda *arguments, **more: cli("generate", "-m", "model", *arguments, **more)


def test_it_prints_the_prompt_and_its_continuation(generate):
    finished = generate("é>")
    assert (finished.status, finished.out, finished.err) == (0, "é>word\n", "")
    assert generate("é>", "--no-echo", "--stop", "x", "--stop", "rd").out == "wo\n"
    assert generate(">", "--num-samples", 2).out == ">word\n>word\n"
    assert generate("\n>", "--num-samples", 2).out == "\n>word\n---\n\n>word\n"


def test_the_json_fields(generate, placement):
    flags = [f"--{name}={value}" for name, value in placement.items()]
    (sample,) = generate(">", "--json", "--seed", 7, *flags).json_lines
    assert sample.pop("prefill_seconds") > 0 and sample.pop("decode_seconds") > 0
    assert sample == {
        "model": "model",
        "index": 0,
        "prompt": ">",
        "text": "word",
        "token_ids": [*b"word", END],
        "logprobs": pytest.approx([0] * 5, abs=1e-6),
        "finish_reason": "eos",
        "seed": 7,
        "engine": placement["engine"],
        "prompt_tokens": 1,
        "tokens_per_pass": 1.0,
    }


def test_a_file_of_prompts_is_printed_in_order_whichever_ends_first(generate):
    Path("p.txt").write_bytes(">\r\n\r\né r\r\nw".encode("utf-16"))
    assert generate("--prompts", "p.txt").out == ">word\né rd\nword\n"
    samples = generate("--prompts", "p.txt", "--json", "--num-samples", 2).json_lines
    assert [(sample["index"], sample["text"]) for sample in samples] == list(
        enumerate(["word", "word", "d", "d", "ord", "ord"])
    )


def test_a_prompt_from_stdin_is_plain_text(generate):
    sample = generate("-", "--json", stdin="\ufeffa<|endoftext|>\r\n>".encode()).json
    assert (sample["prompt"], sample["prompt_tokens"], sample["text"]) == ("a<|endoftext|>\n>", 16, "word")
    assert generate("-", "--json", "--max-tokens", 1).json["prompt_tokens"] == 1


def test_a_prompt_that_begins_with_a_control_token_is_read_as_formatted(generate):
    assert generate("<|endoftext|>>", "--json").json["prompt_tokens"] == 2
    assert (
        generate("<|endoftext|>>", "--json", "--set", "data.control_tokens=false").json["prompt_tokens"] == 14
    )


def test_a_run_trained_on_chats_is_prompted_as_one(cli):
    checkpoint = dataclasses.replace(reciting([*b"\nyes", END], context=99), chat_template=DEFAULT_TEMPLATE)
    saved(dataclasses.replace(checkpoint, generate={"chat": True, "system": "Be brief."}))
    saved(checkpoint, "plain")

    def length(*arguments, **more):
        return cli("generate", "--json", "--max-tokens", 1, *arguments, **more).json["prompt_tokens"]

    finished = cli("generate", "-m", "model", "Well?")
    assert finished.out == "yes\n" and finished.err.count("\n") == 1 and "--no-chat" in finished.err
    as_trained = length("-m", "plain", "Well?", "--chat", "--system", "Be brief.")
    assert length("-m", "model", "Well?") == length("-m", "model", stdin=b"Well?") == as_trained
    assert length("-m", "model", "Well?", "--system", "Be.") == as_trained - len(" brief")
    assert length("-m", "model", "Well?", "--no-chat") == length("-m", "plain", "Well?") == 5


def test_the_models_settings_lie_between_the_defaults_and_the_config(cli):
    saved(dataclasses.replace(tiny_checkpoint(), generate={"temperature": 0.4, "top_k": 30, "top_p": 0.85}))
    Path("c.yaml").write_text("generate:\n  top_k: 0\n")
    finished = cli("inspect", "sampling", "The", "-m", "model", "-c", "c.yaml", "--top-p", 1, "--json")
    assert [finished.json[name] for name in ("temperature", "top_k", "top_p")] == [0.4, 0, 1]
    assert finished.err == "Using the model's own settings: temperature 0.4.\n"


def test_later_wins_among_the_file_set_and_flags(generate):
    Path("c.yaml").write_text("generate:\n  prompt: '>'\n  max_tokens: 1\n  echo: false\n")
    assert generate("-c", "c.yaml").out == "w\n"
    assert generate("-c", "c.yaml", "--set", "generate.max_tokens=2").out == "wo\n"
    assert generate("-c", "c.yaml", "--max-tokens", 3, "--set", "generate.max_tokens=2").out == "wor\n"


@pytest.mark.parametrize(
    "flag", ["--temperature=0", "--temperature=1e-30", "--top-k=1", "--top-p=1e-9", "--min-p=1"]
)
def test_each_filter_reaches_the_sampler(cli, flag):
    command = ["generate", "-m", saved(), "--max-tokens", 8, "--json"]
    greedy = cli(*command, flag).json["token_ids"]
    assert greedy == cli(*command, "--temperature=0", "--top-p=0.5").json["token_ids"]
    assert greedy != cli(*command, "--seed=0").json["token_ids"]


def test_cutting_a_prompt_is_noted_on_stderr(generate):
    finished = generate("x" * 40 + ">")
    assert finished.out == "x" * 40 + ">word\n"
    assert finished.err == "warning: A prompt has 41 tokens. It is cut to the last 32, the context.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature", "-1"], "--temperature: generate.temperature should be greater than or equal to 0"),
        (["--temperature", "nan"], "--temperature: generate.temperature should be a finite number"),
        (["--top-k", "-1"], "--top-k: "),
        (["--top-p", "0"], "--top-p: "),
        (["--top-p", "1.5"], "--top-p: "),
        (["--seed", 2**53], "--seed: "),
        (["--stop", ""], "--stop: "),
        (["a", "--prompts", "p.txt"], "not both"),
        (["--prompts", "p.txt"], "There is no file or folder p.txt."),
        (["a", "--chat"], "no chat template"),
        (["--device", "cuda:99"], "There is no device cuda:99 here. Available: "),
    ],
)
def test_bad_input_is_refused_in_one_line(generate, arguments, message):
    finished = generate(*arguments)
    assert (finished.status, finished.out, finished.err.count("\n")) == (2, "", 1)
    assert message in finished.err


def test_cuda_without_a_gpu_is_refused(generate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    finished = generate("--device", "cuda")
    assert finished.status == 2 and "no device cuda here. Available: " in finished.err


def test_a_character_that_a_char_model_never_saw_is_refused(cli):
    finished = cli("generate", "café", "-m", saved(tiny_checkpoint(tokenizer=learn_alphabet(["cafe"]))))
    assert (finished.status, finished.out) == (2, "") and "'é'" in finished.err


def test_broken_weights_are_a_failed_run(cli):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["head.weight"].fill_(torch.nan)
    finished = cli("generate", "-m", saved(checkpoint), "--json")
    assert (finished.status, finished.out) == (1, "") and "NaN" in finished.err


def test_escape_codes_reach_a_pipe_and_json_but_not_a_terminal(cli, monkeypatch):
    command = ["generate", ">", "-m", saved(reciting([*b">\x1b[2J\r\t\n", END]))]
    assert cli(*command).out == ">\x1b[2J\r\t\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*command).out == ">\\x1b[2J\\x0d\t\n\n"
    assert cli(*command, "--json").json["text"] == "\x1b[2J\r\t\n"


def test_a_chat_takes_one_message_from_a_pipe_and_many_from_a_terminal(cli, monkeypatch, capsys):
    letters = learn_alphabet(["User: Assistant:\nok"])
    checkpoint = reciting([*letters.encode("\nok"), letters.end_id], letters, context=100)
    saved(dataclasses.replace(checkpoint, chat_template=DEFAULT_TEMPLATE))
    assert cli("generate", "--chat", "-m", "model", stdin=b"one").out == "ok\n"

    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\né\nten\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert run(["generate", "--chat", "-m", "model"]) == 0
    out, err = capsys.readouterr()
    assert out == "ok\nok\n" and "never saw 'é'" in err


@pytest.mark.parametrize(
    "flags", [("--joint", 3, "--joint-width", 2), ("--beams", 2), ("--draft", "lookup", "--draft-tokens", 2)]
)
def test_searches_and_drafts_have_flags(flags, generate):
    assert generate(">word>", *flags).out == ">word>word\n"
    refused = generate(">", *flags, "--beams", 2, "--top-k", 3)
    assert (refused.status, refused.out) == (2, "")


def test_a_missing_model_is_refused_in_one_line(cli):
    finished = cli("generate", "-m", "runs/brad")
    assert (finished.status, finished.out, finished.err) == (2, "", "error: There is no folder runs/brad.\n")


def test_a_file_of_conversations_is_prompted_through_the_chat_template(cli):
    model = saved(dataclasses.replace(tiny_checkpoint(context=64), chat_template=DEFAULT_TEMPLATE))
    turns = [("system", "Be brief."), ("user", "Who?"), ("assistant", "The miller")]
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    settings = ["-m", model, "--seed", 1, "--max-tokens", 5]
    by_hand = cli("generate", "Who?", "--chat", "--system", "Be brief.", *settings)
    from_file = cli("generate", "--prompts", "chats.jsonl", *settings)
    assert (from_file.status, from_file.out) == (0, by_hand.out)


def test_the_models_own_stop_strings_end_a_sample(cli):
    saved(dataclasses.replace(reciting(b">word"), generate={"stop": ["r"]}))
    finished = cli("generate", ">", "-m", "model", "--max-tokens", 4, "--json")
    assert (finished.json["text"], finished.json["finish_reason"]) == ("wo", "stop")
    assert "skipped" not in finished.err
    assert (
        cli("generate", ">", "-m", "model", "--max-tokens", 4, "--stop", "d", "--json").json["text"] == "wor"
    )
