"""Whether a student gains from a teacher, and what each of the two costs to serve.

    python scripts/benchmarks/distil.py TEXT [--keep FOLDER]
    python scripts/benchmarks/distil.py instructions.jsonl --prompts [--seconds 75]

The teacher is what plain `gptcli train TEXT` makes. The student is trained twice for each seed, with and
without it: the same shape, tokenizer, batches and steps. With --keep, finished runs are not trained again.

With --prompts, a published student learns from a published teacher on the file's instructions alone, and for
the same time from answers that the teacher wrote. Then the loss is timed, in the kernels and in torch.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from measuring import GPTCLI, measure

_FORMATS = {"fp32": [], "int8": ["--quantize", "int8"], "int4": ["--quantize", "int4"]}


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


def cost_to_serve(folder: Path, scratch: Path, rounds: int) -> None:
    models = {}
    for name, run in (("teacher", "teacher"), ("student", "student-0")):
        for number_format, flags in _FORMATS.items():
            models[name, number_format] = out = scratch / f"{name}-{number_format}"
            measure(*GPTCLI, "export", "-m", folder / run, "--format", "gptcli", *flags, "--out", out)
    sampling = [
        "--temperature",
        0.8,
        "--top-p",
        0.9,
        "--max-tokens",
        4000,
        "--ignore-eos",
        "--seed",
        0,
        "--json",
    ]
    turns = [
        {key: measure(*GPTCLI, "generate", "-m", model, *sampling) for key, model in models.items()}
        for _ in range(rounds)
    ]
    print("\n| | | weights, MB | peak memory, MB | tokens/s | bits/byte |\n|---|---|---|---|---|---|")
    for key, model in models.items():
        score = measure(*GPTCLI, "eval", folder / "teacher/validation.jsonl", "-m", model, "--json").json
        speed = statistics.median(
            len(t[key].json["token_ids"]) / t[key].json["decode_seconds"] for t in turns
        )
        size, peak = (model / "model.safetensors").stat().st_size, max(turn[key].peak_bytes for turn in turns)
        print(
            f"| {' | '.join(key)} | {size / 1e6:.2f} | {peak / 1e6:.0f} | {speed:,.0f} "
            f"| {score['bits_per_byte']:.4f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--steps", type=int, default=600, help="of each student")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", action="store_true")
    parser.add_argument("--seconds", type=float, default=75, help="of each student, with --prompts")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.prompts:
            from distil_prompts import compare_methods, share_of_loss

            models = options.student, options.teacher
            precision = compare_methods(options.text, *models, options.seconds, Path(scratch))
            share_of_loss(*models, precision, options.rounds)
        else:
            folder = options.keep or Path(scratch)
            compare_students(options.text, folder, options.steps, options.seeds)
            cost_to_serve(folder, Path(scratch), options.rounds)
