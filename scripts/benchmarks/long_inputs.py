"""What long inputs cost: a window that could hold them, and conversations of many exchanges.

    python scripts/benchmarks/long_inputs.py EXAMPLES [--peer PYTHON]

EXAMPLES is a file of short examples. The peer trains on them with a window of 512 tokens. It is this gptcli,
or the one that PYTHON has installed. Each figure is the median of alternating runs of the whole command.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import GPTCLI, Measured, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def alternate(*commands: list[object]) -> list[list[Measured]]:
    """Each command's runs, every one in an empty folder with an empty cache."""
    found: list[list[Measured]] = [[] for _ in commands]
    for _ in range(ROUNDS):
        for command, runs in zip(commands, found, strict=True):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["GPTCLI_CACHE"] = f"{scratch}/cache"
                runs.append(measure(*command, "--from", MODEL, "--out", f"{scratch}/run", "--json"))
    return found


def compare_windows(examples: Path, python: str, method: list[object]) -> None:
    train = ["train", examples, "--steps", 30, *method]
    ours, peer = alternate([*GPTCLI, *train], [python, "-P", "-m", "gptcli", *train, "--context", 512])
    figures = {
        "seconds": lambda run: run.seconds,
        "tokens/s": lambda run: run.json["tokens_per_second"],
        "MB": lambda run: run.peak_bytes / 1e6,
    }
    for name, figure in figures.items():
        own, other = (median(map(figure, runs)) for runs in (ours, peer))
        print(
            f"{'LoRA' if method else 'full'}, {name}: {own:.1f} against {other:.1f}, {own / other:.2f} times"
        )


def write_chats(path: Path, chats: int, exchanges: int) -> Path:
    def chat(first: int) -> list[dict[str, str]]:
        pairs = [(f"What follows {n}?", f"After {n} comes {n + 1}.") for n in range(first, first + exchanges)]
        return [
            {"role": role, "content": content}
            for pair in pairs
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    path.write_text("".join(json.dumps({"messages": chat(n * exchanges)}) + "\n" for n in range(chats)))
    return path


def compare_conversations(folder: Path) -> None:
    files = [write_chats(folder / "long.jsonl", 2, 1000), write_chats(folder / "short.jsonl", 200, 10)]
    runs = alternate(*([*GPTCLI, "train", file, "--lora", 8, "--dry-run"] for file in files))
    long, short = (median(run.seconds for run in each) for each in runs)
    print(f"planning 2 chats of 1,000 exchanges: {long:.1f} s, against {short:.1f} s for 200 of 10")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON")
    options = parser.parse_args()
    for method in (["--lora", 8], []):
        compare_windows(options.examples, options.peer, method)
    with tempfile.TemporaryDirectory() as scratch:
        compare_conversations(Path(scratch))


if __name__ == "__main__":
    main()
