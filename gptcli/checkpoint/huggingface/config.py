"""Converting between transformers' config.json and `Architecture`.

Each schema lists the options that change what transformers computes, with transformers' defaults.
An option that we implement for some values only has those values as its type.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import PositiveInt

from gptcli.checkpoint.limits import LARGEST_SIZE, check_architecture
from gptcli.errors import InputError, notes
from gptcli.model.architecture import FAMILIES, IMPORTED_FAMILIES, Architecture, DeltaSizes, RopeScaling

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
    unused: ClassVar[tuple[str, ...]] = ()  # the starts of published keys that transformers never reads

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
            **_switches(
                family, tied_head=self.tie_word_embeddings, bias=self.mlp_bias, mixers=("attention",)
            ),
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


_Multiplier = Annotated[Positive, pydantic.Field(ge=1e-6, le=1e6)]


class _Granite(_Llama):
    embedding_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier = 1.0
    residual_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0  # see `folded_scalar`

    def architecture(self, family: str = "granite") -> Architecture:
        # Granite scales down what each branch adds to the stream. We scale up the stream instead,
        # which the norms cancel if their epsilon grows with it.
        return replace(
            super().architecture(family),
            embedding_multiplier=self.embedding_multiplier / self.residual_multiplier,
            attention_multiplier=self.attention_multiplier,
            norm_eps=self.rms_norm_eps / self.residual_multiplier**2,
        )


class _Granite4(_Granite):
    unused = ("mamba_", "time_step_", "router_", "num_experts_per_tok", "init_method")

    num_local_experts: int | None = 8
    layer_types: list[str] | None = None  # type: ignore[assignment]
    position_embedding_type: str | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"
    shared_intermediate_size: PositiveInt = 1024
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def architecture(self, family: str = "granite4") -> Architecture:
        parts = {
            "Mamba layers": not set(self.layer_types or ["mamba"]) <= {"attention", "full_attention"},
            "experts": self.num_local_experts,
            "attention without rotary positions": self.position_embedding_type != "rope",
        }
        if part := next((name for name, is_there in parts.items() if is_there), None):
            raise InputError(
                f"the model has {part}, which gptcli does not implement. Use a plain Granite, such as "
                "ibm-granite/granite-4.0-350m."
            )
        return replace(super().architecture(family), mlp_width=self.shared_intermediate_size)


_MIXERS = {"full_attention": "attention", "conv": "short_conv", "linear_attention": "delta_net"}


class _Hybrid(_Llama):
    """A config in which some layers have another mixer than attention."""

    num_hidden_layers: Annotated[PositiveInt, pydantic.Field(le=4096)] = 32  # they get listed
    intermediate_size: PositiveInt = 12288
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def mixers(self, layer_type: Callable[[int], str]) -> tuple[str, ...]:
        """The shortest pattern of mixers. `layer_type` gives a layer's, unless the config lists them."""
        count = self.num_hidden_layers
        mixers = tuple(_MIXERS[kind] for kind in self.layer_types or map(layer_type, range(count)))
        if len(mixers) != count:
            raise InputError(f"layer_types has {len(mixers)} entries for {count} layers.")
        return next(mixers[:n] for n in range(1, count + 1) if mixers[:n] * (count // n) == mixers)


class _Lfm2(_Hybrid):
    unused = ("block_", "conv_dim", "conv_use_xavier_init", "num_heads", "use_pos_enc", "theta")

    vocab_size: PositiveInt = 65536
    max_position_embeddings: PositiveInt = 128_000
    hidden_size: PositiveInt = 2560
    num_key_value_heads: PositiveInt | None = 8
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000.0
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # the older name
    block_ff_dim: PositiveInt | None = None  # the older name of intermediate_size
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: _Multiplier | None = 1.0
    block_multiple_of: PositiveInt = 256
    conv_L_cache: PositiveInt = 3
    conv_bias: Literal[False] = False
    full_attn_idxs: set[int] | None = None
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]

    def architecture(self, family: str = "lfm2") -> Architecture:
        attending = range(self.num_hidden_layers) if self.full_attn_idxs is None else self.full_attn_idxs
        mixers = self.mixers(lambda layer: "full_attention" if layer in attending else "conv")
        if "short_conv" not in mixers:
            raise InputError("no layer is a convolution, and such an LFM2 is not implemented.")
        hidden = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            hidden = 2 * hidden // 3
            if self.block_ffn_dim_multiplier is not None:
                hidden = int(self.block_ffn_dim_multiplier * min(hidden, 2 * LARGEST_SIZE))
                hidden += -hidden % self.block_multiple_of
        return replace(
            super().architecture(family),
            mixers=mixers,
            conv_size=self.conv_L_cache,
            mlp_width=hidden,
            norm_eps=self.norm_eps,
            tied_head=self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding,
        )


_Share = Annotated[Positive, pydantic.Field(le=1)]


class _PartialRope(_Rope):
    partial_rotary_factor: _Share | None = None  # type: ignore[assignment]
    mrope_section: Any = None  # these two place the patches of an image, and leave text as it is
    mrope_interleaved: Any = None


class _Qwen35(_Hybrid):
    unused = ("mtp_", "mamba_ssm_dtype", "vision_config")

    vocab_size: PositiveInt = 248320
    max_position_embeddings: PositiveInt = 32768
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: Annotated[PositiveInt, pydantic.Field(le=LARGEST_SIZE)] = 256
    attn_output_gate: Literal[True] = True
    rope_parameters: _PartialRope | None = None
    rope_scaling: _PartialRope | None = None
    partial_rotary_factor: _Share = 0.25  # type: ignore[assignment]
    linear_conv_kernel_dim: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]

    def architecture(self, family: str = "qwen3_5") -> Architecture:
        rope, interval = (
            self.rope_scaling or self.rope_parameters or _PartialRope(),
            self.full_attention_interval,
        )
        return replace(
            super().architecture(family),
            mixers=self.mixers(lambda i: "linear_attention" if (i + 1) % interval else "full_attention"),
            rotary_dim=int(self.head_dim * (rope.partial_rotary_factor or self.partial_rotary_factor)),
            conv_size=self.linear_conv_kernel_dim,
            delta_sizes=DeltaSizes(
                key_heads=self.linear_num_key_heads,
                value_heads=self.linear_num_value_heads,
                key_dim=self.linear_key_head_dim,
                value_dim=self.linear_value_head_dim,
            ),
        )


