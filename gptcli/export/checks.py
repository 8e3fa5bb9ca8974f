"""The checks before an export: that the destination is free, and that the format can hold the model."""

import os
from pathlib import Path

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface.config import MODEL_TYPES
from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from gptcli.engines.select import native_agrees, native_is_built, native_passes_probe
from gptcli.errors import InputError, notes
from gptcli.model import edits
from gptcli.model.architecture import Architecture


def check_destination(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} exists already, and an export never overwrites. Give --out a new name.")
    nearest = next((parent for parent in out.parents if os.path.lexists(parent)), None)
    if nearest is not None and not nearest.is_dir():
        raise InputError(f"Cannot write {out}: {nearest} is not a folder. Give --out another name.")


def check_exportable(checkpoint: Checkpoint, program: str) -> None:
    if checkpoint.quantization is not None:
        raise InputError(
            f"{checkpoint.source} is quantised in gptcli's own way, which {program} cannot read. "
            "Export the model that it was made from."
        )
    if checkpoint.edits and edits.differs_from(checkpoint.edits):
        raise InputError(
            f"Cannot export {checkpoint.source}: it was trained with edited model code, which {program} "
            "does not have. Use --format gptcli, and load the result with that code."
        )
    checkpoint.check()
    load_section(SamplingConfig, "generate", checkpoint.generate)  # refuses a value that was edited in
    if obstacle := _unsupported_part(checkpoint.arch):
        raise InputError(
            f"Cannot export {checkpoint.source}: {program} has no {obstacle}. "
            "Use --format gptcli, which holds any model."
        )
    if edit := _edit_that_matters(checkpoint):
        raise InputError(
            f"Cannot export {checkpoint.source}: {edit}, and {program} would compute the model without "
            f"that edit. {'Use' if checkpoint.edits else 'Undo it, or use'} --format gptcli and load the "
            "result with this same code."
        )


def note_omissions(checkpoint: Checkpoint, program: str) -> None:
    if checkpoint.future:
        notes.warning(
            f"The future-token heads are left out, as {program} cannot use them. "
            "The model predicts the same; --format gptcli keeps them."
        )


def check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Refuse a value that is too large for `dtype`. It would become infinite, and ruin the model."""
    largest = torch.stack(tensor.aminmax()).abs().max()
    if not largest.isfinite():
        raise InputError(f"The tensor {name} holds NaN or infinity. Export an earlier checkpoint.")
    if not largest.to(dtype).isfinite():
        raise InputError(
            f"The tensor {name} holds {largest.item():g}, and this number format ends at "
            f"{torch.finfo(dtype).max:g}. Use --dtype bf16 or f32."
        )


def _edit_that_matters(checkpoint: Checkpoint) -> str | None:
    """An edit that is not known to leave the logits alone. The native engine stands for the stock model."""
    arch, edit = checkpoint.arch, edits.find_edit()
    if not native_is_built() or (edit and arch.context > edits.PROBE_CONTEXT):
        return edit  # there is no telling
    if native_passes_probe(arch) and (not edit or native_agrees(checkpoint)):
        return None
    return edit or "an edit in gptcli/model/ changes its results"


def _unsupported_part(arch: Architecture) -> str | None:
    """The part of this architecture that the other programs lack, if there is one."""
    if mixers := arch.mixers_other_than("attention"):
        return f"mixer like {mixers}"
    if arch.family == "classic":
        return (
            "causal model like the classic family, with sinusoidal positions and a norm after each addition"
        )
    norm = "layer" if arch.family == "gpt2" else "rms"
    if arch.family not in MODEL_TYPES or arch.norm != norm or not arch.norm_first:
        return "model with this mix of positions, norms and MLP"
    if arch.bias and arch.family not in ("gpt2", "llama"):
        return f"{MODEL_TYPES[arch.family][0]} block with a bias in every layer"
    if arch.sliding_layers and arch.family not in ("qwen2", "gemma3"):
        return f"{MODEL_TYPES[arch.family][0]} block with a sliding window"
    if (arch.sliding_rope_theta is None) == (arch.family == "gemma3"):
        return f"{MODEL_TYPES[arch.family][0]} block with these rotary frequencies in its sliding layers"
    if arch.family == "gpt2" and arch.kv_heads != arch.heads:
        return "GPT-2 whose heads share keys and values (model.kv_heads)"
    if arch.family == "gpt2" and arch.heads * arch.head_dim != arch.width:
        return "GPT-2 whose heads do not add up to its width"
    return None
