"""The gated convolution's tensors and costs, without torch."""

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import LinearSpec, MixerSpec, TensorSpec


def spec(arch: Architecture) -> MixerSpec:
    width = arch.width
    linears = {"input": LinearSpec(3 * width, width), "out": LinearSpec(width, width)}
    taps = {"taps": TensorSpec((arch.conv_size, width))}
    state = (arch.conv_size - 1) * width
    return MixerSpec(
        linears, taps, cached_per_token=0, work_per_token=2 * width, work_per_pair=0, state_size=state
    )
