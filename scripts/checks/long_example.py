"""Check that one 8,000-token example among 1,000 short ones trains SmolLM2-135M within 4 GB (Linux).

    python scripts/checks/long_example.py [CHECK...] [--set KEY=VALUE]...

Each check is one `gptcli train` with the default settings, to the end of its final score. Its name says which
weights are trained, and which part of the data has the long example. Nearly all of that example is answer, as
scored tokens take the most memory. `--set` is passed on, to try another engine or precision.

It prints each peak of resident memory, and exits with 1 if a check fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHECKS = ("lora-training", "lora-validation", "full-training", "full-validation")
MOST_BYTES, LONG_TOKENS, SHORT_EXAMPLES = 4e9, 8000, 1000
SENTENCE, SENTENCE_TOKENS = " The ferry leaves at noon, and returns tonight.", 10


def write_examples(path: Path, numbers: range, *, long: bool) -> Path:
    pairs = [(f"What follows {n}?", f"After {n} comes {n + 1}.") for n in numbers]
    pairs += [("When does the ferry go?", SENTENCE * (LONG_TOKENS // SENTENCE_TOKENS))] * long
    path.write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in pairs))
    return path


def measure(check: str, folder: Path, settings: list[str]) -> int:
    """The peak in bytes. A whole epoch makes sure that a step meets a long training example."""
    in_training, run = check.endswith("training"), folder / "run"
    train = write_examples(folder / "train.jsonl", range(SHORT_EXAMPLES), long=in_training)
    val = write_examples(folder / "val.jsonl", range(-20, 0), long=not in_training)
    command = [sys.executable, "-m", "gptcli", "train", train, "--val", val, "--from", MODEL, "--out", run]
    command += ["--device=cpu", "--epochs=1" if in_training else "--steps=3"]
    command += ["--lora=8"] * check.startswith("lora") + [f"--set={each}" for each in settings]
    with subprocess.Popen(list(map(str, command))) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{check}: gptcli train failed")
    metrics = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    totals = [line["tokens"] for line in metrics if "tokens" in line]
    # From the second step on, so that the optimizer's moments are in memory too.
    if in_training and max(after - before for before, after in pairwise(totals)) < LONG_TOKENS:
        raise RuntimeError(f"{check}: no step after the first met the long example")
    return 1024 * usage.ru_maxrss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}")
    failed = False
    for check in options.checks or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            peak = measure(check, Path(scratch), options.set)
        print(f"{check}: {peak / 1e9:.2f} GB: {'ok' if peak <= MOST_BYTES else 'TOO MUCH'}", flush=True)
        failed |= peak > MOST_BYTES
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
