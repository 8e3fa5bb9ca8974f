"""Converting between transformers' config.json and `Architecture`.

Each schema lists the options that change what transformers computes, with transformers' defaults.
An option that we implement for some values only has those values as its type.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic
from pydantic import PositiveInt

from gptcli.checkpoint.limits import LARGEST_SIZE, check_architecture
from gptcli.errors import InputError, notes
from gptcli.model.architecture import FAMILIES, IMPORTED_FAMILIES, Architecture, RopeScaling

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

DOCUMENTS = "gptcli_documents"  # our own key: "line" for a model that learned from one document a line

# Bookkeeping, and settings for training, sampling or other heads: none changes the logits.
_IRRELEVANT = (
    "architectures model_type dtype torch_dtype use_cache initializer_range pretraining_tp n_ctx n_special "
    "id2label label2id task_specific_params is_llama_config max_window_layers reorder_and_upcast_attn "
    "gradient_checkpointing return_dict do_sample max_length temperature top_k top_p tokenizer_class "
    "cache_implementation problem_type"
)
_IRRELEVANT_PREFIXES = ("_", "summary_", "output_", "transformers", "gptcli_")
_IRRELEVANT_SUFFIXES = ("_token_id", "_pdrop", "_dropout", "_version")


class _Config(pydantic.BaseModel, extra="allow", defer_build=True):
    quantization_config: None = None
    add_cross_attention: Literal[False] = False
    is_encoder_decoder: Literal[False] = False
    is_causal: Literal[True] = True

    def architecture(self) -> Architecture:
        raise NotImplementedError


class _Gpt2(_Config):
    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_layer: PositiveInt = 12
    n_embd: PositiveInt = 768
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    pruned_heads: Annotated[dict, pydantic.Field(max_length=0)] = {}

    def architecture(self) -> Architecture:
        if self.n_embd % self.n_head:
            raise InputError(f"n_embd ({self.n_embd}) is not a multiple of n_head ({self.n_head}).")
        return Architecture(
            vocab_size=self.vocab_size,
            context=self.n_positions,
            layers=self.n_layer,
            width=self.n_embd,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_dim=self.n_embd // self.n_head,
            mlp_width=self.n_inner or 4 * self.n_embd,
            norm_eps=self.layer_norm_epsilon,
            **_switches("gpt2", tied_head=self.tie_word_embeddings),
        )


_RopeKind = Literal["default", "linear", "llama3", "yarn"]


class _Rope(pydantic.BaseModel, extra="forbid", defer_build=True):
    rope_type: _RopeKind | None = None
    type: _RopeKind = "default"  # the older name
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    attention_factor: Positive | None = None
    truncate: Literal[True] = True
    partial_rotary_factor: Literal[1] = 1

    def scaling(self, context: int, original_context: int | None) -> RopeScaling | None:
        kind = self.rope_type or self.type
        if kind == "default":
            return None
        if self.factor is None:
            raise InputError(f"{kind} RoPE scaling needs a factor.")
        if kind == "linear":
            return RopeScaling(kind=kind, factor=self.factor)
        if kind == "llama3":
            slow, fast, amplitude = self.low_freq_factor, self.high_freq_factor, 1.0
        else:
            slow, fast = self.beta_slow or 1.0, self.beta_fast or 32.0
            amplitude = self.attention_factor or yarn_amplitude(self.factor)
        return RopeScaling(
            kind=kind,
            factor=self.factor,
            original_context=original_context or self.original_max_position_embeddings or context,
            slow_turns=slow,
            fast_turns=fast,
            amplitude=amplitude,
        )


class _Llama(_Config):
    vocab_size: PositiveInt = 32000
    max_position_embeddings: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 32
    hidden_size: PositiveInt = 4096
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt = 11008
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_parameters: _Rope | None = None  # transformers 5 has this in place of the next two
    rope_theta: Positive = 10_000.0
    rope_scaling: _Rope | None = None
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: Literal[1] | None = None
    rope_interleaved: Literal[False] = False
    use_sliding_window: Literal[False] = False
    sliding_window: None = None
    layer_types: list[Literal["full_attention"]] | None = None

    def architecture(self, family: str = "llama") -> Architecture:
        if self.attention_bias != self.mlp_bias:
            option = "attention_bias" if self.attention_bias else "mlp_bias"
            raise InputError(f"{option} is not implemented alone: all layers have a bias, or none has.")
        rope = self.rope_scaling or self.rope_parameters or _Rope()
        return Architecture(
            vocab_size=self.vocab_size,
            context=self.max_position_embeddings,
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            mlp_width=self.intermediate_size,
            norm_eps=self.rms_norm_eps,
            rope_theta=rope.rope_theta or self.rope_theta,
            rope_scaling=rope.scaling(self.max_position_embeddings, self.original_max_position_embeddings),
            **_switches(family, tied_head=self.tie_word_embeddings, bias=self.mlp_bias),
        )


class _Qwen3(_Llama):
    vocab_size: PositiveInt = 151936
    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt | None = 128
    intermediate_size: PositiveInt = 22016
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    sliding_window: Any = None  # unused without use_sliding_window

    def architecture(self, family: str = "modern") -> Architecture:
        return super().architecture(family)


_LayerType = Literal["full_attention", "sliding_attention"]


class _Sliding(_Llama):
    """A config in which some layers may have a sliding window."""

    num_hidden_layers: Annotated[PositiveInt, pydantic.Field(le=LARGEST_SIZE)] = 32  # they get listed
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    sliding_window: PositiveInt | None = 4096  # type: ignore[assignment]
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]

    def with_window(self, arch: Architecture, slides: Callable[[int], bool]) -> Architecture:
        """Add the sliding window. `slides` says which layers have it, unless the config lists their types."""
        if self.layer_types is None:
            layers = tuple(filter(slides, range(arch.layers)))
        elif len(self.layer_types) == arch.layers:
            layers = tuple(i for i, kind in enumerate(self.layer_types) if kind == "sliding_attention")
        else:
            raise InputError(f"layer_types has {len(self.layer_types)} entries for {arch.layers} layers.")
        return replace(arch, sliding_window=self.sliding_window, sliding_layers=layers) if layers else arch


class _Qwen2(_Sliding):
    vocab_size: PositiveInt = 151936
    max_position_embeddings: PositiveInt = 32768
    num_key_value_heads: PositiveInt | None = 32
    intermediate_size: PositiveInt = 22016
    use_sliding_window: bool = False  # type: ignore[assignment]
    max_window_layers: int = 28  # the first layer that slides
    use_mrope: Literal[False] = False

    def architecture(self, family: str = "qwen2") -> Architecture:
        is_on = self.use_sliding_window and self.sliding_window is not None
        arch = self.with_window(super().architecture(family), lambda i: is_on and i >= self.max_window_layers)
        if arch.sliding_layers and not is_on:
            raise InputError("layer_types has sliding_attention, but use_sliding_window is off.")
        return arch


class _Gemma3Rope(pydantic.BaseModel, extra="forbid", defer_build=True):
    full_attention: _Rope | None = None
    sliding_attention: _Rope | None = None


class _Gemma3(_Sliding):
    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    num_hidden_layers: Annotated[PositiveInt, pydantic.Field(le=LARGEST_SIZE)] = 26
    hidden_size: PositiveInt = 2304
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    intermediate_size: PositiveInt = 9216
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # unused, as Gemma reads hidden_activation
    hidden_activation: Literal["gelu_pytorch_tanh", "gelu_new"] = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Annotated[Positive, pydantic.Field(ge=1e-6, le=1e12)] = 256
    sliding_window_pattern: PositiveInt = 6  # 6 means that every sixth layer has full attention
    rope_parameters: _Gemma3Rope | None = None  # type: ignore[assignment]
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def architecture(self, family: str = "gemma3") -> Architecture:
        by_layer = self.rope_parameters or _Gemma3Rope()
        full, sliding = by_layer.full_attention or _Rope(), by_layer.sliding_attention or _Rope()
        context = self.max_position_embeddings
        scaling = (self.rope_scaling or full).scaling(context, None)
        if sliding.scaling(context, None) or (scaling and scaling.kind != "linear"):
            raise InputError("Gemma's RoPE scaling is implemented only as linear, and for full attention.")
        arch = replace(
            _Llama.architecture(self.model_copy(update={"rope_parameters": None}), family),
            rope_theta=full.rope_theta or self.rope_theta,
            rope_scaling=scaling,
            sliding_rope_theta=sliding.rope_theta or self.rope_local_base_freq,
        )
        return self.with_window(arch, lambda i: (i + 1) % self.sliding_window_pattern > 0)


_SCHEMAS: dict[str, type[_Config]] = {
    "gpt2": _Gpt2,
    "llama": _Llama,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "gemma3_text": _Gemma3,
}
# For each family, transformers' model type and class.
MODEL_TYPES = {
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "modern": ("qwen3", "Qwen3ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
}


def yarn_amplitude(factor: float) -> float:
    return 1.0 + 0.1 * math.log(max(factor, 1.0))


def architecture_from_config(config: dict[str, Any], source: str) -> Architecture:
    if config.get("auto_map"):
        raise InputError(
            f"{source} needs code of its own (auto_map in config.json), which gptcli never runs."
        )
    model_type = config.get("model_type")
    if str(model_type) not in _SCHEMAS:
        raise InputError(
            f"{source}: config.json has the model_type {model_type!r:.80}, which is not implemented; "
            f"gptcli reads {', '.join(_SCHEMAS)}."
        )
    try:
        return check_architecture(_SCHEMAS[str(model_type)].model_validate(config).architecture())
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        option = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"{source}: config.json sets {option} to {problem['input']!r:.80}, which is not implemented "
            f"({problem['msg'].lower()})."
        ) from error
    except InputError as error:
        raise InputError(f"{source}: in config.json, {error}") from error


def query_scale(config: dict[str, Any], arch: Architecture) -> float:
    """The factor on the queries that turns our 1/√head_dim into the scale of this config's scores."""
    if arch.family != "gemma3":
        return 1.0
    return math.sqrt(arch.head_dim / _Gemma3.model_validate(config).query_pre_attn_scalar)


