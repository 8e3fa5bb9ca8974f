"""The shape of a model and its few switches. A family is a preset over those switches."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from gptcli.errors import InputError
from gptcli.model.mixers.spec import LinearSpec, MixerSpec, mixer_spec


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

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "context", "layers", "width", "heads", "kv_heads", "head_dim", "mlp_width")
        for name in sizes:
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
        """The fields to store. `mixers` is left out if it can be, so that earlier releases read them."""
        fields = asdict(self)
        if self.mixers == ("attention",):
            del fields["mixers"]
        return fields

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

    def mixers_other_than(self, *known: str) -> str:
        """The model's mixers that are not among these, as text for a message. Empty if there are none."""
        return ", ".join(name for name in dict.fromkeys(self.mixers) if name not in known)

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer, or None if it attends to the whole context."""
        return self.sliding_window if layer in self.sliding_layers else None

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim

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

    def mixing_work(self, context: int) -> int:
        """The mixers' multiplications per token, beyond those by weights, at half the context on average."""
        return self._sum_over_mixers(lambda spec: spec.work_per_token + spec.work_per_pair * context // 2)

    @property
    def future_head_parameters(self) -> int:
        return 8 * self.width**2

    @property
    def family(self) -> str:
        switches = ("positions", "mlp", "qk_norm", "qkv_bias", "sandwich_norm", "scaled_embedding")
        for name, preset in (FAMILIES | IMPORTED_FAMILIES).items():
            if all(getattr(self, switch) == preset.get(switch, False) for switch in switches):
                return name
        return "custom"

    def _sum_over_mixers(self, amount: Callable[[MixerSpec], int]) -> int:
        return sum(self.layers_with(name) * amount(mixer_spec(name, self)) for name in set(self.mixers))


_LLAMA = {"positions": "rope", "norm": "rms", "norm_first": True, "mlp": "swiglu", "bias": False}
_LAYER_NORM = {"norm": "layer", "qk_norm": False, "bias": True}

FAMILIES: dict[str, dict[str, Any]] = {
    "modern": {**_LLAMA, "qk_norm": True, "tied_head": False},  # Qwen3's block
    "llama": {**_LLAMA, "qk_norm": False, "tied_head": False},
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

# Families of pretrained models only. Their configs also give their sliding windows.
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
}
