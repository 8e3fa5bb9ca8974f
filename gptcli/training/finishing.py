"""The end of a run: merging its adapters, scoring and summarising it, and removing its trainer states."""

import gc
import math
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint, weights_for
from gptcli.checkpoint.format import (
    TRAINER_STATE,
    WEIGHTS,
    add_merged_weights,
    load_checkpoint,
    read_manifest,
)
from gptcli.checkpoint.locating import load_base, load_model
from gptcli.checkpoint.runs import RunFolder
from gptcli.checkpoint.weights import Deferred, Weights, entries, load_tensors, type_name
from gptcli.engines.cuda_graph_engine import fits, may_use_bfloat16
from gptcli.errors import notes
from gptcli.training.backends.base import Execution
from gptcli.training.logs.events import Summary, why_stopped_early
from gptcli.training.machine import Machine
from gptcli.training.methods.next_token import Method
from gptcli.training.planning.describing import parameter_count
from gptcli.training.planning.plan import Plan
from gptcli.training.policy import engine_for
from gptcli.training.samples import SAMPLE_TOKENS, draw_sample
from gptcli.training.signals import caught_signals

_NOTABLY_OFF_BUDGET = 0.1
_SHORTEST_SAMPLE = 16
_MOST_SECONDS_TO_SAMPLE = 2.0  # as estimated from the size of the model, not by a clock
_SECONDS_A_WEIGHT_AND_TOKEN = 4e-10  # on a CPU that reads 10 GB/s


def finish(
    plan: Plan, method: Method, folder: RunFolder, machine: Machine, started: float, signal: int | None
) -> tuple[Summary, int | None]:
    """Score the best checkpoint, unless a signal has come or comes meanwhile. Also returns that signal."""
    progress, deadline = plan.start.progress, started + (plan.config.train.time or math.inf)
    scores: dict[str, Any] = {"val_future_losses": []}
    scores |= dict.fromkeys(("val_loss", "val_bits_per_byte", "sample"))
    folder.prune(keep={progress.step, progress.kept_step})  # a kill may have cut the last pruning short
    if signal is None:
        with caught_signals(wait=False) as signals, suppress(KeyboardInterrupt):  # all is saved by now
            steps = folder.saved_steps()
            best = folder.checkpoint(progress.kept_step if progress.kept_step in steps else steps[-1])
            checkpoint = _merge_adapters(best, plan) or _load_for_scoring(best, plan)
            scores |= _score_and_sample(checkpoint, plan, method, lambda: deadline - machine.now())
        signal = signals[0] if signals else None
    if signal is None:
        for step in folder.saved_steps():  # the moments are up to twice the model, and `--from` needs none
            with suppress(OSError):
                (folder.checkpoint(step) / TRAINER_STATE).unlink()
    if plan.corpus.prompts and progress.step:
        scores["seconds_per_step"] = progress.step_seconds / progress.step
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


def _merge_adapters(folder: Path, plan: Plan) -> Checkpoint | None:
    """Give the best checkpoint of a LoRA run a merged copy of the model, so that it outlives its base.

    Returns that model as its base and adapters, if the kernels can run those where they lie.
    """
    if not read_manifest(folder).has_only_adapters:
        return None
    gc.collect()  # the trained model goes before its base comes back
    runtime.release_freed_memory()
    checkpoint, name = load_checkpoint(folder), plan.config.train.start_from
    adapters, run = checkpoint.adapters, str(folder.parent.parent)
    assert adapters is not None and name is not None
    base = plan.start.kept_base or load_base(replace(adapters.base, name=name), run).weights
    base = weights_for(plan.arch, base)
    add_merged_weights(folder, adapters, base)
    if plan.execution.engine != "native" or type_name(entries(base)["embedding.weight"]) == "float32":
        return None
    return replace(checkpoint, weights=adapters.merged_later(base))


def _load_for_scoring(best: Path, plan: Plan) -> Checkpoint:
    checkpoint = load_model(str(best.parent.parent))
    if checkpoint.adapters is not None and plan.execution.device.type == "cpu":
        checkpoint.weights = _mapped_one_at_a_time(best / WEIGHTS, checkpoint.weights)
    return checkpoint


def _score_and_sample(
    checkpoint: Checkpoint, plan: Plan, method: Method, seconds_left: Callable[[], float]
) -> dict[str, Any]:
    """Score a stored checkpoint, and sample from it for as long as the time allows."""
    checkpoint.tokenizer = plan.tokenizer  # a large one takes tens of megabytes once it is used
    runtime.release_freed_memory()
    device = scoring_device(checkpoint, plan.execution)
    with engine_for(checkpoint, plan, str(device)) as engine:
        results = method.score(engine, checkpoint, plan)
        seconds = min(seconds_left(), _MOST_SECONDS_TO_SAMPLE)
        affordable = seconds / (plan.arch.matrix_parameters * _SECONDS_A_WEIGHT_AND_TOKEN)
        tokens = int(min(max(affordable, _SHORTEST_SAMPLE), 2 * SAMPLE_TOKENS))
        try:
            results |= {"sample": draw_sample(engine, checkpoint, plan, tokens)} if method.writes_text else {}
        except Exception as error:  # whatever it was, the run is saved and scored
            notes.warning(f"Could not draw a sample: {str(error).rstrip('.')}. The run itself is whole.")
    return results


def scoring_device(checkpoint: Checkpoint, execution: Execution) -> torch.device:
    """The device for the final score. A card that held the model in 16 bits or in part may be too small."""
    if (device := execution.device).type != "cuda":
        return device
    is_narrow = not execution.as_written and may_use_bfloat16(checkpoint, device)
    if fits(checkpoint.arch, device, bytes_a_weight=2 if is_narrow else 4):
        return device
    notes.info("The final score is computed on the CPU, as the model does not fit the GPU.")
    return torch.device("cpu")


def _mapped_one_at_a_time(path: Path, loaded: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    """Weights that map one matrix at a time. The whole file beside the engine's copy would be LoRA's peak."""

    def later(name: str, array: np.ndarray) -> Deferred:
        return Deferred(array.shape, array.dtype, lambda: entries(load_tensors(path))[name])

    largest_first = sorted(entries(loaded).items(), key=lambda item: -item[1].nbytes)
    return Weights({name: later(name, array) if array.ndim == 2 else array for name, array in largest_first})


def explain_time(summary: Summary, plan: Plan, *, asked_for_steps: bool) -> None:
    """Say why a run with a time budget ended well before or after it."""
    budget = plan.config.train.time
    if budget is None or abs(summary.seconds - budget) <= _NOTABLY_OFF_BUDGET * budget:
        return
    took = f"The run took {summary.seconds:,.1f} s of its {budget:,g} s"
    epochs = summary.steps * plan.batch_size / plan.train.count
    if summary.seconds > budget:
        notes.warning(f"{took}: loading, a step, saving and scoring cannot be cut short. Give more --time.")
    elif summary.stop_reason == "early_stop" and plan.start.progress.figures.get("useful_groups") == 0:
        return  # the method has said why
    elif summary.stop_reason == "early_stop":
        notes.info(f"{took}, as {why_stopped_early(summary)}. To go on regardless: --set train.patience=0")
    elif summary.stop_reason == "time":
        notes.info(f"{took}: a further step did not seem to fit beside the final score.")
    elif asked_for_steps:
        notes.info(f"{took}, as its {summary.steps:,} steps came first.")
    else:
        notes.info(
            f"{took}: it has read the data {epochs:,.0f} times, and more would only memorise it. "
            "Add data, or ask for more with --steps."
        )
