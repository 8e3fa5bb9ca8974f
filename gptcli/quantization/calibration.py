"""Calibration for quantising: statistics of each layer's inputs, and of how much its outputs matter.

Torch runs on one thread throughout, and whole windows or layers are shared among workers. So the last
bits, and with them the codes, do not depend on --threads.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.errors import InputError, notes
from gptcli.model.biases import keep_in_fp32, layers_with_large_biases
from gptcli.model.edits import find_edit
from gptcli.model.transformer import Transformer

Result = TypeVar("Result")

_PROBE_TOKENS = 128
_SENSITIVITY_TOKENS, _SENSITIVITY_WINDOW = 256, 128
_LONGEST_INPUT = 5  # times the median length
_WINDOWS_AT_ONCE, _BAND = 2, 384  # the size of a product for the covariance
_BLOCKS_BETWEEN_RELEASES = 6  # the results fragment the heap
_SECONDS_BETWEEN_NOTES = 10


class LayerStatistics(NamedTuple):
    mean: Tensor  # of its inputs, (columns,)
    spread: Tensor  # their root mean square about that mean
    covariance: Tensor | None = None  # (columns, columns)

    @classmethod
    def of(cls, inputs: Tensor) -> "LayerStatistics":
        """Statistics without the covariance, from one (1, time, columns) window of inputs."""
        rows = _after_first(inputs[0]).float()
        return cls(rows.mean(0), rows.std(0, correction=0).maximum(_least_spread([inputs[0]])))

    @classmethod
    def alike(cls, columns: int) -> "LayerStatistics":
        """Statistics under which all columns count the same."""
        return cls(torch.zeros(columns), torch.ones(columns))

    @classmethod
    def with_covariance(cls, windows: Sequence[Tensor]) -> "LayerStatistics":
        """Statistics with the covariance, from (time, columns) windows of inputs."""
        mean = torch.stack([_after_first(each).mean(0, dtype=torch.float32) for each in windows]).mean(0)
        covariance = torch.zeros(len(mean), len(mean))
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            centered = torch.cat([_tamed(each - mean) for each in windows[first : first + _WINDOWS_AT_ONCE]])
            for start in range(0, len(mean), _BAND):  # one triangle is enough, as the other is its mirror
                band = slice(start, start + _BAND)
                covariance[band, start:] += centered[:, band].T @ centered[:, start:]
        for start in range(_BAND, len(mean), _BAND):
            covariance[start:, start - _BAND : start] = covariance[start - _BAND : start, start:].T
        covariance /= sum(map(len, windows))
        covariance.diagonal().clamp_(min=_least_spread(windows).square())
        return cls(mean, covariance.diagonal().sqrt(), covariance)


def probe_statistics(checkpoint: Checkpoint) -> dict[str, LayerStatistics]:
    """Statistics by the name of the layer, from one window of made-up tokens. That is enough for 8 bits."""
    # The ids favour the low ones, as text does: a vocabulary learns its common tokens first.
    count = min(_PROBE_TOKENS, checkpoint.arch.context)
    uniform = torch.rand(count, generator=torch.Generator().manual_seed(0))
    tokens = (uniform**3 * checkpoint.tokenizer.vocab_size).long()
    with runtime.torch_threads(1), torch.no_grad():
        module, autocast = _module_and_autocast(checkpoint)
        seen = _Recorder(module, lambda x, _: LayerStatistics.of(x))
        with autocast():
            hidden = module.hidden(tokens[None])
        return seen.take() | {head_name(checkpoint): LayerStatistics.of(hidden)}


def calibrate(
    checkpoint: Checkpoint, windows: Tensor, work: Callable[[str, LayerStatistics], Result]
) -> dict[str, Result]:
    """The result of `work` for each layer of the blocks and for the head, given its inputs on `windows`.

    All windows pass one block before the next, so only that block's covariances are in memory.
    """
    module, autocast = _module_and_autocast(checkpoint)
    calls = [_first_block_call(module, window) for window in windows]
    seen, noted = _Recorder(module, lambda x, _: x[0]), time.monotonic()
    results: dict[str, Result] = {}

    def advance(block: nn.Module, call: _BlockCall) -> dict[str, Tensor]:
        with autocast():
            call.x = block(call.x, *call.rest, **call.options)
        return seen.take()

    def finish(name: str, inputs: list[dict[str, Tensor]]) -> Result:
        statistics = LayerStatistics.with_covariance([window[name] for window in inputs])
        check_finite(checkpoint, name, [statistics.spread])
        return work(name, statistics)

    with workers() as pool:
        for done, block in enumerate(module.blocks, 1):
            inputs = list(pool.map(advance, [block] * len(calls), calls))
            if (len(module.blocks) - done) % _BLOCKS_BETWEEN_RELEASES == 0:  # and so before the large head
                runtime.release_freed_memory()
            if done == len(module.blocks):
                for window, call in zip(inputs, calls, strict=True):
                    window[head_name(checkpoint)] = module.norm(call.x)[0]
            names = list(reversed(inputs[0]))  # the largest first
            results |= dict(zip(names, pool.map(finish, names, [inputs] * len(names)), strict=True))
            del inputs  # before the next block's are made
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                notes.info(f"Rounded {done} of {len(module.blocks)} blocks.")
                noted = time.monotonic()
    return results


class Sensitivity(NamedTuple):
    outputs: Tensor  # the squared gradient of each, (rows,)
    variances: Tensor  # of its inputs, (columns,)


def sensitivities(checkpoint: Checkpoint, windows: Tensor) -> dict[str, Sensitivity]:
    """The sensitivity of the predictions to noise, in each output of each layer in the blocks.

    That is the Fisher information, which is the curvature of the KL divergence: the squared gradient
    of the loss on tokens that the model itself draws.
    """
    windows = windows[:, :_SENSITIVITY_WINDOW]
    chosen = windows[:: max(windows.numel() // _SENSITIVITY_TOKENS, 1)].tolist()
    with torch.inference_mode(False):
        module, autocast = _module_and_autocast(checkpoint)
    module.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())

    def watch(x: Tensor, y: Tensor) -> Sensitivity:
        """A layer's figures, of which the backward pass fills in the rest. No activation is kept for them."""
        inputs = LayerStatistics.of(x.detach())
        found = Sensitivity(torch.zeros(y.shape[-1]), inputs.spread.square())

        def fill(gradient: Tensor) -> None:
            found.outputs.copy_(_after_first(gradient[0]).float().square().sum(0))

        y.register_hook(fill)
        return found

    seen = _Recorder(module, watch)

    def measure(seed: int, window: list[int]) -> dict[str, Sensitivity]:
        with autocast():
            logits = module(torch.tensor([window]))[0]
        uniforms = torch.rand(len(logits), generator=torch.Generator().manual_seed(seed))
        for row, uniform in zip(logits.detach(), uniforms, strict=True):
            shares = row.softmax(0, dtype=torch.float32)
            shares[torch.searchsorted(shares.cumsum(0)[:-1], uniform)] -= 1
            row.copy_(shares)  # the loss's gradient takes the logits' place
        logits.backward(logits.detach())
        return seen.take()

    with workers(at_most=2) as pool:  # each holds a whole pass's activations
        total, *others = pool.map(measure, range(len(chosen)), chosen)
    for other in others:
        total = {name: Sensitivity(*map(torch.add, total[name], other[name])) for name in total}
    return total


