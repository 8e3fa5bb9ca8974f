"""Time to a good model, against nanoGPT's CPU recipe: whole commands, one after the other.

Run it on Tiny Shakespeare, with nothing else running. `budgets` takes about ten times as long as the
baseline, and `a100`, the time to the score of nanoGPT's A100 recipe, up to five times.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import GPTCLI, Measured, measure

from gptcli.checkpoint.format import read_manifest
from gptcli.training.planning.sizing import flops_per_token

BASELINE = [sys.executable, Path(__file__).with_name("nanogpt_baseline.py")]
# A share of the baseline's time, and how many seeds.
BUDGETS = {"tenth": (0.1, 1), "half": (0.5, 3), "same": (1.0, 1), "five": (5.0, 1)}
ROWS = ("shape", "a100", "budgets")
A100_SCORE = 2.12  # bits a byte
SHARES_TO_TRY = (0.1, 0.15, 0.2, 0.25, 0.3, 0.5)
BASELINE_SETTINGS = (
    "tokenizer.kind=char model.family=gpt2 model.bias=false model.layers=4 model.heads=4 model.width=128 "
    "model.mlp_width=512 model.context=64 model.dropout=0 train.batch_size=12 train.optimizer=adamw "
    "train.lr=1e-3 train.average=0 train.token_noise=0"
)
# In a process of its own, because a child's peak memory starts from its parent's.
MATMUL_PEAK = """
import timeit, torch
def rate(size, multiply):
    a, b = torch.randn(2, size, size)
    return 2 * size**3 / min(timeit.repeat(lambda: multiply(a, b), number=1, repeat=20))
ways = [torch.mm]
if torch.backends.mkldnn.is_available():
    ways.append(lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
print(max(rate(size, multiply) for size in (512, 1024, 1536) for multiply in ways))
"""


def row(label: str, result: str) -> None:
    print(f"| {label} | {result} |", flush=True)


def median_seconds(*command: object) -> float:
    return statistics.median(measure(*command).seconds for _ in range(5))


def start_ratio(text: Path, out: Path) -> float:
    """Each start is set against an import just before it, as the machine's speed drifts."""
    import_torch = measure(sys.executable, "-c", "import torch").seconds
    run = measure(*GPTCLI, "train", text, "--out", out, "--time", 60, "--steps", 1)
    # The plan's last line is printed just before the first step.
    return next(at for at, line in run.stderr if line.startswith("device")) / import_torch


def achieved_flops(run: Measured) -> float:
    manifest = next(Path(run.json["run"]).glob("checkpoints/step-*/checkpoint.json"))
    arch = read_manifest(manifest.parent).architecture
    return run.json["tokens_per_second"] * flops_per_token(arch, arch.context)


class Benchmark:
    def __init__(self, text: Path, scratch: Path) -> None:
        self.text, self.scratch = text, scratch

    def train(self, name: str, *arguments: object) -> Measured:
        return measure(*GPTCLI, "train", self.text, "--out", self.scratch / name, "--json", *arguments)

    def timed(self, name: str, share: float, seeds: int) -> list[Measured]:
        """A run for each seed, in a share of the baseline's time."""
        seconds = f"{share * self.baseline.seconds:.1f}"
        return [self.train(f"{name}-{seed}", "--time", seconds, "--seed", seed) for seed in range(seeds)]

    @functools.cached_property
    def baseline(self) -> Measured:
        run = measure(*BASELINE, "train", self.text, self.scratch / "baseline.pt")
        score = measure(*BASELINE, "score", self.text, self.scratch / "baseline.pt").json["val_bits_per_byte"]
        speed = run.json["tokens_per_second"]
        row("baseline", f"{score:.3f} bits/byte in {run.seconds:.0f} s, {speed:,.0f} tokens/s")
        return run

    def start(self) -> None:
        import_torch = median_seconds(sys.executable, "-c", "import torch")
        ratio = median_seconds(*GPTCLI, "--help") / import_torch
        row("`gptcli --help`", f"{ratio:.2f} of `import torch` ({import_torch:.2f} s)")
        ratio = statistics.median(start_ratio(self.text, self.scratch / f"start-{turn}") for turn in range(5))
        row("start of the command to the first step", f"{ratio:.2f} of `import torch`")

    def shape(self) -> None:
        """Short runs in turns, so that a busy spell on the machine slows both sides."""
        assignments = [word for setting in BASELINE_SETTINGS.split() for word in ("--set", setting)]
        ratios = [
            self.train(f"shape-{turn}", "--steps", 200, *assignments).json["tokens_per_second"]
            / measure(*BASELINE, "train", self.text, self.scratch / "short.pt", 200).json["tokens_per_second"]
            for turn in range(3)
        ]
        ratio = statistics.median(ratios)
        result = f"{ratio:.2f} times (median of {', '.join(f'{one:.2f}' for one in ratios)})"
        row("tokens/s with its shape, batch and AdamW", result)

    def time_to_a100_score(self) -> None:
        """The least of a few shares of the baseline's time in which the median of three seeds gets there."""
        for share in SHARES_TO_TRY:
            group = self.timed(f"a100-{share}", share, seeds=3)
            score, taken, result = outcome(group)
            row(f"`--time` {share:g} of the baseline's", result)
            if score <= A100_SCORE:
                break
        precision, used = group[0].json["precision"], taken / self.baseline.seconds
        result = f"{'more than ' * (score > A100_SCORE)}{used:.2f} of the baseline's time, in {precision}"
        row(f"time to {A100_SCORE} bits/byte", result)

    def budgets(self, names: list[str]) -> None:
        peak, runs = float(measure(sys.executable, "-c", MATMUL_PEAK).stdout), []
        for name in names:
            share, seeds = BUDGETS[name]
            runs += (group := self.timed(name, share, seeds))
            _, _, result = outcome(group)
            result += f", at {achieved_flops(group[0]) / peak:.0%} of the fp32 matmul peak"
            row(f"`--time` {share:g} of the baseline's", result)
        memory = max(run.peak_bytes for run in runs)
        result = f"{memory / 1e6:.0f} MB (baseline {self.baseline.peak_bytes / 1e6:.0f})"
        row("peak memory", result)
        row("fp32 matmul peak, the best of torch's and oneDNN's", f"{peak / 1e9:.0f} GFLOP/s")


def outcome(group: list[Measured]) -> tuple[float, float, str]:
    """The median score and seconds of some runs, and both in words."""
    scores = [run.json["val_bits_per_byte"] for run in group]
    score, taken = statistics.median(scores), statistics.median(run.seconds for run in group)
    each = f" (median of {', '.join(f'{one:.3f}' for one in scores)})" * (len(group) > 1)
    return score, taken, f"{score:.3f} bits/byte{each} in {taken:.1f} s"


def main(benchmark: Benchmark, rows: list[str], budgets: list[str]) -> None:
    print("| measure | result |\n|---|---|")
    if "start" in rows:
        benchmark.start()
    if "shape" in rows:
        benchmark.shape()
    if "a100" in rows:
        benchmark.time_to_a100_score()
    if "budgets" in rows:
        benchmark.budgets(budgets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(Benchmark(options.text, Path(folder)), options.rows, options.budgets)
