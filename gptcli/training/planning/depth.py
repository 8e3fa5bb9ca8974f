"""Choosing how many of a base model's first layers a classifier keeps.

The topic of a text shows in the first few layers. Its tone, or how two sentences relate, shows only later.
A linear probe tells the two kinds of task apart in seconds (Alain and Bengio, 2016).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint, weights_for
from gptcli.config.schema import TrainConfig
from gptcli.data.batches import IGNORED, LabelBatch
from gptcli.model.transformer import Transformer
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import open_backend, with_engine
from gptcli.training.objective import ForwardPass, Objective

_PENALTIES = (0.5, 2, 5, 15)  # of the ridge regression, for each feature; the best one counts
_ROWS_AT_ONCE = 64


def first_layers(base: Checkpoint, layers: int) -> Checkpoint:
    """The model cut to its first layers, and without a language-model head of its own."""
    arch = replace(base.arch.with_only_layers(range(layers)), tied_head=True)
    return replace(base, arch=arch, weights=weights_for(arch, base.weights), future={})


class _MeanPooling(Objective):
    """Keeps each text's mean hidden state, and its class."""

    def __init__(self, model: Transformer) -> None:
        super().__init__(model.requires_grad_(False))
        self.states: list[Tensor] = []
        self.classes: list[Tensor] = []

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        present = (targets != IGNORED)[..., None]
        states = (run.hidden(inputs).float() * present).sum(1) / present.sum(1)
        self.states.append(states.cpu())
        self.classes.append(targets[:, 0].cpu())
        return states.new_zeros(())


def probe(model: Checkpoint, batch: LabelBatch, train: TrainConfig, device: torch.device) -> float:
    """How well a linear map of the model's mean-pooled states predicts these rows' classes, as R²."""
    execution = Execution(device=device, micro_batch_size=_ROWS_AT_ONCE)
    execution = with_engine(execution, train.engine, train.precision, model.arch, quiet=True)
    pooling = _MeanPooling(model.build_module(keep_bf16=execution.engine == "native"))
    open_backend(pooling, execution).validation_loss(batch)
    return leave_one_out_r2(torch.cat(pooling.states), torch.cat(pooling.classes))


def leave_one_out_r2(states: Tensor, classes: Tensor, penalties: Sequence[float] = _PENALTIES) -> float:
    """The R² of a ridge regression onto one-hot classes, each row predicted from all the others.

    That needs no refitting: leaving a row out divides its residual by one less its leverage.
    """
    x, y = states.double(), F.one_hot(classes.unique(return_inverse=True)[1]).double()
    x, y = (x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-9), y - y.mean(0)
    if not (y.any() and x.isfinite().all()):
        return 0.0
    directions, sizes, _ = torch.linalg.svd(x, full_matrices=False)
    along, least = directions.T @ y, math.inf
    for penalty in penalties:
        kept = sizes**2 / (sizes**2 + penalty * x.shape[1])
        leverage = (directions**2 * kept).sum(1, keepdim=True) + 1 / len(x)
        residuals = (y - directions @ (kept[:, None] * along)) / (1 - leverage)
        least = min(least, float(residuals.square().sum()))
    return 1 - least / float(y.square().sum())