def note_unknown_options(config: dict[str, Any], source: str) -> None:
    """Warn of unknown keys in config.json. They are no error, as publishers leave their own there."""
    known = {*_SCHEMAS[config["model_type"]].model_fields, *_IRRELEVANT.split()}
    if unknown := [
        key
        for key, value in config.items()
        if value
        and not (key in known or key.startswith(_IRRELEVANT_PREFIXES) or key.endswith(_IRRELEVANT_SUFFIXES))
    ]:
        notes.warning(
            f"{source}: config.json sets {', '.join(unknown)}, which gptcli does not know as part of the "
            f"{config['model_type']} architecture and does not apply."
        )


def config_from_architecture(arch: Architecture) -> dict[str, Any]:
    model_type, model_class = MODEL_TYPES[arch.family]
    common = {
        "architectures": [model_class],
        "model_type": model_type,
        "vocab_size": arch.vocab_size,
        "tie_word_embeddings": arch.tied_head,
    }
    if model_type == "gpt2":
        return common | {
            "n_positions": arch.context,
            "n_layer": arch.layers,
            "n_embd": arch.width,
            "n_head": arch.heads,
            "n_inner": arch.mlp_width,
            "layer_norm_epsilon": arch.norm_eps,
            "activation_function": "gelu_new",
        }
    common |= {
        "max_position_embeddings": arch.context,
        "num_hidden_layers": arch.layers,
        "hidden_size": arch.width,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_dim,
        "intermediate_size": arch.mlp_width,
        "rms_norm_eps": arch.norm_eps,
        # The older spelling, which every version of transformers reads.
        "rope_theta": arch.rope_theta,
        "rope_scaling": arch.rope_scaling and _rope_scaling_config(arch.rope_scaling),
    }
    types = ["sliding_attention" if arch.window(layer) else "full_attention" for layer in range(arch.layers)]
    if model_type == "gemma3_text":
        return common | {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": arch.head_dim,
            "layer_types": types,
            "sliding_window": arch.sliding_window or arch.context,
            "rope_local_base_freq": arch.sliding_rope_theta,
        }
    if model_type == "qwen2":
        window = {"use_sliding_window": bool(arch.sliding_layers), "sliding_window": arch.sliding_window}
        return common | window | {"hidden_act": "silu", "layer_types": types}
    return common | {"hidden_act": "silu", "attention_bias": arch.bias, "mlp_bias": arch.bias}


def _switches(family: str, **changes: bool) -> dict[str, Any]:
    return (FAMILIES | IMPORTED_FAMILIES)[family] | changes


def _rope_scaling_config(scaling: RopeScaling) -> dict[str, Any]:
    config: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "linear":
        return config
    config["original_max_position_embeddings"] = scaling.original_context
    if scaling.kind == "llama3":
        return config | {"low_freq_factor": scaling.slow_turns, "high_freq_factor": scaling.fast_turns}
    return config | {
        "beta_slow": scaling.slow_turns,
        "beta_fast": scaling.fast_turns,
        "attention_factor": scaling.amplitude,
    }
