"""The peer of rewards.py: TRL's GRPOTrainer. It prints the seconds of each step as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from reward_rules import always_differs


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: object, **more: object) -> None:
        self.ends.append(time.perf_counter())


def main(model: str, prompts: str, setting: str, steps: str) -> None:
    records = map(json.loads, Path(prompts).read_text(encoding="utf-8").splitlines())
    data = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": r["prompt"]}]} for r in records]
    )
    with tempfile.TemporaryDirectory() as out:
        arguments = trl.GRPOConfig(
            output_dir=out,
            model_init_kwargs={"dtype": torch.bfloat16 if setting == "bf16" else torch.float32},
            bf16=setting == "bf16",
            use_cpu=True,
            gradient_checkpointing=False,  # which would make it slower
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=32,
            max_steps=int(steps),
            learning_rate=1e-5,
            save_strategy="no",
            report_to="none",
        )
        lora = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
        clock = Clock()
        trl.GRPOTrainer(model, always_differs, arguments, data, peft_config=lora, callbacks=[clock]).train()
    print(json.dumps({"ends": clock.ends}))


if __name__ == "__main__":
    main(*sys.argv[1:])
