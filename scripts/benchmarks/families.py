"""Which family learns most in the same time? Train each on each text, at the size that the rule derives.

As in sizing.py, each run has one thread and its budget counts CPU time, so runs can go side by side.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sizing import derived_plan, train


def main(texts, families, seconds, seeds, jobs):
    print(
        "| text | seconds | family | parameters | steps | bits/byte, by seed | mean |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for text in texts:
        for budget in seconds:
            settings = {"data.path": text, "train.time": budget, "train.threads": 1, "train.device": "cpu"}
            plan = derived_plan(settings)
            # All read the same tokens, and are scored on the same text.
            settings |= {"tokenizer.vocab_size": plan.arch.vocab_size, "model.context": plan.arch.context}
            settings |= {"train.val_bytes": min(plan.config.train.val_bytes or 400_000, 400_000)}
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
                runs = {
                    family: pool.map(
                        train, [settings | {"model.family": family, "train.seed": n} for n in range(seeds)]
                    )
                    for family in families
                }
                for family, (first, *others) in runs.items():
                    scores = [summary.val_bits_per_byte for summary in (first, *others)]
                    counts = f"{family} | {first.parameters:,} | {first.steps:,}"
                    found = f"{', '.join(f'{score:.3f}' for score in scores)} | {statistics.mean(scores):.3f}"
                    print(f"| {Path(text).name} | {budget:g} | {counts} | {found} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--families", nargs="+", default=["modern", "lfm2"])
    parser.add_argument("--seconds", type=float, nargs="+", default=[15, 60])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    main(**vars(parser.parse_args()))
