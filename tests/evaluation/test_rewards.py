"""Rewards are called as TRL calls them, and one that fails is reported with its file, line and sample."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gptcli.config.loading import load_section
from gptcli.config.schema import EvalConfig, GenerateConfig, TrainConfig, WithReward
from gptcli.data.prompt_records import PromptRecord
from gptcli.errors import InputError, RewardError
from gptcli.evaluation.matching import has_final_answer
from gptcli.evaluation.rewards import Reply, Rewards

TEXTS = ["one", "bad", "three"]


def replies(chat=False):
    records = [
        PromptRecord(f"q{n}", {"prompt": f"q{n}", "n": n}, "one", f"p.jsonl, line {n}") for n in range(3)
    ]
    return [Reply(record.for_model(chat), text, [7]) for record, text in zip(records, TEXTS, strict=True)]


def rewards(*given, timeout=60):
    return Rewards(load_section(WithReward, "train", {"reward": list(given), "reward_timeout": timeout}))


def from_file(line, timeout=60):
    source = f"import re, time\ndef one(text):\n    {line}\ndef check(completions):\n"
    Path("checks.py").write_text(source + "    return [one(c) if c == 'bad' else 1 for c in completions]\n")
    return rewards("checks.py:check", timeout=timeout)


@pytest.mark.parametrize(
    ("kind", "section"), [(TrainConfig, "train"), (EvalConfig, "eval"), (GenerateConfig, "generate")]
)
def test_a_slow_reward_is_told_the_key_of_its_own_command(kind, section):
    options = load_section(kind, section, {"reward": [lambda: time.sleep(9)], "reward_timeout": 0.05})
    with pytest.raises(RewardError, match=f"raise {section}.reward_timeout"):
        Rewards(options).score(replies())


def test_a_reward_gets_what_trl_gives():
    seen = {}

    def look(**given):
        seen.update(given)
        given["log_metric"]("ratio", 0.5), given["log_extra"]("column", [1, 2, 3])
        return np.ones(3)

    scores = rewards(look).score(replies(chat=True), global_step=4)
    assert seen["prompts"][1] == [{"role": "user", "content": "q1"}]
    assert seen["completions"][1] == [{"role": "assistant", "content": "bad"}]
    assert (seen["n"], seen["completion_ids"], seen["trainer_state"].global_step) == ([0, 1, 2], [[7]] * 3, 4)
    assert "prompt" not in seen and scores.metrics == {"ratio": 0.5}


def test_rewards_add_up_and_none_counts_for_nothing():
    async def later(completions):
        return [2, None, None]

    totals = rewards(later, lambda n: [True, 0.5, None]).score(replies()).totals
    assert totals[:2].tolist() == [3, 0.5] and math.isnan(totals[2])
    assert rewards("answer").score(replies()).totals.tolist() == [1, 0, 0]


def test_a_file_imports_its_neighbours_and_prints_to_stderr(capsys):
    Path("rules").mkdir()
    Path("rules/neighbour_of_a_reward.py").write_text("SCORE = 2")
    source = (
        "from neighbour_of_a_reward import SCORE\ndef f(n):\n    print('hello')\n    return [SCORE] * len(n)"
    )
    Path("rules/checks.py").write_text(source)
    assert rewards("rules/checks.py:f").score(replies()).totals.tolist() == [2, 2, 2]
    assert capsys.readouterr() == ("", "hello\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return 1 / 0", "line 3: .* raised ZeroDivisionError"),
        ("raise SystemExit(3)", "line 3: .* raised SystemExit"),
        ("return float('nan')", "line 4: .* returned nan"),
        ("return '1'", "line 4: .* returned '1'"),
        ("time.sleep(60)", "line 3: .* did not return within 0.5 s"),
        ("re.match('(a+)+b', 'a' * 99)", "line 3: .* did not return within 0.5 s"),
    ],
)
def test_a_failure_names_the_line_and_the_sample(line, message):
    with pytest.raises(RewardError, match=f"(?s)checks.py, {message}.*p.jsonl, line 1.*'q1'.*'bad'"):
        from_file(line, 0.5 if "within" in message else 60).score(replies())


def test_the_time_limit_holds_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RewardError, match="did not return"):
        pool.submit(from_file("time.sleep(9)", timeout=0.2).score, replies()).result()


@pytest.mark.parametrize("result", [[1, 2], 1.0, None, "abc"])
def test_the_wrong_count_is_refused(result):
    with pytest.raises(RewardError, match=r"test_rewards.py, line \d+: .* for 3 completions"):
        rewards(lambda: result).score(replies())


def test_a_file_that_does_not_run_is_bad_input():
    with pytest.raises(InputError, match=r"checks.py, line 3: .*SyntaxError"):
        from_file("return return")


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ("3 and 4 make 7.", "7", True),
        ("7 less 4 is 3", "7", False),
        ("It costs $1,200.00", "So 600 * 2 = 1200\n#### 1200", True),
        ("<think>9</think>\\boxed{-4}, from 2 steps", "-4", True),
        ("It is -4", "4", False),
        ("The answer is **Paris**.", "paris", True),
        ("Paris or Rome", "Paris", False),
        ("No idea", "0", False),
    ],
)
def test_final_answers(reply, expected, is_right):
    assert has_final_answer(reply, expected) == is_right
