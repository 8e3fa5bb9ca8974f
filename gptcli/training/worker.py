"""A worker, which is any rank but 0: it is sent the plan, reads the same data, and takes the same steps."""

import os
import sys
import threading
from dataclasses import dataclass, replace
from typing import Any

from gptcli import runtime
from gptcli.checkpoint.runs import RunFolder
from gptcli.data.corpus import find_corpus
from gptcli.errors import GptcliError, InputError, notes
from gptcli.tokenizer.storage import tokenizer_from_json
from gptcli.training import loop
from gptcli.training.building import train_state
from gptcli.training.distributed.ranks import RankLost, Ranks
from gptcli.training.logs.events import Summary
from gptcli.training.logs.run_log import Log
from gptcli.training.machine import Machine
from gptcli.training.methods import choose_method
from gptcli.training.methods.next_token import Method
from gptcli.training.planning.memory import ADVICE
from gptcli.training.planning.plan import Plan, dataset_of
from gptcli.training.planning.start import Start, load_start
from gptcli.training.schedule import Budget

_BUILT_BY_EACH_RANK = ("start", "threads", "tokenizer", "corpus", "dataset", "train", "val")


@dataclass(frozen=True)
class Assignment:
    """Rank 0's plan, in a form that can be sent."""

    decided: dict[str, Any]  # the fields of the plan that hold for every rank
    tokenizer: dict[str, Any]
    answer_end: int | None
    fingerprint: str  # of the data
    start: Start  # without its models

    @classmethod
    def of(cls, plan: Plan, folder: RunFolder) -> "Assignment":
        decided = {name: value for name, value in vars(plan).items() if name not in _BUILT_BY_EACH_RANK}
        decided["execution"] = replace(plan.execution, ranks=Ranks())
        if plan.corpus.piped:  # a pipe is read only once, and the run has a copy
            decided["config"] = plan.config.updated(data=folder.read_config().data)
        start = Start(
            progress=plan.start.progress, resumes=plan.start.resumes, is_legacy=plan.start.is_legacy
        )
        answer_end = plan.dataset.encoder.answer_end
        return cls(decided, plan.tokenizer.to_json(), answer_end, plan.corpus.fingerprint, start)

    def plan_for(self, ranks: Ranks) -> tuple[Plan, Method]:
        config, execution, template = (self.decided[key] for key in ("config", "execution", "chat_template"))
        corpus = find_corpus(config.data, self.fingerprint)
        if corpus.fingerprint != self.fingerprint:
            raise InputError(
                f"{corpus.name} is not the text that rank 0 read. Every node needs the same files."
            )
        if (last := self.start.resumes) is not None and not last.is_dir():
            raise InputError(f"There is no {last} here. To resume, every node has to see the run's folder.")
        start = load_start(config, last)
        start.progress, start.is_legacy = self.start.progress, self.start.is_legacy
        method, tokenizer = choose_method(config, corpus, start), tokenizer_from_json(self.tokenizer)
        threads, reading_threads = ranks.threads(config.train.threads)
        device = ranks.device(execution.device.type)
        method.adapt_start(device)
        dataset = dataset_of(corpus, config, start, tokenizer, template, self.answer_end, reading_threads)
        train, val = method.sequences(dataset, dataset.fit_context(config.model.context, may_shrink=False))
        built = (start, threads, tokenizer, corpus, dataset, train, val)
        own = dict[str, Any](zip(_BUILT_BY_EACH_RANK, built, strict=True))
        own["execution"] = replace(execution, ranks=ranks, device=device)
        return Plan(**self.decided | own), method


def work(ranks: Ranks) -> tuple[Summary, int | None]:
    """Train on rank 0's assignments. Returns its summary, and the signal that stopped it."""
    was_quiet, notes.disabled = notes.disabled, True  # rank 0 has said it all
    try:
        while isinstance(message := ranks.broadcast(), Assignment):
            if message.start.progress.stop_reason is None:
                _train(message, ranks)
    except GptcliError as error:
        raise type(error)(f"Rank {ranks.rank}: {error}") from error
    finally:
        notes.disabled = was_quiet
    return message


def _train(assignment: Assignment, ranks: Ranks) -> None:
    (plan, method), machine = assignment.plan_for(ranks), Machine()
    with (
        runtime.torch_threads(plan.threads),
        runtime.out_of_memory_advice(ADVICE),
        train_state(plan, method, machine) as state,
    ):
        loop.train(method, state, Budget(plan, machine.now, machine.now()), Log())


def main(rank: str, size: str, address: str) -> int:
    """The entry point of a process that `--nproc` started."""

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
