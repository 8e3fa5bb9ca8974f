"""Exporting a model as one GGUF file, for llama.cpp and the programs built on it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface.config import yarn_amplitude
from gptcli.checkpoint.huggingface.tensors import to_transformers
from gptcli.errors import notes
from gptcli.export.checks import check_exportable, check_range, refusal
from gptcli.export.destination import exporting
from gptcli.export.gguf_int4 import with_q4_0_blocks
from gptcli.export.gguf_vocabulary import add_vocabulary, splits_as_qwen
from gptcli.model.architecture import Architecture
from gptcli.model.positions import inverse_frequencies, rope_tables
from gptcli.shell import quoted

_FORMATS = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "int8": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "int4": (Type.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "modern": gguf.MODEL_ARCH.QWEN3,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
}


def export_gguf(
    checkpoint: Checkpoint, out: Path, dtype: str = "f16", calibration: str | None = None
) -> None:
    """`dtype` is a float type, int8 or int4. `calibration` names the text for int4."""
    writer = build_gguf(checkpoint, out.stem, dtype, calibration)
    with exporting(out) as partial:
        write_gguf(writer, partial)


def build_gguf(checkpoint: Checkpoint, name: str, dtype: str, calibration: str | None) -> gguf.GGUFWriter:
    """The whole file in memory, so that a refusal comes before anything is written."""
    check_exportable(checkpoint, "llama.cpp")
    wanted, file_type = _FORMATS[dtype]
    # Ollama 0.24 splits the text of any "qwen3" model as Qwen does, whatever its file says. llama.cpp's
    # "dots1" with only dense layers is the same block, and for that Ollama follows the file.
    as_dots1 = checkpoint.arch.family == "modern" and not splits_as_qwen(checkpoint.tokenizer)
    if as_dots1:
        checkpoint = _untied_and_ungrouped(checkpoint)
    architecture = gguf.MODEL_ARCH.DOTS1 if as_dots1 else _ARCHITECTURES[checkpoint.arch.family]
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sampling(writer, checkpoint)
    _add_shape(writer, checkpoint.arch)
    if as_dots1:
        writer.add_leading_dense_block_count(checkpoint.arch.layers)
        writer.add_expert_feed_forward_length(0)
        writer.add_expert_shared_count(0)
        writer.add_expert_weights_scale(1.0)
    _add_sliding_window(writer, checkpoint)
    _add_rope_scaling(writer, checkpoint)
    add_vocabulary(writer, checkpoint)
    if dtype == "int4":
        checkpoint = with_q4_0_blocks(checkpoint, calibration)
    _add_tensors(writer, checkpoint, wanted)
    return writer


class _ArrayWithWriteErrors(np.ndarray):
    """An array whose failed write gives its cause, such as a full disk. NumPy's own `tofile` does not."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(np.ascontiguousarray(self).data)


def write_gguf(writer: gguf.GGUFWriter, path: Path) -> None:
    for info in writer.tensors[0].values():
        info.tensor = np.asarray(info.tensor).view(_ArrayWithWriteErrors)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def llama_cpp_command(checkpoint: Checkpoint, out: Path) -> str:
    context = checkpoint.arch.context
    model = ["-m", str(out), "-c", str(context)]
    if checkpoint.chat_template is not None:
        system = checkpoint.generate.get("system")  # the file has no place for it
        return quoted("llama-cli", *model, "--jinja", *(["-sys", system] if system else []))
    # llama.cpp rounds a short context up and writes on past ours, so the sample's length is given too.
    prompt = "The"
    room = context - len(checkpoint.tokenizer.prompt_prefix) - len(checkpoint.tokenizer.encode(prompt))
    return quoted("llama-completion", *model, "-n", max(1, min(room, 256)), "-p", prompt)


def _add_sampling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """The model's own settings, which llama.cpp takes as its defaults."""
    own = checkpoint.generate
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    for key in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if key in own:
            writer.add_float32(f"general.sampling.{names.get(key, key)}", own[key])
    if "top_k" in own:
        writer.add_int32("general.sampling.top_k", min(own["top_k"], checkpoint.arch.vocab_size))
    if "repetition_penalty" in own:  # llama.cpp would look back only 64 tokens
        writer.add_int32("general.sampling.penalty_last_n", checkpoint.arch.context)


