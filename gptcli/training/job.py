"""A run from its plan to its summary."""

import dataclasses
import time
from contextlib import suppress

import torch

from gptcli import runtime
from gptcli.checkpoint.format import load_trainer_state
from gptcli.checkpoint.locating import load_model
from gptcli.checkpoint.runs import RunFolder, RunRecord
from gptcli.errors import InputError
from gptcli.model.lora import add_lora
from gptcli.model.transformer import Transformer
from gptcli.training.events import Interrupted, Listener, Started, Summary
from gptcli.training.finishing import score_and_sample
from gptcli.training.hardware import borrowed
from gptcli.training.learner import Learner
from gptcli.training.loop import Loop
from gptcli.training.origin import Origin
from gptcli.training.planning import Plan
from gptcli.training.progress import Progress
from gptcli.training.signals import caught_signals


def carry_out(
    plan: Plan,
    origin: Origin | None,
    folder: RunFolder,
    record: RunRecord,
    started: float,
    listener: Listener,
) -> Summary:
    progress = origin.progress if origin else Progress()
    started -= progress.seconds
    signal = None
    if progress.stop_reason is None:  # otherwise it was stopped while taking its final score
        with borrowed(plan.device):
            learner = _learner(plan, origin, folder)
            listener(_announcement(plan, folder, learner.module, progress))
            signal = Loop(plan, learner, progress, folder, started, listener).run()
        del learner  # its memory is needed for scoring

    score, sample = None, None
    if signal is None:
        with caught_signals(wait=False) as signals, suppress(KeyboardInterrupt):  # all is saved by now
            score, sample = score_and_sample(folder, plan)
        signal = signals[0] if signals else None
    summary = Summary(
        run=str(folder.path),
        steps=progress.step,
        best_step=progress.step if progress.best_step is None else progress.best_step,
        tokens=progress.tokens,
        parameters=_parameters(plan),
        seconds=time.monotonic() - started,
        tokens_per_second=progress.tokens_per_second,
        train_loss=progress.train_loss,
        val_loss=score.loss if score else None,
        val_bits_per_byte=score.bits_per_byte if score else None,
        stop_reason="signal" if signal else progress.stop_reason or "steps",
        sample=sample,
    )
    if signal:
        raise Interrupted(summary, signal)
    folder.write_record(
        record.model_copy(update={"summary": dataclasses.asdict(summary), "updated": time.time()})
    )
    return summary


def _learner(plan: Plan, origin: Origin | None, folder: RunFolder) -> Learner:
    train, dropout = plan.config.train, plan.config.model.dropout or 0.0
    resuming = bool(folder.saved_steps())
    if origin is None:
        module = Transformer(plan.arch, dropout)
        module.initialize(train.seed)
    elif train.lora and resuming and train.start_from:  # our checkpoints hold the adapters merged in
        module = load_model(train.start_from).build_module(dropout)
    else:
        module = origin.checkpoint.build_module(dropout)
    if train.lora:
        add_lora(module, train.lora, train.seed)
    elif origin is not None:
        for weight in module.parameters():  # they map a file that may be pruned, at any alignment
            weight.data = weight.data.clone()

    learner = Learner(module, plan)
    if origin is not None:
        if resuming:
            learner.restore(load_trainer_state(folder.checkpoint(origin.progress.step)))
        if resuming and train.lora:
            saved = origin.checkpoint.weights
            if not all(
                torch.allclose(w.cpu(), saved[name], atol=1e-4) for name, w in learner.weights().items()
            ):
                raise InputError(f"{train.start_from} has changed since {folder.path} began to adapt it.")
        origin.checkpoint.weights = {}  # the module has what it needs of them
    return learner


def _parameters(plan: Plan) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in Transformer(plan.arch).parameters())


def _announcement(plan: Plan, folder: RunFolder, module: Transformer, progress: Progress) -> Started:
    number_format = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[plan.dtype]
    return Started(
        run=str(folder.path),
        config=plan.config,
        arch=plan.arch,
        tokenizer=plan.tokenizer.kind,
        chat=plan.chat_template is not None,
        parameters=_parameters(plan),
        trainable_parameters=sum(weight.numel() for weight in module.parameters() if weight.requires_grad),
        device=f"{runtime.describe_device(plan.device, plan.threads)}, {number_format}",
        data=plan.corpus.name,
        train_bytes=plan.corpus.train_bytes,
        val_bytes=plan.corpus.val_bytes,
        train_tokens=plan.dataset.train_tokens,
        planned_steps=plan.expected_steps,
        epochs=plan.expected_steps * (plan.config.train.batch_size or 0) / plan.train.count,
        step=progress.step,
        fraction=progress.fraction,
    )
