"""What each rank does in test_parallel.py. Starting a process is slow, so one runs every case.

python -m tests.training.distributed.rank_cases RANK SIZE ADDRESS DEVICE
"""

import sys

import torch

from gptcli.engines.base import Feed
from gptcli.training.backends.choosing import open_backend
from gptcli.training.building import build_objective
from gptcli.training.distributed import sharding
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.policy import Policy
from gptcli.training.state import TrainState
from tests.training.tiny_runs import planned, settings

# Five sequences in micro-batches of two: one rank has two passes to make, and the other only one.
COMMON = {"batch_size": 5, "micro_batch_size": 2, "optimizer": "muon", "precision": "fp32", "steps": 15}
CASES = {
    "from scratch, tied, with heads": ("text.txt", {"family": "gpt2", "future_tokens": 1}),
    "muon": ("text.txt", {"from": "modern"}),
    "adamw, tied and averaged": ("text.txt", {"from": "gpt2", "optimizer": "adamw", "average": 0.9}),
    "lora on unequal answers": ("records.jsonl", {"from": "modern", "lora": 2}),
    "dpo, tied": ("pairs.jsonl", {"from": "gpt2"}),
    "dpo with lora, and a rank with nothing": ("pairs.jsonl", {"from": "modern", "lora": 2, "batch_size": 1}),
    "checkpointed, with heads": (
        "text.txt",
        {"from": "modern", "activation_checkpointing": True, "heads_only": False, "future_tokens": 2},
    ),
    "frozen, with heads": ("text.txt", {"from": "modern", "future_tokens": 1}),
    "a teacher, and a rank with nothing": (
        "text.txt",
        {"from": "gpt2", "teacher": "modern", "batch_size": 1},
    ),
}


def measure(case, ranks, parallel=None, device="cpu"):
    data, keys = CASES[case]
    keys = COMMON | keys | {"parallel": parallel, "device": device}
    model = {
        "dropout": 0.0,
        "context": 16 if data == "text.txt" else 32,
        "future_tokens": keys.pop("future_tokens", None),
    }
    model |= {"family": keys.pop("family")} if "family" in keys else {}
    plan, method = planned(settings(model=model, **keys), data, ranks)
    objective = build_objective(plan, method)
    unallocated = all(weight.is_meta for weight in objective.model.parameters())
    assert unallocated == (
        parallel == "fsdp" and not keys.get("lora") and not ("from" in keys and model["future_tokens"])
    )
    backend = open_backend(objective, plan.execution)
    state = TrainState(plan, backend)
    state.progress.sequences = 5
    method.prepare(state)

    def validation_loss():
        with state.averaged():
            return backend.validation_loss(plan.val.batch(range(7)))

    found = {"validation": validation_loss()}
    for step in (1, 2, 3):
        state.progress.step, state.progress.sequences = step, 5 * step
        loss = backend.loss_and_gradients(method.next_batch(state))
        if step < 3:  # LoRA's first gradient is zero in part
            gradients = {name: weight.grad.clone() for name, weight in state.trained.items()}
            found[f"gradients {step}"] = sharding.gathered(gradients, keep=True)
        found[f"loss and norm {step}"] = [loss.item(), state.clip_and_step(step, 0.1).item()]
        state.update_average(step)
        if step == 2:  # a round trip through what a checkpoint stores
            state.restore(ranks.broadcast(state.save()))
    with Policy(state).engine() as engine:
        logits = torch.tensor(engine.forward(engine.new_cache(1, 3), [Feed(0, 0, [5, 6, 7])]))
    found["policy"] = ranks.sum(logits.to(plan.execution.device)).cpu() / ranks.size  # every rank's counts
    saved = state.checkpoint()
    return found | {"last validation": validation_loss(), "weights": (saved.adapters or saved).weights}


if __name__ == "__main__":
    rank, size, address, device = sys.argv[1:]
    ranks = Ranks.on_this_machine(int(size), int(rank))
    if device == "cuda":
        torch.cuda.set_device(ranks.local_rank)
    with ranks.joined(address):
        results = {
            (case, kind): measure(case, ranks, kind, device) for case in CASES for kind in ("ddp", "fsdp")
        }
    if ranks.is_main:
        torch.save(results, f"results-{size}.pt")
