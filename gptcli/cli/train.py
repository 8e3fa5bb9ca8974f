"""`gptcli train`: turn the flags into a config, and train on it or print its plan."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from gptcli.cli import STARTED, options, terminal
from gptcli.cli.options import argument, option, switch, valued


@options.config_flags(
    time=valued("DURATION", "Budget for the whole command: 90s, 5m, 2h."),
    steps=valued("N", "Budget in optimizer steps."),
    epochs=valued("N", "Budget in passes over the training data."),
    start_from=Annotated[str | None, option("MODEL", "Train a run or a pretrained model further.", "--from")],
    label=valued("COLUMN", "With --from: train a classifier of this column of a table."),
    template=valued("TEXT", "With --label: a row's text, from several columns: '{subject} {body}'."),
    lora=valued("RANK", "With --from: train only adapters of this rank."),
    quantize=valued("TYPE", "With --lora: int8 holds the frozen weights in 8 bits."),
    teacher=valued("MODEL", "Distil this model into a smaller one, on text or on prompts."),
    teacher_layers=valued("N,N", "Start the student from these layers of it: 0,3,5."),
    reward=Annotated[
        list[str] | None, option("FILE.py:NAME", "Learn from this checker, or from `answer`. Repeatable.")
    ],
    family=valued("NAME", "modern, lfm2, llama, gpt2 or classic. Default: derived."),
    context=valued("N", "Tokens seen at once. Default: derived, and enough for every example."),
    batch_size=valued("N", "Sequences for each step."),
    lr=valued("X", "AdamW's peak learning rate. Default: derived."),
    lr_scale=valued("X", "Multiply every learning rate by X."),
    engine=valued("NAME", "auto (the default), native, or torch: the module as written."),
    tensorboard=switch("Also log for TensorBoard.", "--tensorboard"),
    seed=valued("N", "Default: 0."),
)
def train(
    flags: options.Flags,
    data: Annotated[list[str] | None, argument("DATA", "Files, folders, URLs, or - for stdin.")] = None,
    val: Annotated[
        list[str] | None, option("PATH", "Validation text. Default: a tenth of DATA.", "--val")
    ] = None,
    out: Annotated[
        str | None, option("DIR", "The run's folder. Default: a new one in ./runs.", "--out")
    ] = None,
    resume: Annotated[str | None, option("RUN", "Finish an interrupted run.", "--resume")] = None,
    resume_if_exists: Annotated[
        bool, option(None, "With --out: resume it, or else start it.", "--resume-if-exists")
    ] = False,
    nproc: Annotated[int | None, option("N", "Ranks on this machine: one for each GPU.", "--nproc")] = None,
    dry_run: Annotated[bool, option(None, "Print the plan, and start no run.", "--dry-run")] = False,
) -> None:
    """Train a model on text.

    The tokenizer and the model are sized to the text and the budget. With no text, it trains on the
    Python language reference.

    \b
    Examples:
      gptcli train
      gptcli train notes.txt book/ --time 5m
      gptcli train -c shakespeare --out runs/bard
      gptcli train --resume runs/bard
      gptcli train --from runs/bard --time 20m
      gptcli train chats.jsonl --from HuggingFaceTB/SmolLM2-135M --lora 8
      gptcli train tickets.csv --from HuggingFaceTB/SmolLM2-135M --label category
      gptcli train prompts.jsonl --from MODEL --lora 8 --reward checks.py:brief
      gptcli train --teacher runs/bard --out runs/small-bard
      gptcli train prompts.jsonl --from SMALL --lora 8 --teacher BIG
      gptcli train corpus/ -c gpt2 --nproc 8 --dry-run
    """
    from gptcli.training.distributed.ranks import Ranks

    if not Ranks.from_environment().is_main:
        raise typer.Exit(0 if dry_run else _run_other_rank())
    keys = {"from" if name == "start_from" else name: value for name, value in flags.keys.items()}
    model = {name: keys.pop(name) for name in ("family", "context")}
    source = {"path": data, "val": val, "label_field": keys.pop("label"), "template": keys.pop("template")}
    config = options.gather_config(flags.config_file, flags.assignments, data=source, model=model, train=keys)

    from gptcli.api import training
    from gptcli.cli.train_display import TrainDisplay, print_estimate
    from gptcli.training.logs.events import Interrupted

    if dry_run:
        print_estimate(training.estimate(config, out, resume, resume_if_exists, nproc), flags.as_json)
        return

    status = 0
    with TrainDisplay() as display:
        try:
            summary = training.train(
                config=config,
                out=out,
                resume=resume,
                resume_if_exists=resume_if_exists,
                nproc=nproc,
                on_event=display.on_event,
                started=STARTED,
            )
        except Interrupted as interruption:
            summary, status = interruption.summary, 128 + interruption.signal
    with suppress(SystemExit):  # Ctrl-C also ends `| tee`, and the status must still say what happened
        if flags.as_json:
            terminal.result_json(summary.to_json())
        else:
            display.print_summary(summary)
    display.print_next_command(summary)
    raise typer.Exit(status)


def _run_other_rank() -> int:
    """Under torchrun, a rank other than the first prints nothing but an error of its own."""
    from gptcli.api import training
    from gptcli.training.distributed.ranks import RankLost
    from gptcli.training.logs.events import Interrupted

    for number in (signal.SIGINT, signal.SIGTERM):  # Python's handlers cannot run while it waits for rank 0
        signal.signal(number, signal.SIG_DFL)
    try:
        training.train()
    except Interrupted as interruption:
        return 128 + interruption.signal
    except RankLost as error:
        return error.exit_status
    return 0
