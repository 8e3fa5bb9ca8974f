"""Kill `gptcli train --out run --resume-if-exists` again and again, and see that nothing is lost.

    python scripts/checks/kills.py [--kills 100] [--seed 0] [--fresh]

A run gets SIGKILL up to ten times and then left to finish. It must end with the same files, weights, metrics
and summary as a run that was never killed. A kill is aimed at a stage by watching the folder and then
waiting a random time; where it really fell is read from what it left behind.

Each trainer is a fork of this script, which has imported torch already. With --fresh it is a new interpreter.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import gptcli.training.finishing
import gptcli.training.worker  # noqa: F401 (so that no fork has to import these)
from gptcli.checkpoint.format import load_checkpoint, read_manifest
from gptcli.checkpoint.runs import RunFolder

TEXT = argparse.__file__  # about 100 kB that every Python has
STEPS = 96
SETTINGS = {
    "tokenizer": {"vocab_size": 300},
    "model": {"layers": 2, "width": 96, "heads": 2, "mlp_width": 128, "context": 32, "dropout": 0.1},
    "train": {"steps": STEPS, "batch_size": 4, "optimizer": "muon", "average": 0.2, "patience": 0}
    | {"eval_every": 12, "save_every": 4, "device": "cpu", "threads": 1},
}
COMMAND = ["train", TEXT, "--out", "run", "--resume-if-exists", "--json"]
COMMAND += [
    f"--set={section}.{key}={value}" for section in SETTINGS for key, value in SETTINGS[section].items()
]
STAGES = ("before the first save", "starting or training", "saving", "pruning", "scoring", "exiting")
PATIENCE = 300  # seconds for one trainer


def run_gptcli(home: Path) -> None:
    os.chdir(home)
    os.environ |= {"GPTCLI_CACHE": str(home / "cache"), "TMPDIR": str(home / "tmp")}
    tempfile.tempdir = None
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    from gptcli.cli.main import main

    sys.argv = ["gptcli", *COMMAND]
    main()


class Trainer:
    """One process, and what its folder has gained since it started."""

    def __init__(self, home: Path, start_method: str) -> None:
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        self.home, self.run = home, RunFolder(home / "run")
        self.first_step, self._old_partials = self.step(), self._partials()
        self.process = multiprocessing.get_context(start_method).Process(target=run_gptcli, args=(home,))
        self.process.start()
        self._deadline = time.monotonic() + PATIENCE

    def step(self) -> int:
        return max(self.run.saved_steps(), default=0)

    def is_saving(self) -> bool:
        return any(step > self.step() for step, _ in self._partials() - self._old_partials)

    def wait(self, reached: Callable[[], object] = lambda: False) -> float:
        """Returns the seconds until `reached`, or until the process has ended."""
        begun = time.monotonic()
        while self.process.is_alive() and not reached():
            if time.monotonic() > self._deadline:
                self.process.kill()
                self.fail("a trainer hung")
            time.sleep(0.0002)
        if self.process.exitcode not in (None, 0, -signal.SIGKILL):
            self.fail(f"a trainer exited with {self.process.exitcode}")
        return time.monotonic() - begun

    def wait_for_checkpoint(self) -> float:
        step = self.step()
        return self.wait(lambda: self.step() > step)

    def kill(self) -> str | None:
        """Returns the stage in which it died, or None if it had finished."""
        self.process.kill()
        self.wait()
        if self.step() < self.first_step:
            self.fail(f"the run went back from step {self.first_step} to {self.step()}")
        for step in self.run.saved_steps():
            load_checkpoint(self.run.checkpoint(step))
        return self._stage() if self.process.exitcode else None

    def fail(self, problem: str) -> None:
        sys.exit(f"FAILED: {problem}. The last trainer said:\n{(self.home / 'stderr').read_text()}")

    def _stage(self) -> str:
        if self.is_saving():
            return "saving"
        if not self.step():
            return "before the first save"
        if self.run.read_record().summary:
            return "exiting"
        if self.step() == self.first_step:
            return "starting or training"
        best = read_manifest(self.run.checkpoint(self.step())).progress["best_step"]
        if self._partials() or set(self.run.saved_steps()) - {self.step(), best}:
            return "pruning"
        return "scoring" if self.step() == STEPS else "starting or training"

    def _partials(self) -> set[tuple[int, int]]:
        """Each with the time of its last change, since a later save may use the name of a killed one."""
        found = set()
        for path in (self.run.path / "checkpoints").glob(".step-*.partial"):
            with suppress(FileNotFoundError):
                found.add((int(re.findall(r"\d+", path.name)[0]), path.stat().st_ctime_ns))
        return found


@dataclass
class Durations:
    """Seconds in the unbroken run, which scale the random waits."""

    start: float  # until the folder exists
    first_steps: float
    steps: float  # between two saves
    save: float
    scoring: float

    @classmethod
    def watch(cls, trainer: Trainer) -> "Durations":
        start = trainer.wait(trainer.run.path.exists)
        steps, saves = [], []
        while trainer.process.is_alive() and (step := trainer.step()) < STEPS:
            steps.append(trainer.wait(lambda: trainer.is_saving() or trainer.step() > step))
            saves.append(trainer.wait(lambda: trainer.step() > step))
        return cls(start, steps[0], statistics.median(steps), statistics.median(saves), trainer.wait())


def wait_for_moment(trainer: Trainer, aim: str, took: Durations, rng: random.Random) -> None:
    share, later, at_prune = rng.random(), rng.random() < 0.5, rng.random() < 0.3
    if aim == "start":
        if later:
            trainer.wait(trainer.run.path.exists)
        until = time.monotonic() + share * (took.first_steps if later else took.start)
        trainer.wait(lambda: time.monotonic() > until or trainer.is_saving() or trainer.step())
    elif aim == "anywhere":
        time.sleep(share * (took.start + 3 * (took.steps + took.save)))
    elif aim == "end":
        trainer.wait(lambda: trainer.step() == STEPS)
        time.sleep(0 if at_prune else share * took.scoring)
    elif aim == "save":
        if later:
            trainer.wait_for_checkpoint()
        trainer.wait(trainer.is_saving)
        time.sleep(share * took.save)
    else:
        trainer.wait_for_checkpoint()
        time.sleep(share * took.save / 10)


def outcome(trainer: Trainer) -> dict[str, object]:
    def without_timings(line: bytes) -> dict[str, object]:
        return {key: value for key, value in json.loads(line).items() if "second" not in key}

    home, run = trainer.home, trainer.run
    logs = (run.metrics, run.path / "samples.jsonl")
    paths = [*run.path.rglob("*"), *(home / "tmp").rglob("*"), *(home / "cache").rglob("*.partial")]
    return {
        "files": {str(path.relative_to(home)) for path in paths if path.name != ".lock"},
        "weights": [path.read_bytes() for path in sorted(run.path.rglob("model.safetensors"))],
        "metrics": [without_timings(line) for log in logs for line in log.read_bytes().splitlines()],
        "summary": without_timings((home / "stdout").read_bytes()),
    }


def check(kills: int, seed: int, start_method: str, scratch: Path) -> None:
    rng = random.Random(seed)
    unbroken = Trainer(scratch / "unbroken", start_method)
    took = Durations.watch(unbroken)
    expected = outcome(unbroken)
    if not expected["weights"]:
        unbroken.fail("the unbroken run saved nothing")
    stages: Counter[str] = Counter()
    runs = 0
    while (left := kills - stages.total()) > 0:
        runs += 1
        home = scratch / f"killed-{runs}"
        if (timings := unbroken.home / "cache/timings").exists():  # another timing might pick another engine
            shutil.copytree(timings, home / "cache/timings")
        middle = rng.sample(["save"] * 5 + ["prune"] + ["anywhere"] * 2, k=min(max(left - 2, 0), 8))
        for aim in ["start", *middle, "end"][:left]:
            trainer = Trainer(home, start_method)
            wait_for_moment(trainer, aim, took, rng)
            if (stage := trainer.kill()) is None:
                break
            stages[stage] += 1
        trainer = Trainer(home, start_method)
        trainer.wait()
        found = outcome(trainer)
        if odd := found["files"] ^ expected["files"]:
            trainer.fail(f"run {runs} and the unbroken run differ in the files {', '.join(sorted(odd))}")
        if different := [name for name in expected if found[name] != expected[name]]:
            trainer.fail(f"run {runs} and the unbroken run differ in their {' and '.join(different)}")
        print(f"run {runs}: {stages.total()} kills so far", file=sys.stderr, flush=True)

    for stage in STAGES:
        print(f"{stages[stage]:4}  {stage}")
    print(f"{stages.total():4}  kills in {runs} runs, each of which ended exactly as the unbroken run did")
    if kills >= 100 and (stages["saving"] < kills / 5 or not all(stages[stage] for stage in STAGES[:-1])):
        sys.exit("FAILED: too few kills fell in a save, or none in another stage. Use a quieter machine.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="start a new interpreter for each trainer")
    options = parser.parse_args()
    scratch = Path(tempfile.mkdtemp())  # a fork that exits would remove a TemporaryDirectory
    try:
        check(options.kills, options.seed, "spawn" if options.fresh else "fork", scratch)
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
