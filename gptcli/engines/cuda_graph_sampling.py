"""The sampler's steps over whole rows, with fixed shapes, so that logits need not leave the GPU.

`gptcli.sampling` stays the definition: the tests hold these ids to the ones that it draws.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gptcli import sampling

_ORDINARY_TEMPERATURES = (1e-6, 1e6)


def choose_on_device(
    logits: Tensor, uniform: Sequence[float], *, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    """An id for each row of (rows, vocab) logits. The host waits once, after all the work is queued."""
    largest, ids = logits.max(-1, keepdim=True)
    is_ordinary = temperature == 0 or _ORDINARY_TEMPERATURES[0] < temperature < _ORDINARY_TEMPERATURES[1]
    if temperature and is_ordinary:
        weights = ((logits - largest) / temperature).exp().double()  # the likeliest token has weight 1
        if top_k or top_p < 1:
            weights = _keep_likeliest(logits, weights, top_k, top_p)
        if min_p:
            weights = weights.where(weights >= min_p, 0)
        ids = _draw(weights, torch.tensor(uniform, dtype=torch.float64).to(logits.device, non_blocking=True))
    if is_ordinary and largest.isfinite().all():
        return ids.flatten()
    # Broken logits and extreme temperatures are left to the definition.
    chosen = sampling.choose(logits, uniform, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    return torch.tensor(chosen, device=logits.device)


def _keep_likeliest(logits: Tensor, weights: Tensor, top_k: int, top_p: float) -> Tensor:
    order = logits.argsort(dim=-1, descending=True, stable=True)[:, : top_k or None]  # ties: the lower id
    ranked = weights.gather(-1, order)
    if top_p < 1:
        running = ranked.cumsum(-1)
        ranked = ranked.where(running - ranked < top_p * running[:, -1:], 0)  # with the one that crosses
    return torch.zeros_like(weights).scatter_(-1, order, ranked)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    # A parallel sum may round upwards at a weight of 0, so such places are ruled out by name.
    running = weights.cumsum(-1).where(weights > 0, 0)
    reached = running >= (1 - uniform[:, None]) * running.amax(-1, keepdim=True)
    return reached.byte().argmax(-1)  # the first
