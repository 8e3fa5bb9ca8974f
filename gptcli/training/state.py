"""The train state: model, optimizer, averaged (EMA) weights and progress. A checkpoint saves all of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gptcli.checkpoint.adapters import Adapters
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import load_trainer_state
from gptcli.errors import InputError
from gptcli.model.lora import adapter_specs
from gptcli.storage.hashing import derive_seed
from gptcli.training.backends.base import Backend
from gptcli.training.distributed import meta_device, sharding
from gptcli.training.optimizers import Optimizer
from gptcli.training.planning.plan import Plan


class TrainState:
    """Updates, saves and restores the weights. With several ranks, all have to make the same calls."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        """The state at the plan's start, for the model that `backend` has put on its devices."""
        start, execution, config = plan.start, plan.execution, plan.config.train
        self.plan, self.backend, self.ranks, self._config = plan, backend, execution.ranks, config
        self.objective, self.progress = backend.objective, start.progress
        self._loss_scale = backend.loss_scale
        if backend.model.embedding.weight.is_meta:
            weights = start.checkpoint.weights if start.checkpoint else None
            with seeded_layers(config.seed):
                meta_device.materialize(backend.model, backend.execution.device, weights, config.seed)
        self.trained = {name: w for name, w in self.objective.tensors().items() if w.requires_grad}
        self._average = {name: w.detach().clone() for name, w in self.trained.items() if config.average}
        self._optimizer = Optimizer(
            self.trained,
            tied_head=plan.arch.tied_head,
            kind=config.optimizer or "adamw",
            lr=plan.lr,
            muon_lr=config.muon_lr or plan.lr,
            embedding_lr=config.embedding_lr or plan.lr,
            weight_decay=config.weight_decay or 0.0,
            muon_prefixes=self.objective.muon_prefixes,
            rates=self.objective.rates,
            native=config.engine != "torch",
            native_precision=execution.precision if execution.engine == "native" else "fp32",
        )
        if start.resumes is not None:
            self.restore(load_trainer_state(start.resumes))
        if start.merged:
            self._check_base_is_unchanged(start.base_weights, start.merged)
            start.base_weights, start.merged = {}, {}
        if start.checkpoint is not None:
            start.checkpoint.weights = {}  # the model has what it needs of them

    @torch.no_grad()
    def clip_and_step(self, step: int, rate_scale: float) -> Tensor:
        """Clip the gradients and take the optimizer's step. Returns their norm before clipping."""
        if self._loss_scale is not None:
            self._loss_scale.unscale([w.grad for w in self.trained.values() if w.grad is not None], step)
        norm = self._optimizer.clip(self._config.clip)
        self._optimizer.step(rate_scale)
        return norm

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Move the EMA toward the weights. Its window grows with the run, so the first ones are forgotten."""
        if share := self._config.average:
            average, current = ([*map(sharding.local, ws.values())] for ws in (self._average, self.trained))
            torch._foreach_lerp_(average, current, min(1 / (share * step), 1.0))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap the EMA weights into the model for a while, if the run keeps any."""

        def swap() -> None:
            for name, average in self._average.items():
                first, second = sharding.local(self.trained[name].detach()), sharding.local(average)
                held = first.clone()
                first.copy_(second)
                second.copy_(held)

        swap()
        try:
            yield
        finally:
            swap()

    @torch.no_grad()
    def norm(self) -> float:
        """The norm of the trained weights that `checkpoint` gives. It shows whether they are finite."""
        return float(sharding.norm([*(self._average or self.trained).values()]))

    def checkpoint(self, *, averaged: bool = True, on_every_rank: bool = False) -> Checkpoint:
        """The model to save. By default only rank 0 gets its weights. A LoRA run has just adapters."""
        base, tensors = self.plan.start.base, self.objective.tensors() | (self._average if averaged else {})
        keep, heads = on_every_rank or self.ranks.is_main, dict[str, Any]()
        for head, module in self.objective.heads().items():
            own = {name: tensors.pop(f"{head}.{name}") for name in module.state_dict()}
            heads[head] = sharding.gathered(own, keep=keep)
        weights = sharding.gathered(
            {n: t for n, t in tensors.items() if not base or n in self.trained}, keep=keep
        )
        if base is None:
            return replace(self.plan.checkpoint(), weights=weights, **heads)
        adapters = Adapters(base, adapter_specs(self.objective.model), weights, self._config.lora_dropout)
        return replace(self.plan.checkpoint(), adapters=adapters, **heads)

    def save(self) -> dict[str, Tensor]:
        """The tensors that a resume needs beyond `checkpoint`. They are the same at any number of ranks."""
        scale = {} if self._loss_scale is None else {"loss_scale": self._loss_scale.value}
        tensors = self._resumable() | scale | self.objective.checksums()
        return sharding.gathered(tensors, keep=self.ranks.is_main)

    @torch.no_grad()
    def restore(self, saved: dict[str, Tensor]) -> None:
        """The inverse of `save`."""
        own, checksums = self._resumable(), self.objective.checksums()
        scale = saved.pop("loss_scale", None)
        if self._loss_scale is not None and scale is not None:  # the precision may have changed
            self._loss_scale.value.copy_(scale)
        if {name: t.shape for name, t in saved.items()} != {n: t.shape for n, t in (own | checksums).items()}:
            raise InputError("The saved trainer state does not fit the run's config.yaml. Was that edited?")
        for key, checksum in checksums.items():
            if not torch.isclose(checksum, saved[key], rtol=1e-9):
                name = self.plan.config.flat()[f"train.{key}"]
                raise InputError(f"{name} has changed since this run began with it as its {key}.")
        sharding.load(own, saved)

    def _resumable(self) -> dict[str, Tensor]:
        parts = {"objective": self.objective.constants()}
        if self.progress.step:  # before that, the rest is as a new run makes it
            parts["optimizer"] = self._optimizer.state
            if self._average or self._config.lora:  # otherwise the checkpoint has the weights
                parts |= {"trained": self.trained, "average": self._average}
        return {f"{part}.{name}": t for part, tensors in parts.items() for name, t in tensors.items()}

    def _check_base_is_unchanged(self, base: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> None:
        adapters = self.checkpoint().adapters
        if adapters is None or not adapters.weights:  # rank 0 looks
            return
        if not all(torch.allclose(w.float(), merged[name], atol=1e-4) for name, w in adapters.merged(base)):
            raise InputError(f"{self._config.start_from} has changed since this run began to adapt it.")


def seed_device(device: torch.device, seed: int) -> None:
    """Seed one device. `torch.manual_seed` would seed all the others as well."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Seed torch's global generator, from which any layer that an edit adds draws its first weights."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "added layers"))
        yield
