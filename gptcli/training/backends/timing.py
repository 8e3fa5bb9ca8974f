"""Timing a CPU's engines and precisions against each other, once for each machine.

The kernels are usually the fastest, but PyTorch may have matrix hardware that they lack, such as Intel's AMX.
"""

import functools
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gptcli import runtime
from gptcli.data.batches import Batch
from gptcli.kernels import training as kernels
from gptcli.model.architecture import FAMILIES, Architecture
from gptcli.model.transformer import Transformer
from gptcli.storage.cache import remembered
from gptcli.training.backends.base import EngineName, Execution
from gptcli.training.backends.native import NativeBackend
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.objective import Objective
from gptcli.training.precision import Precision

# The choice changes a run's rounding, so noise must not decide it. A later candidate has to be `MARGIN` times
# as fast as an earlier one, and the timing is short only if none looks even `_CLOSE` times as fast.
MARGIN, _CLOSE = 1.5, 1.1
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 24
_TRIAL_WIDTHS = (128, 256, 512)
# A thread's own time leaves out other programs' work. Windows counts it only in steps of 16 ms.
_clock = time.perf_counter if os.name == "nt" else time.thread_time


class Candidate(NamedTuple):
    engine: EngineName
    precision: Precision

    def __str__(self) -> str:
        return f"{self.engine} {self.precision}"


def fastest(seconds: dict[Candidate, float]) -> Candidate:
    """The first candidate, unless a later one beats it by the margin."""
    return functools.reduce(
        lambda best, other: other if MARGIN * seconds[other] < seconds[best] else best, seconds
    )


def trial_width(width: int) -> int:
    """The width of the trial model that stands for a model of this width."""
    return max((trial for trial in _TRIAL_WIDTHS if trial <= width), default=_TRIAL_WIDTHS[0])


@functools.cache  # a run asks more than once, and must get one answer even if the cache cannot be written
def pass_seconds(candidates: tuple[Candidate, ...], width: int) -> dict[Candidate, float]:
    """Each candidate's time for a forward and backward pass through one block, on one thread."""

    def measure() -> bytes:
        with runtime.torch_threads(1), torch.random.fork_rng([]):
            return json.dumps(best_times([_trial(candidate, width) for candidate in candidates])).encode()

    machine = sorted(torch.cpu.get_capabilities().items()), kernels.instruction_sets()
    builds = torch.__version__, Path(kernels.extension().__file__).stat().st_size
    key = repr((machine, builds, candidates, width))
    return dict(zip(candidates, json.loads(remembered("timings", key, measure)), strict=True))


def best_times(trials: Sequence[Callable[[], object]], clock: Callable[[], float] = _clock) -> list[float]:
    """The least time that each trial took. They take turns, so that a slow spell falls on all alike."""
    seconds = [math.inf] * len(trials)
    for rounds in range(1, _MOST_ROUNDS + 1):
        for number, trial in enumerate(trials):
            start = clock()
            trial()
            seconds[number] = min(seconds[number], clock() - start)
        if rounds >= _FEWEST_ROUNDS and seconds[0] < _CLOSE * min(seconds):
            break
    return seconds


def trial_pass(arch: Architecture, execution: Execution) -> Callable[[], float]:
    """A function that takes one micro-batch forward and backward through a new model, and waits for it."""
    model = Transformer(arch)
    model.initialize(seed=0)
    backend = (NativeBackend if execution.engine == "native" else TorchBackend)(Objective(model), execution)
    tokens = np.arange(execution.micro_batch_size * arch.context).reshape(-1, arch.context) % arch.vocab_size
    return lambda: backend.loss_and_gradients(Batch(tokens, tokens)).item()


def _trial(candidate: Candidate, width: int) -> Callable[[], object]:
    sizes: dict[str, Any] = {"vocab_size": width, "context": 64, "layers": 1, "width": width}
    sizes |= {"mlp_width": 3 * width, "heads": width // 64, "kv_heads": width // 64, "head_dim": 64}
    execution = Execution(engine=candidate.engine, precision=candidate.precision, micro_batch_size=2)
    return trial_pass(Architecture(**FAMILIES["modern"] | sizes), execution)
