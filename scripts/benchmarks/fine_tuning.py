"""Fine-tuning on the CPU, against transformers with PEFT and against TRL, one command after the other.

Run it on a JSONL file of `instruction`, `input` and `output`, with nothing else running.
It needs peft and trl. On two cores, `epoch` takes about six minutes and the other rows five together.
"""

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import GPTCLI, Measured, measure

PEER = [sys.executable, Path(__file__).with_name("fine_tuning_peer.py")]
ROWS = ("lora", "int8", "full", "epoch", "memory")
FLAGS = {"lora": ["--lora", 8], "int8": ["--lora", 8, "--quantize", "int8"], "full": []}
STEPS, EXAMPLES_A_STEP = 8, 16
ONLY_AVX2 = {
    "GPTCLI_TRAINING_KERNELS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def row(label: str, ours: str, peer: str, comparison: str) -> None:
    print(f"| {label} | {ours} | {peer} | {comparison} |", flush=True)


def tokens_per_second(run: Measured) -> float:
    """Of the median step after the first, which is how the peers are timed."""
    lines = (Path(run.json["run"]) / "metrics.jsonl").read_text().splitlines()
    steps = [event for event in map(json.loads, lines) if "tokens" in event]
    return statistics.median(
        (step["tokens"] - before["tokens"]) / (step["seconds"] - before["seconds"])
        for before, step in itertools.pairwise(steps)
    )


class Benchmark:
    def __init__(
        self, instructions: Path, model: str, scratch: Path, compiled: bool, setting: str | None
    ) -> None:
        self.model, self.scratch, self.compiled, self.setting = model, scratch, compiled, setting
        # Both sides get the same prompts, so that no chat template comes between them.
        examples = [
            {
                "prompt": f"{record['instruction']}\n{record['input']}".strip() + "\n",
                "completion": record["output"],
            }
            for record in map(json.loads, instructions.read_text(encoding="utf-8").splitlines())
        ]
        held_out, learned = examples[::10], [one for index, one in enumerate(examples) if index % 10]
        self.epoch_steps = math.ceil(len(learned) / EXAMPLES_A_STEP)
        for name, part in {"train": learned, "val": held_out}.items():
            lines, text = map(json.dumps, part), (one["prompt"] + one["completion"] for one in part)
            (scratch / f"{name}.jsonl").write_text("\n".join(lines), encoding="utf-8")
            (scratch / f"{name}.txt").write_text("\n\n".join(text), encoding="utf-8")
        self.ours, self.peer = functools.cache(self._ours), functools.cache(self._peer)

    def train(self, name: str, suffix: str, *flags: object) -> Measured:
        data = [self.scratch / f"train.{suffix}", "--val", self.scratch / f"val.{suffix}"]
        return measure(
            *GPTCLI, "train", *data, "--from", self.model, "--out", self.scratch / name, "--json", *flags
        )

    def _ours(self, kind: str) -> Measured:
        return self.train(kind, "txt", "--steps", STEPS, "--batch-size", 4, "--context", 256, *FLAGS[kind])

    @property
    def precision(self) -> str:
        return self.ours("lora").json["precision"]

    def _peer(self, task: str) -> tuple[str, Measured]:
        """The fastest setting. Weights that are trained stay in fp32, as ours do."""
        if self.setting or self.precision != "bf16":
            settings = [self.setting or "fp32"]
        else:
            settings = ["autocast", "bf16" if task == "lora" else "fp32"]
        runs = {
            setting: measure(
                *PEER, task, self.model, setting, self.scratch / "train.txt", *["--compile"] * self.compiled
            )
            for setting in settings
        }
        return max(runs.items(), key=lambda item: item[1].json["tokens_per_second"])

    def speed(self, label: str, kind: str) -> None:
        ours = tokens_per_second(self.ours(kind))
        setting, peer = self.peer("full" if kind == "full" else "lora")
        theirs = peer.json["tokens_per_second"]
        row(label, f"{ours:.0f}", f"{theirs:.0f} ({setting})", f"{ours / theirs:.2f} times")

    def loss_from_int8(self, label: str, plain: Measured, rounded: Measured) -> None:
        losses = [run.json["val_loss"] for run in (rounded, plain)]
        row(label, f"{losses[0]:.4f}, and {losses[1]:.4f} without", "", f"{losses[0] - losses[1]:+.4f}")

    def epoch(self) -> None:
        flags = ["--steps", self.epoch_steps, "--batch-size", EXAMPLES_A_STEP]
        ours, rounded = (
            self.train(f"epoch-{kind}", "jsonl", *flags, *FLAGS[kind]) for kind in ("lora", "int8")
        )
        setting = self.setting or self.peer("lora")[0]
        files = [self.scratch / name for name in ("train.jsonl", "val.jsonl", "trl")]
        peer = measure(*PEER, "epoch", self.model, setting, *files)
        times = f"{ours.seconds:.0f} (int8: {rounded.seconds:.0f})", f"{peer.seconds:.0f} ({setting})"
        row("one epoch against TRL, seconds", *times, f"{ours.seconds / peer.seconds:.2f} of it")
        own, theirs = ours.json["val_loss"], peer.json["val_loss"]
        row("its validation loss", f"{own:.4f}", f"{theirs:.4f}", f"{own - theirs:+.4f}")
        self.loss_from_int8("the same with int8", ours, rounded)

    def memory(self) -> None:
        theirs = f"{self.peer('lora')[1].peak_bytes / 1e9:.2f}"
        for label, kind in [("LoRA's peak memory, GB", "lora"), ("with int8", "int8")]:
            row(label, f"{self.ours(kind).peak_bytes / 1e9:.2f}", theirs, "")


def main(benchmark: Benchmark, rows: list[str]) -> None:
    print(f"gptcli computes in {benchmark.precision}.\n")
    print("| measure | gptcli | peer | comparison |\n|---|---|---|---|")
    if "lora" in rows:
        benchmark.speed("LoRA against PEFT, tokens/s", "lora")
    if "int8" in rows:
        benchmark.speed("with `--quantize int8`", "int8")
        benchmark.loss_from_int8(
            f"its loss after {STEPS} steps", benchmark.ours("lora"), benchmark.ours("int8")
        )
    if "full" in rows:
        benchmark.speed("all weights against transformers, tokens/s", "full")
    if "epoch" in rows:
        benchmark.epoch()
    if "memory" in rows:
        benchmark.memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instructions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--avx2", action="store_true", help="keep both sides to AVX2, on a CPU that has more")
    parser.add_argument("--compile", action="store_true", help="torch.compile the peers' loops; adds minutes")
    parser.add_argument("--peer", choices=["bf16", "autocast", "fp32"], help="its fastest setting, if known")
    options = parser.parse_args()
    os.environ.update(ONLY_AVX2 if options.avx2 else {})
    with tempfile.TemporaryDirectory() as folder:
        main(
            Benchmark(options.instructions, options.model, Path(folder), options.compile, options.peer),
            options.rows,
        )
