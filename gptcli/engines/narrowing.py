"""Picking each row's likeliest tokens on the device, so that the host need not work through every logit."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from gptcli.engines.base import CANDIDATES, Candidates


def narrow(logits: Tensor, temperatures: tuple[float, ...], banned: tuple[int, ...]) -> list[Candidates]:
    """The candidates of each row of float32 logits. They come to the host in one copy."""
    log_total = logits.logsumexp(1, keepdim=True)
    allowed = logits.index_fill(1, _on_device(banned, torch.int64, logits.device), -math.inf)
    ids = allowed.topk(CANDIDATES, sorted=False).indices.sort().values  # (rows, candidates)
    values = allowed.gather(1, ids)
    # The weights of the other tokens, by the sampler's own steps.
    allowed.scatter_(1, ids, -math.inf).sub_(values.amax(1, keepdim=True))
    allowed.div_(_on_device(temperatures, torch.float32, logits.device)[:, None])
    rest = allowed.exp_().sum(1, keepdim=True, dtype=torch.float64)
    packed = torch.cat([part.double() for part in (ids, values, log_total, rest)], 1).cpu().numpy()
    return [
        Candidates(
            row[:CANDIDATES].astype(np.int64),
            row[CANDIDATES:-2].astype(np.float32),
            row.item(-2),
            row.item(-1),
            functools.partial(_whole_row, logits, index),
        )
        for index, row in enumerate(packed)
    ]


def _whole_row(logits: Tensor, index: int) -> np.ndarray:
    return logits[index].cpu().numpy()


@functools.lru_cache(maxsize=16)  # a copy to the device would wait for the step that it is running
def _on_device(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
