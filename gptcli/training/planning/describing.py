"""Describing a plan to its user: at the start of a run, or in place of one."""

import math

import torch

from gptcli import runtime
from gptcli.model.lora import lora_parameters
from gptcli.model.transformer import Transformer
from gptcli.training.logs.events import Estimate, Started
from gptcli.training.planning import memory, sizing
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.start import Start


def parameter_count(plan: Plan) -> int:
    """The model's own parameters, without any adapters or future-token heads."""
    with torch.device("meta"):
        return sum(weight.numel() for weight in Transformer(plan.arch).parameters())


def describe(plan: Plan, start: Start, run: str) -> Started:
    settings, execution, arch, parameters = plan.settings, plan.execution, plan.arch, parameter_count(plan)
    answer_end = plan.dataset.encoder.answer_end
    is_frozen = settings.lora_rank or settings.heads_only
    trained = lora_parameters(arch, settings.lora_rank, settings.lora_targets) if is_frozen else parameters
    return Started(
        run=run,
        config=plan.config,
        arch=arch,
        tokenizer=plan.tokenizer.kind,
        chat=bool(plan.chat_template),
        parameters=parameters,
        trainable_parameters=trained + settings.future_tokens * arch.future_head_parameters,
        device=f"{runtime.describe_device(execution.device, plan.threads)}, {execution.precision}"
        + (f", frozen weights in {execution.quantize}" if execution.quantize else ""),
        ranks=execution.ranks.size,
        data=plan.corpus.name,
        train_bytes=plan.corpus.train_bytes,
        val_bytes=plan.corpus.val_bytes,
        train_tokens=plan.dataset.train_tokens,
        planned_steps=plan.expected_steps,
        epochs=plan.expected_steps * settings.batch_size / plan.train.count,
        step=start.progress.step,
        fraction=start.progress.fraction,
        engine=execution.engine,
        precision=execution.precision,
        example=plan.dataset.first_example(),
        bare_prompts=plan.dataset.has_examples and not plan.dataset.chat_template,
        needs_prompt=plan.tokenizer.start_id is None,
        system=plan.corpus.system,
        dpo=bool(settings.dpo_beta),
        counts=plan.corpus.counts(plan.dataset.counts),
        answer_end=None if answer_end is None else plan.tokenizer.control_names.get(answer_end),
    )


def estimate(plan: Plan, start: Start, flops: float) -> Estimate:
    """The memory and time that a plan needs, on ranks that together do `flops` operations a second."""
    model, train, settings, execution = plan.config.model, plan.config.train, plan.settings, plan.execution
    teacher, ranks = start.teacher.arch if start.teacher else None, execution.ranks.size
    tokens = round(plan.expected_steps * settings.batch_size * plan.sequence_length)
    usual = sizing.with_usual_context(model, plan.sequence_length)
    seconds = tokens * sizing.run_flops_per_token(plan.arch, usual, train, teacher) / flops
    seconds *= sizing.DPO_COST if settings.dpo_beta else 1
    share = math.ceil(settings.batch_size / ranks) * (2 if settings.dpo_beta else 1)
    at_once = min(execution.micro_batch_size, share)
    footprint = memory.footprint_on(
        execution.device, plan.arch, model, train, ranks, teacher, execution.as_written
    )
    return Estimate(
        plan=describe(plan, start, ""),
        tokens=tokens,
        micro_batch_size=at_once,
        memory_per_device=footprint.peak(execution, at_once, pairs=bool(settings.dpo_beta)),
        seconds=min(seconds, settings.seconds) * (1 - start.progress.fraction),
    )
