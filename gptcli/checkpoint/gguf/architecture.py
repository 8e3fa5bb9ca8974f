"""Reading an `Architecture` from a GGUF file's metadata, with llama.cpp's defaults."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from gptcli.checkpoint.gguf.header import Header
from gptcli.checkpoint.gguf.layout import ARCHITECTURES, EMBEDDING, HEAD, ROPE_FACTORS
from gptcli.checkpoint.gguf.tensors import MappedFile
from gptcli.checkpoint.huggingface.config import yarn_amplitude
from gptcli.checkpoint.limits import check_architecture
from gptcli.checkpoint.weights import as_float32
from gptcli.errors import InputError
from gptcli.model.architecture import FAMILIES, IMPORTED_FAMILIES, Architecture, DeltaSizes, RopeScaling
from gptcli.model.frequencies import inverse_frequencies, rope_frequencies

Positive = Annotated[float, Field(ge=1e-30, le=1e30)]

# A "dots1" without experts has Qwen3's block. The export writes our default model so.
_FAMILIES = {name: family for family, name in reversed(ARCHITECTURES.items())} | {"dots1": "modern"}
_ONLY_FROM_OLLAMA = {"tokenizer.ggml.add_padding_token", "gemma3.rope.global.freq_base"}


class _Keys(pydantic.BaseModel, defer_build=True):
    """The keys that change what llama.cpp computes, without the architecture's name, and with _ for a dot.

    A key that we implement for some values only has those values as its type.
    """

    context_length: PositiveInt
    block_count: PositiveInt
    embedding_length: PositiveInt
    attention_head_count: PositiveInt
    attention_head_count_kv: PositiveInt | list[NonNegativeInt] | None = None  # 0: a layer without attention
    attention_key_length: PositiveInt | None = None
    attention_layer_norm_epsilon: Positive = 1e-5
    attention_layer_norm_rms_epsilon: Positive = 1e-6
    attention_causal: Literal[True] = True
    attention_max_alibi_bias: Literal[0] = 0
    expert_count: Literal[0] = 0
    attn_logit_softcapping: Literal[0] = 0
    final_logit_softcapping: Literal[0] = 0
    rope_dimension_count: PositiveInt | None = None
    rope_freq_base: Positive | None = None
    rope_scaling_type: Literal["none", "linear", "yarn"] = "linear"
    rope_scaling_factor: Positive | None = None
    rope_scale_linear: Positive | None = None  # its older name
    rope_scaling_original_context_length: PositiveInt | None = None
    rope_scaling_attn_factor: Positive = 1.0
    rope_scaling_yarn_attn_factor: Positive | None = None
    rope_scaling_yarn_beta_slow: Positive = 1.0
    rope_scaling_yarn_beta_fast: Positive = 32.0
    rope_scaling_yarn_log_multiplier: Literal[0] = 0
    rope_scaling_finetuned: bool = True  # Granite's switch for rotary positions
    # Gemma 3. Ollama's converter writes the last two.
    attention_sliding_window: NonNegativeInt = 0
    attention_sliding_window_pattern: PositiveInt = 6
    rope_freq_base_swa: Positive = 10_000.0
    rope_global_freq_base: Positive | None = None
    rope_local_freq_base: Positive | None = None
    # Granite
    attention_scale: Positive | None = None
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    # LFM2 and Qwen3.5
    shortconv_l_cache: PositiveInt = 3
    ssm_conv_kernel: PositiveInt = 4
    ssm_state_size: PositiveInt = 128
    ssm_group_count: PositiveInt = 16
    ssm_time_step_rank: PositiveInt = 16
    ssm_inner_size: PositiveInt = 2048
    nextn_predict_layers: NonNegativeInt = 0

    def scaling(self) -> RopeScaling | None:
        factor = self.rope_scaling_factor or self.rope_scale_linear or 1.0
        if self.rope_scaling_type == "yarn":
            return RopeScaling(
                kind="yarn",
                factor=factor,
                original_context=self.rope_scaling_original_context_length or self.context_length,
                slow_turns=self.rope_scaling_yarn_beta_slow,
                fast_turns=self.rope_scaling_yarn_beta_fast,
                amplitude=self.rope_scaling_attn_factor
                * (self.rope_scaling_yarn_attn_factor or yarn_amplitude(factor)),
            )
        is_linear = self.rope_scaling_type == "linear" and factor != 1
        return RopeScaling(kind="linear", factor=factor) if is_linear else None


def read_architecture(header: Header, file: MappedFile, source: str) -> tuple[Architecture, dict[str, float]]:
    """The architecture, and the factors to fold into the norms whose names end so."""
    name = str(header.metadata.get("general.architecture"))
    if header.metadata.get("general.type", "model") != "model":
        raise InputError(f"{source} holds no whole model, but an adapter or a projector for one.")
    if header.metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{source} is one part of a model. Join them: llama-gguf-split --merge FIRST OUT")
    if name not in _FAMILIES:
        raise InputError(
            f"{source} has the architecture {name!r:.80}, which is not implemented; "
            f"gptcli reads {', '.join(sorted(_FAMILIES))}."
        )
    spellings = {
        key.removeprefix(f"{name}.").replace(".", "_"): key
        for key in header.metadata
        if key.startswith(f"{name}.")
    }
    values = {field: header.metadata[key] for field, key in spellings.items()}
    if name == "gemma3" and header.metadata.keys() & _ONLY_FROM_OLLAMA:
        values = _as_gemma_was_trained(values)
    try:
        keys = _Keys.model_validate(values)
        arch, factors = _FAMILY_PARTS.get(name, _no_more)(
            _common(keys, header, _FAMILIES[name]), keys, header
        )
        if ROPE_FACTORS in header.tensors:
            arch = _with_rope_factors(
                check_architecture(arch), as_float32(file.read(header.tensors[ROPE_FACTORS]))
            )
        return check_architecture(arch), factors
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        if (key := spellings.get(str(problem["loc"][0]))) is None:
            raise InputError(f"{source}: the metadata lacks the model's {problem['loc'][0]}.") from error
        raise InputError(
            f"{source} sets {key} to {problem['input']!r:.80}, which is not implemented "
            f"({problem['msg'].lower()})."
        ) from error
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _as_gemma_was_trained(values: dict[str, Any]) -> dict[str, Any]:
    """Mend what Ollama's converter writes: a cap that Gemma 3 lacks, and no scaling for the larger models."""
    is_long = values.get("context_length") == 131072
    return ({"rope_scaling_factor": 8.0} if is_long else {}) | values | {"final_logit_softcapping": 0}


