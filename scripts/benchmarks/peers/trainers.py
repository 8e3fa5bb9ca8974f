"""TRL's trainers, with LoRA of rank 8."""

import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

import datasets
import transformers
import trl
from measuring import Figures
from reward_rules import always_differs

from peers.huggingface import load, with_lora


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: object, **more: object) -> None:
        self.ends.append(time.perf_counter())


def train(
    method: str, name: str, records: list[dict[str, Any]], steps: int, teacher: str | None = None, **more: Any
) -> Figures:
    """Train and save. `method` begins the trainer's name, and `more` is for its config.

    A step's time is the median of those after the first.
    """
    given = {
        "GRPO": {"reward_funcs": always_differs},
        "Distillation": {"teacher_model": teacher and load(teacher)},
    }
    clock, data = Clock(), datasets.Dataset.from_list(records)
    with tempfile.TemporaryDirectory() as out:
        config = getattr(trl, f"{method}Config")(
            output_dir=out,
            max_steps=steps,
            use_cpu=True,
            bf16=False,  # which means autocast, and the weights have their fastest type already
            gradient_checkpointing=False,  # which would make it slower
            report_to="none",
            **more,
        )
        trainer = getattr(trl, f"{method}Trainer")
        model = with_lora(load(name))
        trainer(model, args=config, train_dataset=data, callbacks=[clock], **given.get(method, {})).train()
    return {"seconds a step": statistics.median(later - earlier for earlier, later in pairwise(clock.ends))}
