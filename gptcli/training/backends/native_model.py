"""A `Transformer` as the C++ kernels run it: the fused loss, or the trunk and the head apart.

The module stays the definition: the tests hold these results to what autograd finds for it.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli import runtime
from gptcli.data.batches import IGNORED
from gptcli.kernels import training as kernels
from gptcli.kernels.training import shared
from gptcli.model.architecture import Architecture
from gptcli.model.frequencies import rope_amplitude
from gptcli.model.lora import Adapter
from gptcli.model.positions import RotaryEmbedding, sinusoids
from gptcli.model.transformer import Transformer
from gptcli.training.backends.prefix_trees import PrefixTree, largest_tree
from gptcli.training.cross_entropy import SoftTargets
from gptcli.training.precision import attention_in_fp32

_MOST_BYTES_FOR_REPLICAS = 2**30
# The tokens of one pass. A replica's should stay in the cache. Shared passes must repay reading all weights,
# and where those are trained, reading and writing all gradients too.
_REPLICA_ROWS, _FROZEN_ROWS, _TRAINED_ROWS, _ROWS_PER_THREAD = 192, 256, 512, 64
_BLOCKS_PER_CHECKPOINT = 2  # for a long sequence, where one for each block would be most of a pass's memory
_TEACHER_LOGITS_AT_ONCE = 12_000_000


class Gradients:
    """One buffer for the gradients of some parameters, end to end. Each `grad` is a view of it."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = torch.empty(sum(sizes), dtype=torch.float32)
        self._views = [p.view_as(w) for p, w in zip(self._flat.split(sizes), self._parameters, strict=True)]

    def attached(self) -> Tensor:
        """The buffer, holding whatever gradients the parameters have so far."""
        if is_new := all(parameter.grad is None for parameter in self._parameters):
            self._flat.zero_()  # one call, which the threads share
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is None:
                parameter.grad = view if is_new else view.zero_()
            elif parameter.grad is not view:
                parameter.grad = view.copy_(parameter.grad)
        return self._flat

    def spare(self, parameter: Tensor) -> tuple[Tensor, Tensor]:
        """A second buffer, and one parameter's part of it, as zeros. The untouched rest takes no memory."""
        flat = torch.empty_like(self._flat)
        view = next(v for own, v in zip(self._parameters, self._views, strict=True) if own is parameter)
        return flat, flat.as_strided(view.shape, view.stride(), view.storage_offset()).zero_()


class _PackedBatch(NamedTuple):
    """A batch without its padding."""

    native: Any
    present: Tensor  # (batch, time): which places are not padding
    schedule: Any
    is_long: bool