def _common(keys: _Keys, header: Header, family: str) -> Architecture:
    tensors = header.tensors
    for name in (EMBEDDING, "blk.0.ffn_down.weight"):
        if name not in tensors:
            raise InputError(f"the tensor {name} is missing.")
    if keys.block_count > len(tensors):
        raise InputError(f"{len(tensors)} tensors cannot hold {keys.block_count} layers.")
    switches: dict[str, Any] = (FAMILIES | IMPORTED_FAMILIES)[family] | {"tied_head": HEAD not in tensors}
    switches |= {"mixers": ("attention",), "bias": "blk.0.ffn_down.bias" in tensors}
    heads, kv_heads = keys.attention_head_count, keys.attention_head_count_kv
    head_dim = keys.attention_key_length or keys.embedding_length // heads
    is_rms = switches["norm"] == "rms"
    return Architecture(
        vocab_size=tensors[EMBEDDING].shape[0],
        context=keys.context_length,
        layers=keys.block_count - keys.nextn_predict_layers,
        width=keys.embedding_length,
        heads=heads,
        kv_heads=(max(kv_heads, default=0) if isinstance(kv_heads, list) else kv_heads) or heads,
        head_dim=head_dim,
        mlp_width=tensors["blk.0.ffn_down.weight"].shape[-1],  # which some of Ollama's files misstate
        norm_eps=keys.attention_layer_norm_rms_epsilon if is_rms else keys.attention_layer_norm_epsilon,
        rope_theta=keys.rope_freq_base or 10_000.0,
        rope_scaling=keys.scaling(),
        rotary_dim=None if keys.rope_dimension_count == head_dim else keys.rope_dimension_count,
        **switches,
    )


_Read = tuple[Architecture, dict[str, float]]


def _no_more(arch: Architecture, keys: _Keys, header: Header) -> _Read:
    return arch, {}