def _add_shape(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    writer.add_context_length(arch.context)
    writer.add_block_count(arch.layers)
    writer.add_embedding_length(arch.width)
    writer.add_feed_forward_length(arch.mlp_width)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    if arch.family == "gpt2":
        writer.add_layer_norm_eps(arch.norm_eps)
        return
    writer.add_layer_norm_rms_eps(arch.norm_eps)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    writer.add_rope_dimension_count(arch.head_dim)
    writer.add_rope_freq_base(arch.rope_theta)


def _untied_and_ungrouped(checkpoint: Checkpoint) -> Checkpoint:
    """The same model with its own head, and keys and values for each query head, as "dots1" requires."""
    arch, weights = checkpoint.arch, dict(checkpoint.weights)
    weights.setdefault("head.weight", weights["embedding.weight"])
    for layer in range(arch.layers):
        name = f"blocks.{layer}.attention.qkv.weight"
        heads = weights[name].unflatten(0, (-1, arch.head_dim))
        repeated = heads[arch.heads :].repeat_interleave(arch.heads // arch.kv_heads, dim=0)
        weights[name] = torch.cat((heads[: arch.heads], repeated)).flatten(0, 1)
    return replace(checkpoint, arch=replace(arch, tied_head=False, kv_heads=arch.heads), weights=weights)


def _add_sliding_window(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """Add the window, which must be laid out as in Gemma 3, as llama.cpp and Ollama have that built in."""
    arch = checkpoint.arch
    if arch.family != "gemma3":
        lacking = "a sliding window" if arch.sliding_layers else None
    elif arch.sliding_layers != tuple(layer for layer in range(arch.layers) if (layer + 1) % 6):
        lacking = "full attention in other layers than every sixth"
    elif arch.sliding_rope_theta != 10_000:
        lacking = "a rope_local_base_freq other than 10000"
    elif arch.layers == 62:  # they take it for the 27B model
        lacking = "62 layers and our scale of the attention scores"
    else:
        writer.add_sliding_window(arch.sliding_window or arch.context)
        return
    if lacking:
        raise refusal(checkpoint, f"llama.cpp has no {arch.family} model with {lacking}")


def _add_rope_scaling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    arch, scaling = checkpoint.arch, checkpoint.arch.rope_scaling
    if scaling is None:
        return
    if scaling.kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling.factor)
    elif scaling.kind == "yarn" and (scaling.slow_turns, scaling.fast_turns) == (1, 32):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
        writer.add_rope_scaling_attn_factors(scaling.amplitude / yarn_amplitude(scaling.factor))
    elif scaling.kind == "llama3" and arch.family == "llama":
        slowdown = inverse_frequencies(arch.head_dim, arch.rope_theta) / rope_tables(arch)[0]
        writer.add_tensor("rope_freqs.weight", slowdown.numpy())
    else:
        raise refusal(
            checkpoint, f"llama.cpp has no {arch.family} model with this {scaling.kind} RoPE scaling"
        )


def _add_tensors(writer: gguf.GGUFWriter, checkpoint: Checkpoint, wanted: Type) -> None:
    head = "token_embd.weight" if checkpoint.arch.tied_head else "output.weight"
    unquantised = 0
    for name, tensor in _named_tensors(checkpoint):
        if tensor.dtype == torch.uint8:  # rounded and packed already
            writer.add_tensor(name, tensor.contiguous().numpy(), raw_dtype=wanted)
            continue
        if tensor.ndim == 1 or name == "position_embd.weight":
            kind = Type.F32
        elif tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            kind = Type.F16
            unquantised += 1
        elif wanted == Type.Q4_0 and name == head:
            kind = Type.Q8_0  # errors here go straight into the logits
        else:
            kind = wanted
        # Quantised blocks keep their scale in f16.
        check_range(name, tensor, torch.float32 if kind in (Type.F32, Type.BF16) else torch.float16)
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), kind), raw_dtype=kind)
    if unquantised:
        notes.warning(
            f"{unquantised} matrices stay in f16: {wanted.name} needs rows that are multiples of 32."
        )


def _named_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The tensors under llama.cpp's names, which the gguf package maps from transformers' names."""
    arch = checkpoint.arch
    names = gguf.get_tensor_name_map(_ARCHITECTURES[arch.family], arch.layers)
    for name, tensor in to_transformers(checkpoint.weights, arch, plain_norms=True).items():
        if arch.family == "gpt2" and ".c_" in name and tensor.ndim == 2:
            tensor = tensor.T  # back to (outputs, inputs)
        if arch.family == "llama" and (".q_proj." in name or ".k_proj." in name):
            tensor = _interleave_halves(tensor, arch.head_dim)
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.detach().cpu()


def _interleave_halves(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder a head's rows for llama.cpp's Llama, whose RoPE pairs neighbours where ours pairs halves."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
