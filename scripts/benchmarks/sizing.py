"""Is the derived model the right size? Train it, and models of half and twice its size, for the same time.

Each run has one thread, and its budget counts that thread's CPU time. So runs can go side by side, one
for each core, and the time that the data takes to read is the same for all.
"""

import argparse
import math
import multiprocessing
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


def main(text, minutes, jobs):
    print("| minutes | model | layers, width | parameters | steps | bits/byte |\n|---|---|---|---|---|---|")
    for budget in minutes:
        settings = {"data.path": text, "train.time": 60 * budget, "train.threads": 1, "train.device": "cpu"}
        plan = derived_plan(settings)
        # All three read the same tokens, and are scored on the same text.
        settings |= {"tokenizer.vocab_size": plan.arch.vocab_size, "model.context": plan.arch.context}
        settings |= {"train.val_bytes": min(plan.config.train.val_bytes or 400_000, 400_000)}
        shapes = {
            name: resized(plan.arch, factor) for name, factor in (("half", 0.5), ("derived", 1), ("twice", 2))
        }
        runs = [
            settings | {"model.layers": layers, "model.width": width} for layers, width in shapes.values()
        ]
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            summaries = dict(zip(shapes, pool.map(train, runs), strict=True))
        for name, summary in summaries.items():
            counts = f"{summary.parameters:,} | {summary.steps:,} | {summary.val_bits_per_byte:.3f}"
            print(f"| {budget:g} | {name} | {shapes[name][0]}, {shapes[name][1]} | {counts} |")
        gap = summaries["derived"].val_bits_per_byte - min(
            one.val_bits_per_byte for one in summaries.values()
        )
        print(f"| {budget:g} | gap to the best | | | | {gap:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    main(**vars(parser.parse_args()))
