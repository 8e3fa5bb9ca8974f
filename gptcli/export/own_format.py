"""Exporting a model as a checkpoint of gptcli's own, as it is, quantised, or in another float type."""

from dataclasses import replace
from pathlib import Path

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import save_checkpoint
from gptcli.errors import InputError, notes
from gptcli.export.checks import converted
from gptcli.model.edits import find_edit
from gptcli.model.shapes import Quantization
from gptcli.quantization.quantized_cache import quantize_once


def export_checkpoint(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None,
    quantize: Quantization | None,
    calibration: str | None,
) -> None:
    checkpoint = replace(checkpoint, adapters=None)  # its weights have them merged in
    checkpoint.check()
    if quantize is not None:
        checkpoint = quantize_once(checkpoint, quantize, torch.get_num_threads(), calibration)
    elif dtype is not None:
        if stored := checkpoint.quantization:
            raise InputError(f"{checkpoint.source} is stored as {stored}. Leave out --dtype.")
        weights, future = converted(checkpoint.weights, dtype), converted(checkpoint.future, dtype)
        checkpoint = replace(checkpoint, weights=weights, future=future)
    save_checkpoint(out, checkpoint)
    if edit := find_edit(checkpoint.arch):
        notes.warning(f"{out} holds weights and no code. Load it with this same code, in which {edit}.")
