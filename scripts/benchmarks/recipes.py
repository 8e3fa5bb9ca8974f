"""The studies behind the defaults for training from scratch: the derived run beside variants of it.

    python scripts/benchmarks/recipes.py STUDY TEXT... [--seconds 60 600]

sizing: models of half and twice the size. families: each kind of block. superwords: the other tokenizer.
ablations: one choice of the recipe undone; without --seconds, all runs have the same steps.

Each run has one thread, and its budget counts that thread's CPU time, so runs can go side by side.
"""

import argparse
import itertools
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gptcli.config.loading import load_config
from gptcli.training import run
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.machine import Machine
from gptcli.training.planning.request import make_request
from gptcli.training.planning.speed import measure_flops

UNDONE = {
    "the recipe": {},
    "no token splitting": {"train.token_splitting": 0},
    "no token noise or dropout": {"train.token_noise": 0, "model.dropout": 0},
    "AdamW for Muon": {"train.optimizer": "adamw"},
    "a weight average for the cooldown": {"train.average": 0.15, "train.cooldown": 0},
}


class CpuTime(Machine):
    def now(self):
        return time.process_time()

    def flops(self, device, train, ranks):
        return measure_flops(device, train, ranks, time.process_time)


class Planned(Exception):
    pass


def train(settings, listener=lambda event: None):
    with tempfile.TemporaryDirectory() as folder:
        request, machine = make_request(load_config(settings), Path(folder), None, False), CpuTime()
        return run.run(request, Ranks(), machine, machine.now(), listener)


def derived_plan(settings):
    """The plan of a run, once its data is in the cache."""

    def stop(started):
        raise Planned(started)

    try:
        train(settings, stop)
    except Planned as planned:
        return planned.args[0]


def resized(arch, factor):
    """The depth and width nearest to so many times the weights, in about the same proportions."""

    def distance(shape):
        layers, width = shape[0] / arch.layers, shape[1] / arch.width
        return 3 * abs(math.log(layers * width**2 / factor)) + abs(math.log(layers / width))

    return min(((layers, width) for layers in range(1, 49) for width in range(32, 4097, 32)), key=distance)


def variants(study, arch):
    """The settings of each run. Those that can read the same tokens do."""
    same_tokens = {"tokenizer.vocab_size": arch.vocab_size, "model.context": arch.context}
    same_family = same_tokens | {"model.family": arch.family}
    shapes = [resized(arch, factor) for factor in (1, 0.5, 2)]
    return {
        "sizing": {
            f"{layers} layers of {width}": same_family | {"model.layers": layers, "model.width": width}
            for layers, width in shapes
        },
        "families": {family: same_tokens | {"model.family": family} for family in ("modern", "lfm2")},
        "superwords": {kind: {"tokenizer.kind": kind} for kind in ("bpe", "superword")},
        "ablations": {label: undone | {"train.patience": 0} for label, undone in UNDONE.items()},
    }[study]


def main(study, texts, seconds, seeds, jobs):
    print("| text | seconds | variant | parameters | steps | bytes a token | bits/byte, by seed | mean |")
    print("|---" * 8 + "|")
    for text, budget in itertools.product(texts, seconds):
        common = {"data.path": text, "train.time": budget, "train.threads": 1, "train.device": "cpu"}
        plan = derived_plan(common)
        common["train.val_bytes"] = min(plan.config.train.val_bytes or 400_000, 400_000)  # the same for all
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            runs = {
                label: pool.map(train, [common | own | {"train.seed": seed} for seed in range(seeds)])
                for label, own in variants(study, plan.arch).items()
            }
            for label, (first, *others) in runs.items():
                scores = [summary.val_bits_per_byte for summary in (first, *others)]
                cells = [Path(text).name, budget or "", label, f"{first.parameters:,}", f"{first.steps:,}"]
                cells += [f"{first.val_loss / math.log(2) / scores[0]:.2f}"]
                cells += [", ".join(f"{score:.3f}" for score in scores), f"{statistics.mean(scores):.3f}"]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["sizing", "families", "superwords", "ablations"])
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--seconds", type=float, nargs="+", default=[None], help="budgets for each run")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    main(**vars(parser.parse_args()))
