"""How well three rules are learned from a reward.

    python scripts/benchmarks/rewards.py instructions.jsonl

The rules are learned with the default settings and LoRA of rank 8, and scored on prompts that neither
trained the model nor picked its best step.
"""

import argparse
import json
import math
import re
import statistics
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import reward_rules
from measuring import GPTCLI, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def rules(source: Path, folder: Path, names: list[str], more: list[str]) -> None:
    for rule in names:
        prompts, test = write_prompts(source, folder, RULES[rule])
        budget = [] if "--steps" in more else ["--time", "3m"]
        flags = ["--from", MODEL, "--lora", 8, "--reward", f"{reward_rules.__file__}:{rule}", *budget, *more]
        run = measure(*GPTCLI, "train", prompts, *flags, "--out", folder / rule, "--json")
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
    parser.add_argument("instructions", type=Path)
    parser.add_argument("--rule", nargs="+", choices=list(RULES), default=list(RULES))
    given, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        rules(given.instructions, Path(folder), given.rule, more)


if __name__ == "__main__":
    main()
