"""A decoder-only transformer: embed, pass through blocks, predict the next token."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.cache import ModelCache, Placement
from gptcli.model.frequencies import rope_amplitude
from gptcli.model.layers import MLP, Embedding, Linear, make_norm
from gptcli.model.mixers.base import Mixer
from gptcli.model.mixers.spec import mixer_class
from gptcli.model.positions import RotaryEmbedding, rope_tables, sinusoids


class Block(nn.Module):
    """A transformer block: a mixer, usually attention, across tokens, and then an MLP on each token."""

    def __init__(self, arch: Architecture, layer: int, dropout: float) -> None:
        super().__init__()
        self.norm_first = arch.norm_first
        self.mixer_name = arch.mixer(layer)
        self.attention_norm = make_norm(arch)  # the mixer's norms have these stored names, whatever its kind
        self.add_module(self.mixer_name, mixer_class(self.mixer_name)(arch, layer))
        self.mlp_norm = make_norm(arch)
        self.mlp = MLP(arch)
        self.attention_output_norm = make_norm(arch) if arch.sandwich_norm else None
        self.mlp_output_norm = make_norm(arch) if arch.sandwich_norm else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, rotary: RotaryEmbedding | None, placement: Placement | None) -> Tensor:
        mixer = getattr(self, self.mixer_name)
        if self.attention_output_norm is not None and self.mlp_output_norm is not None:
            # Under autocast a branch's output is narrower than the norms' weights.
            mixed = mixer(self.attention_norm(x), rotary, placement).type_as(x)
            x = x + self.dropout(self.attention_output_norm(mixed))
            return x + self.dropout(self.mlp_output_norm(self.mlp(self.mlp_norm(x)).type_as(x)))
        if self.norm_first:
            x = x + self.dropout(mixer(self.attention_norm(x), rotary, placement))
            return x + self.dropout(self.mlp(self.mlp_norm(x)))
        x = self.attention_norm(x + self.dropout(mixer(x, rotary, placement)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class Transformer(nn.Module):
    """The language model. Its weights start unset: load a state dict, or call `initialize`."""

    frequencies: Tensor

    def __init__(self, arch: Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = Embedding(arch.vocab_size, arch.width)
        self.position_embedding = Embedding(arch.context, arch.width) if arch.positions == "learned" else None
        self.register_buffer("frequencies", rope_tables(arch), persistent=False)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(arch, layer, dropout) for layer in range(arch.layers))
        self.norm = make_norm(arch) if arch.norm_first else nn.Identity()
        self.head = None if arch.tied_head else Linear(arch.width, arch.vocab_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, time) ids -> (batch, time, vocab) logits for the token after each."""
        return self.logits(self.hidden(tokens))

    def hidden(self, tokens: Tensor, placement: Placement | None = None) -> Tensor:
        """(batch, time) ids -> (batch, time, width), ready for the head."""
        if placement is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        else:
            positions = placement.positions.clamp(max=self.arch.context - 1)  # padding may lie beyond
        x, rotary = self.embed(tokens, positions)
        for block in self.blocks:
            x = block(x, rotary, placement)
        return self.norm(x)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, RotaryEmbedding | None]:
        x = self.embedding(tokens)  # (batch, time, width)
        if self.arch.embedding_scale != 1:
            x = x * self.arch.embedding_scale
        rotary = None
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        elif self.arch.positions == "sinusoidal":
            x = x + sinusoids(positions, self.arch.width).type_as(x)
        else:
            rotary = RotaryEmbedding.at(positions, self.frequencies, rope_amplitude(self.arch))
        return self.dropout(x), rotary

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.embedding.weight) if self.head is None else self.head(hidden)

    def new_cache(self, slots: int, capacity: int) -> ModelCache:
        like = next(self.parameters())
        mixers = {layer.name: layer for layer in self.modules() if isinstance(layer, Mixer)}
        states = {
            name: mixer.new_states(self.arch.layers_with(name), slots, capacity, like)
            for name, mixer in mixers.items()
        }
        return ModelCache(states, slots, capacity)

    @torch.no_grad()
    def initialize(self, seed: int, layers: Iterable[tuple[str, nn.Module]] | None = None) -> None:
        """Set the weights for training from scratch. FSDP passes the named `layers` one at a time.

        Whatever writes to the residual stream or the logits starts at zero, so each block begins
        as the identity and the first prediction is uniform.
        """
        generator = torch.Generator().manual_seed(seed)
        # A tied embedding is also the head, where unit rows would give huge logits.
        embedding_std = 0.02 if self.arch.tied_head else 1.0
        for name, module in layers or self.named_modules():
            if isinstance(module, Embedding):
                module.weight.normal_(std=embedding_std, generator=generator)
            elif isinstance(module, Linear):
                if name.endswith(("out", "down", "head")):
                    module.weight.zero_()
                else:
                    module.weight.normal_(std=(3 * module.in_features) ** -0.5, generator=generator)
                if module.bias is not None:
                    module.bias.zero_()
