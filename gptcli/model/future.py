"""Multi-token prediction heads, which look further ahead than the next token (Gloeckle et al., 2024).

They are chained, as in DeepSeek-V3: each is told the token before the one that it predicts. So the
model gives p(a), the first head p(b | a), the second p(c | a, b), and their product is a true joint
distribution. They have no attention and share the model's embedding and head, so they cost little.
"""

import dataclasses
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.layers import MLP, Linear


class FutureHead(nn.Module):
    """One future-token head. `Model::future` in the native engine computes the same."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.mix = Linear(2 * arch.width, arch.width, bias=False)
        self.mlp = MLP(dataclasses.replace(arch, mlp="swiglu", mlp_width=2 * arch.width, bias=False))

    def forward(self, state: Tensor, embedded: Tensor) -> Tensor:
        x = self.mix(torch.cat((_normalized(state), _normalized(embedded)), dim=-1))
        return x + self.mlp(_normalized(x))


class FutureHeads(nn.Module):
    """The chain of heads. Its weights start unset: load a state dict, or call `initialize`."""

    center: Tensor
    scale: Tensor

    def __init__(self, arch: Architecture, count: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(FutureHead(arch) for _ in range(count))
        # In a trained model a few hidden numbers can be a hundred times the rest, and would drown them.
        self.register_buffer("center", torch.zeros(arch.width))
        self.register_buffer("scale", torch.ones(arch.width))

    def __len__(self) -> int:
        return len(self.heads)

    def forward(self, index: int, hidden: Tensor, embedded: Tensor) -> Tensor:
        """Run one head: from the state that predicted a token, and its embedding, to the next state.

        All are (..., width). Head 0 takes the output of `Transformer.hidden`, and each later head the
        result of the one before. `Transformer.logits` reads any of them.
        """
        return self.center + self.scale * self.heads[index]((hidden - self.center) / self.scale, embedded)

    def along(self, hidden: Tensor, embedded: Tensor) -> Iterator[Tensor]:
        """Each head's states over a known text, given its (..., time, width) states and input embeddings.

        Head k has k + 1 fewer positions: its states predict what `hidden[..., k + 1 :, :]` does.
        """
        for index in range(len(self)):
            hidden = self(index, hidden[..., :-1, :], embedded[..., index + 1 :, :])
            yield hidden

    @torch.no_grad()
    def initialize(self, seed: int, hidden: Tensor | None = None) -> None:
        """Set the first weights. `hidden` is a (tokens, width) sample of a trained model's states.

        A head starts by giving their mean, which is a fair guess at any token.
        """
        generator = torch.Generator().manual_seed(seed)
        for name, layer in self.named_modules():
            if isinstance(layer, Linear):
                std = (3 * layer.in_features) ** -0.5 if name.endswith("up") else 0.0
                layer.weight.normal_(std=std, generator=generator)
        if hidden is not None:
            spread = hidden.std(0, correction=0)
            self.center.copy_(hidden.mean(0))
            self.scale.copy_(spread.clamp(min=0.1 * float(spread.median()) + 1e-6))


def _normalized(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)
