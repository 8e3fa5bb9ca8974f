"""The native backend: the model runs in the C++ kernels, on the CPU."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gptcli.data.batches import IGNORED, Batch
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.model.lora import adapter_specs
from gptcli.model.transformer import Transformer
from gptcli.training.backends.base import Backend, Distributed, Execution, micro_batches
from gptcli.training.backends.native_model import (
    Gradients,
    NativeModel,
    scored_lengths,
    shared_rows,
    suits_replicas,
)
from gptcli.training.backends.prefix_trees import PrefixTree, largest_tree
from gptcli.training.cross_entropy import SoftTargets, cross_entropy
from gptcli.training.objective import Objective, Teacher
from gptcli.training.precision import autocast, choose_precision, exempt_from_autocast

_FEATURES = ("short_conv", "delta_net", "multipliers", "attention_gate", "partial_rope")
_TREE_NODES = 384  # in one pass: a prompt and its replies, in little memory
_MOST_NODES_PER_TOKEN = 0.6


@dataclass(frozen=True)
class _NativeTeacher:
    hidden: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]


class NativeBackend(Backend):
    """The C++ backend. The next token's loss is one fused call; other objectives run under autograd."""

    def __init__(self, objective: Objective, execution: Execution) -> None:
        super().__init__(objective, execution)
        self._native = NativeModel(
            self.model,
            execution.precision,
            execution.quantize,
            checkpointing=execution.activation_checkpointing,
            longest_kept=execution.longest_kept,
            consume=bool(adapter_specs(self.model)),  # a LoRA run saves only its adapters
        )
        own = set(self._native.trained)
        others = [weight for weight in objective.parameters() if weight.requires_grad and weight not in own]
        self._gradients = [self._native.gradients, Gradients(others)]
        self._is_plain = type(objective) is Objective
        self._in_trees = False  # whether the current micro-batches compute their common prefixes once
        self._lengths: dict[Tensor, Tensor] = {}  # of the sequences in the current micro-batch
        objective.run_teacher_with(self._run_teacher)
        # What an objective computes in PyTorch follows PyTorch's own rule for when bf16 pays.
        wanted: Literal["fp32", "auto"] = "fp32" if execution.precision == "fp32" else "auto"
        self._torch_precision = choose_precision(wanted, execution.device, self.model.arch.width)

    @staticmethod
    def supports(arch: Architecture) -> bool:
        return not arch.features_other_than(*_FEATURES)

    def hidden(self, inputs: Tensor) -> Tensor:
        return self._hidden(self._native, inputs)

    def head_loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> Tensor:
        if soft is None:
            return self.token_losses(hidden, targets).sum()
        return self._native.soft_loss(hidden, targets, soft)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._native.token_losses(hidden, targets)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self._in_trees:
            return super().loss(inputs, targets)
        return self._native.loss(inputs, targets)

    @property
    def _is_fused(self) -> bool:
        return self._is_plain and not self._in_trees

    def _hidden(self, model: NativeModel, inputs: Tensor) -> Tensor:
        if (lengths := self._lengths.get(inputs)) is not None and self._in_trees:
            return model.shared_hidden(inputs, lengths)
        return model.hidden(inputs, lengths)

    def _run_teacher(self, teacher: Transformer) -> Teacher:
        if type(teacher) is not Transformer:  # quantised
            return exempt_from_autocast(teacher)
        if not computes_as_module(teacher.arch):
            return exempt_from_autocast(teacher.float())
        execution = self.execution
        native = NativeModel(teacher, execution.precision, longest_kept=execution.longest_kept, consume=True)
        return _NativeTeacher(partial(self._hidden, native), native.logits)

    def _accumulate(self, batch: Batch) -> Tensor:
        mean, terms, ranks = torch.zeros(()), batch.terms, self.execution.ranks
        for part in self._micro_batches(batch):
            if self._is_fused:
                inputs, targets = self._on_device(part)
                mean += self._native.loss(inputs, targets, gradient_scale=1 / terms) / terms
            elif part.scored:
                with autocast(self.execution.device, self._torch_precision):
                    loss = self.objective(self, *self._on_device(part)) / terms
                loss.backward()
                mean += loss.detach()
        for gradients in self._gradients:
            if ranks.size > 1 and len(flat := gradients.attached()):
                ranks.sum(flat)
        return ranks.sum(mean)

    def _distribute(self) -> Distributed:
        """Leave out DDP: the gradients lie end to end, so `_accumulate` sums them over the ranks itself."""
        return self.objective, nullcontext

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """The micro-batches. A large model's fused call takes the whole batch, to pack its weights once."""
        execution, (sequences, time) = self.execution, batch.inputs.shape
        is_large = not suits_replicas(self.model.arch, time, threads := torch.get_num_threads())
        if self._is_plain and is_large and execution.derived_for_length:
            trees = self._into_trees(batch, time + _TREE_NODES, sort=True)
            self._in_trees = _spare_much(trees)
            whole = micro_batches(batch, sequences, 0, execution.ranks, execution.longest_kept)
            return trees if self._in_trees else whole
        self._in_trees = self.objective.shares_prefixes
        nodes = max(_TREE_NODES, shared_rows(threads, frozen=True), 3 * time // 2)
        return (self._in_trees and self._into_trees(batch, nodes)) or super()._micro_batches(batch)

    def _into_trees(self, batch: Batch, nodes: int, sort: bool = False) -> list[Batch]:
        """This rank's rows, in runs whose prefix trees have at most this many nodes. Empty if none fit."""
        execution, nodes = self.execution, min(nodes, largest_tree(self.model.arch))
        if not execution.derived_for_length or batch.inputs.shape[1] > min(nodes, execution.longest_kept):
            return []
        own = batch.share(execution.ranks.rank, execution.ranks.size)
        if sort:  # so that rows which begin alike are neighbours
            own = own.select(np.lexsort(own.inputs.T[::-1]))
        lengths = scored_lengths(torch.from_numpy(own.targets))
        cuts = PrefixTree.of(torch.from_numpy(own.inputs), lengths).cuts(lengths, nodes)
        return [own.select(rows, int(lengths[rows].max())) for rows in cuts if lengths[rows].any()]

    def _on_device(self, batch: Iterable[np.ndarray]) -> list[Tensor]:
        inputs, targets, *rest = super()._on_device(batch)
        self._lengths = {} if self._is_fused else {inputs: scored_lengths(targets)}
        return [inputs, targets, *rest]


def _spare_much(trees: list[Batch]) -> bool:
    """Whether these prefix trees spare enough tokens, as under a long system prompt, to be worth using."""
    nodes = tokens = 0
    for tree in trees:
        lengths = scored_lengths(torch.from_numpy(tree.targets))
        nodes += PrefixTree.of(torch.from_numpy(tree.inputs), lengths).size
        tokens += int(lengths.sum())
    return nodes < _MOST_NODES_PER_TOKEN * tokens


def computes_as_module(arch: Architecture) -> bool:
    """Whether the kernels compute such a model as gptcli/model does, edited or not."""
    return NativeBackend.supports(arch) and edits.passes_probe("training kernels", arch, matches_module)


def matches_module(probe: Architecture) -> bool:
    """Whether the kernels give the module's loss and gradients on a small model with random weights."""
    model = edits.build_probe(probe)
    tokens = torch.arange(2 * (min(probe.context, 64) + 1)).view(2, -1) * 7 % probe.vocab_size
    inputs, targets = tokens[:, :-1], tokens[:, 1:].clone()
    targets[0, 0] = IGNORED
    plain = cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(plain, list(model.parameters()))])
    try:
        native = NativeModel(model)
        loss = native.loss(inputs, targets, gradient_scale=1.0)
    except ValueError:  # the kernels do not know its parameters
        return False
    error = (native.gradients.attached() - expected).norm()
    return bool(loss.isclose(plain, rtol=1e-4) and error < 1e-3 * expected.norm())
