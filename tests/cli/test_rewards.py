"""`--reward` in `generate` and `eval`."""

import json
from pathlib import Path
from statistics import fmean, stdev

import pytest

import gptcli
from gptcli.api.rewarding import Candidate, choose_best
from gptcli.checkpoint.format import save_checkpoint
from gptcli.config.schema import DataConfig
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Example
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import records_file

CHECKS = """
from pathlib import Path
Path("ran").touch()

def text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def length(completions, **_):
    return [len(text(each)) for each in completions]

def column(points, **_):
    return points

def fussy(completions, id, **_):
    if 3 in id and Path("broken").exists():
        raise ValueError("no")
    return length(completions)
"""
ROWS = [
    {"id": n, "question": f"The miller {n}?", "answer": "old", "points": n % 3 or None} for n in range(10)
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
DRAW = ["generate", "--prompts", "rows.jsonl", "--max-tokens", 5, "--num-samples", 4, "--seed", 1]


@pytest.fixture(autouse=True)
def files():
    Path("checks.py").write_text(CHECKS)
    records_file(ROWS, "rows.jsonl")
    save_checkpoint(Path("plain"), tiny_checkpoint(context=96, seed=1))
    checkpoint = tiny_checkpoint(context=96)
    checkpoint.chat_template = TEMPLATE
    save_checkpoint(Path("chat"), checkpoint)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().split("\n")[:-1]]


def length(completions, **_):
    return [len(each if isinstance(each, str) else each[0]["content"]) for each in completions]


def test_without_best_a_table_has_every_sample_and_its_reward(cli):
    assert cli(*DRAW, "-m", "chat", "--out", "plain.jsonl").status == 0
    assert cli(*DRAW, "-m", "chat", "--reward", "checks.py:length", "--out", "scored.jsonl").status == 0
    assert lines("scored.jsonl") == [row | {"reward": len(row["completion"])} for row in lines("plain.jsonl")]
    printed = cli(*DRAW, "-m", "chat", "--reward", "checks.py:length", "--json").json_lines
    assert [(each["text"], each["reward"]) for each in printed] == [
        (row["completion"], row["reward"]) for row in lines("scored.jsonl")
    ]


@pytest.mark.parametrize(
    ("model", "more", "out"),
    [
        ("chat", [], "best.jsonl"),
        ("chat", ["--system", "Be brief.", "--template", "Say {question}"], "best.parquet"),
        ("plain", [], "best.jsonl"),
    ],
)
def test_train_reads_the_best_samples_as_answers_to_the_prompts_that_were_asked(model, more, out, cli):
    command = [*DRAW, "-m", model, *more, "--reward", "checks.py:length"]
    drawn = cli(*command, "--json").json_lines
    assert cli(*command, "--best", "--out", out, "--json").json["rows"] == len(ROWS)
    examples = list(DocumentReader([out], DataConfig()).read(by_line=False))
    for row, example, at in zip(ROWS, examples, range(0, 40, 4), strict=True):
        asked = ["Be brief.", f"Say {row['question']}"] if more else [row["question"]]
        best = max((each["text"] for each in drawn[at : at + 4]), key=len).replace("\r", "\n")
        assert isinstance(example, Example) and example.templated == (model == "chat")
        assert [turn["content"] for turn in example.messages] == [*asked, best]
    if out == "best.jsonl":
        assert [(row["id"], row["source_answer"]) for row in lines(out)] == [(n, "old") for n in range(10)]


def test_a_row_without_a_prompt_gives_no_example_and_is_named(cli):
    records_file([ROWS[0], ROWS[1] | {"question": " "}, ROWS[2]], "rows.jsonl")
    done = cli(*DRAW, "-m", "plain", "--reward", "checks.py:length", "--best", "--out", "best.jsonl")
    assert [row["id"] for row in lines("best.jsonl")] == [0, 2] and "rows.jsonl, line 2" in done.err


def test_which_sample_is_best(caplog):
    def best(*groups, least=None):
        return choose_best(
            [
                [
                    Candidate(*each) if isinstance(each, tuple) else Candidate(each, True, True)
                    for each in group
                ]
                for group in groups
            ],
            least,
        )

    assert best([1, 2, 2], [(2, False, True), 2], [(9, True, False), 1], [None, 1]) == [1, 1, 1, 1]
    assert best([1, 1], [-2, -3], [-5, -1]) == [0, 0, 1] and not caplog.text
    assert best([0, 1], [0, 0], [None, None]) == [1, None, None] and "Left out 2 of 3" in caplog.text
    assert best([0, 1], [0, 0], least=0) == [1, 0] and best([0, 1], [0.5], least=0.6) == [1, None]
    with pytest.raises(gptcli.RunError, match="nothing to keep"):
        best([0, 0], [0, None])


