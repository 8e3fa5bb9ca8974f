"""A run from start to finish: request, plan, loop, summary. Rank 0 does all of this.

Config and data are checked before anything is written, and before torch is imported. That import takes
as long as learning a vocabulary does meanwhile, so the modules that need torch are imported late.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from gptcli import runtime
from gptcli.checkpoint.runs import RunFolder, RunRecord, new_run_folder
from gptcli.data.corpus import read_corpus
from gptcli.errors import InputError, RewardError
from gptcli.training.distributed.launching import launched
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.logs.events import Estimate, Interrupted, Listener, Summary
from gptcli.training.machine import Machine
from gptcli.training.planning.request import Request, default_name, finished_summary, resume_command
from gptcli.training.planning.vocabulary import Vocabulary

if TYPE_CHECKING:
    from gptcli.training.methods.next_token import Method
    from gptcli.training.planning.plan import Plan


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
        from gptcli.training.finishing import explain_time, finish

        method.check_before_starting()
        if folder is None or record is None:
            folder, record = stack.enter_context(_new_run(request, plan))
        if ranks.size > 1:
            from gptcli.training.worker import Assignment

            stack.enter_context(launched(ranks))
            ranks.broadcast(Assignment.of(plan, folder))

        started -= plan.start.progress.seconds  # what the run took before it resumed counts too
        signal = None
        if plan.start.progress.stop_reason is None:  # otherwise it stopped while taking its final score
            with _advice_on_rewards(folder, plan):
                signal = _train(plan, method, folder, machine, started, listener)
        with _advice_on_rewards(folder, plan):
            summary, signal = finish(plan, method, folder, machine, started, signal)
        if signal is None:
            asked_for_steps = "train.steps" in record.requested or "train.epochs" in record.requested
            explain_time(summary, plan, asked_for_steps=asked_for_steps)
            finished = {"summary": summary.to_json(), "updated": time.time()}
            folder.write_record(record.model_copy(update=finished))
        with suppress(RuntimeError):  # all is saved, so a worker that has gone is no failure
            ranks.broadcast((summary, signal))
    if signal:
        raise Interrupted(summary, signal)
    return summary


def dry_run(request: Request, ranks: Ranks, machine: Machine) -> Estimate:
    """Estimate what `run` would do. Only the cache is written, which the real run then finds filled."""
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
        device = ranks.device(train.device)
        if train.time is not None:
            seconds = max(train.time - (machine.now() - started), 0.05 * train.time)
            affordable = seconds * machine.flops(device, train, ranks.size)
        yield Planner(method, ranks, device, affordable).plan(vocabulary), method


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


@contextmanager
def _advice_on_rewards(folder: RunFolder, plan: "Plan") -> Iterator[None]:
    """Add to a reward's error how to go on."""
    try:
        yield
    except RewardError as error:
        command = resume_command(folder.path, plan.config.train.reward)
        advice = f"The run is saved at step {folder.saved_steps()[-1]:,}. Mend the reward, then: {command}"
        raise RewardError(f"{error}\n{advice}") from error.__cause__


def _train(
    plan: "Plan", method: "Method", folder: RunFolder, machine: Machine, started: float, listener: Listener
) -> int | None:
    """Build the model and run the loop. Returns the signal that stopped it, if one did."""
    from gptcli.training import loop
    from gptcli.training.building import train_state
    from gptcli.training.logs.run_log import RunLog
    from gptcli.training.planning.describing import describe
    from gptcli.training.schedule import Budget

    with train_state(plan, method, machine) as state:
        budget = Budget(plan, machine.now, started)
        listener(describe(plan, method, str(folder.path)))
        with closing(RunLog(plan, folder, listener)) as log:
            return loop.train(method, state, budget, log)
