"""A run from start to finish: request, plan, loop, summary. Rank 0 does all of this.

Config and data are checked before anything is written, and before torch is imported. That import takes
as long as learning a vocabulary does meanwhile, so the modules that need torch are imported late.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gptcli import runtime
from gptcli.checkpoint.runs import RunFolder, RunRecord, new_run_folder
from gptcli.data.corpus import read_corpus
from gptcli.errors import InputError, notes
from gptcli.training.distributed.launching import launched
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.logs.events import Estimate, Interrupted, Listener, Summary
from gptcli.training.machine import Machine, current_device
from gptcli.training.planning.request import Request, default_name, finished_summary
from gptcli.training.planning.vocabulary import Vocabulary
from gptcli.training.signals import caught_signals

if TYPE_CHECKING:
    from gptcli.training.methods.base import Method
    from gptcli.training.planning.plan import Plan

_NOTABLY_OFF_BUDGET = 0.1


def run(request: Request, ranks: Ranks, machine: Machine, started: float, listener: Listener) -> Summary:
    """Carry out a request. `started` is when its time budget began, on the machine's clock."""
    if (summary := finished_summary(request)) is not None:
        if ranks.by_torchrun:  # the other ranks are waiting to hear
            with ranks.joined():
                ranks.broadcast((summary, None))
        return summary

    with ExitStack() as stack:
        folder, record = request.folder, request.resumes
        if folder is not None and record is not None:
            stack.enter_context(folder.locked())
        plan, method = stack.enter_context(_planned(request, ranks, machine, started))
        if folder is None or record is None:
            folder, record = stack.enter_context(_new_run(request, plan))
        if ranks.size > 1:
            from gptcli.training.worker import Assignment

            stack.enter_context(launched(ranks))
            ranks.broadcast(Assignment.of(plan, folder))

        started -= plan.start.progress.seconds  # what the run took before it resumed counts too
        signal = None
        if plan.start.progress.stop_reason is None:  # otherwise it stopped while taking its final score
            signal = _train(plan, method, folder, machine, started, listener)
        summary, signal = _summarise(plan, method, folder, machine, started, signal)
        if signal is None:
            _explain_time(
                summary, plan, asked_for_steps=bool({"train.steps", "train.epochs"} & record.requested.keys())
            )
            finished = {"summary": summary.to_json(), "updated": time.time()}
            folder.write_record(record.model_copy(update=finished))
        with suppress(RuntimeError):  # all is saved, so a worker that has gone is no failure
            ranks.broadcast((summary, signal))
    if signal:
        raise Interrupted(summary, signal)
    return summary


def dry_run(request: Request, ranks: Ranks, machine: Machine) -> Estimate:
    """What `run` would do. Only the cache is written, which the real run then finds filled."""
    if request.folder is not None and request.resumes is not None and request.resumes.summary is not None:
        raise InputError(f"{request.folder.path} has finished already, so there is nothing to plan.")
    with _planned(request, ranks, machine, machine.now()) as (plan, method):
        from gptcli.training.planning.describing import estimate

        return estimate(plan, method, machine.flops(plan.execution.device, plan.config.train, ranks.size))


@contextmanager
def _planned(
    request: Request, ranks: Ranks, machine: Machine, started: float
) -> Iterator[tuple["Plan", "Method"]]:
    """Read the data and any starting model, and resolve every setting. Inside, torch is set up to suit."""
    config, vocabulary = request.config, None
    threads, reading_threads = ranks.threads(config.train.threads)
    if request.is_from_scratch:
        corpus = read_corpus(config.data)
        vocabulary = Vocabulary(corpus, config, reading_threads)

    import torch

    from gptcli.training.methods import choose_method
    from gptcli.training.planning import memory
    from gptcli.training.planning.planner import Planner
    from gptcli.training.planning.start import Start, load_start_and_corpus

    with (
        runtime.torch_threads(threads),
        torch.inference_mode(False),  # the caller may have switched gradients off
        runtime.out_of_memory_advice(memory.ADVICE),
    ):
        if vocabulary is not None:
            start = Start()
            vocabulary.wait()  # timing the machine needs its cores free
        else:
            config, start, corpus = load_start_and_corpus(request)
        method, train, affordable = choose_method(config, corpus, start), config.train, math.inf
        if train.time is not None:
            seconds = max(train.time - (machine.now() - started), 0.05 * train.time)
            affordable = seconds * machine.flops(ranks.device(train.device), train, ranks.size)
        yield Planner(method, ranks, affordable).plan(vocabulary), method


@contextmanager
def _new_run(request: Request, plan: "Plan") -> Iterator[tuple[RunFolder, RunRecord]]:
    """Claim a folder, lock it, and write the run's record and config."""
    from gptcli.training.logs.record import record_new_run

    folder = request.folder or new_run_folder(default_name(request.config))
    with folder.locked():
        if not request.may_restart:
            folder.check_unused()  # another command may have taken it since we looked
        elif folder.saved_steps():
            raise InputError(
                f"Another gptcli has trained in {folder.path} just now. Run this again to resume."
            )
        yield folder, record_new_run(folder, request.config, plan)


def _train(
    plan: "Plan", method: "Method", folder: RunFolder, machine: Machine, started: float, listener: Listener
) -> int | None:
    """Build the model and run the loop. Returns the signal that stopped it, if one did."""
    from gptcli.training import loop
    from gptcli.training.building import build_objective
    from gptcli.training.logs.run_log import RunLog
    from gptcli.training.planning.describing import describe
    from gptcli.training.schedule import Budget
    from gptcli.training.state import TrainState

    with current_device(plan.execution.device):
        state = TrainState(plan, machine.backend(build_objective(plan, method), plan.execution))
        budget = Budget(plan, machine.now, started)
        listener(describe(plan, method, str(folder.path)))
        with closing(RunLog(plan, folder, listener)) as log:
            return loop.train(method, state, budget, log)


def _summarise(
    plan: "Plan", method: "Method", folder: RunFolder, machine: Machine, started: float, signal: int | None
) -> tuple[Summary, int | None]:
    """Score the best checkpoint, unless a signal has come or comes meanwhile. Also returns that signal."""
    from gptcli.training.finishing import merge_best, remove_trainer_states
    from gptcli.training.planning.describing import parameter_count
    from gptcli.training.scoring import score_and_sample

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
            merge_best(folder, plan)
            scores |= score_and_sample(folder, plan, method, lambda: deadline - machine.now())
        signal = signals[0] if signals else None
    if signal is None:
        remove_trainer_states(folder)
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


def _explain_time(summary: Summary, plan: "Plan", *, asked_for_steps: bool) -> None:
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
