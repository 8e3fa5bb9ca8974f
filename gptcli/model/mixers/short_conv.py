"""LFM2's mixer: a short causal convolution between two gates (Liquid AI, "LFM2 Technical Report", 2025)."""

import torch
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.layers import Linear, convolve, reset_taps
from gptcli.model.mixers.base import RecurrentMixer


class ShortConv(RecurrentMixer):
    """The gated convolution. short_conv_spec.py states its shapes and costs again, for use without torch."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        self.state_shape = (arch.conv_size - 1, arch.width)  # the convolution's last inputs
        self.input = Linear(arch.width, 3 * arch.width, bias=False)
        self.taps = nn.Parameter(torch.empty(arch.conv_size, arch.width))
        self.out = Linear(arch.width, arch.width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_taps(self.taps)

    def scan(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        input_gate, output_gate, values = self.input(x).chunk(3, dim=-1)
        mixed, state = convolve(input_gate * values, self.taps, state)
        return self.out(output_gate * mixed), state