def test_a_failed_checker_or_too_high_a_bar_loses_no_samples(cli):
    command = [*DRAW, "-m", "chat", "--reward", "checks.py:fussy", "--best", "--out"]
    assert cli(*command, "whole.jsonl").status == 0
    Path("broken").touch()
    failed = cli(*command, "best.jsonl")
    assert failed.status == 1 and "checks.py, line 16" in failed.err and not Path("best.jsonl").exists()
    Path("broken").unlink()
    assert cli(*command, "best.jsonl", "--min-reward", 999).status == 1
    assert "10 of 10 rows are done" in cli(*command, "best.jsonl").err
    assert lines("best.jsonl") == lines("whole.jsonl")
    assert "finished already" in cli(*command, "best.jsonl").err
    Path("checks.py").write_text(CHECKS + "# changed")
    assert "the reward's file was" in cli(*command, "best.jsonl").err


def test_the_python_api_takes_functions_and_columns(cli):
    model, options = gptcli.load("chat", device="cpu"), {"max_tokens": 5, "num_samples": 4, "seed": 1}
    printed = cli(*DRAW, "-m", "chat", "--reward", "checks.py:length", "--best", "--json").json_lines
    best = model.generate(ROWS, reward=length, best=True, **options)
    assert [(each.text, each.reward) for each in best] == [(each["text"], each["reward"]) for each in printed]
    scored = model.generate(ROWS[:2], reward=lambda points, **_: points, max_tokens=2)
    assert [each.reward for each in scored] == [None, 1]


def test_eval_gives_the_mean_reward_of_the_likeliest_replies(cli):
    model = gptcli.load("chat", device="cpu")
    replies = model.generate([row["question"] for row in ROWS], chat=True, temperature=0, max_tokens=5)
    expected = [len(reply.text) + (row["points"] or 0) for reply, row in zip(replies, ROWS, strict=True)]
    command = ["eval", "rows.jsonl", "-m", "chat", "--max-tokens", 5, "--reward", "checks.py:length"]
    score = cli(*command, "--reward", "checks.py:column", "--json").json
    assert score["reward"] == pytest.approx(fmean(expected)) and score["rewards"]["column"] == 1.5
    assert score["reward_stderr"] == pytest.approx(stdev(expected) / 10**0.5)
    alone = model.evaluate(ROWS, reward=length, max_tokens=5)
    assert alone.reward == score["rewards"]["length"]
    assert cli(*command, "--min-reward", alone.reward).status == 0
    assert cli(*command, "--min-reward", alone.reward + 0.01).status == 3


def test_eval_compares_with_a_baseline_on_the_replies_that_got_a_reward(cli):
    def is_chat(prompts, points, **_):
        return [point and 5.0 * isinstance(each, list) for each, point in zip(prompts, points, strict=True)]

    model = gptcli.load("chat", device="cpu")
    score = model.evaluate(ROWS * 2, reward=is_chat, baseline="plain", max_tokens=1)
    assert (score.examples, score.unscored, score.difference, score.verdict) == (12, 8, 5, "better")
    command = ["eval", "rows.jsonl", "-m", "chat", "--max-tokens", 2, "--reward", "checks.py:column"]
    assert "chat, reward 1.5000" in cli(*command, "--baseline", "chat", "--mistakes", "low.jsonl").out
    assert [each["index"] for each in lines("low.jsonl")] == [1, 4, 7]


def test_a_runs_own_reward_runs_only_when_it_is_named(cli):
    shape = ["--set", "train.max_tokens=3", "--set", "train.group_size=2", "--steps", 1, "--out", "run"]
    summary = cli(
        "train", "rows.jsonl", "--from", "chat", "--reward", "checks.py:length", *shape, "--json"
    ).json
    Path("ran").unlink()
    assert cli("generate", "Hello", "-m", "run", "-c", "run/config.yaml", "--max-tokens", 2).status == 0
    assert "gptcli eval --reward" in cli("eval", "-m", "run").err and not Path("ran").exists()
    assert (
        cli("eval", "-m", "run", "--reward", "checks.py:length", "--json").json["reward"]
        == summary["val_reward"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate Hi --best", "add --reward"),
        ("generate Hi --reward checks.py:length --min-reward 1", "add --best"),
        ("generate --reward checks.py:length", "Give one, or a file"),
        ("generate Hi --reward answer", "has none"),
        ("generate --prompts rows.jsonl --reward checks.py:length --best --out a.csv", "Name a .jsonl file"),
        ("eval rows.jsonl --min-reward 1", "Add --reward"),
        ("eval rows.jsonl --reward answer --min-accuracy 1", "--reward has no accuracy"),
        ("eval rows.jsonl --reward answer --task answer", "takes no --task"),
        ("eval rows.jsonl --reward checks.py:length --mistakes checks.py", "another name"),
    ],
)
def test_what_is_refused(arguments, message, cli):
    done = cli(*arguments.split(), "-m", "chat")
    assert done.status == 2 and message in done.err
