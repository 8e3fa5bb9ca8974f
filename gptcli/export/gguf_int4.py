"""Rounding weights to llama.cpp's Q4_0 by GPTQ. Unlike our int4, it has only 4-bit codes and their scales."""

from dataclasses import replace

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.model.shapes import GROUP
from gptcli.quantization.calibration import LayerStatistics, calibrate, check_finite
from gptcli.quantization.quantize import calibration_windows
from gptcli.quantization.rounding import Hessian, choose_scales, in_groups, round_with_feedback


def with_q4_0_blocks(checkpoint: Checkpoint, calibration: str | None) -> Checkpoint:
    """The checkpoint with the blocks' matrices as Q4_0 bytes, where their rows are whole groups."""

    def packed(name: str, inputs: LayerStatistics) -> Tensor:
        matrix = checkpoint.weights[f"{name}.weight"]
        if not name.startswith("blocks.") or matrix.shape[1] % GROUP:
            return matrix
        assert inputs.covariance is not None
        matrix = matrix.float()
        hessian = Hessian.of(inputs.covariance, matrix.norm(dim=0), inputs.mean)
        groups, importance = in_groups(matrix), hessian.spread.square().view(-1, GROUP)
        scales = choose_scales(groups, importance, 4).half()
        check_finite(checkpoint, name, [scales])
        integers = round_with_feedback(matrix, scales.expand_as(groups).flatten(1).float(), hessian, 4)
        # A group is its float16 scale, and then bytes that each hold code i below code i + 16.
        low, high = in_groups(integers + 8).to(torch.uint8).chunk(2, dim=-1)
        return torch.cat((scales.view(torch.uint8), low | high << 4), dim=-1).flatten(1)

    matrices = calibrate(checkpoint, calibration_windows(checkpoint, calibration), packed)
    weights = dict(checkpoint.weights) | {f"{name}.weight": matrix for name, matrix in matrices.items()}
    return replace(checkpoint, weights=weights)
