"""Repacking a GGUF file's quantised matrices into our layout, with as little change as that allows.

Our group of 32 weights is a scale times integers, as a block of Q8_0, Q5_0 or Q4_0 is, so those come over
unchanged. The other types have offsets, shorter blocks or tables. They are rounded again, to about two bits
more than they have, which adds about a sixteenth to the squared error that they came with.
"""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import as_tensor, block_types_of, entries
from gptcli.errors import InputError
from gptcli.model.quantized import check_quantizable, pack
from gptcli.model.shapes import GROUP, TILE, model_tensors
from gptcli.quantization.options import repacked_bits, repacked_kind
from gptcli.quantization.rounding import in_groups, round_to_nearest

# The integers that a block's largest weight may have been, likeliest first.
_EXTREMES = {
    "Q8_0": (127, 128),
    "Q5_0": (16, 15, 14, 13, 12),
    "Q4_0": (8, 7, 6, 5, 4, 3, 2, 1),
    "TQ1_0": (1,),
    "TQ2_0": (1, 2),
}
_SCALES_TRIED = 4  # for the other types
_WEIGHTS_PER_SLICE = 2**18  # worked on together, within the CPU's cache


@torch.no_grad()
def repack(checkpoint: Checkpoint) -> Checkpoint:
    check_quantizable(checkpoint.arch)
    stored, kinds = entries(checkpoint.weights), block_types_of(checkpoint.weights)
    layers = [name.removesuffix(".codes") for name in model_tensors(checkpoint.arch, {}) if ".codes" in name]
    weights: dict[str, Tensor] = {}
    for layer in layers:
        state = _repack_matrix(as_tensor(stored[f"{layer}.weight"]), kinds[f"{layer}.weight"])
        if not state["scales"].isfinite().all():
            raise InputError(f"{checkpoint.source} is damaged: {layer} holds NaN or infinity.")
        weights |= {f"{layer}.{part}": tensor for part, tensor in state.items()}
    for name in stored.keys() - {f"{layer}.weight" for layer in layers}:  # which includes any biases
        weights[name] = as_tensor(stored[name]).to(torch.float32, copy=True)
    return dataclasses.replace(checkpoint, weights=weights, quantization=repacked_kind(kinds))


def _repack_matrix(matrix: Tensor, kinds: list[str]) -> dict[str, Tensor]:
    """The state of a `QuantizedLinear`. `kinds` are the types of the tensors that the matrix stacks."""
    (rows, columns), bits = matrix.shape, repacked_bits(kinds)
    widest = range(2 ** (bits - 1), 2 ** (bits - 1) - _SCALES_TRIED, -1)
    extremes = list(dict.fromkeys(extreme for kind in kinds for extreme in _EXTREMES.get(kind, widest)))
    codes, scales = [], []
    for part in matrix.split(TILE * math.ceil(_WEIGHTS_PER_SLICE / (TILE * columns))):
        groups = in_groups(F.pad(part.float(), (0, 0, 0, -len(part) % TILE)))
        scale = _best_scales(groups.reshape(-1, GROUP), extremes, bits).view(len(groups), -1, 1)
        codes.append(pack(round_to_nearest(groups, scale, bits).add_(2 ** (bits - 1)).to(torch.uint8), bits))
        scales.append(scale.view(-1, TILE, groups.shape[1]).transpose(1, 2).half())
    return {
        "codes": torch.cat(codes, dim=1),
        "scales": torch.cat(scales).contiguous(),
        "column_scales": torch.ones(columns),
        "mean_row": torch.zeros(columns),
        "center": torch.zeros(columns),
        "bias": torch.zeros(rows),
    }


def _best_scales(groups: Tensor, extremes: list[int], bits: int) -> Tensor:
    """For each group, the scale with the least error of those that make its largest weight an extreme."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    largest = torch.where(-low > high, low, high)
    best, least = largest.clone(), torch.full_like(largest, math.inf)
    for extreme in extremes:
        scale = (largest / -extreme).half().float()  # codes reach one further below zero than above it
        error = round_to_nearest(groups, scale, bits).mul_(scale).sub_(groups).square_().sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.fmin(error, least)
        if not least.any():
            break
    return best