class NativeModel:
    """A module in the kernels, which read its trained weights in place and pack its frozen ones once.

    Gradients go straight to `grad`, so `backward` works on its results and `torch.autograd.grad` does not.
    """

    def __init__(
        self,
        model: Transformer,
        precision: str = "fp32",
        quantize: str | None = None,
        *,
        checkpointing: bool = False,
        longest_kept: float = math.inf,
        replicas: bool | None = None,
        consume: bool = False,
    ) -> None:
        """`replicas` says whether each thread takes its own sequences; by default the sizes decide.

        A call with a sequence longer than `longest_kept` checkpoints its activations in any case.
        With `consume`, the module gives up each frozen matrix of its blocks as soon as that is packed.
        """
        self.model, self._replicas = model, replicas
        self._checkpointing, self._longest_kept, self._was_long = checkpointing, longest_kept, False
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.gradients = Gradients(self.trained)
        self._adapters = {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapter)}
        self._drops_adapter_inputs = any(adapter.dropout for adapter in self._adapters.values())
        self._trains_head = _head(model).weight.requires_grad
        self._position_tables = _position_tables(model, 0)
        instruction_set = kernels.instruction_set(precision, quantize or precision)
        self._native = kernels.extension().Backprop(model.arch, instruction_set, precision, checkpointing)
        if precision == "int16" and "bf16" in kernels.fast_formats():
            self._native.attend_far_in_bf16()
        self._add_parameters(quantize or precision, consume)

    def loss(self, inputs: Tensor, targets: Tensor, gradient_scale: float | None = None) -> Tensor:
        """The summed cross-entropy. With a scale, its gradients times that are added to `grad` as well."""
        if inputs.shape != targets.shape:
            raise ValueError("tokens and targets differ in shape")
        if not (lengths := scored_lengths(targets)).any():
            return torch.zeros(())
        batch = self._pack(inputs, lengths)
        targets = targets[batch.present]
        losses = torch.empty(len(targets))
        gradients = None if gradient_scale is None else shared(self.gradients.attached())
        self._switch_buffers(batch)
        self._native.loss(
            batch.native, shared(targets), shared(losses), gradients, gradient_scale or 0.0, batch.schedule
        )
        return losses.sum(dtype=torch.float64).float()

    def hidden(self, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The result of `Transformer.hidden`, with zeros past the `lengths` of the sequences."""
        lengths = torch.full(inputs.shape[:1], inputs.shape[1]) if lengths is None else lengths
        if len(inputs) > 1 and inputs.shape[1] > self._longest_kept:
            # One at a time is in memory. All but the last go forward again when their gradient comes.
            return torch.cat(
                [self.hidden(*row) for row in zip(inputs[:, None], lengths[:, None], strict=True)]
            )
        hidden = torch.zeros(*inputs.shape, self.model.arch.width)
        if lengths.any():
            batch = self._pack(inputs, lengths)
            anchor = self.trained[0] if self.trained and torch.is_grad_enabled() else None
            hidden[batch.present] = _Trunk.apply(self, batch, anchor)
        return hidden

    def shared_hidden(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """`hidden` by way of a prefix tree, if the model allows. Past the `lengths` it holds anything."""
        tree = PrefixTree.of(inputs, lengths)
        if len(inputs) == 1 or not 0 < tree.size <= largest_tree(self.model.arch):
            return self.hidden(inputs, lengths)
        batch = self._pack(inputs[tree.own][None], torch.tensor([tree.size]))._replace(is_long=False)
        batch.native.branch(shared(tree.own.nonzero()[:, 1].contiguous()))
        anchor = self.trained[0] if self.trained and torch.is_grad_enabled() else None
        return F.embedding(tree.nodes, _Trunk.apply(self, batch, anchor))  # whose sums have a fixed order

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each target, and 0 where it is ignored. A caller may weigh them freely."""
        scored, losses = targets != IGNORED, torch.zeros(targets.shape)
        if scored.any():
            weight = _head(self.model).weight if self._trains_head else None
            losses[scored] = _Head.apply(
                self, hidden[scored].float(), targets[scored], weight, torch.is_grad_enabled()
            )
        return losses

    def soft_loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets) -> Tensor:
        """The summed loss against a teacher, as `cross_entropy` defines it."""
        scored = targets != IGNORED
        weight = _head(self.model).weight if self._trains_head else None
        return _TaughtHead.apply(
            self,
            hidden[scored].float(),
            weight,
            targets[scored],
            soft.select(scored),
            torch.is_grad_enabled(),
        )

    def logits(self, states: Tensor) -> Tensor:
        """The logits of (rows, width) states, with no gradient."""
        logits = torch.empty(len(states), self.model.arch.vocab_size)
        self._native.logits(shared(states.contiguous()), shared(logits), torch.get_num_threads())
        return logits

    def _add_parameters(self, frozen_format: str, consume: bool) -> None:
        in_fp32 = [f"{name}.qkv.weight" for name in attention_in_fp32(self.model)]
        for name in in_fp32:
            self._native.keep_in_fp32(name)
        for number, name in enumerate([name for name, _ in self.model.named_parameters()]):
            if consume and number % 32 == 0:
                runtime.release_freed_memory()
            parameter = self.model.get_parameter(name)
            is_read_in_place = parameter.ndim == 1 or name.endswith((".taps", "position_embedding.weight"))
            if parameter.requires_grad or is_read_in_place:
                self._native.add(name, shared(_as_float(parameter)), parameter.requires_grad)
            else:
                self._add_frozen_matrix(
                    name, parameter, "fp32" if name in in_fp32 else frozen_format, consume
                )
        for name, adapter in self._adapters.items():
            spec, (outputs, rank) = adapter.spec, adapter.b.shape
            self._native.add_adapter(
                spec.layer, f"{name}.a", f"{name}.b", rank, spec.start, outputs, spec.scale, adapter.dropout
            )

    def _add_frozen_matrix(self, name: str, matrix: Tensor, frozen_format: str, consume: bool) -> None:
        in_block = name.startswith("blocks.")
        if consume and not in_block:  # or it would keep the whole file mapped
            matrix.data = matrix.data.clone()
        values = shared(matrix.contiguous() if matrix.dtype == torch.bfloat16 else _as_float(matrix))
        if name == "embedding.weight":
            self._native.add(name, values, False)
        if in_block or matrix is _head(self.model).weight:
            # Future-token heads on a frozen model go back through its head, and no further.
            # A teacher, which is the one frozen model that we consume, goes back through nothing.
            backward = bool(self.trained) or not (in_block or consume)
            packed_name = name if in_block else "head.weight"
            self._native.add_packed(packed_name, values, frozen_format, backward, torch.get_num_threads())
        if consume and in_block:
            layer = self.model.get_submodule(name.removesuffix(".weight"))
            layer.weight = nn.Parameter(matrix.to("meta"), requires_grad=False)

    def _pack(self, inputs: Tensor, lengths: Tensor) -> _PackedBatch:
        model, time = self.model, inputs.shape[1]
        if time > len(self._position_tables[0]):
            self._position_tables = _position_tables(model, min(2 * time, model.arch.context))
        present = torch.arange(time) < lengths[:, None]
        dropout = model.dropout.p if model.training else 0.0
        is_random = dropout or (model.training and self._drops_adapter_inputs)
        seed = int(torch.randint(2**62, ())) if is_random else 0
        tables, lengths = [*map(shared, self._position_tables)], lengths[lengths > 0]
        native = kernels.extension().Batch(
            shared(inputs[present]), shared(lengths), tables, dropout, seed, model.training
        )
        return _PackedBatch(native, present, self._schedule(len(lengths), time), time > self._longest_kept)

    def _switch_buffers(self, batch: _PackedBatch) -> None:
        """Free the buffers when going between long and ordinary sequences, so that both never exist."""
        if batch.is_long != self._was_long:
            self._native.free_buffers(_BLOCKS_PER_CHECKPOINT if batch.is_long else int(self._checkpointing))
            runtime.release_freed_memory()
            self._was_long = batch.is_long

    def _schedule(self, sequences: int, time: int) -> Any:
        threads, replicas = torch.get_num_threads(), self._replicas
        if replicas is None:
            replicas = sequences >= threads and suits_replicas(self.model.arch, time, threads)
        rows = _REPLICA_ROWS if replicas else shared_rows(threads, frozen=not self._trains_head)
        return kernels.extension().Schedule(threads, replicas, rows)

    def _forward(self, batch: _PackedBatch, keep: bool) -> Tensor:
        states = torch.empty(int(batch.present.sum()), self.model.arch.width)
        self._switch_buffers(batch)
        self._native.forward(batch.native, shared(states), keep, batch.schedule)
        return states

    def _backward(self, batch: _PackedBatch, d_states: Tensor) -> None:
        if not self._native.has_kept(batch.native):  # another pass has come between
            self._forward(batch, keep=True)
        self._native.backward(batch.native, shared(d_states.contiguous()), shared(self.gradients.attached()))

    def _score(
        self, states: Tensor, targets: Tensor, backward: bool, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The losses, and their gradients by the states. With `weights`, the head's own go to `grad`."""
        states, losses = states.detach().clone(), torch.empty(len(targets))
        self._native.score(
            shared(states),
            shared(targets),
            None if weights is None else shared(weights.contiguous()),
            shared(losses),
            backward,
            None if weights is None else shared(self.gradients.attached()),
            torch.get_num_threads(),
        )
        return losses, states

    def _distil(
        self, states: Tensor, targets: Tensor, soft: SoftTargets, backward: bool, gradients: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The losses against a teacher, and their gradients by the states. The head's go to `gradients`."""
        states, losses = states.detach().clone(), torch.empty(len(targets))
        rows = max(_TEACHER_LOGITS_AT_ONCE // self.model.arch.vocab_size, 1)
        for start in range(0, len(targets), rows):
            piece = slice(start, start + rows)
            self._native.distil(
                shared(states[piece]),
                shared(targets[piece]),
                shared(soft.logits(soft.states[piece]).float().contiguous()),
                soft.share,
                soft.reverse,
                shared(losses[piece]),
                backward,
                None if gradients is None else shared(gradients),
                torch.get_num_threads(),
            )
        return losses, states


class _Trunk(torch.autograd.Function):
    """The blocks under autograd. `anchor` is any trained weight, and makes autograd call `backward`."""

    @staticmethod
    def forward(ctx: Any, model: NativeModel, batch: _PackedBatch, anchor: Tensor | None) -> Tensor:
        ctx.model, ctx.batch = model, batch
        return model._forward(batch, keep=anchor is not None)

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[None, ...]:
        ctx.model._backward(ctx.batch, d_states)
        return None, None, None


class _Head(torch.autograd.Function):
    """The head under autograd. A frozen one computes its gradients in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any, model: NativeModel, states: Tensor, targets: Tensor, weight: Tensor | None, with_grad: bool
    ) -> Tensor:
        ctx.model, ctx.targets, ctx.is_frozen = model, targets, weight is None
        losses, d_states = model._score(states, targets, with_grad and states.requires_grad and ctx.is_frozen)
        ctx.save_for_backward(d_states if ctx.is_frozen else states)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        d_states = (
            saved * weights[:, None]
            if ctx.is_frozen
            else ctx.model._score(saved, ctx.targets, True, weights)[1]
        )
        return None, d_states, None, None, None


class _TaughtHead(torch.autograd.Function):
    """The head's loss against a teacher. The forward pass finds all gradients, so logits are made once."""

    @staticmethod
    def forward(
        ctx: Any,
        model: NativeModel,
        states: Tensor,
        weight: Tensor | None,
        targets: Tensor,
        soft: SoftTargets,
        with_grad: bool,
    ) -> Tensor:
        flat, d_weight = model.gradients.spare(weight) if with_grad and weight is not None else (None, None)
        losses, d_states = model._distil(states, targets, soft, with_grad, flat)
        ctx.save_for_backward(d_states, d_weight)
        return losses.sum(dtype=torch.float64).float()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if d is None else d.mul_(scale) for d in ctx.saved_tensors), None, None, None


def scored_lengths(targets: Tensor) -> Tensor:
    """For each sequence, the tokens up to its last scored one. No loss depends on those after it."""
    return ((targets != IGNORED) * torch.arange(1, targets.shape[1] + 1)).amax(1)


@functools.lru_cache(maxsize=16)  # each step asks
def suits_replicas(arch: Architecture, time: int, threads: int) -> bool:
    """Whether memory allows each thread its own gradients, and whole attention matrices."""
    weights = arch.block_parameters + 2 * arch.vocab_size * arch.width
    per_layer = 5 * arch.width + 2 * sum(arch.qkv_widths) + arch.up_width + arch.mlp_width + arch.heads * time
    activations = max(time, 256) * (arch.layers * per_layer + arch.vocab_size)
    return 4 * (2 * weights + threads * (weights + activations)) <= _MOST_BYTES_FOR_REPLICAS


def shared_rows(threads: int, *, frozen: bool) -> int:
    """The most tokens in a pass that all threads share, unless one sequence is longer."""
    return max(_FROZEN_ROWS if frozen else _TRAINED_ROWS, min(_ROWS_PER_THREAD * threads, 2048))


def _head(model: Transformer) -> nn.Linear | nn.Embedding:
    return model.embedding if model.head is None else model.head


def _as_float(parameter: Tensor) -> Tensor:
    return parameter if parameter.requires_grad else parameter.float().contiguous()


def _position_tables(model: Transformer, length: int) -> list[Tensor]:
    """Each position's rotary cosines and sines, or sinusoids, for full and then for sliding layers."""
    positions = torch.arange(length)
    if model.arch.positions != "rope":
        return [sinusoids(positions, model.arch.width).contiguous()] * 2
    tables = torch.cat(RotaryEmbedding.at(positions, model.frequencies, rope_amplitude(model.arch)), -1)
    return [tables[:, index].contiguous() for index in (0, -1)]
