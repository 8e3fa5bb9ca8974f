"""`gptcli.train`."""

import os
import time as clock
from collections.abc import Sequence
from pathlib import Path

from gptcli.config.loading import ConfigSource, arguments, load_config
from gptcli.training.events import Listener, Summary
from gptcli.training.request import make_request
from gptcli.training.starting import start

StrPath = str | os.PathLike[str]


def train(
    data: StrPath | Sequence[StrPath] | None = None,
    *,
    config: ConfigSource = None,
    out: StrPath | None = None,
    val: StrPath | Sequence[StrPath] | None = None,
    steps: int | None = None,
    time: float | str | None = None,
    start_from: StrPath | None = None,
    lora: int | None = None,
    resume: StrPath | None = None,
    resume_if_exists: bool = False,
    seed: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    on_event: Listener | None = None,
    started: float | None = None,
) -> Summary:
    """Train a model, as `gptcli train` does, and return its summary.

    `config` is a YAML file, a recipe's name, or a dict such as `{"model": {"layers": 2}}`; the other
    arguments win over it. `on_event` hears of the plan, each step and each evaluation. `time` counts
    from this call, or from `started` on `time.monotonic()`'s clock. Ctrl-C and SIGTERM save the run
    and raise `Interrupted`.
    """
    started = clock.monotonic() if started is None else started
    settings = {"steps": steps, "time": time, "from": start_from, "lora": lora}
    settings |= {"seed": seed, "device": device, "threads": threads}
    given = load_config(config, arguments("data", {"path": data, "val": val}) + arguments("train", settings))
    out, resume = (None if path is None else Path(path) for path in (out, resume))
    return start(
        make_request(given, out, resume, resume_if_exists), started, on_event or (lambda event: None)
    )
