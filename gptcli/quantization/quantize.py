"""Quantisation: turning a model's matrices into the small integers that model/quantized.py describes."""

import dataclasses
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.select import open_engine
from gptcli.errors import InputError, notes
from gptcli.model.quantized import TILE, Quantization, QuantizedLinear, check_quantizable, pack
from gptcli.quantization.calibration import (
    LayerStatistics,
    calibrate,
    check_finite,
    head_name,
    probe_statistics,
    sensitivities,
)
from gptcli.quantization.calibration_text import in_windows, own_text, token_count, users_text
from gptcli.quantization.options import check_calibration
from gptcli.quantization.rounding import (
    Hessian,
    choose_scales,
    in_groups,
    round_to_nearest,
    round_with_feedback,
)

_WEIGHTS_PER_SLICE = 2**17  # worked on together, within the CPU's cache
_WEIGHTS_PER_GPTQ_SLICE = 2**22  # more, as each column of a slice takes a step in Python
# A larger share lowers the loss, but each further eighth adds 3.3 MB to what SmolLM2-135M reads a token.
SHARE_AT_SIX_BITS = 1 / 4  # of the blocks' weights, under int4


@torch.no_grad()
def quantize_checkpoint(
    checkpoint: Checkpoint, kind: Quantization, calibration: str | None = None
) -> Checkpoint:
    """Quantise a model. `calibration` names the text for int4; without it, the model writes its own."""
    check_calibration(kind, calibration)
    if checkpoint.quantization == kind and calibration is None:
        return checkpoint
    if checkpoint.quantization is not None:
        raise InputError(
            f"{checkpoint.source} is stored as {checkpoint.quantization} and cannot be quantised again. "
            "Leave out --quantize and --calibration, or start from the unquantised model."
        )
    check_quantizable(checkpoint.arch)
    return _quantize_int8(checkpoint) if kind == "int8" else _quantize_int4(checkpoint, calibration)


def calibration_windows(checkpoint: Checkpoint, calibration: str | None) -> Tensor:
    """(windows, time) ids from the text that `calibration` names. The model writes what is missing."""
    count = token_count(checkpoint.arch)
    text = [] if calibration is None else users_text(checkpoint, calibration, count)
    if calibration is None:
        notes.info(f"Calibrating int4 on {count:,} tokens that {checkpoint.source} writes itself.")
    if len(text) < count:
        writer, threads = _quantize_int8(checkpoint), torch.get_num_threads()
        with runtime.torch_threads(1):  # only the native engine gives the same bits on any number
            engine = open_engine(writer, device="cpu", threads=threads)
            text += own_text(engine, checkpoint.tokenizer, count - len(text))
    return in_windows(text, checkpoint.arch, checkpoint.tokenizer.prompt_prefix)


def _quantize_int8(checkpoint: Checkpoint) -> Checkpoint:
    layers = {
        name: _quantize_layer(checkpoint, name, inputs, 8)
        for name, inputs in probe_statistics(checkpoint).items()
    }
    return _with_layers(checkpoint, "int8", layers)


class _Candidate(NamedTuple):
    """A layer rounded to four bits, with the cost that decides whether it gets six instead."""

    state: dict[str, Tensor]
    harm_per_weight: float
    inputs: LayerStatistics


def _quantize_int4(checkpoint: Checkpoint, calibration: str | None) -> Checkpoint:
    windows = calibration_windows(checkpoint, calibration)
    sensitivity = sensitivities(checkpoint, windows)

    def candidate(name: str, inputs: LayerStatistics) -> _Candidate:
        is_head = name == head_name(checkpoint)
        state = _quantize_layer(checkpoint, name, inputs, 6 if is_head else 4)
        matrix = checkpoint.weights[f"{name}.weight"]
        harm = 0 if is_head else sensitivity[name] @ _output_noise(matrix, state, inputs) / matrix.numel()
        return _Candidate(state, float(harm), inputs._replace(covariance=None))

    candidates = calibrate(checkpoint, windows, candidate)
    layers = {name: found.state for name, found in candidates.items()}
    sizes = {name: checkpoint.weights[f"{name}.weight"].numel() for name in sensitivity}
    budget = SHARE_AT_SIX_BITS * sum(sizes.values())
    for name in sorted(sizes, key=lambda name: -candidates[name].harm_per_weight):
        budget -= sizes[name]
        if budget >= 0:  # six bits leave a sixteenth of the error, too little to be worth compensating
            layers[name] = _quantize_layer(checkpoint, name, candidates[name].inputs, 6)
    return _with_layers(checkpoint, "int4", layers)


