"""A model with what it takes to improve it: its optimizer, its number format, its average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gptcli.data.batches import Batch
from gptcli.errors import InputError, notes
from gptcli.model.lora import merge_lora
from gptcli.model.transformer import Transformer
from gptcli.training.hardware import autocast
from gptcli.training.loss import summed_loss
from gptcli.training.loss_scale import LossScale
from gptcli.training.optimizers import Optimizer
from gptcli.training.passes import should_compile, training_loss
from gptcli.training.planning import Plan


class Learner:
    def __init__(self, module: Transformer, plan: Plan) -> None:
        train = plan.config.train
        assert train.optimizer is not None and train.lr is not None
        self.module = module.to(plan.device).train()
        self._plan = plan
        self._trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._optimizer = Optimizer(
            module,
            kind=train.optimizer,
            lr=train.lr,
            muon_lr=train.muon_lr or train.lr,
            embedding_lr=train.embedding_lr or train.lr,
            weight_decay=train.weight_decay or 0.0,
        )
        self._average = {name: w.detach().clone() for name, w in self._trained.items() if train.average}
        self._loss_scale = LossScale(plan.device) if plan.dtype == torch.float16 else None
        self._micro_batch_size = plan.micro_batch_size
        # A derived size counts full windows, and most examples are far shorter than one.
        self._room = 0 if plan.config.train.micro_batch_size else plan.config.model.context or 0
        self._choose_pass(compiled=should_compile(plan))

    @property
    def starts_slowly(self) -> bool:
        return self._compiled or self._plan.device.type != "cpu"

    def warm_up(self, batch: Batch) -> None:
        """Compile, and load the device's kernels, so that no step is timed with that in it."""
        if self._compiled:
            notes.info("Compiling the model. To start without that wait: --set train.compile=false")
        self.accumulate(batch).item()
        self.module.zero_grad()

    def accumulate(self, batch: Batch) -> Tensor:
        """Find the gradient of the batch's mean loss, a micro-batch at a time, and return that loss."""
        while True:
            try:
                return self._accumulate(batch)
            except torch.OutOfMemoryError:
                if self._plan.config.train.micro_batch_size or self._micro_batch_size == 1:
                    raise
                self._micro_batch_size = math.ceil(self._micro_batch_size / 2)
                notes.info(f"Out of memory, so the micro-batch is now {self._micro_batch_size}.")
            except Exception as error:  # the compiler and its tools can fail in any way
                if not self._compiled:
                    raise
                reason = str(error).strip().partition("\n")[0]
                notes.warning(f"torch.compile failed, so training goes on without it: {reason}")
                self._choose_pass(compiled=False)
            self.module.zero_grad()

    def update(self, step: int, rate_scale: float) -> Tensor:
        """Take the optimizer's step. Returns the norm of the gradient before clipping."""
        train = self._plan.config.train
        if self._loss_scale is not None:
            self._loss_scale.unscale([w.grad for w in self._trained.values() if w.grad is not None], step)
        norm = self._optimizer.clip(train.clip)
        self._optimizer.step(rate_scale)
        if train.average:  # its window grows with the run, so the first weights are soon forgotten
            current = [weight.detach() for weight in self._trained.values()]
            torch._foreach_lerp_(list(self._average.values()), current, min(1 / (train.average * step), 1.0))
        return norm

    @torch.no_grad()
    def mean_loss(self, batch: Batch) -> float:
        """Of the weights that a checkpoint would hold, without dropout."""
        parts = batch.split(self._micro_batch_size, self._room)
        with self._published(), autocast(self._plan.device, self._plan.dtype):
            total = sum(summed_loss(self.module, *self._on_device(part)) for part in parts)
        return float(total) / batch.scored

    def weights(self) -> dict[str, Tensor]:
        """The model as others use it: averaged, and with any adapters merged in."""
        return merge_lora(self.module, self.module.state_dict() | self._average)

    def state(self) -> dict[str, Tensor]:
        """What resuming needs beyond `weights`."""
        state = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state_dict().items()}
        if self._loss_scale is not None:
            state["loss_scale"] = self._loss_scale.value
        return state | self._own_state()

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        own = self._own_state()
        if any(name not in state or state[name].shape != tensor.shape for name, tensor in own.items()):
            raise InputError("The saved trainer state does not fit the run's config.yaml. Was that edited?")
        for name, tensor in own.items():
            tensor.copy_(state[name])
        if self._loss_scale is not None and "loss_scale" in state:  # the precision may have changed
            self._loss_scale.value.copy_(state["loss_scale"])
        prefix = "optimizer."
        self._optimizer.load_state_dict(
            {n.removeprefix(prefix): t for n, t in state.items() if n.startswith(prefix)}
        )

    def _own_state(self) -> dict[str, Tensor]:
        if not self._average and not self._plan.config.train.lora:
            return {}  # the checkpoint's weights are the trained ones
        return {f"trained.{name}": weight for name, weight in self._trained.items()} | {
            f"average.{name}": weight for name, weight in self._average.items()
        }

    def _choose_pass(self, *, compiled: bool) -> None:
        checkpointed = self._plan.config.train.activation_checkpointing
        self._compiled = compiled
        self._summed_loss = training_loss(self.module, compiled=compiled, checkpointed=checkpointed)

    def _accumulate(self, batch: Batch) -> Tensor:
        mean, scored = torch.zeros((), device=self._plan.device), batch.scored
        for part in batch.split(self._micro_batch_size, self._room):
            with autocast(self._plan.device, self._plan.dtype):
                # Dividing by the whole batch's count weighs every token alike, however they are split.
                loss = self._summed_loss(*self._on_device(part)) / scored
            (loss if self._loss_scale is None else loss * self._loss_scale.value).backward()
            mean += loss.detach()
        return mean

    def _on_device(self, batch: Batch) -> list[Tensor]:
        device = self._plan.device
        tensors = [torch.from_numpy(ids).contiguous() for ids in batch]
        if device.type == "cuda":  # a copy from ordinary memory would wait for all that the GPU has queued
            return [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
        return [tensor.to(device) for tensor in tensors]

    @contextmanager
    def _published(self) -> Iterator[None]:
        def swap() -> None:
            for name, average in self._average.items():
                self._trained[name].data, self._average[name] = average, self._trained[name].data

        swap()
        self.module.eval()
        try:
            yield
        finally:
            swap()
            self.module.train()
