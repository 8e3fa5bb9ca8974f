"""Writing a model as a file or folder to ship."""

import dataclasses
from pathlib import Path
from typing import Literal

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import save_checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes
from gptcli.export.checks import check_destination, check_range
from gptcli.model.edits import find_edit
from gptcli.quantization.quantized_cache import quantize_once

FloatType = Literal["f32", "f16", "bf16"]

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export(
    checkpoint: Checkpoint,
    out: Path,
    kind: Literal["hf", "peft", "gguf", "ollama", "gptcli"],
    dtype: FloatType | None,
    quantize: Literal["int8", "int4"] | None,
    sampling: SamplingConfig | None = None,
    calibration: str | None = None,
) -> None:
    """Write a checkpoint in a format. `sampling` is for Ollama's Modelfile, and `calibration` for int4."""
    check_destination(out)
    if kind == "hf":
        from gptcli.export.huggingface import export_huggingface

        export_huggingface(checkpoint, out, dtype or "f32")
    elif kind == "peft":
        from gptcli.export.peft import export_peft

        export_peft(checkpoint, out, _DTYPES[dtype or "f32"])
    elif kind == "gguf":
        from gptcli.export.gguf import export_gguf

        export_gguf(checkpoint, out, dtype or "f16", quantize, calibration)
    elif kind == "ollama":
        from gptcli.export.ollama import export_ollama

        export_ollama(checkpoint, out, dtype or "f16", quantize, sampling, calibration)
    else:
        checkpoint = dataclasses.replace(checkpoint, adapters=None)  # its weights have them merged in
        checkpoint.check()
        if quantize is not None:
            checkpoint = quantize_once(checkpoint, quantize, torch.get_num_threads(), calibration)
        elif dtype is not None:
            checkpoint = _converted(checkpoint, _DTYPES[dtype])
        save_checkpoint(out, checkpoint)
        if edit := find_edit():
            notes.warning(f"{out} holds weights and no code. Load it with this same code, in which {edit}.")


def _converted(checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
    if checkpoint.quantization is not None:
        raise InputError(f"{checkpoint.source} is stored as {checkpoint.quantization}. Leave out --dtype.")
    for name, tensor in {**checkpoint.weights, **checkpoint.future}.items():
        check_range(name, tensor, dtype)
    weights, future = (
        {name: w.to(dtype) for name, w in part.items()} for part in (checkpoint.weights, checkpoint.future)
    )
    return dataclasses.replace(checkpoint, weights=weights, future=future)
