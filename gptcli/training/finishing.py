"""The end of a run: merging its adapters, scoring and summarising it, and removing its trainer states."""

import gc
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gptcli import runtime
from gptcli.checkpoint.format import TRAINER_STATE, add_merged_weights, load_checkpoint, read_manifest
from gptcli.checkpoint.locating import load_base
from gptcli.checkpoint.runs import RunFolder
from gptcli.errors import notes
from gptcli.training.logs.events import Summary
from gptcli.training.machine import Machine
from gptcli.training.methods.next_token import Method
from gptcli.training.planning.describing import parameter_count
from gptcli.training.planning.plan import Plan
from gptcli.training.scoring import score_and_sample
from gptcli.training.signals import caught_signals

_NOTABLY_OFF_BUDGET = 0.1


def finish(
    plan: Plan, method: Method, folder: RunFolder, machine: Machine, started: float, signal: int | None
) -> tuple[Summary, int | None]:
    """Score the best checkpoint, unless a signal has come or comes meanwhile. Also returns that signal."""
    progress, deadline = plan.start.progress, started + (plan.config.train.time or math.inf)
    scores: dict[str, Any] = {
        "val_loss": None,
        "val_bits_per_byte": None,
        "val_future_losses": [],
        "sample": None,
    }
    folder.prune(keep={progress.step, progress.kept_step})  # a kill may have cut the last pruning short
    if signal is None:
        with caught_signals(wait=False) as signals, suppress(KeyboardInterrupt):  # all is saved by now
            _merge_best(folder, plan)
            scores |= score_and_sample(folder, plan, method, lambda: deadline - machine.now())
        signal = signals[0] if signals else None
    if signal is None:
        _remove_trainer_states(folder)
    return Summary(
        run=str(folder.path),
        steps=progress.step,
        best_step=progress.kept_step,
        tokens=progress.tokens,
        parameters=parameter_count(plan),
        seconds=machine.now() - started,
        tokens_per_second=progress.tokens_per_second,
        train_loss=progress.train_loss,
        stop_reason="signal" if signal else progress.stop_reason or "steps",
        engine=plan.execution.engine,
        precision=plan.execution.precision,
        **scores,
    ), signal


def _merge_best(folder: RunFolder, plan: Plan) -> None:
    """Give the best checkpoint of a LoRA run a merged copy of the model, so that it outlives its base."""
    steps, best = folder.saved_steps(), plan.start.progress.kept_step
    checkpoint = folder.checkpoint(best if best in steps else steps[-1])
    if not read_manifest(checkpoint).has_only_adapters:
        return
    gc.collect()  # the trained model goes before its base comes back
    runtime.release_freed_memory()
    adapters, name = load_checkpoint(checkpoint).adapters, plan.config.train.start_from
    assert adapters is not None and name is not None
    base = plan.start.kept_base or load_base(replace(adapters.base, name=name), str(folder.path)).weights
    add_merged_weights(checkpoint, adapters, base)
    del base
    runtime.release_freed_memory()


def _remove_trainer_states(folder: RunFolder) -> None:
    """Delete the optimizer's moments, which are up to twice the model's size. `--from` does not read them."""
    for step in folder.saved_steps():
        path = folder.checkpoint(step) / TRAINER_STATE
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            notes.warning(f"Could not remove {path}, which is no longer needed: {error.strerror}.")


def explain_time(summary: Summary, plan: Plan, *, asked_for_steps: bool) -> None:
    """Say why a run with a time budget ended well before or after it."""
    budget = plan.config.train.time
    if budget is None or abs(summary.seconds - budget) <= _NOTABLY_OFF_BUDGET * budget:
        return
    took = f"The run took {summary.seconds:,.1f} s of its {budget:,g} s"
    epochs = summary.steps * plan.batch_size / plan.train.count
    if summary.seconds > budget:
        notes.warning(f"{took}: loading, a step, saving and scoring cannot be cut short. Give more --time.")
    elif summary.stop_reason == "early_stop":
        notes.info(
            f"{took}, as the validation loss no longer fell. To go on regardless: --set train.patience=0"
        )
    elif summary.stop_reason == "time":
        notes.info(f"{took}: a further step did not seem to fit beside the final score.")
    elif asked_for_steps:
        notes.info(f"{took}, as its {summary.steps:,} steps came first.")
    else:
        notes.info(
            f"{took}: it has read the data {epochs:,.0f} times, and more would only memorise it. "
            "Add data, or ask for more with --steps."
        )
