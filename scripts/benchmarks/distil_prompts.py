"""The part of distil.py that takes --prompts: on-policy distillation."""

import json
import random
from pathlib import Path

import torch
from measuring import GPTCLI, measure

from gptcli.checkpoint.locating import load_model
from gptcli.config.schema import SamplingConfig
from gptcli.data.prompt_records import PromptRecord
from gptcli.engines.select import open_engine
from gptcli.model.transformer import Transformer
from gptcli.training.backends.base import Execution
from gptcli.training.backends.native import NativeBackend
from gptcli.training.methods.prompt_distillation import ReverseKlLoss
from gptcli.training.rollouts import RolloutBatch, draw_rollouts

_JUDGED, _VALIDATED, _WRITTEN = 128, 24, 256  # prompts
_REPLY_TOKENS = 64


def write_records(path: Path, records: list[dict]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def compare_methods(data: Path, student: str, teacher: str, seconds: float, folder: Path) -> None:
    """Print each student's divergence on prompts that neither run saw."""
    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    texts = sorted({"\n\n".join(filter(None, (row["instruction"], row.get("input")))) for row in rows})
    random.Random(0).shuffle(texts)
    judged, asked = texts[:_JUDGED], [{"prompt": text} for text in texts[_JUDGED:]]
    validation, training = asked[:_VALIDATED], asked[_VALIDATED:]
    common = ["--from", student, "--lora", 8, "--time", f"{seconds}s", "--json"]

    prompts = [write_records(folder / "prompts.jsonl", training)]
    prompts += ["--val", write_records(folder / "val.jsonl", validation)]
    taught = measure(*GPTCLI, "train", *prompts, "--teacher", teacher, *common, "--out", folder / "taught")

    some, out = write_records(folder / "some.jsonl", training[:_WRITTEN]), folder / "written.jsonl"
    sampling = ["--chat", "--temperature", 1, "--max-tokens", 2 * _REPLY_TOKENS, "--seed", 0]
    writing = measure(*GPTCLI, "generate", "-m", teacher, "--prompts", some, *sampling, "--out", out)
    written = [json.loads(line) for line in out.read_text(encoding="utf-8").split("\n")[:-1]]
    whole = [
        {"question": r["prompt"], "answer": r["completion"]} for r in written if r["finish_reason"] == "eos"
    ]
    examples = write_records(folder / "examples.jsonl", whole)
    tuned = measure(*GPTCLI, "train", examples, *common, "--out", folder / "tuned")

    precision, teachers_replies = taught.json["precision"], replies_of(teacher, judged)
    print("| student | steps | seconds | peak, GB | KL(student, teacher) | KL(teacher, student) | length |")
    print("|---|---|---|---|---|---|---|")
    for name, run in (("as it was", None), ("on prompts", taught), ("on written answers", tuned)):
        model = run.json["run"] if run else student
        cost = f"{run.json['steps']} | {run.seconds:.0f} | {run.peak_bytes / 1e9:.2f}" if run else "| |"
        own = replies_of(model, judged)
        both = (
            divergence(model, teacher, own, precision),
            divergence(teacher, model, teachers_replies, precision),
        )
        print(
            f"| {name} | {cost} | {both[0]:.4f} | {both[1]:.4f} | {own.drawn / len(judged):.1f} |", flush=True
        )
    print(
        f"\nEach KL is in nats a token, on the first model's replies to {len(judged)} held-out prompts. "
        f"Writing the {len(whole)} answers took {writing.seconds:.0f} s more.\n"
    )


def replies_of(name: str, texts: list[str]) -> RolloutBatch:
    model = load_model(name)
    engine = open_engine(model, engine="auto", device="cpu", threads=torch.get_num_threads())
    records = [PromptRecord(text, {}, None, "").for_model(True) for text in texts]
    return RolloutBatch.of(
        draw_rollouts(engine, model, records, SamplingConfig(max_tokens=_REPLY_TOKENS, seed=1))
    )


def module_of(name: str) -> Transformer:
    return load_model(name).build_module(keep_bf16=True).requires_grad_(False)


def divergence(first: str, second: str, replies: RolloutBatch, precision: str) -> float:
    loss = ReverseKlLoss(module_of(first), module_of(second), 1.0)
    execution = Execution(engine="native", precision=precision, micro_batch_size=16)
    return NativeBackend(loss, execution).validation_loss(replies)
