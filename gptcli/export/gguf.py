"""Exporting a model as one GGUF file, for llama.cpp and the programs built on it."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.gguf import ANSWER_END, DOCUMENTS, OWN_SETTINGS, SAMPLING
from gptcli.checkpoint.gguf.layout import ARCHITECTURES, EMBEDDING, HEAD, ROPE_FACTORS, places
from gptcli.checkpoint.huggingface.config import yarn_amplitude
from gptcli.checkpoint.weights import as_array, as_float32, entries
from gptcli.errors import notes
from gptcli.export.checks import check_exportable, check_range, refusal
from gptcli.export.destination import exporting
from gptcli.export.gguf_int4 import with_q4_0_blocks
from gptcli.export.gguf_vocabulary import add_vocabulary, splits_as_qwen
from gptcli.model.architecture import Architecture
from gptcli.model.positions import inverse_frequencies, rope_tables
from gptcli.model.shapes import GROUP
from gptcli.shell import quoted
from gptcli.tokenizer.chat_thinking import default_thinking

_FORMATS = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "int8": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "int4": (Type.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
_ALWAYS_F32 = ("position_embd.weight", "conv.weight", "conv1d.weight")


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
    if not checkpoint.arch.layers_with("attention"):
        raise refusal(checkpoint, "llama.cpp aborts on a model that has attention in no layer", "gptcli")
    wanted, file_type = _FORMATS[dtype]
    # Ollama 0.24 splits the text of any "qwen3" model as Qwen does, whatever its file says. llama.cpp's
    # "dots1" with only dense layers is the same block, and for that Ollama follows the file.
    as_dots1 = checkpoint.arch.family == "modern" and not splits_as_qwen(checkpoint.tokenizer)
    if as_dots1:
        checkpoint = _untied_and_ungrouped(checkpoint)
    writer = gguf.GGUFWriter(None, "dots1" if as_dots1 else ARCHITECTURES[checkpoint.arch.family])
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
    _add_multipliers(writer, checkpoint.arch)
    _add_mixers(writer, checkpoint, dtype)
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
        system = checkpoint.generate.get("system")  # llama.cpp does not read it from the file
        if default_thinking(checkpoint.tokenizer, checkpoint.chat_template) is False:
            model += ["--reasoning", "off"]  # llama.cpp would turn it on
        return quoted("llama-cli", *model, "--jinja", *(["-sys", system] if system else []))
    # llama.cpp rounds a short context up and writes on past ours, so the sample's length is given too.
    prompt = "The"
    room = context - len(checkpoint.tokenizer.prompt_prefix) - len(checkpoint.tokenizer.encode(prompt))
    return quoted("llama-completion", *model, "-n", max(1, min(room, 256)), "-p", prompt)


def _add_sampling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """The model's own settings. llama.cpp takes those for sampling as its defaults."""
    own = checkpoint.generate
    for key, name in (SAMPLING | OWN_SETTINGS).items():
        if key == "top_k" and key in own:
            writer.add_int32(name, min(own[key], checkpoint.arch.vocab_size))
        elif key in SAMPLING and key in own:
            writer.add_float32(name, own[key])
        elif own.get(key):
            writer.add_key_value(name, own[key], gguf.GGUFValueType.get_type(own[key]))
    writer.add_string(DOCUMENTS, checkpoint.documents)
    if checkpoint.answer_end is not None:
        writer.add_uint32(ANSWER_END, checkpoint.answer_end)
    if "repetition_penalty" in own:  # llama.cpp would look back only 64 tokens
        writer.add_int32("general.sampling.penalty_last_n", checkpoint.arch.context)


def _add_shape(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    writer.add_context_length(arch.context)
    writer.add_block_count(arch.layers)
    writer.add_embedding_length(arch.width)
    writer.add_feed_forward_length(arch.mlp_width)
    writer.add_head_count(arch.heads)
    by_layer = [arch.kv_heads * (arch.mixer(layer) == "attention") for layer in range(arch.layers)]
    writer.add_head_count_kv(by_layer if arch.family == "lfm2" else arch.kv_heads)
    if arch.family == "gpt2":
        writer.add_layer_norm_eps(arch.norm_eps)
        return
    writer.add_layer_norm_rms_eps(arch.norm_eps)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    writer.add_rope_dimension_count(arch.rotary_width)
    writer.add_rope_freq_base(arch.rope_theta)


def _add_multipliers(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    if ARCHITECTURES[arch.family] == "granite":
        writer.add_attention_scale(arch.attention_scale)
        writer.add_embedding_scale(arch.embedding_scale)
        writer.add_residual_scale(1.0)  # these two were folded in when the model was read
        writer.add_logit_scale(1.0)


def _add_mixers(writer: gguf.GGUFWriter, checkpoint: Checkpoint, dtype: str) -> None:
    arch, delta, lacking = checkpoint.arch, checkpoint.arch.delta, None
    attends = [arch.mixer(layer) == "attention" for layer in range(arch.layers)]
    if arch.family == "lfm2":
        writer.add_shortconv_l_cache(arch.conv_size)
        if arch.query_width != arch.width or arch.conv_size < 2:
            lacking = "heads that do not add up to its width, or a convolution of one token"
    elif arch.family == "qwen3_5":
        interval = [*attends, True].index(True) + 1
        writer.add_full_attention_interval(interval)
        # The frequencies are dealt to time, height and width in turn. In a text, all three are the position.
        pairs = range(arch.rotary_width // 2)
        writer.add_rope_dimension_sections([*(len(pairs[axis::3]) for axis in range(3)), 0])
        writer.add_ssm_conv_kernel(arch.conv_size)
        writer.add_ssm_state_size(delta.key_dim)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.value_heads)
        writer.add_ssm_inner_size(delta.value_heads * delta.value_dim)
        if attends != [(layer + 1) % interval == 0 for layer in range(arch.layers)]:
            lacking = "attention at uneven intervals"
        elif delta.key_dim != delta.value_dim:
            lacking = "DeltaNet keys and values of different sizes"
        elif dtype == "int4" and delta.value_dim % GROUP:  # the heads are reordered after they are packed
            lacking = "DeltaNet heads that are not whole blocks of Q4_0"
    if lacking:
        raise refusal(checkpoint, f"llama.cpp has no {arch.family} model with {lacking}")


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
        writer.add_tensor(ROPE_FACTORS, slowdown.numpy())
    else:
        raise refusal(
            checkpoint, f"llama.cpp has no {arch.family} model with this {scaling.kind} RoPE scaling"
        )


def _add_tensors(writer: gguf.GGUFWriter, checkpoint: Checkpoint, wanted: Type) -> None:
    head = EMBEDDING if checkpoint.arch.tied_head else HEAD
    unquantised = 0
    for name, tensor in _named_tensors(checkpoint):
        if tensor.dtype == torch.uint8:  # rounded and packed already
            writer.add_tensor(name, tensor.contiguous().numpy(), raw_dtype=wanted)
            continue
        if tensor.ndim == 1 or name.endswith(_ALWAYS_F32):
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
    """The tensors under llama.cpp's names, and in its orders."""
    arch, weights = checkpoint.arch, entries(checkpoint.weights)
    always_biased = replace(arch, bias=True) if arch.family == "gpt2" else arch
    for ours, group in groupby(places(always_biased), lambda place: place.ours):
        parts = list(group)
        whole = as_array(weights[ours]) if ours in weights else np.zeros(parts[0].shape)
        whole = whole if whole.dtype == np.uint8 else as_float32(whole)
        yield from ((place.theirs, torch.from_numpy(place.to_file(whole))) for place in parts)
