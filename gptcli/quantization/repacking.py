"""Repacking a GGUF file's quantised matrices into our layout, with as little change as that allows.

Our group of 32 weights is a scale times integers, as a block of Q8_0, Q5_0 or Q4_0 is, so those come over
unchanged. With a midpoint for each group, so do Q4_K, Q5_K, Q4_1 and Q5_1, but for rounding to float16.
The other types have shorter blocks or tables, and are rounded again, to one or two bits more than they have.
Each further bit leaves a quarter as much of that second error.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import as_tensor, block_types_of, entries
from gptcli.errors import InputError
from gptcli.model.quantized import by_tile, check_quantizable, pack, quantized_layers
from gptcli.model.shapes import TILE
from gptcli.quantization.options import repacked_bits, repacked_kind
from gptcli.quantization.rounding import fitting_scales, in_groups, round_to_nearest, rounding_errors

# The integers that a block's largest weight may have been, likeliest first.
_EXTREMES = {
    "Q8_0": (127, 128),
    "Q5_0": (16, 15, 14, 13, 12),
    "Q4_0": (8, 7, 6, 5, 4, 3, 2, 1),
    "TQ1_0": (1,),
    "TQ2_0": (1, 2),
}
_WITH_OFFSETS = {"Q4_K", "Q4_1", "Q5_K", "Q5_1"}
_SCALES_TRIED = 4  # for the other types
_WEIGHTS_PER_SLICE = 2**18  # worked on together, within the CPU's cache


@torch.no_grad()
def repack(checkpoint: Checkpoint) -> Checkpoint:
    check_quantizable(checkpoint.arch)
    stored, kinds = entries(checkpoint.weights), block_types_of(checkpoint.weights)
    layers = quantized_layers(checkpoint.arch)
    weights: dict[str, Tensor] = {}
    for layer in layers:
        state = _repack_matrix(as_tensor(stored[f"{layer}.weight"]), kinds[f"{layer}.weight"])
        if not all(state[part].isfinite().all() for part in state.keys() & {"scales", "midpoints"}):
            raise InputError(f"{checkpoint.source} is damaged: {layer} holds NaN or infinity.")
        weights |= {f"{layer}.{part}": tensor for part, tensor in state.items()}
    for name in stored.keys() - {f"{layer}.weight" for layer in layers}:  # which includes any biases
        weights[name] = as_tensor(stored[name]).to(torch.float32, copy=True)
    return dataclasses.replace(checkpoint, weights=weights, quantization=repacked_kind(kinds))


def _repack_matrix(matrix: Tensor, kinds: list[str]) -> dict[str, Tensor]:
    """The state of a `QuantizedLinear`. `kinds` are the types of the tensors that the matrix stacks."""
    (rows, columns), bits = matrix.shape, repacked_bits(kinds)
    has_midpoints = bits < 6 and not _WITH_OFFSETS.isdisjoint(kinds)  # a finer grid does without them
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for part in matrix.split(TILE * math.ceil(_WEIGHTS_PER_SLICE / (TILE * columns))):
        groups = in_groups(F.pad(part.float(), (0, 0, 0, -len(part) % TILE)))
        scales, midpoints = (
            _spanning_grids(groups, bits) if has_midpoints else _symmetric_grids(groups, kinds, bits)
        )
        integers = round_to_nearest(groups - midpoints, scales, bits)
        parts["codes"].append(pack(integers.add_(2 ** (bits - 1)).to(torch.uint8), bits))
        parts["scales"].append(by_tile(scales.half()))
        if has_midpoints:
            parts["midpoints"].append(by_tile(midpoints.half()))
    return {name: torch.cat(each, dim=int(name == "codes")) for name, each in parts.items()} | {
        "column_scales": torch.ones(columns),
        "mean_row": torch.zeros(columns),
        "center": torch.zeros(columns),
        "bias": torch.zeros(rows),
    }


def _symmetric_grids(groups: Tensor, kinds: list[str], bits: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and midpoint, such that the midpoint is 0 and its largest weight an extreme."""
    widest = range(2 ** (bits - 1), 2 ** (bits - 1) - _SCALES_TRIED, -1)
    extremes = dict.fromkeys(extreme for kind in kinds for extreme in _EXTREMES.get(kind, widest))
    at_one = fitting_scales(groups, 1)  # which makes the largest weight -1
    scales = _best_scales(groups, ((at_one / extreme).half().float() for extreme in extremes), bits)
    return scales, torch.zeros_like(scales)


def _spanning_grids(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and midpoint, such that its lowest weight has the code 0."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    most = 2**bits - 1  # a group that spans under half as many steps also fits a grid of half its step
    candidates = ((high - low) / steps for steps in range(most, most // 2, -1))
    scales = _best_scales(groups - low, candidates, bits + 1)  # whose codes from 0 up are ours
    return scales, low + 2 ** (bits - 1) * scales


def _best_scales(groups: Tensor, candidates: Iterable[Tensor], bits: int) -> Tensor:
    """For each group, the candidate scale that rounds it with the least error."""
    best, least = torch.tensor(math.nan), torch.tensor(math.inf)
    for scale in candidates:
        error = rounding_errors(groups, scale, bits)
        best, least = torch.where(error < least, scale, best), torch.fmin(error, least)
        if not least.any():
            break
    return best
