"""Quantisation: turning a model's matrices into the small integers that model/quantized.py describes."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.select import open_engine
from gptcli.errors import InputError, notes
from gptcli.model.quantized import (
    TILE,
    Quantization,
    by_tile,
    check_quantizable,
    cubed,
    pack,
    quantized_layers,
)
from gptcli.model.shapes import Packing
from gptcli.quantization.calibration import (
    LayerStatistics,
    Sensitivity,
    calibrate,
    check_finite,
    head_name,
    probe_statistics,
    sensitivities,
    workers,
)
from gptcli.quantization.calibration_text import in_windows, own_text, token_count, users_text
from gptcli.quantization.options import check_calibration
from gptcli.quantization.rounding import (
    Hessian,
    choose_roots,
    fitting_scales,
    in_groups,
    round_to_nearest,
    round_with_feedback,
)

_WEIGHTS_PER_SLICE = 2**17  # worked on together, within the CPU's cache
_WEIGHTS_PER_GPTQ_SLICE = 2**20  # more, as a slice takes a hundred steps in Python
# More lowers the loss, but each further quarter adds 3.3 MB to what SmolLM2-135M reads a token.
EXTRA_BITS = 3 / 4  # for each of the blocks' weights under int4, on average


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
    if kind == "int8":
        return _quantize_int8(checkpoint, probe_statistics(checkpoint))
    return _quantize_int4(checkpoint, calibration)


def calibration_windows(checkpoint: Checkpoint, calibration: str | None) -> Tensor:
    """(windows, time) ids from the text that `calibration` names. The model writes what is missing."""
    count = token_count(checkpoint.arch)
    text = [] if calibration is None else users_text(checkpoint, calibration, count)
    if calibration is None:
        notes.info(f"Calibrating int4 on {count:,} tokens that {checkpoint.source} writes itself.")
    if len(text) < count:
        writer, threads = _roughly_int8(checkpoint), torch.get_num_threads()
        with runtime.torch_threads(1):  # only the native engine gives the same bits on any number
            engine = open_engine(writer, device="cpu", threads=threads)
            text += own_text(engine, checkpoint.tokenizer, count - len(text))
    return in_windows(text, checkpoint.arch, checkpoint.tokenizer.prompt_prefix)


def _quantize_int8(checkpoint: Checkpoint, inputs: dict[str, LayerStatistics]) -> Checkpoint:
    names = list(reversed(inputs))  # the large head first
    with workers() as pool:
        layers = pool.map(lambda name: _quantize_layer(checkpoint, name, inputs[name], 8), names)
        return _with_layers(checkpoint, "int8", dict(zip(names, layers, strict=True)))


def _roughly_int8(checkpoint: Checkpoint) -> Checkpoint:
    """The model in int8 without a probe, which is good enough to write text."""
    inputs = {
        name: LayerStatistics.alike(checkpoint.weights[f"{name}.weight"].shape[1])
        for name in quantized_layers(checkpoint.arch)
    }
    return _quantize_int8(checkpoint, inputs)


def _quantize_int4(checkpoint: Checkpoint, calibration: str | None) -> Checkpoint:
    windows = calibration_windows(checkpoint, calibration)
    bits = _share_bits(checkpoint, sensitivities(checkpoint, windows)) | {head_name(checkpoint): 6}
    layers = calibrate(
        checkpoint, windows, lambda name, inputs: _quantize_layer(checkpoint, name, inputs, bits[name])
    )
    return _with_layers(checkpoint, "int4", layers)


def _share_bits(checkpoint: Checkpoint, layers: dict[str, Sensitivity]) -> dict[str, int]:
    """The bits of each layer in the blocks. Each further bit goes where it spares most harm for a weight."""
    offers = []
    for name, sensitivity in layers.items():
        with runtime.torch_threads(1):
            harm = _harm_per_weight(checkpoint.weights[f"{name}.weight"], sensitivity)
        offers += [(harm / 4**step, name) for step in range(4)]  # a bit leaves a quarter of the noise
    sizes = {name: checkpoint.weights[f"{name}.weight"].numel() for name in layers}
    bits, budget = dict.fromkeys(layers, 4), EXTRA_BITS * sum(sizes.values())
    for _, name in sorted(offers, reverse=True):
        if sizes[name] <= budget:
            bits[name] += 1
            budget -= sizes[name]
    return bits


def _harm_per_weight(matrix: Tensor, sensitivity: Sensitivity) -> float:
    """What rounding adds to the loss, up to a factor, with the columns scaled as in `quantize_matrix`."""
    squares = matrix.to(torch.float32, copy=True)
    squares.sub_(squares.mean(0)).square_()
    noise = (_relative(squares.sum(0).sqrt()) * sensitivity.variances.sqrt()).mean().square()
    return float(noise * (sensitivity.outputs @ squares.sum(1)) / matrix.numel())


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
        alike = LayerStatistics.alike(checkpoint.arch.width)
        layers["embedding"] = _quantize_layer(checkpoint, "embedding", alike, 8 if kind == "int8" else 6)
    weights = {
        name: tensor.to(torch.float32, copy=True)  # lets go of the original's file
        for name, tensor in checkpoint.weights.items()
        if name.rpartition(".")[0] not in layers
    }
    for name, state in layers.items():
        weights |= {f"{name}.{part}": tensor for part, tensor in state.items()}
    return dataclasses.replace(checkpoint, weights=weights, quantization=kind)


def packing_for(bits: int) -> Packing:
    """Below 8 bits, scales take a byte. The quarter of a bit that this saves does more good in the codes."""
    return Packing(bits, has_roots=bits < 8)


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
    if has_roots := packing_for(bits).has_roots:  # whose scales end at 1
        peaks = torch.stack([(part - mean_row).abs_().amax(0) for part in slices]).amax(0)
        column_scales *= ((peaks / column_scales).max() * 1.2 / 2 ** (bits - 1)).clamp(min=1e-12)

    codes, scales, shifts = [], [], []
    for part in slices:
        varying = part - mean_row
        if len(part) % TILE:
            varying = F.pad(varying, (0, 0, 0, -len(part) % TILE))
        groups = in_groups(varying / column_scales)
        stored = (
            choose_roots(groups, importance, bits).byte()
            if has_roots
            else fitting_scales(groups, bits).half()
        )
        scale = cubed(stored) if has_roots else stored.float()
        if hessian is None:
            integers = round_to_nearest(groups, scale, bits)
        else:
            steps = (scale * in_groups(column_scales[None])).flatten(1)[:, :columns]
            integers = in_groups(round_with_feedback(varying, steps, hessian, bits))
        codes.append(pack(integers.add_(2 ** (bits - 1)).to(torch.uint8), bits))
        scales.append(by_tile(stored))
        shifts.append((part * inputs.mean).sum(1))
    return {
        "codes": torch.cat(codes, dim=1),
        "scale_roots" if has_roots else "scales": torch.cat(scales),
        "column_scales": column_scales,
        "mean_row": mean_row,
        "center": inputs.mean,
        "bias": torch.cat(shifts) + (0 if bias is None else bias),
    }


def _relative(sizes: Tensor) -> Tensor:
    """Sizes as multiples of their mean. They have a floor, as the probe may have missed a column's use."""
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp(min=0.1)
