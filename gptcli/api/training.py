"""Training from Python: `gptcli.train`, and the estimate that `--dry-run` prints."""

import time as clock
from collections.abc import Callable, Sequence
from pathlib import Path

from gptcli.config.loading import ConfigSource, Data, StrPath, arguments, load_config
from gptcli.config.schema import Config
from gptcli.errors import InputError
from gptcli.training import run
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.logs.events import Estimate, Interrupted, Listener, Summary
from gptcli.training.logs.tensorboard import require_tensorboard
from gptcli.training.machine import Machine
from gptcli.training.planning.request import Request, make_request

Reward = str | Callable[..., object]

_MOST_RANKS = 4096


def train(
    data: Data | None = None,
    *,
    config: ConfigSource = None,
    out: StrPath | None = None,
    val: Data | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    time: float | str | None = None,
    lr: float | None = None,
    start_from: StrPath | None = None,
    label: str | None = None,
    template: str | None = None,
    lora: int | None = None,
    quantize: str | None = None,
    teacher: StrPath | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    resume: StrPath | None = None,
    resume_if_exists: bool = False,
    seed: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    engine: str | None = None,
    nproc: int | None = None,
    on_event: Listener | None = None,
    started: float | None = None,
) -> Summary:
    """Train a model, as `gptcli train` does, and return its summary.

    `data` and `val` are paths, or lists of dicts. `reward` is a function as for TRL, or a list of them.
    `config` is a YAML file, a recipe's name, or a dict such as `{"model": {"layers": 2}}`; the other
    arguments win over it. `on_event` hears of the plan, each step, evaluation and sample. `time` counts
    from this call, or from `started` on `time.monotonic()`'s clock. Ctrl-C and SIGTERM save the run
    and raise `Interrupted`. Under torchrun every rank calls this, and rank 0's arguments count.
    """
    started = clock.monotonic() if started is None else started
    ranks = _ranks(nproc)
    if not ranks.is_main:
        return _work(ranks)
    if isinstance(data, Sequence) and not data:
        raise InputError("There is nothing to train on: `data` is empty.")
    settings: dict[str, object] = {"steps": steps, "epochs": epochs, "time": time, "lr": lr}
    settings |= {"from": start_from, "lora": lora, "teacher": teacher, "reward": reward}
    settings |= {"seed": seed, "device": device, "threads": threads, "engine": engine, "quantize": quantize}
    source = {"path": data, "val": val, "label_field": label, "template": template}
    given = load_config(config, arguments("data", source) + arguments("train", settings))
    request = _request(given, out, resume, resume_if_exists)
    return run.run(request, ranks, Machine(), started, on_event or (lambda event: None))


def estimate(
    config: Config, out: str | None, resume: str | None, resume_if_exists: bool, nproc: int | None
) -> Estimate:
    """Estimate what `train` would do. The ranks need not exist, so a laptop can plan for a cluster."""
    ranks = _ranks(nproc)
    imagined = ranks if ranks.by_torchrun else Ranks(size=ranks.size)
    return run.dry_run(_request(config, out, resume, resume_if_exists), imagined, Machine())


def _request(given: Config, out: StrPath | None, resume: StrPath | None, resume_if_exists: bool) -> Request:
    out, resume = (None if path is None else Path(path) for path in (out, resume))
    request = make_request(given, out, resume, resume_if_exists)
    if request.config.train.tensorboard:
        require_tensorboard()
    return request


def _ranks(nproc: int | None) -> Ranks:
    ranks = Ranks.from_environment()
    if nproc is None:
        return ranks
    if ranks.by_torchrun:
        raise InputError("torchrun has started the ranks already. Leave out --nproc.")
    if not isinstance(nproc, int) or not 1 <= nproc <= _MOST_RANKS:
        raise InputError(f"--nproc should be from 1 to {_MOST_RANKS:,}, not {nproc}.")
    return Ranks.on_this_machine(nproc)


def _work(ranks: Ranks) -> Summary:
    from gptcli.training.worker import work

    with ranks.joined():
        summary, signal = work(ranks)
    if signal:
        raise Interrupted(summary, signal)
    return summary
