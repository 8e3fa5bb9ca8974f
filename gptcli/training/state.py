"""The train state: model, optimizer, averaged (EMA) weights and progress. A checkpoint saves all of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gptcli.checkpoint.adapters import Adapters
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import load_trainer_state
from gptcli.errors import InputError
from gptcli.model.future import FutureHeads
from gptcli.model.lora import adapter_specs, add_lora
from gptcli.model.transformer import Transformer
from gptcli.storage.hashing import derive_seed
from gptcli.training.backends.base import Backend
from gptcli.training.distributed import meta_device, sharding
from gptcli.training.objectives.base import Objective
from gptcli.training.objectives.distillation import Distillation
from gptcli.training.objectives.dpo import Dpo
from gptcli.training.objectives.future_tokens import PREFIX, FutureTokens, HeadsOnly
from gptcli.training.objectives.next_token import NextToken
from gptcli.training.optimizers import Optimizer
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.start import Start
from gptcli.training.precision import narrow_frozen_matrices

_TOKENS_TO_MEASURE_STATES = 512
_RESUMABLE = ("optimizer.", "trained.", "average.")
_FORMER_NAMES = {
    "reduce": "adapters.0.a",
    "expand": "adapters.0.b",
}  # of LoRA's matrices, in format version 1


class TrainState:
    """With several ranks, all of them have to make the same calls."""

    def __init__(self, plan: Plan, start: Start, backend: Backend) -> None:
        """The state as `start` left it, for the model that `backend` has put on its devices."""
        self._plan, settings = plan, plan.settings
        self.objective, self.progress = backend.objective, start.progress
        if backend.model.embedding.weight.is_meta:
            weights = start.checkpoint.weights if start.checkpoint else None
            with _seeded(settings.seed):
                meta_device.materialize(backend.model, backend.execution.device, weights, settings.seed)
        self.trained = {name: w for name, w in self.objective.tensors().items() if w.requires_grad}
        self._loss_scale = backend.loss_scale
        self._base = start.base
        self._base_weights: Mapping[str, Tensor] = {}
        self._average = {name: w.detach().clone() for name, w in self.trained.items() if settings.average}
        self._optimizer = Optimizer(
            self.trained,
            tied_head=plan.arch.tied_head,
            kind=settings.optimizer,
            lr=settings.lr,
            muon_lr=settings.muon_lr,
            embedding_lr=settings.embedding_lr,
            weight_decay=settings.weight_decay,
            native=plan.config.train.engine != "torch",
            native_precision=plan.execution.precision if plan.execution.engine == "native" else "fp32",
        )
        if start.checkpoint is None:
            return
        if start.resumes is not None:
            self.restore(load_trainer_state(start.resumes))
        if start.merged:
            self._check_base_is_unchanged(start.checkpoint.weights, start.merged)
        if settings.lora_rank and plan.draws_samples:
            self._base_weights = start.checkpoint.weights
        start.checkpoint.weights, start.merged = {}, {}  # the model has what it needs of them

    @torch.no_grad()
    def clip_and_step(self, step: int, rate_scale: float) -> Tensor:
        """Clip the gradients and take the optimizer's step. Returns their norm before clipping."""
        if self._loss_scale is not None:
            self._loss_scale.unscale([w.grad for w in self.trained.values() if w.grad is not None], step)
        norm = self._optimizer.clip(self._plan.settings.clip)
        self._optimizer.step(rate_scale)
        return norm

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Move the EMA toward the weights. Its window grows with the run, so the first ones are forgotten."""
        if self._average:
            average, current = ([*map(sharding.local, ws.values())] for ws in (self._average, self.trained))
            torch._foreach_lerp_(average, current, min(1 / (self._plan.settings.average * step), 1.0))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the model has its EMA weights, if the run keeps any."""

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

    def checkpoint(self) -> Checkpoint:
        """The model to save, with averaged weights, which only rank 0 gets. A LoRA run has just adapters."""
        tensors = self.objective.tensors()
        if self._base is not None:
            tensors = {n: t for n, t in tensors.items() if t.requires_grad or n.startswith(PREFIX)}
        model = self._plan.checkpoint("The model in training", self._gathered(tensors | self._average))
        if self._base is None:
            return model
        specs, dropout = adapter_specs(self.objective.model), self._plan.settings.lora_dropout
        return replace(model, weights={}, adapters=Adapters(self._base, specs, model.weights, dropout))

    def model_to_sample(self) -> Checkpoint:
        """`checkpoint`, with any adapters merged into their base."""
        model = self.checkpoint()
        if model.adapters is not None and model.adapters.weights:
            model.weights = dict(model.adapters.merged(self._base_weights))
        return model

    def save(self) -> dict[str, Tensor]:
        """What resuming needs beyond `checkpoint` and `progress`. It is the same at any number of ranks."""
        scale = {} if self._loss_scale is None else {"loss_scale": self._loss_scale.value}
        return self._gathered(self._resumable() | scale | self.objective.checksums())

    @torch.no_grad()
    def restore(self, saved: dict[str, Tensor]) -> None:
        """The inverse of `save`."""
        own, checksums = self._resumable(), self.objective.checksums()
        saved = {name if name in own else _renamed(name): tensor for name, tensor in saved.items()}
        scale = saved.pop("loss_scale", None)
        if self._loss_scale is not None and scale is not None:  # the precision may have changed
            self._loss_scale.value.copy_(scale)
        if self.progress.step == 0:  # format version 1 saved them even before the first step
            saved = {name: tensor for name, tensor in saved.items() if not name.startswith(_RESUMABLE)}
        if {name: t.shape for name, t in saved.items()} != {n: t.shape for n, t in (own | checksums).items()}:
            raise InputError("The saved trainer state does not fit the run's config.yaml. Was that edited?")
        for key, checksum in checksums.items():
            if not torch.isclose(checksum, saved[key], rtol=1e-9):
                name = self._plan.config.flat()[f"train.{key}"]
                raise InputError(f"{name} has changed since this run began with it as its {key}.")
        sharding.load(own, saved)

    def _resumable(self) -> dict[str, Tensor]:
        parts = {"objective": self.objective.constants()}
        if self.progress.step:  # before that, the rest is as a new run makes it
            parts["optimizer"] = self._optimizer.state
            if self._average or self._plan.settings.lora_rank:  # otherwise the checkpoint has the weights
                parts |= {"trained": self.trained, "average": self._average}
        return {f"{part}.{name}": t for part, tensors in parts.items() for name, t in tensors.items()}

    def _gathered(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return sharding.gathered(tensors, keep=self._plan.execution.ranks.is_main)

    def _check_base_is_unchanged(self, base: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> None:
        adapters = self.checkpoint().adapters
        if adapters is None or not adapters.weights:  # rank 0 looks
            return
        if not all(torch.allclose(w.float(), merged[name], atol=1e-4) for name, w in adapters.merged(base)):
            raise InputError(
                f"{self._plan.config.train.start_from} has changed since this run began to adapt it."
            )


def _renamed(name: str) -> str:
    return ".".join(_FORMER_NAMES.get(part, part) for part in name.split("."))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generator, from which any layer that an edit adds draws its first weights."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "added layers"))
        yield


def build_objective(plan: Plan, start: Start) -> Objective:
    """Build the model and its loss. Every rank builds the same, from the seed or from the same files."""
    with _seeded(plan.settings.seed):
        objective = _build_objective(plan, start)
    if plan.execution.narrow_base:
        narrow_frozen_matrices(objective.model, plan.execution.precision)
    return objective


def _build_objective(plan: Plan, start: Start) -> Objective:
    settings, model = plan.settings, _build_model(plan, start)
    if settings.dpo_beta:
        return Dpo(model, settings.dpo_beta, plan.train.count + plan.val.count, plan.execution.device)
    objective: Objective = NextToken(model)
    if start.teacher is not None and settings.teacher_share:
        teacher = start.teacher.build_module().to(plan.execution.device)
        objective = Distillation(model, teacher, settings.teacher_share)
    if settings.future_tokens:
        heads = _build_heads(plan, start, model)
        objective = (HeadsOnly if settings.heads_only else FutureTokens)(objective, heads)
    return objective


def _build_model(plan: Plan, start: Start) -> Transformer:
    settings = plan.settings
    if _is_built_in_shards(plan, start):
        with torch.device("meta"):
            model = Transformer(plan.arch, settings.dropout)
    elif start.checkpoint is None:
        model = Transformer(plan.arch, settings.dropout)
        model.initialize(settings.seed)
    elif settings.lora_rank:
        # The kernels read frozen matrices in bf16 too. A teacher's targets and extra heads go through torch.
        in_kernels = plan.execution.engine == "native" and not settings.teacher_share
        keep_bf16 = (in_kernels or plan.execution.narrow_base) and not settings.future_tokens
        model = start.checkpoint.build_module(settings.dropout, keep_bf16=keep_bf16)
        if not (start.merged or plan.draws_samples):  # so that a backend can free what it has packed
            start.checkpoint.weights = {}
        add_lora(
            model,
            settings.lora_rank,
            settings.seed,
            alpha=settings.lora_alpha,
            targets=settings.lora_targets,
            dropout=settings.lora_dropout,
        )
    else:
        model = start.checkpoint.build_module(settings.dropout)
        for weight in model.parameters():  # they map a file that may be pruned, at any alignment
            weight.data = weight.data.clone()
    return model


def _is_built_in_shards(plan: Plan, start: Start) -> bool:
    """Under FSDP, unless the model has to be whole first: to adapt it, to run it, or for an edit's sake."""
    settings, execution = plan.settings, plan.execution
    measures_states = settings.future_tokens and start.checkpoint is not None and not start.checkpoint.future
    is_sharded = execution.parallel == "fsdp" and execution.ranks.size > 1
    return is_sharded and not (settings.lora_rank or measures_states or execution.as_written)


def _build_heads(plan: Plan, start: Start, model: Transformer) -> FutureHeads:
    heads, states = FutureHeads(plan.arch, plan.settings.future_tokens), None
    if start.checkpoint is not None and not start.checkpoint.future:
        count = min(max(_TOKENS_TO_MEASURE_STATES // round(plan.sequence_length + 1), 1), plan.train.count)
        with torch.no_grad():
            states = (
                model.eval().hidden(torch.from_numpy(plan.train.batch(range(count)).inputs)).flatten(0, 1)
            )
    heads.initialize(plan.settings.seed, states)
    if start.checkpoint is not None:  # there may now be more heads than it has, or fewer
        heads.load_state_dict(start.checkpoint.future, strict=False)
    return heads
