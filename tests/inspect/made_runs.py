"""Run folders written by hand, so that a test knows every number in them."""

import json
from pathlib import Path

from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.config.schema import DataConfig
from gptcli.config.yaml_file import dump_settings
from gptcli.data.corpus import read_corpus

ODD_TEXT = "<script>alert(1)</script> $x$ \x1b[31m \x00 中文 {{ 7*7 }} &amp;"
# An emoji newer than Python 3.11, joined ones, a flag made of tags, and a Persian word with a non-joiner.
EMOJI = [
    "\U0001fae8",
    "\U0001f469\U0001f3fd\u200d\U0001f4bb",
    "\u2764\ufe0f\u200d\U0001f525",
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "\u0645\u06cc\u200c\u0631\u0648\u0645",
]
WORDS = [f"w{number}" for number in range(400)]


def made_run(name="run", steps=40, samples=(), finished=True, lr=0.01, held_out=None, **scores):
    """Its steps take one second each in the first half and two in the second, for 100 tokens."""
    data = Path("words.txt").absolute()
    data.write_text(" ".join(WORDS))
    folder = RunFolder(Path(name))
    summary = {"steps": steps, "best_step": steps // 2, "val_loss": 2.0, "val_bits_per_byte": 1.0} | scores
    folder.write_record(
        RunRecord(
            updated=0,
            requested={"train.lr": lr},
            data_fingerprint=read_corpus(DataConfig(path=[data])).fingerprint,
            summary=summary | {"stop_reason": "steps", "sample": None} if finished else None,
        )
    )
    folder.config.write_text(dump_settings({"data": {"path": [str(data)]}, "train": {"lr": lr, "seed": 0}}))
    lines = []
    for step in range(1, steps + 1):
        seconds = step + max(step - steps // 2, 0)
        speed = {"tokens": 100 * step, "tokens_per_second": 100 * step / seconds, "seconds": seconds}
        lines.append({"step": step, "train_loss": 1 + 4 / step, "lr": lr} | speed)
        if step % (steps // 4) == 0:
            lines.append({"step": step, "val_loss": 2 + abs(step / steps - 0.5), "best": step <= steps // 2})
    _write_lines(folder.metrics, lines)
    _write_lines(folder.validation, [held_out or {"text": "Words that are held out."}])
    _write_lines(
        folder.path / "samples.jsonl", [{"step": 10 * n, "text": text} for n, text in enumerate(samples, 1)]
    )
    return name


def _write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
