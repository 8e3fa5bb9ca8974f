"""The checks that another program's format can hold a model."""

from collections.abc import Mapping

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

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The `Architecture.features` that each family has in the other programs.
_FEATURES = {
    "granite": ("multipliers",),
    "granite4": ("multipliers",),
    "lfm2": ("short_conv",),
    "qwen3_5": ("delta_net", "attention_gate", "partial_rope"),
}


def refusal(checkpoint: Checkpoint, reason: str, formats: str = "hf or gptcli") -> InputError:
    return InputError(f"Cannot export {checkpoint.source}: {reason}. Use --format {formats}.")


def check_no_classifier(checkpoint: Checkpoint, program: str) -> None:
    if checkpoint.classes:
        reason = f"it is a classifier, which `gptcli classify` runs, and {program} would lose its head"
        raise refusal(checkpoint, reason)


def check_exportable(checkpoint: Checkpoint, program: str) -> None:
    if checkpoint.quantization is not None:
        raise InputError(
            f"{checkpoint.source} is quantised in gptcli's own way, which {program} cannot read. "
            "Export the model that it was made from."
        )
    if checkpoint.edits and edits.differs_from(checkpoint.edits):
        reason = f"it was trained with edited model code, which {program} does not have"
        raise refusal(checkpoint, reason, "gptcli, and load the result with that code")
    checkpoint.check()
    load_section(SamplingConfig, "generate", checkpoint.generate)  # refuses a value that was edited in
    if obstacle := _unsupported_part(checkpoint.arch):
        raise refusal(checkpoint, f"{program} has no {obstacle}", "gptcli, which holds any model")
    if edit := _edit_that_matters(checkpoint):
        reason = f"{edit}, and {program} would compute the model without that edit"
        way_out = "gptcli and load the result with this same code"
        raise refusal(checkpoint, reason, way_out if checkpoint.edits else f"{way_out}, or undo the edit")
    if checkpoint.future:
        notes.warning(
            f"The future-token heads are left out, as {program} cannot use them. "
            "The model predicts the same; --format gptcli keeps them."
        )


def converted(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        check_range(name, tensor, DTYPES[dtype])
    return {name: tensor.to(DTYPES[dtype]) for name, tensor in tensors.items()}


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
    """A description of any edit to the model's code that may change its logits, or None."""
    arch, edit = checkpoint.arch, edits.find_edit(checkpoint.arch)
    if not native_is_built() or (edit and arch.context > edits.PROBE_CONTEXT):
        return edit  # there is no telling
    if native_passes_probe(arch) and (not edit or native_agrees(checkpoint)):
        return None
    return edit or "an edit in gptcli/model/ changes its results"


def _unsupported_part(arch: Architecture) -> str | None:
    """The part of this architecture that the other programs lack, if there is one."""
    if mixers := arch.features_other_than(*_FEATURES.get(arch.family, ())):
        return f"mixer like {mixers}"
    if arch.family == "classic":
        return "model like the classic family, with sinusoidal positions and a norm after each addition"
    norm = "layer" if arch.family == "gpt2" else "rms"
    if arch.family not in MODEL_TYPES or arch.norm != norm or not arch.norm_first:
        return "model with this mix of positions, norms and MLP"
    if arch.bias and arch.family not in ("gpt2", "llama", "granite"):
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
