"""Building what a run trains: the model, with any LoRA adapters, inside its method's loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from gptcli.model.lora import add_lora
from gptcli.model.transformer import Transformer
from gptcli.training.machine import Machine
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import Objective
from gptcli.training.planning.plan import Plan
from gptcli.training.policy import copies_weights
from gptcli.training.precision import narrow_frozen_matrices
from gptcli.training.state import TrainState, seeded_layers


@contextmanager
def train_state(plan: Plan, method: Method, machine: Machine) -> Iterator[TrainState]:
    """Inside, the run's device is the current one. The caller's random state is left as it was."""
    device = plan.execution.device
    forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), forked:
        yield TrainState(plan, machine.backend(build_objective(plan, method), plan.execution))


def build_objective(plan: Plan, method: Method) -> Objective:
    """Build the model inside its loss. Every rank builds the same, from the seed or the same files."""
    method.read_start(plan)
    with seeded_layers(plan.config.train.seed):
        objective = method.objective(_build_model(plan, method), plan)
    if plan.execution.narrow_base:
        narrow_frozen_matrices(objective.model, plan.execution.precision)
    return objective


def _build_model(plan: Plan, method: Method) -> Transformer:
    start, execution, train = plan.start, plan.execution, plan.config.train
    dropout = plan.config.model.dropout or 0.0
    # Under FSDP no rank holds the whole model, unless that has to be adapted or run first, or is edited.
    if execution.is_sharded and not (train.lora or method.needs_whole_model or execution.as_written):
        with torch.device("meta"):
            model = Transformer(plan.arch, dropout)
    elif start.checkpoint is None:
        model = Transformer(plan.arch, dropout)
        model.initialize(train.seed)
    elif train.lora:
        # The kernels read frozen matrices in bf16 too. Extra heads go through torch.
        keep_bf16 = (execution.engine == "native" or execution.narrow_base) and not plan.extras.heads
        model = start.checkpoint.build_module(dropout, keep_bf16=keep_bf16)
        if start.merged or (plan.draws_samples and copies_weights(execution, plan.arch)):
            start.base_weights = start.checkpoint.weights
        start.checkpoint.weights = {}  # so that a backend can free what it has packed
        alpha, targets = train.lora_alpha, train.lora_targets
        add_lora(model, train.lora, train.seed, alpha=alpha, targets=targets, dropout=train.lora_dropout)
    else:
        model = start.checkpoint.build_module(dropout)
        for weight in model.parameters():  # they map a file that may be pruned, at any alignment
            weight.data = weight.data.clone()
    return model
