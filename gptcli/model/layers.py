"""The small parts of a block: linear layers, norms, convolutions and the MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.architecture import Architecture


class Linear(nn.Linear):
    """A linear layer with unset weights, so that building a model to load into costs no time or memory."""

    def reset_parameters(self) -> None:
        pass


class Embedding(nn.Embedding):
    """An embedding with unset weights, like `Linear`."""

    def reset_parameters(self) -> None:
        pass


def make_norm(arch: Architecture) -> nn.RMSNorm | nn.LayerNorm:
    if arch.norm == "rms":
        return nn.RMSNorm(arch.width, eps=arch.norm_eps)
    return nn.LayerNorm(arch.width, eps=arch.norm_eps, bias=arch.bias)


def reset_taps(taps: Tensor) -> None:
    """Draw the weights of a convolution as `nn.Conv1d` does."""
    nn.init.uniform_(taps, -(len(taps) ** -0.5), len(taps) ** -0.5)


def convolve(x: Tensor, taps: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve each channel of (batch, time, channels) over time, after the `earlier` size - 1 inputs.

    `taps` is (size, channels), and its last row weighs the current token.
    Returns the outputs, and the inputs that the next token will need.
    """
    time, x = x.shape[1], torch.cat((earlier.type_as(x), x), dim=1)
    mixed = x[:, :time] * taps[0]
    for shift in range(1, len(taps)):
        mixed = torch.addcmul(mixed, x[:, shift : shift + time], taps[shift])
    return mixed, x[:, time:]


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.kind = arch.mlp
        self.up = Linear(arch.width, arch.up_width, bias=arch.bias)
        self.down = Linear(arch.mlp_width, arch.width, bias=arch.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)  # (batch, time, up_width)
        if self.kind == "swiglu":  # Shazeer, "GLU Variants Improve Transformer" (2020)
            gate, value = x.chunk(2, dim=-1)
            x = F.silu(gate) * value
        elif self.kind == "geglu":
            gate, value = x.chunk(2, dim=-1)
            x = F.gelu(gate, approximate="tanh") * value
        elif self.kind == "gelu":
            x = F.gelu(x, approximate="tanh")
        else:
            x = F.relu(x)
        return self.down(x)