def _output_noise(matrix: Tensor, state: dict[str, Tensor], inputs: LayerStatistics) -> Tensor:
    """The variance that rounding adds to each output."""
    layer = QuantizedLinear(matrix.shape[0], matrix.shape[1], len(state["codes"]))
    layer.load_state_dict(state, assign=True)
    errors = layer.read_rows(torch.arange(len(matrix))) - matrix
    assert inputs.covariance is not None
    return (errors @ inputs.covariance * errors).sum(1)


def _quantize_layer(
    checkpoint: Checkpoint, name: str, inputs: LayerStatistics, bits: int
) -> dict[str, Tensor]:
    weights = checkpoint.weights
    state = quantize_matrix(weights[f"{name}.weight"], weights.get(f"{name}.bias"), inputs, bits)
    check_finite(checkpoint, name, list(state.values()))
    return state


def _with_layers(
    checkpoint: Checkpoint, kind: Quantization, layers: dict[str, dict[str, Tensor]]
) -> Checkpoint:
    if "embedding" not in layers:  # it is only looked up, so all its columns count alike
        alike = LayerStatistics(torch.zeros(checkpoint.arch.width), torch.ones(checkpoint.arch.width))
        layers["embedding"] = _quantize_layer(checkpoint, "embedding", alike, 8 if kind == "int8" else 6)
    weights = {
        name: tensor.to(torch.float32, copy=True)  # lets go of the original's file
        for name, tensor in checkpoint.weights.items()
        if name.rpartition(".")[0] not in layers
    }
    for name, state in layers.items():
        weights |= {f"{name}.{part}": tensor for part, tensor in state.items()}
    return dataclasses.replace(checkpoint, weights=weights, quantization=kind)


def quantize_matrix(
    matrix: Tensor, bias: Tensor | None, inputs: LayerStatistics, bits: int
) -> dict[str, Tensor]:
    """The state of a `QuantizedLinear`. With the inputs' covariance, it is rounded by GPTQ."""
    rows, columns = matrix.shape
    weights_per_slice = _WEIGHTS_PER_SLICE if inputs.covariance is None else _WEIGHTS_PER_GPTQ_SLICE
    slices = matrix.split(TILE * math.ceil(weights_per_slice / (TILE * columns)))
    mean_row = torch.stack([part.float().sum(0) for part in slices]).sum(0) / rows
    squares = torch.stack([(part - mean_row).square_().sum(0) for part in slices]).sum(0)
    sizes = _relative(squares.sqrt())
    hessian = None if inputs.covariance is None else Hessian.of(inputs.covariance, sizes)
    # Stretching a column that meets large inputs shrinks its share of the error. This balance gives
    # the least in all (compare Lin et al., "AWQ", and Xiao et al., "SmoothQuant", both 2023).
    spread = _relative(inputs.spread if hessian is None else hessian.spread)
    column_scales = (sizes / spread).sqrt()
    importance = in_groups((spread * column_scales).square()[None])[0]

    codes, scales, shifts = [], [], []
    for part in slices:
        varying = part - mean_row
        if len(part) % TILE:
            varying = F.pad(varying, (0, 0, 0, -len(part) % TILE))
        groups = in_groups(varying / column_scales)
        scale = choose_scales(groups, importance, bits).half()
        if hessian is None:
            integers = round_to_nearest(groups, scale.float(), bits)
        else:
            steps = scale.expand_as(groups).flatten(1)[:, :columns] * column_scales
            integers = in_groups(round_with_feedback(varying, steps, hessian, bits))
        codes.append(pack(integers.add_(2 ** (bits - 1)).to(torch.uint8), bits))
        scales.append(scale.reshape(-1, TILE, groups.shape[1]).transpose(1, 2))
        shifts.append((part * inputs.mean).sum(1))
    return {
        "codes": torch.cat(codes, dim=1),
        "scales": torch.cat(scales).contiguous(),
        "column_scales": column_scales,
        "mean_row": mean_row,
        "center": inputs.mean,
        "bias": torch.cat(shifts) + (0 if bias is None else bias),
    }


def _relative(sizes: Tensor) -> Tensor:
    """Sizes as multiples of their mean. They have a floor, as the probe may have missed a column's use."""
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp(min=0.1)