_SCHEMAS: dict[str, type[_Config]] = {
    "gpt2": _Gpt2,
    "llama": _Llama,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "gemma3_text": _Gemma3,
    "granite": _Granite,
    "granitemoehybrid": _Granite4,
    "lfm2": _Lfm2,
    "qwen3_5": _Qwen35,
    "qwen3_5_text": _Qwen35,
}
# For each family, transformers' model type and class.
MODEL_TYPES = {
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "modern": ("qwen3", "Qwen3ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "granite": ("granite", "GraniteForCausalLM"),
    "granite4": ("granitemoehybrid", "GraniteMoeHybridForCausalLM"),
    "lfm2": ("lfm2", "Lfm2ForCausalLM"),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
}


def yarn_amplitude(factor: float) -> float:
    return 1.0 + 0.1 * math.log(max(factor, 1.0))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model, which Qwen3.5 nests beside that of its vision encoder."""
    if config.get("model_type") != "qwen3_5" or not isinstance(inner := config.get("text_config"), dict):
        return config
    # The outer config has the labels and any quantisation, and either of the two may tie the head.
    merged = inner | {key: value for key, value in config.items() if value and key != "text_config"}
    return merged | {"model_type": "qwen3_5_text"}


def architecture_from_config(config: dict[str, Any], source: str) -> Architecture:
    config = text_config(config)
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


def folded_scalar(config: dict[str, Any], arch: Architecture) -> float:
    """The factor on Granite's logits, or the one on Gemma's queries that our 1/√head_dim leaves to apply."""
    if arch.family == "gemma3":
        return math.sqrt(arch.head_dim / _Gemma3.model_validate(config).query_pre_attn_scalar)
    return 1 / float(config.get("logits_scaling", 1)) if arch.attention_multiplier else 1.0


def note_unknown_options(config: dict[str, Any], source: str) -> None:
    """Warn of unknown keys in config.json. They are no error, as publishers leave their own there."""
    schema = _SCHEMAS[config["model_type"]]
    known, prefixes = {*schema.model_fields, *_IRRELEVANT.split()}, _IRRELEVANT_PREFIXES + schema.unused
    if unknown := [
        key
        for key, value in config.items()
        if value and not (key in known or key.startswith(prefixes) or key.endswith(_IRRELEVANT_SUFFIXES))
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
    if arch.family in ("lfm2", "qwen3_5"):
        return common | _hybrid_config(arch)
    common |= {"hidden_act": "silu", "attention_bias": arch.bias, "mlp_bias": arch.bias}
    return common | _granite_config(arch) if arch.attention_multiplier else common


def _granite_config(arch: Architecture) -> dict[str, Any]:
    config: dict[str, Any] = {
        "embedding_multiplier": arch.embedding_multiplier,
        "attention_multiplier": arch.attention_multiplier,
        "residual_multiplier": 1.0,  # these two were folded into the rest
        "logits_scaling": 1.0,
    }
    if not arch.fused_mlp:
        return config
    return config | {
        "shared_intermediate_size": arch.mlp_width,
        "layer_types": ["attention"] * arch.layers,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 1,  # unused, but transformers checks that it divides the width
    }


def _hybrid_config(arch: Architecture) -> dict[str, Any]:
    types = {mixer: kind for kind, mixer in _MIXERS.items()}
    config: dict[str, Any] = {
        "layer_types": [types[arch.mixer(layer)] for layer in range(arch.layers)],
        "use_cache": "attention" in arch.mixers,  # transformers' cache needs one such layer
    }
    if arch.family == "lfm2":
        own = {"norm_eps": arch.norm_eps, "conv_L_cache": arch.conv_size, "block_auto_adjust_ff_dim": False}
        return config | own
    return config | {
        "partial_rotary_factor": arch.rotary_width / arch.head_dim,
        "linear_conv_kernel_dim": arch.conv_size,
        "linear_num_key_heads": arch.delta.key_heads,
        "linear_num_value_heads": arch.delta.value_heads,
        "linear_key_head_dim": arch.delta.key_dim,
        "linear_value_head_dim": arch.delta.value_dim,
    }


def _switches(family: str, **changes: Any) -> dict[str, Any]:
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
