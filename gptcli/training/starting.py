"""The way into a run. Config and data are checked before anything is written, or torch is imported."""

import time
from contextlib import ExitStack
from dataclasses import replace

from gptcli import runtime
from gptcli.checkpoint.runs import new_run_folder
from gptcli.data.corpus import read_corpus
from gptcli.errors import InputError, notes
from gptcli.training.events import Listener, Summary
from gptcli.training.recording import record_new_run
from gptcli.training.request import Request, default_name, read_resumed_corpus
from gptcli.training.vocabulary import Vocabulary

_MEMORY_ADVICE = (
    "Lower train.micro_batch_size, or set train.activation_checkpointing=true. "
    "Failing that, lower model.context or the size of the model."
)


def start(request: Request, started: float, listener: Listener) -> Summary:
    """`started` is when the time budget began, on the monotonic clock."""
    config, folder, record = request.config, request.folder, request.resumes
    if folder is not None and record is not None and record.summary is not None:
        if request.names_data:
            read_resumed_corpus(request)  # the summary of a run on other text is no answer
        notes.info(
            f"{folder.path} has finished already. To train it further: gptcli train --from {folder.path}"
        )
        return replace(Summary(**record.summary), run=str(folder.path))

    threads = config.train.threads or runtime.default_threads()
    vocabulary = None
    if record is None and config.train.start_from is None:
        corpus = read_corpus(config.data)
        vocabulary = Vocabulary(corpus, config, threads)

    # These import torch, which takes about as long as learning the vocabulary does meanwhile.
    import torch

    from gptcli.training.job import carry_out
    from gptcli.training.origin import continued, resumed
    from gptcli.training.planning import Planner

    with ExitStack() as stack:
        stack.enter_context(runtime.torch_threads(threads))
        stack.enter_context(torch.inference_mode(False))  # the caller may have switched gradients off
        stack.enter_context(runtime.out_of_memory_advice(_MEMORY_ADVICE))
        if vocabulary is not None:
            origin = None
            vocabulary.wait()  # timing the machine needs its cores free
            plan = Planner(config, corpus, threads, time.monotonic() - started).from_scratch(vocabulary)
        else:
            if folder is not None and record is not None:
                stack.enter_context(folder.locked())
                origin = resumed(request)
            else:
                assert config.train.start_from is not None
                origin = continued(config, config.train.start_from)
            spent = time.monotonic() - started
            plan = Planner(origin.config, origin.corpus, threads, spent).from_model(origin)
            if record is not None:  # a second timing of the machine must not add a limit that was not there
                train = plan.config.train.model_copy(update={"steps": config.train.steps})
                plan.config = plan.config.model_copy(update={"train": train})

        if folder is None or record is None:
            folder = folder or new_run_folder(default_name(config))
            stack.enter_context(folder.locked())
            if not request.may_restart:
                folder.check_unused()  # another command may have taken it since we looked
            elif folder.saved_steps():
                raise InputError(
                    f"Another gptcli has trained in {folder.path} just now. Run this again to resume."
                )
            record = record_new_run(folder, config, plan.config, plan.corpus)
        return carry_out(plan, origin, folder, record, started, listener)
