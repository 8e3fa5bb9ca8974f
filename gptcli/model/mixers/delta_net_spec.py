"""Gated DeltaNet's tensors and costs, without torch."""

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import LinearSpec, MixerSpec, TensorSpec


def spec(arch: Architecture) -> MixerSpec:
    sizes = arch.delta
    convolved, values = sizes.input_widths[:2]
    linears = {
        "input": LinearSpec(sum(sizes.input_widths), arch.width),
        "out": LinearSpec(arch.width, values),
    }
    others = {
        "taps": TensorSpec((arch.conv_size, convolved)),
        "a_log": TensorSpec((sizes.value_heads,)),
        "dt_bias": TensorSpec((sizes.value_heads,)),
        "norm.weight": TensorSpec((sizes.value_dim,)),
    }
    # Each number of the state decays, is read by the key, is written, and is read by the query.
    work = 4 * sizes.key_dim * values
    state = (arch.conv_size - 1) * convolved + sizes.key_dim * values
    return MixerSpec(
        linears, others, cached_per_token=0, work_per_token=work, work_per_pair=0, state_size=state
    )
