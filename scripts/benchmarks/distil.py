"""Whether a student gains from a teacher.

    python scripts/benchmarks/distil.py TEXT [--keep FOLDER]
    python scripts/benchmarks/distil.py instructions.jsonl --prompts [--seconds 75]

The teacher is what plain `gptcli train TEXT` makes. The student is trained twice for each seed, with and
without it: the same shape, tokenizer, batches and steps. With --keep, finished runs are not trained again.

With --prompts, a published student learns from a published teacher on the file's instructions alone, and for
the same time from answers that the teacher wrote.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import GPTCLI, measure


def train(out: Path, *arguments: object) -> dict:
    return measure(*GPTCLI, "train", *arguments, "--out", out, "--resume-if-exists", "--json").json


def compare_students(text: Path, folder: Path, steps: int, seeds: int) -> None:
    runs = {"teacher": [train(folder / "teacher", text)]}
    student = ["--teacher", folder / "teacher", "--steps", steps]
    for name, extra in (("alone", ["--set", "train.teacher_share=0"]), ("student", [])):
        runs[name] = [
            train(folder / f"{name}-{seed}", *student, *extra, "--seed", seed) for seed in range(seeds)
        ]
    print("| | parameters | steps | bits/byte, by seed |\n|---|---|---|---|")
    for name, summaries in runs.items():
        first, scores = summaries[0], ", ".join(f"{run['val_bits_per_byte']:.3f}" for run in summaries)
        print(f"| {name} | {first['parameters']:,} | {first['steps']:,} | {scores} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--steps", type=int, default=600, help="of each student")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--prompts", action="store_true")
    parser.add_argument("--seconds", type=float, default=75, help="of each student, with --prompts")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.prompts:
            from distil_prompts import compare_methods

            compare_methods(options.text, options.student, options.teacher, options.seconds, Path(scratch))
        else:
            compare_students(options.text, options.keep or Path(scratch), options.steps, options.seeds)
