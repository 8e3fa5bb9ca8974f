"""The shape of a model and its few switches. A family is a preset over those switches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from gptcli.errors import InputError
from gptcli.model.mixers.spec import LinearSpec, MixerSpec, mixer_spec
from gptcli.model.saved_states import STATES_PER_SLOT


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """RoPE scaling, which extends rotary positions to a longer context than the model first learned."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 0
    # Frequencies that turn fewer than `slow_turns` times over the original context are stretched
    # in full, and those that turn more than `fast_turns` times are left alone (llama3 and yarn).
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    amplitude: float = 1.0  # multiplies cos and sin (yarn)


@dataclass(frozen=True, kw_only=True)
class DeltaSizes:
    """The heads of a DeltaNet layer. Several value heads may share the queries and keys of one key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def input_widths(self) -> tuple[int, int, int, int]:
        """Rows of the layer's first matrix: queries, keys and values together; gates; strengths; steps."""
        values = self.value_heads * self.value_dim
        return 2 * self.key_heads * self.key_dim + values, values, self.value_heads, self.value_heads


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything that defines a model but its weights. A checkpoint stores these fields."""

    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    positions: Literal["rope", "learned", "sinusoidal"]
    norm: Literal["rms", "layer"]
    norm_first: bool  # False: add, then normalise, and no final norm
    mlp: Literal["swiglu", "geglu", "gelu", "relu"]  # GELU is GPT-2's tanh approximation
    qk_norm: bool
    bias: bool  # in every linear layer but the head, and in LayerNorm
    tied_head: bool
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False  # in the projection to queries, keys and values, even without `bias`
    sandwich_norm: bool = False  # a second norm, on the output of each attention and MLP
    scaled_embedding: bool = False  # embeddings are multiplied by √width
    # In `sliding_layers` a token attends to only this many tokens, itself included.
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    sliding_rope_theta: float | None = None  # if set, those layers have this base and no `rope_scaling`
    mixers: tuple[str, ...] = ("attention",)  # from model/mixers/: a pattern that repeats over the layers
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # scales the scores, in place of 1/√head_dim
    fused_mlp: bool = False  # transformers names the MLP's gate and values as one matrix, as we do
    attention_gate: bool = False  # each query comes with a gate on its head's output
    rotary_dim: int | None = None  # if set, only this many numbers of each head are rotated
    conv_size: int = 3  # the tokens that a mixer's convolution spans
    delta_sizes: DeltaSizes | None = None  # unset, DeltaNet has heads like attention's

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "context", "layers", "width", "heads", "kv_heads", "head_dim", "mlp_width")
        for name in (*sizes, "conv_size"):
            if getattr(self, name) < 1:
                raise InputError(f"model.{name} must be at least 1, not {getattr(self, name)}.")
        if not 1 <= len(self.mixers) <= self.layers:
            raise InputError(
                f"model.mixers must name from 1 to model.layers ({self.layers}) mixers, "
                f"not {len(self.mixers)}."
            )
        if self.heads % self.kv_heads:
            raise InputError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})."
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise InputError(
                f"Rotary positions turn pairs of numbers, so model.width / model.heads must be even, "
                f"not {self.head_dim}."
            )
        if self.rotary_dim is not None and self.rotary_dim not in range(2, self.head_dim + 1, 2):
            raise InputError(f"rotary_dim must be even and from 2 to {self.head_dim}, not {self.rotary_dim}.")
        if min(vars(self.delta).values()) < 1 or self.delta.value_heads % self.delta.key_heads:
            raise InputError("DeltaNet needs positive sizes, and a multiple of its key heads as value heads.")
        if self.sandwich_norm and not self.norm_first:
            raise InputError("sandwich_norm needs norm_first.")
        if self.sliding_layers and (self.sliding_window or 0) < 1:
            raise InputError("Layers with sliding attention need a sliding_window of at least 1.")
        if not all(0 <= layer < self.layers for layer in self.sliding_layers):
            raise InputError(f"sliding_layers names a layer that is not among the {self.layers}.")
        if self.sliding_rope_theta is not None and not (
            1e-30 <= self.sliding_rope_theta <= 1e30
            and self.positions == "rope"
            and (self.rope_scaling is None or self.rope_scaling.amplitude == 1)
        ):
            raise InputError("sliding_rope_theta must be positive, with rotary positions and without yarn.")

    def to_json(self) -> dict[str, Any]:
        """The fields to store. Later ones are left out if they can be, so that earlier releases read them."""
        later = list(vars(self))[list(vars(self)).index("mixers") :]
        unset = {name for name in later if getattr(self, name) == getattr(Architecture, name)}
        return {name: value for name, value in asdict(self).items() if name not in unset}

    def with_only_layers(self, layers: Sequence[int]) -> "Architecture":
        """A shallower architecture, in which each of these layers keeps its mixer and its window."""
        mixers = tuple(map(self.mixer, layers)) if len(self.mixers) > 1 else self.mixers
        sliding = tuple(new for new, old in enumerate(layers) if old in self.sliding_layers)
        return replace(self, layers=len(layers), mixers=mixers, sliding_layers=sliding)

    def mixer(self, layer: int) -> str:
        return self.mixers[layer % len(self.mixers)]

    def layers_with(self, mixer: str) -> int:
        """The number of layers that have this mixer."""
        rounds, rest = divmod(self.layers, len(self.mixers))
        return rounds * self.mixers.count(mixer) + self.mixers[:rest].count(mixer)

    @property
    def features(self) -> frozenset[str]:
        """What a fast path must implement for this model, beyond a block with plain attention."""
        switches = {
            "multipliers": self.embedding_multiplier != 1 or self.attention_multiplier is not None,
            "attention_gate": self.attention_gate,
            "partial_rope": self.rotary_width != self.head_dim,
        }
        return frozenset((*self.mixers, *(name for name, is_on in switches.items() if is_on))) - {"attention"}

    def features_other_than(self, *known: str) -> str:
        """The model's features that are not among these, as text for a message. Empty if there are none."""
        return ", ".join(sorted(self.features.difference(known)))

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer, or None if it attends to the whole context."""
        return self.sliding_window if layer in self.sliding_layers else None

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier * (self.width**0.5 if self.scaled_embedding else 1.0)

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or self.head_dim**-0.5

    @property
    def rotary_width(self) -> int:
        return self.rotary_dim or self.head_dim

    @property
    def delta(self) -> DeltaSizes:
        heads, size = self.heads, self.head_dim
        return self.delta_sizes or DeltaSizes(
            key_heads=heads, value_heads=heads, key_dim=size, value_dim=size
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """Rows of attention's first matrix. With `attention_gate`, each head's gate follows its query."""
        shared = self.kv_heads * self.head_dim
        return self.query_width * (2 if self.attention_gate else 1), shared, shared

    @property
    def up_width(self) -> int:
        """Outputs of the MLP's first layer: a gated one computes its gate and its values together."""
        return self.mlp_width * (2 if self.mlp in ("swiglu", "geglu") else 1)

    @property
    def mlp_linears(self) -> dict[str, LinearSpec]:
        return {
            "up": LinearSpec(self.up_width, self.width, self.bias),
            "down": LinearSpec(self.width, self.mlp_width, self.bias),
        }

    @property
    def block_parameters(self) -> int:
        """Weights in the matrices of all blocks, which is where the arithmetic goes."""
        in_mlps = self.layers * self.width * (self.up_width + self.mlp_width)
        return in_mlps + self._sum_over_mixers(lambda spec: spec.matrix_parameters)

    @property
    def matrix_parameters(self) -> int:
        """The number of weights, without the few in norms and biases."""
        rows = self.vocab_size * (1 if self.tied_head else 2) + self.context * (self.positions == "learned")
        return self.block_parameters + rows * self.width

    @property
    def cached_per_token(self) -> int:
        """Numbers that each token adds to the cache. If no mixer keeps any, that is the token's id."""
        return self._sum_over_mixers(lambda spec: spec.cached_per_token) or 1

    @property
    def state_size(self) -> int:
        """Numbers in one recurrent state of all layers."""
        return self._sum_over_mixers(lambda spec: spec.state_size)

    def cached_per_slot(self, tokens: int) -> int:
        """Numbers that the cache keeps for a sequence of this length, with its saved states."""
        return self.cached_per_token * tokens + STATES_PER_SLOT * self.state_size

    def mixing_work(self, context: int) -> int:
        """The mixers' multiplications per token, beyond those by weights, at half the context on average."""
        return self._sum_over_mixers(lambda spec: spec.work_per_token + spec.work_per_pair * context // 2)

    @property
    def future_head_parameters(self) -> int:
        return 8 * self.width**2

    @property
    def family(self) -> str:
        for name, preset in (FAMILIES | IMPORTED_FAMILIES).items():
            if _marks(preset) == _marks(vars(self)):
                return name
        return "custom"

    def _sum_over_mixers(self, amount: Callable[[MixerSpec], int]) -> int:
        return sum(self.layers_with(name) * amount(mixer_spec(name, self)) for name in set(self.mixers))


def _marks(fields: Mapping[str, Any]) -> tuple[Any, ...]:
    """What tells the families apart."""
    switches = ("qk_norm", "qkv_bias", "sandwich_norm", "scaled_embedding", "attention_gate", "fused_mlp")
    is_on = [bool(fields.get(name)) for name in (*switches, "attention_multiplier")]
    is_like_modern = fields["qk_norm"] and sum(is_on) == 1
    return (
        fields["positions"],
        fields["mlp"],
        is_on,
        is_like_modern and "short_conv" in fields.get("mixers", ()),
    )


_LLAMA = {"positions": "rope", "norm": "rms", "norm_first": True, "mlp": "swiglu", "bias": False}
_LAYER_NORM = {"norm": "layer", "qk_norm": False, "bias": True}

FAMILIES: dict[str, dict[str, Any]] = {
    "modern": {**_LLAMA, "qk_norm": True, "tied_head": False},  # Qwen3's block
    "llama": {**_LLAMA, "qk_norm": False, "tied_head": False},
    "lfm2": {**_LLAMA, "qk_norm": True, "tied_head": False, "mixers": ("short_conv", "attention")},
    "gpt2": {**_LAYER_NORM, "positions": "learned", "norm_first": True, "mlp": "gelu", "tied_head": True},
    # The decoder of "Attention Is All You Need" (Vaswani et al., 2017).
    "classic": {
        **_LAYER_NORM,
        "positions": "sinusoidal",
        "norm_first": False,
        "mlp": "relu",
        "tied_head": False,
    },
}

# Families of pretrained models only. Their configs also give their sliding windows, multipliers and mixers.
IMPORTED_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": {**_LLAMA, "qk_norm": False, "qkv_bias": True, "tied_head": False},
    "gemma3": {
        **_LLAMA,
        "mlp": "geglu",
        "qk_norm": True,
        "sandwich_norm": True,
        "scaled_embedding": True,
        "tied_head": True,
    },
    "granite": {**_LLAMA, "qk_norm": False, "attention_multiplier": 1.0, "tied_head": True},
    "granite4": {
        **_LLAMA,
        "qk_norm": False,
        "attention_multiplier": 1.0,
        "fused_mlp": True,
        "tied_head": True,
    },
    "qwen3_5": {**_LLAMA, "qk_norm": True, "attention_gate": True, "tied_head": True},
}