def _gemma3(arch: Architecture, keys: _Keys, header: Header) -> _Read:
    window, period = keys.attention_sliding_window, keys.attention_sliding_window_pattern
    arch = replace(
        arch,
        rope_theta=keys.rope_freq_base or keys.rope_global_freq_base or 1_000_000.0,
        sliding_window=window or None,
        sliding_layers=tuple(layer for layer in range(arch.layers) if window and (layer + 1) % period),
        sliding_rope_theta=keys.rope_local_freq_base or keys.rope_freq_base_swa,
    )
    is_27b = arch.layers == 62  # whose scores have another scale, which the file does not give
    return arch, {"q_norm.weight": math.sqrt(arch.head_dim * arch.heads / arch.width)} if is_27b else {}


def _granite(arch: Architecture, keys: _Keys, header: Header) -> _Read:
    if not keys.rope_scaling_finetuned:
        raise InputError("a Granite without rotary positions is not implemented.")
    # Our residual stream is theirs divided by `residual_scale`, which leaves the branches unscaled.
    arch = replace(
        arch,
        attention_multiplier=keys.attention_scale or arch.head_dim**-0.5,
        embedding_multiplier=keys.embedding_scale / keys.residual_scale,
        norm_eps=arch.norm_eps / keys.residual_scale**2,
    )
    return arch, {"/norm.weight": 1 / keys.logit_scale}


def _lfm2(arch: Architecture, keys: _Keys, header: Header) -> _Read:
    if keys.attention_sliding_window:
        raise InputError("an LFM2 with a sliding window is not implemented.")
    mixers = _mixers(arch, header, "shortconv.conv.weight", "short_conv")
    return replace(arch, mixers=mixers, conv_size=keys.shortconv_l_cache), {}


def _qwen35(arch: Architecture, keys: _Keys, header: Header) -> _Read:
    sizes = DeltaSizes(
        key_heads=keys.ssm_group_count,
        value_heads=keys.ssm_time_step_rank,
        key_dim=keys.ssm_state_size,
        value_dim=keys.ssm_inner_size // keys.ssm_time_step_rank,
    )
    mixers = _mixers(arch, header, "ssm_conv1d.weight", "delta_net")
    return replace(arch, mixers=mixers, conv_size=keys.ssm_conv_kernel, delta_sizes=sizes), {}


_FAMILY_PARTS = {"gemma3": _gemma3, "granite": _granite, "lfm2": _lfm2, "qwen35": _qwen35}


def _mixers(arch: Architecture, header: Header, tensor: str, mixer: str) -> tuple[str, ...]:
    """Each layer's mixer, which is `mixer` where it has this tensor. Files list them in several ways."""
    return tuple(mixer if f"blk.{i}.{tensor}" in header.tensors else "attention" for i in range(arch.layers))


@np.errstate(all="ignore")
def _with_rope_factors(arch: Architecture, slowdown: np.ndarray) -> Architecture:
    """Llama 3's RoPE scaling, recovered from the slowdown of each frequency, which is all that a file has."""
    if slowdown.shape == (arch.rotary_width // 2,) and len(slowdown) > 1 and arch.rope_scaling is None:
        frequencies = inverse_frequencies(arch.rotary_width, arch.rope_theta).astype(np.float64)
        if (factor := float(slowdown.max())) == slowdown.min():
            scaling = RopeScaling(kind="linear", factor=factor)
        else:
            # The share of the full slowdown falls from 1 to 0 along a line, which is the steepest step.
            shares = (1 - 1 / slowdown.astype(np.float64)) / (1 - 1 / factor)
            slopes = np.diff(shares) / np.diff(frequencies)
            step = slopes.argmin()
            slow, fast = frequencies[step] + (np.array([1, 0]) - shares[step]) / slopes[step]
            original = int(np.nan_to_num(math.tau / slow).clip(1, arch.context).round())
            turns = [round(float(frequency * original / math.tau), 5) for frequency in (slow, fast)]
            scaling = RopeScaling(
                kind="llama3",
                factor=factor,
                original_context=original,
                slow_turns=turns[0],
                fast_turns=turns[1],
            )
        arch = check_architecture(replace(arch, rope_scaling=scaling))
        if np.allclose(rope_frequencies(arch)[0] * slowdown, frequencies, rtol=1e-3, atol=0):
            return arch
    raise InputError(f"{ROPE_FACTORS} holds another RoPE scaling than Llama 3's, which is not implemented.")
