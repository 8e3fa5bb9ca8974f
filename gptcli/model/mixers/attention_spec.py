"""Attention's tensors and costs. They stand apart from its module, as the native engine imports no torch."""

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.spec import LinearSpec, MixerSpec, TensorSpec


def spec(arch: Architecture) -> MixerSpec:
    queries, keys, values = arch.qkv_widths
    linears = {
        "qkv": LinearSpec(queries + keys + values, arch.width, arch.bias or arch.qkv_bias),
        "out": LinearSpec(arch.width, arch.query_width, arch.bias),
    }
    norms = {f"{name}_norm.weight": TensorSpec((arch.head_dim,)) for name in "qk" if arch.qk_norm}
    # A pair of tokens costs one product for its score, and one to weigh the value.
    return MixerSpec(linears, norms, keys + values, work_per_token=0, work_per_pair=2 * arch.query_width)
