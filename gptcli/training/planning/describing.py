"""Describing a plan to its user: at the start of a run, or in place of one."""

import math

import torch

from gptcli import runtime
from gptcli.model.transformer import Transformer
from gptcli.training.logs.events import Estimate, Started
from gptcli.training.methods.next_token import Method
from gptcli.training.planning import memory, sizing
from gptcli.training.planning.plan import Plan
from gptcli.training.policy import policy_bytes


def parameter_count(plan: Plan) -> int:
    """The model's own parameters, without any adapters or extra heads."""
    with torch.device("meta"):
        return sum(weight.numel() for weight in Transformer(plan.arch).parameters())


def describe(plan: Plan, method: Method, run: str) -> Started:
    train, execution, arch, parameters = plan.config.train, plan.execution, plan.arch, parameter_count(plan)
    answer_end = plan.dataset.encoder.answer_end
    return Started(
        run=run,
        config=plan.config,
        arch=arch,
        tokenizer=plan.tokenizer.kind,
        parameters=parameters,
        trainable_parameters=memory.trained_parameters(arch, train, plan.extras, parameters),
        device=f"{runtime.describe_device(execution.device, plan.threads)}, {execution.precision}"
        + (f", frozen weights in {execution.quantize}" if execution.quantize else ""),
        ranks=execution.ranks.size,
        data=plan.corpus.name,
        train_bytes=plan.corpus.train_bytes,
        val_bytes=plan.corpus.val_bytes,
        train_tokens=plan.dataset.train_tokens,
        planned_steps=plan.expected_steps,
        epochs=plan.expected_steps * plan.batch_size / plan.train.count,
        step=plan.start.progress.step,
        engine=execution.engine,
        precision=execution.precision,
        example=plan.dataset.first_example(),
        bare_prompts=plan.dataset.has_examples and not plan.dataset.chat_template,
        needs_prompt=plan.tokenizer.start_id is None,
        method=method.name,
        loss_name=method.loss_name,
        details=method.describe(),
        counts=plan.corpus.counts(plan.dataset.counts),
        answer_end=None if answer_end is None else plan.tokenizer.control_names.get(answer_end),
    )


def estimate(plan: Plan, method: Method, flops: float) -> Estimate:
    """The memory and time that a plan needs, on ranks that together do `flops` operations a second."""
    config, execution, extras, ranks = plan.config, plan.execution, plan.extras, plan.execution.ranks
    tokens = round(plan.expected_steps * plan.batch_size * plan.sequence_length)
    context = sizing.usual_context(config.model, plan.sequence_length)
    seconds = tokens * sizing.run_flops_per_token(plan.arch, context, config.train, extras) / flops
    at_once = min(
        execution.micro_batch_size, math.ceil(plan.batch_size / ranks.size) * extras.rows * extras.group
    )
    footprint = memory.Footprint(config, plan.arch, execution.device, ranks, extras)
    policy = policy_bytes(execution, plan.arch, bool(config.train.lora)) if extras.draws_replies else 0
    return Estimate(
        plan=describe(plan, method, ""),
        tokens=tokens,
        micro_batch_size=at_once,
        memory_per_device=footprint.peak(execution, at_once) + policy,
        seconds=min(seconds, config.train.time or math.inf) * (1 - plan.start.progress.fraction),
    )
