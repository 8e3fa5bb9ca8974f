"""The PyTorch backend: autograd through the module, on any device, compiled or checkpointed if asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptcli import runtime
from gptcli.data.batches import IGNORED, Batch
from gptcli.errors import RunError, notes
from gptcli.model import edits
from gptcli.model.mixers.attention import QUERIES_AT_ONCE
from gptcli.training.backends.base import Backend, Execution
from gptcli.training.cross_entropy import (
    ChunkedCrossEntropy,
    SoftTargets,
    cross_entropy,
    loss_and_gradient,
    scored_rows,
)
from gptcli.training.objective import Objective
from gptcli.training.precision import exempt_from_autocast

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class TorchBackend(Backend):
    def __init__(
        self, objective: Objective, execution: Execution, compiler: Compiler = torch.compile
    ) -> None:
        super().__init__(objective, execution)
        self._chunked = ChunkedCrossEntropy.for_device(execution.device)
        self._use_compiler(compiler if execution.compile else None)
        objective.run_teacher_with(exempt_from_autocast)
        self._must_read_biases = execution.precision != "fp32"  # later, as FSDP has yet to fill them in

    def hidden(self, inputs: Tensor) -> Tensor:
        with self._training_blocks(inputs):
            return self.model.hidden(inputs)

    def head_loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> Tensor:
        hidden, targets, soft = scored_rows(hidden, targets, soft)
        if self.execution.as_written:
            return cross_entropy(self.model.logits(hidden), targets, soft)
        head = self.model.embedding if self.model.head is None else self.model.head
        chunked = self._training_chunked if self.model.training else self._chunked
        return chunked(hidden, head.weight, targets, soft)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's loss, a chunk of logits at a time. Of several, the backward pass recomputes each."""

        def of_chunk(states: Tensor, wanted: Tensor) -> Tensor:
            logits = self.model.logits(states).float()
            return F.cross_entropy(logits, wanted, ignore_index=IGNORED, reduction="none")

        states, wanted, _ = scored_rows(hidden, targets, None)
        rows = max(self._chunked.logits_at_once // self.model.arch.vocab_size, 1)
        chunks = list(zip(states.split(rows), wanted.split(rows), strict=True))
        recomputed = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
        run = recomputed if len(chunks) > 1 else of_chunk
        losses = torch.cat([run(*chunk) for chunk in chunks])
        if len(losses) == targets.numel():  # always so on a GPU, where a mask would make the host wait
            return losses.view(targets.shape)
        return losses.new_zeros(targets.shape).masked_scatter(targets != IGNORED, losses)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self.execution.as_written:
            return super().loss(inputs, targets)
        if inputs.shape[1] > self._longest_kept and edits.has_stock_forward(self.model):
            return self.token_losses(self.hidden(inputs), targets).sum()  # or the logits would be the peak
        with self._training_blocks(inputs):
            return cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())

    def warm_up(self, batch: Batch) -> None:
        """Compile, and load the device's kernels."""
        if self._compiling:
            notes.info("Compiling the model. To start without that wait: --set train.compile=false")
        if self._compiling or self.execution.device.type != "cpu":
            self.loss_and_gradients(batch).item()
            self.objective.zero_grad()

    def loss_and_gradients(self, batch: Batch) -> Tensor:
        try:
            return super().loss_and_gradients(batch)
        except Exception as error:  # the compiler and its tools can fail in any way
            if not self._compiling or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            if self.execution.ranks.size > 1:  # one rank cannot try again while the others go on
                if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                    raise
                raise RunError(f"torch.compile failed ({reason}). Add --set train.compile=false") from error
        notes.warning(f"torch.compile failed, so training goes on without it: {reason}")
        self._use_compiler(None)
        self.objective.zero_grad()
        return super().loss_and_gradients(batch)

    def _use_compiler(self, compiler: Compiler | None) -> None:
        self._compiling = compiler is not None
        self._run_block: Callable[..., Tensor] = _run_block
        self._training_chunked = self._chunked
        if compiler is not None:  # the blocks are alike, so one compilation serves them all
            run_block = _compiled_at_first_call(compiler, _run_block)
            of_chunk = _compiled_at_first_call(compiler, loss_and_gradient)
            if self.execution.uneven:
                run_block = partial(_run_uneven_block, _for_any_size(run_block, dims=2))
                of_chunk = _for_any_size(of_chunk, dims=1)
            self._run_block = run_block
            self._training_chunked = replace(self._chunked, of_chunk=of_chunk)

    @contextmanager
    def _training_blocks(self, inputs: Tensor) -> Iterator[None]:
        """Put the compiled or checkpointed blocks in the model for one pass, so its state keys stay clean."""
        if self._must_read_biases:
            exempt_from_autocast(self.model)
            self._must_read_biases = False
        run_block, is_long = self._run_block, inputs.shape[1] > self._longest_kept
        if is_long and inputs.is_cpu:
            run_block = partial(_on_trimmed_heap, run_block)
        if is_long or self.execution.activation_checkpointing:
            # Keep only a block's input, and work out the rest again in the backward pass (Chen et al., 2016).
            # It goes on the outside, as the compiler gives up on a checkpoint that has FSDP's hooks in it.
            run_block = partial(checkpoint, run_block, use_reentrant=False)
        if run_block is _run_block or not self.model.training:
            yield
            return
        blocks = self.model.blocks
        self.model.blocks = nn.ModuleList(_WrappedBlock(block, run_block) for block in blocks)
        try:
            yield
        finally:
            self.model.blocks = blocks


class _WrappedBlock(nn.Module):
    def __init__(self, block: nn.Module, run_block: Callable[..., Tensor]) -> None:
        super().__init__()
        self.block, self._run_block = block, run_block

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        return self._run_block(self.block, *arguments, **options)


def _run_block(block: nn.Module, *arguments: Any, **options: Any) -> Tensor:
    return block(*arguments, **options)


def _run_uneven_block(
    compiled: Callable[..., Tensor], block: nn.Module, x: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Run a block so that each kind of attention needs two graphs: for one sequence, and for several."""
    time, window = x.shape[1], getattr(getattr(block, "attention", None), "window", None)
    # A rank's padding would get a graph of its own, and so would each count of DeltaNet's chunks
    # or of `attend_in_window`'s blocks.
    if time == 1 or hasattr(block, "delta_net") or (window and time > max(window, QUERIES_AT_ONCE)):
        return block(x, *arguments, **options)
    if not x.requires_grad and any(weight.requires_grad for weight in block.parameters()):
        x = x.detach().requires_grad_()  # or the block after a frozen embedding would differ from the rest
    return compiled(block, x, *arguments, **options)


def _for_any_size(compiled: Callable[..., Any], dims: int) -> Callable[..., Any]:
    """Leave the first `dims` sizes of the tensors open. torch would compile again as each first changes."""

    def run(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            for tensor in argument if isinstance(argument, tuple) else [argument]:
                if isinstance(tensor, Tensor):
                    torch._dynamo.maybe_mark_dynamic(tensor, list(range(min(dims, tensor.ndim))))
        return compiled(*arguments, **options)

    return run


def _on_trimmed_heap(run_block: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """Trim the heap before a block, as the holes that long activations leave add up to gigabytes."""
    runtime.release_freed_memory()
    return run_block(*arguments, **options)


def _compiled_at_first_call(compiler: Compiler, function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, so that a compiler that cannot start fails where training can go on."""
    compiled = cache(lambda: compiler(function))
    return lambda *arguments, **options: compiled()(*arguments, **options)
