"""Sampling partly on the GPU, so that the host gets a few candidates and not every logit.

The device applies the bias and penalties. For a sampler with a filter, it then sends the likeliest tokens.
For one without, it finds the token at which the cumulative probability reaches the draw's random number.
Where that does not settle which token the host's sampler would choose, the host gets the whole row.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gptcli.engines.base import CANDIDATES, Drawn, NextDraw
from gptcli.engines.cuda_graphs import Graphs


def draw(logits: Tensor, draws: Sequence[NextDraw], graphs: Graphs) -> list[Drawn]:
    """The draw from each row of these float32 logits. It waits for the device once."""
    drawn: list[Drawn] = []
    for row, packed in enumerate(narrowed(logits, draws, graphs).cpu().numpy()):
        drawn.append(_settled(packed, draws[row]) or logits[row].cpu().numpy())
    return drawn


def narrowed(logits: Tensor, draws: Sequence[NextDraw], graphs: Graphs) -> Tensor:
    """The device's part, from logits to one packed tensor. It has fixed shapes, and never waits."""
    changes, entries = _corrections(draws)
    rows = [(each.sampler.temperature, *each.sampler.bounds(each.uniform)) for each in draws]
    inputs = logits, torch.tensor(rows, dtype=torch.float64), *entries
    filtered = frozenset(each.sampler.has_filter for each in draws)
    if len(draws) > 1:  # a batch has too many shapes to record, and shares the cost of launching
        return _narrow(changes, filtered, *(each.to(logits.device, non_blocking=True) for each in inputs))
    return graphs.run((changes, filtered), partial(_narrow, changes, filtered), *inputs)


def _narrow(
    changes: Sequence[Callable],
    filtered: frozenset[bool],
    logits: Tensor,
    settings: Tensor,
    *corrections: Tensor,
) -> Tensor:
    processed = logits.clone()
    for change, entries in zip(changes, corrections, strict=True):
        places = entries[:, :2].long().unbind(1)
        processed[places] = change(processed[places], entries[:, 2].float())
    # The sampler's own steps, so that only `exp` may round differently.
    weights = (processed - processed.amax(1, keepdim=True)).div_(settings[:, :1].float()).exp_()
    total = weights.sum(1, keepdim=True, dtype=torch.float64)
    ids = settings.new_zeros((len(logits), 2), dtype=torch.int64)  # the tokens at the draw's two bounds
    if False in filtered:
        ids = torch.searchsorted(weights.cumsum(1, dtype=torch.float64), settings[:, 1:] * total)
        ids.clamp_(max=logits.shape[1] - 1)
    if True in filtered:
        ids = torch.cat((ids, processed.topk(CANDIDATES, sorted=False).indices.sort().values), 1)
    rest = total - weights.gather(1, ids[:, 2:]).sum(1, keepdim=True, dtype=torch.float64)
    logprobs = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    return torch.cat([part.double() for part in (rest, ids, processed.gather(1, ids), logprobs)], 1)


def _settled(packed: np.ndarray, next_draw: NextDraw) -> tuple[int, float] | None:
    """The drawn token and its log-probability, or None if the host needs the whole row of logits."""
    rest, (ids, logits, logprobs) = packed.item(0), packed[1:].reshape(3, -1)
    if next_draw.sampler.has_filter:
        ids, logprobs = ids[2:], logprobs[2:]
        place = next_draw.sampler.choose_among(logits[2:].astype(np.float32), rest, next_draw.uniform)
    else:
        place = 0 if ids[0] == ids[1] and np.isfinite(rest) else None
    return None if place is None else (int(ids[place]), logprobs.item(place))


def _corrections(draws: Sequence[NextDraw]) -> tuple[tuple[Callable, ...], list[Tensor]]:
    """The logit biases and penalties in order, batched: their functions, and (row, id, amount) rows."""
    batches = defaultdict(list)
    for row, each in enumerate(draws):
        for step, (_, ids, amounts, change) in enumerate(each.corrections):
            if len(ids):
                entries = np.empty((len(ids), 3))
                entries[:, 0], entries[:, 1], entries[:, 2] = row, ids, amounts
                batches[step, change].append(entries)
    keys = sorted(batches, key=lambda key: key[0])
    joined = [np.concatenate(batches[key]) for key in keys]
    # Repeats, which write the same value twice, pad each to a power of two. So shapes seldom change.
    padded = [torch.from_numpy(np.resize(each, (1 << len(each).bit_length(), 3))) for each in joined]
    return tuple(change for _, change in keys), padded
