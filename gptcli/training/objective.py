"""The interface between an objective, which defines a loss, and a backend, which runs the model for it."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

from gptcli.model.transformer import Transformer
from gptcli.training.cross_entropy import SoftTargets


class Teacher(Protocol):
    """A frozen model as a backend runs it, with the methods of `Transformer`."""

    def hidden(self, inputs: Tensor, /) -> Tensor: ...

    def logits(self, hidden: Tensor, /) -> Tensor: ...


TeacherRunner = Callable[[Transformer], Teacher]


class ForwardPass(Protocol):
    """The model as a backend runs it. Inputs and targets are (batch, time) ids; losses are sums, in nats."""

    def hidden(self, inputs: Tensor) -> Tensor:
        """The final hidden states, as from `Transformer.hidden`."""

    def head_loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> Tensor:
        """Cross-entropy of the logits of `hidden`."""

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy of each target: (batch, time), with 0 where the target is ignored."""

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """`head_loss(hidden(inputs), targets)`, which a backend may compute in one fused call."""
        return self.head_loss(self.hidden(inputs), targets)


class Objective(nn.Module):
    """A loss, with every weight that it trains. It is a module so that DDP and FSDP can wrap it.

    This base class is the next token's cross-entropy, which the native backend computes in one call.
    A submodule beside `model` is a head, and is saved in the `Checkpoint` field of the same name.
    """

    muon_prefixes: tuple[str, ...] = ("blocks.",)  # of the matrices that Muon trains
    shares_prefixes = False  # neighbouring rows begin alike, and a backend may compute that part once

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model
        self.rates: dict[str, float] = {}  # of the weights that have a peak learning rate of their own

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        """The summed loss of a micro-batch. `more` holds the further arrays of a subclass of `Batch`."""
        return run.loss(inputs, targets)

    def soft_targets(self, inputs: Tensor) -> SoftTargets | None:
        """The distribution to learn at each position, where that is not just the true token."""
        return None

    def run_teacher_with(self, runner: TeacherRunner) -> None:
        """Let a backend run any teacher in its own way."""

    def heads(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_children() if module is not self.model}

    def tensors(self) -> dict[str, Tensor]:
        """The weights that go into a checkpoint. A head's names begin with the head's own."""
        tensors = self.model.state_dict(keep_vars=True)
        for name, head in self.heads().items():
            tensors |= head.state_dict(prefix=f"{name}.", keep_vars=True)
        return tensors

    def constants(self) -> dict[str, Tensor]:
        """Tensors that the loss needs and `Method.prepare` fills in. The trainer state keeps them."""
        return {}

    def checksums(self) -> dict[str, Tensor]:
        """Checksums, by `train` key, of models that no checkpoint holds. A resume requires the same ones."""
        return {}