def head_name(checkpoint: Checkpoint) -> str:
    return "embedding" if checkpoint.arch.tied_head else "head"


def check_finite(checkpoint: Checkpoint, name: str, tensors: Sequence[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point()):
        raise InputError(f"{checkpoint.source} cannot be quantised: {name} meets NaN or huge numbers.")


class _Recorder(Generic[Result]):
    """`keep(input, output)` for each linear layer in the blocks, in the calling thread's last pass."""

    def __init__(self, module: Transformer, keep: Callable[[Tensor, Tensor], Result]) -> None:
        self._threads: dict[int, dict[str, Result]] = {}
        self._keep = keep
        for name, layer in module.blocks.named_modules(prefix="blocks"):
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(functools.partial(self._record, name))

    def take(self) -> dict[str, Result]:
        return self._threads.pop(threading.get_ident())

    def _record(self, name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self._threads.setdefault(threading.get_ident(), {})[name] = self._keep(inputs[0], output)


class _BlockCall(Exception):
    """The arguments of a block. It is raised to stop the model as it reaches the first one."""

    def __init__(self, x: Tensor, *rest: Any, **options: Any) -> None:
        self.x, self.rest, self.options = x, rest, options


def _first_block_call(module: Transformer, window: Tensor) -> _BlockCall:
    """The first block's arguments. The model itself makes them, so that an edit to them is followed."""

    def stop(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise _BlockCall(*arguments, **options)

    with module.blocks[0].register_forward_pre_hook(stop, with_kwargs=True), runtime.torch_threads(1):
        try:
            module.hidden(window[None])
        except _BlockCall as call:
            return call.with_traceback(None)
    raise InputError("The edited model never calls its first block, so it cannot be calibrated for int4.")


@contextmanager
def workers(at_most: int | None = None) -> Iterator[ThreadPoolExecutor]:
    count = min(torch.get_num_threads(), at_most or torch.get_num_threads())
    with runtime.torch_threads(1):
        pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits only for the work in hand
            runtime.release_freed_memory()


def _after_first(window: Tensor) -> Tensor:
    """A window without its first token, whose activations are orders of magnitude beyond the others'.

    See Sun et al., "Massive Activations in Large Language Models" (2024).
    """
    return window[1:] if len(window) > 1 else window


def _tamed(centered: Tensor) -> Tensor:
    """Inputs for a covariance. A first token counts, as all others attend to it, but must not drown them."""
    lengths = centered.norm(dim=1, keepdim=True)
    centered *= (_LONGEST_INPUT * lengths.median() / lengths).nan_to_num_(1).clamp_(max=1)
    return centered.bfloat16() if _has_bf16() else centered


def _least_spread(windows: Sequence[Tensor]) -> Tensor:
    """A floor on each column's spread, which keeps the columns that are massive in a first token precise.

    Granite's first token is thousands of times as long as the others in one layer. All tokens attend to it,
    so its rounding error would outweigh that of the rest of the model.
    """
    return torch.stack([window[0] for window in windows]).abs().amax(0).float() / 1024


def _module_and_autocast(checkpoint: Checkpoint) -> tuple[Transformer, Callable[[], torch.autocast]]:
    """The module, with the bfloat16 matrices that autocast would narrow again left as they are."""
    in_bf16 = _has_bf16() and not find_edit(checkpoint.arch)  # an edit may use operations that lack the type
    module = checkpoint.build_module(keep_bf16=in_bf16).requires_grad_(False)
    module.embedding.register_forward_hook(lambda _, __, output: output.float())
    exact = layers_with_large_biases(checkpoint.weights, checkpoint.arch)
    for name in exact:
        module.get_submodule(name).float()
    return keep_in_fp32(module, exact), lambda: torch.autocast("cpu", torch.bfloat16, enabled=in_bf16)


def _has_bf16() -> bool:
    return runtime.has_bf16(torch.device("cpu"))
