"""A model with what it takes to improve it: its optimizer, its number format, its average."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gptcli.data.batches import Batch
from gptcli.errors import InputError
from gptcli.model.lora import merge_lora
from gptcli.model.transformer import Transformer
from gptcli.training.hardware import autocast
from gptcli.training.loss import summed_loss
from gptcli.training.optimizers import Optimizer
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
        # fp16 would round small gradients to zero, so the loss is scaled up and the gradients down again.
        self._loss_scale = 1024.0 if plan.dtype == torch.float16 else 1.0

    def accumulate(self, batch: Batch) -> Tensor:
        """Add the gradient of the batch's mean loss, a micro-batch at a time, and return that loss."""
        mean = torch.zeros((), device=self._plan.device)
        for part in batch.split(self._plan.micro_batch_size):
            # Dividing by the whole batch's count weighs every token alike, however they are split.
            loss = self._summed_loss(part) / batch.scored
            (loss * self._loss_scale).backward()
            mean += loss.detach()
        return mean

    def update(self, step: int, rate_scale: float) -> Tensor:
        """Take the optimizer's step. Returns the norm of the gradient before clipping."""
        train = self._plan.config.train
        if self._plan.dtype == torch.float16 and not self._unscale(step):
            return torch.zeros((), device=self._plan.device)
        norm = self._optimizer.clip(train.clip)
        self._optimizer.step(rate_scale)
        if train.average:  # its window grows with the run, so the first weights are soon forgotten
            current = [weight.detach() for weight in self._trained.values()]
            torch._foreach_lerp_(list(self._average.values()), current, min(1 / (train.average * step), 1.0))
        return norm

    @torch.no_grad()
    def mean_loss(self, batch: Batch) -> float:
        """Of the weights that a checkpoint would hold, without dropout."""
        with self._published():
            total = sum(self._summed_loss(part) for part in batch.split(self._plan.micro_batch_size))
        return float(total) / batch.scored

    def weights(self) -> dict[str, Tensor]:
        """The model as others use it: averaged, and with any adapters merged in."""
        return merge_lora(self.module, self.module.state_dict() | self._average)

    def state(self) -> dict[str, Tensor]:
        """What resuming needs beyond `weights`."""
        state = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state_dict().items()}
        return state | self._own_state() | {"loss_scale": torch.tensor(self._loss_scale)}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        own = self._own_state()
        if any(name not in state or state[name].shape != tensor.shape for name, tensor in own.items()):
            raise InputError("The saved trainer state does not fit the run's config.yaml. Was that edited?")
        for name, tensor in own.items():
            tensor.copy_(state[name])
        if self._plan.dtype == torch.float16:
            self._loss_scale = float(state["loss_scale"])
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

    def _summed_loss(self, batch: Batch) -> Tensor:
        device = self._plan.device
        inputs, targets = (torch.from_numpy(ids).contiguous().to(device) for ids in batch)
        with autocast(device, self._plan.dtype):
            return summed_loss(self.module, inputs, targets)

    def _unscale(self, step: int) -> bool:
        """False if the gradients overflowed: the step is then skipped, and the scale halved."""
        gradients = [weight.grad for weight in self._trained.values() if weight.grad is not None]
        torch._foreach_div_(gradients, self._loss_scale)
        if not self._optimizer.clip(0).isfinite():
            self.module.zero_grad()
            self._loss_scale /= 2
            return False
        if step % 500 == 0:
            self._loss_scale *= 2
        return True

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
