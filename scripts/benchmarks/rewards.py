"""Learning from a reward: a step's time and peak memory beside TRL's, and how well three rules are learned.

    python scripts/benchmarks/rewards.py speed ../shared/data/instructions.jsonl
    python scripts/benchmarks/rewards.py rules ../shared/data/instructions.jsonl

A step is 4 prompts with 8 replies of up to 32 tokens, under LoRA of rank 8. The rules are learned with the
default settings, and scored on prompts that neither trained the model nor picked its best step.
"""

import argparse
import json
import math
import re
import statistics
import sys
import tempfile
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import reward_rules
from measuring import GPTCLI, measure

MODEL, HERE = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent
RULES = {"brief": "", "json_object": '\n\nReply only in JSON, as {"answer": "..."}', "without_the": ""}
TEST_PROMPTS, RIVALS = 100, 9


def write_prompts(source: Path, folder: Path, ending: str = "") -> tuple[Path, Path]:
    """The training prompts and the test prompts, each with its true answer."""
    rows = map(json.loads, source.read_text(encoding="utf-8").splitlines())
    lines = [
        json.dumps(
            {"prompt": f"{row['instruction']}\n\n{row['input']}".strip() + ending, "output": row["output"]}
        )
        for row in rows
    ]
    train, test = folder / "train.jsonl", folder / "test.jsonl"
    train.write_text("\n".join(lines[:-TEST_PROMPTS]), encoding="utf-8")
    test.write_text("\n".join(lines[-TEST_PROMPTS:]), encoding="utf-8")
    return train, test


def training(prompts: Path, rule: str, out: Path) -> list[object]:
    reward = f"{HERE / 'reward_rules.py'}:{rule}"
    return [
        *GPTCLI,
        "train",
        prompts,
        "--from",
        MODEL,
        "--lora",
        8,
        "--reward",
        reward,
        "--out",
        out,
        "--json",
    ]


def speed(source: Path, folder: Path, settings: list[str], more: list[str]) -> None:
    """The median step, but for the first. gptcli's rate is as low as TRL's, so that replies stay as long."""
    prompts, _ = write_prompts(source, folder)
    shape = ["--batch-size", 4, "--set", "train.max_tokens=32", "--lr", 1e-5, "--steps", 8]
    ours = measure(*training(prompts, "always_differs", folder / "run"), *shape, *more)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text(encoding="utf-8").splitlines())
    seconds = median_step([line["seconds"] for line in lines if "lr" in line])
    print(f"gptcli, {ours.json['precision']}: {seconds:.2f} s a step, {ours.peak_bytes / 1e9:.2f} GB")
    for setting in settings:
        peer = measure(sys.executable, HERE / "rewards_peer.py", MODEL, prompts, setting, 4)
        theirs = median_step(peer.json["ends"])
        figures = f"{theirs:.2f} s a step, {peer.peak_bytes / 1e9:.2f} GB"
        print(f"TRL, {setting}: {figures}; {theirs / seconds:.1f} times as long")


def median_step(ends: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def rules(source: Path, folder: Path, names: list[str], more: list[str]) -> None:
    for rule in names:
        prompts, test = write_prompts(source, folder, RULES[rule])
        budget = [] if "--steps" in more else ["--time", "3m"]
        run = measure(*training(prompts, rule, folder / rule), *budget, *more)
        summary = run.json
        print(f"{rule}: {summary['steps']} steps in {run.seconds:.0f} s, best at {summary['best_step']}")
        records = [json.loads(line) for line in test.read_text(encoding="utf-8").splitlines()]
        for temperature, (when, model) in product((1, 0), (("before", MODEL), ("after", folder / rule))):
            replies = generated(model, test, temperature)
            met = getattr(reward_rules, rule)([[{"content": reply}] for reply in replies])
            topics = [f"{record['prompt']} {record['output']}" for record in records]
            print(
                f"  {when:<6} at temperature {temperature} meets the rule {statistics.fmean(met):.0%}, "
                f"on topic {on_topic(replies, topics):.0%}, "
                f"distinct {len(set(replies)) / len(replies):.0%}: {replies[0]!r:.70} {replies[1]!r:.70}",
                flush=True,
            )


def generated(model: object, prompts: Path, temperature: float) -> list[str]:
    options = ["--chat", "--temperature", temperature, "--max-tokens", 64, "--seed", 0, "--json"]
    lines = measure(*GPTCLI, "generate", "-m", model, "--prompts", prompts, *options).stdout.splitlines()
    return [sample["text"] for sample in sorted(map(json.loads, lines), key=lambda sample: sample["index"])]


def on_topic(replies: list[str], topics: list[str]) -> float:
    """The share of replies with more rare words of their own topic than of nine others. Chance: 10%."""
    words = [set(re.findall(r"\w+", text.lower())) for text in topics]
    counts = Counter(word for each in words for word in each)

    def likeness(reply: str, topic: int) -> float:
        common = set(re.findall(r"\w+", reply.lower())) & words[topic % len(words)]
        return sum(math.log(len(words) / counts[word]) for word in common)

    return statistics.fmean(
        all(likeness(reply, at) > likeness(reply, at + other) for other in range(1, RIVALS + 1))
        for at, reply in enumerate(replies)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flags go to gptcli train.")
    parser.add_argument("what", choices=("speed", "rules"))
    parser.add_argument("instructions", type=Path)
    parser.add_argument("--peer", nargs="*", choices=("bf16", "fp32"), default=["bf16", "fp32"])
    parser.add_argument("--rule", nargs="+", choices=list(RULES), default=list(RULES))
    given, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "speed":
            speed(given.instructions, Path(folder), given.peer, more)
        else:
            rules(given.instructions, Path(folder), given.rule, more)


if __name__ == "__main__":
    main()
