"""A rank other than 0: it is sent the plan, reads the same data, and takes the same steps."""

import os
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gptcli import runtime
from gptcli.checkpoint.runs import RunFolder
from gptcli.config.schema import Config
from gptcli.data.corpus import find_corpus
from gptcli.errors import GptcliError, InputError, notes
from gptcli.tokenizer.storage import tokenizer_from_json
from gptcli.training import loop
from gptcli.training.backends.base import Execution
from gptcli.training.distributed.ranks import RankLost, Ranks
from gptcli.training.logs.events import Summary
from gptcli.training.logs.run_log import Log
from gptcli.training.machine import Machine, borrowed
from gptcli.training.planning.memory import ADVICE
from gptcli.training.planning.plan import Plan, dataset_of
from gptcli.training.planning.start import Start, load_start
from gptcli.training.progress import Progress
from gptcli.training.schedule import Budget
from gptcli.training.state import TrainState, build_objective

# The fields of a plan that a worker takes as they are. It makes the others for itself.
_DECIDED = (
    "settings",
    "arch",
    "chat_template",
    "imported",
    "generate",
    "is_legacy",
    "expected_steps",
    "evaluation_sequences",
)


@dataclass(frozen=True)
class Assignment:
    """All that rank 0 has decided, in a form that can be sent."""

    config: Config
    decided: dict[str, Any]
    execution: Execution
    tokenizer: dict[str, Any]
    answer_end: int | None
    fingerprint: str  # of the data
    progress: Progress
    resumes: Path | None

    @classmethod
    def of(cls, plan: Plan, start: Start, folder: RunFolder) -> "Assignment":
        config = plan.config
        if plan.corpus.piped:  # a pipe is read only once, and the run has a copy
            config = config.model_copy(update={"data": folder.read_config().data})
        return cls(
            config,
            {name: getattr(plan, name) for name in _DECIDED},
            replace(plan.execution, ranks=Ranks()),
            plan.tokenizer.to_json(),
            plan.dataset.encoder.answer_end,
            plan.corpus.fingerprint,
            start.progress,
            start.resumes,
        )

    def plan_for(self, ranks: Ranks) -> Plan:
        corpus = find_corpus(self.config.data, self.fingerprint)
        if corpus.fingerprint != self.fingerprint:
            raise InputError(
                f"{corpus.name} is not the text that rank 0 read. Every node needs the same files."
            )
        settings, tokenizer = self.decided["settings"], tokenizer_from_json(self.tokenizer)
        threads, reading_threads = ranks.threads(self.config.train.threads)
        dataset = dataset_of(
            corpus,
            tokenizer,
            self.decided["chat_template"] or None,
            reading_threads,
            answer_end=self.answer_end,
            fine_tunes=bool(self.config.train.start_from),
            is_legacy=self.decided["is_legacy"],
        )
        dataset.fit_context(settings.context, may_shrink=False)
        train, val = dataset.sequences(settings.context, settings.seed, pairs=bool(settings.dpo_beta))
        return Plan(
            config=self.config,
            execution=replace(self.execution, ranks=ranks, device=ranks.device(self.execution.device.type)),
            threads=threads,
            tokenizer=tokenizer,
            corpus=corpus,
            dataset=dataset,
            train=train,
            val=val,
            **self.decided,
        )


def work(ranks: Ranks) -> tuple[Summary, int | None]:
    """Do as rank 0 says, once the ranks have joined. Returns its summary, and the signal that stopped it."""
    was_quiet, notes.disabled = notes.disabled, True  # rank 0 has said it all
    try:
        while isinstance(message := ranks.broadcast(), Assignment):
            if message.progress.stop_reason is None:
                _train(message, ranks)
    except GptcliError as error:
        raise type(error)(f"Rank {ranks.rank}: {error}") from error
    finally:
        notes.disabled = was_quiet
    return message


def _train(assignment: Assignment, ranks: Ranks) -> None:
    plan, resumes, machine = assignment.plan_for(ranks), assignment.resumes, Machine()
    if resumes is not None and not resumes.is_dir():
        raise InputError(f"There is no {resumes} here. To resume, every node has to see the run's folder.")
    start = replace(load_start(plan.config, resumes), progress=assignment.progress)
    with (
        runtime.torch_threads(plan.threads),
        runtime.out_of_memory_advice(ADVICE),
        borrowed(plan.execution.device),
    ):
        backend = machine.backend(build_objective(plan, start), plan.execution)
        state = TrainState(plan, start, backend)
        loop.train(plan, state, backend, Budget(plan, start.progress, machine.now, machine.now()), Log())


def main(rank: str, size: str, address: str) -> int:
    """The whole of a process that `--nproc` started."""

    def exit_with_rank_0() -> None:
        os.read(sys.stdin.fileno(), 1)  # the pipe closes however rank 0 ends
        os._exit(0)

    threading.Thread(target=exit_with_rank_0, daemon=True).start()
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads that pipe any further
    ranks = Ranks.on_this_machine(int(size), int(rank))
    try:
        with ranks.joined(address):
            work(ranks)
    except GptcliError as error:
        if not isinstance(error, RankLost):
            print(f"error: {error}", file=sys.stderr, flush=True)
        return error.exit_status
    return 0
