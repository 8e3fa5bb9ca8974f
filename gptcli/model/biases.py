"""Finding the attention layers that must compute in fp32, because their query or key biases are large.

A few of Qwen2.5's heads have biases with lengths in the hundreds. Their scores are then in the thousands,
while the softmax turns on differences of about 1, and 8 significant bits round those away.
Biases that ruin the model itself spoil a bf16 gradient even so. Such a model needs train.precision=fp32.
"""

from collections.abc import Iterable, Mapping
from typing import cast

from torch import Tensor

from gptcli.model.architecture import Architecture
from gptcli.model.mixers.attention import Attention
from gptcli.model.transformer import Transformer

QKV_BIAS = ".attention.qkv.bias"
_LARGE_BIAS = 3.0  # as the root mean square over one head; GPT-2's largest is 1.2


def layers_with_large_biases(weights: Mapping[str, Tensor], arch: Architecture) -> list[str]:
    """The names of the attention layers that must not be rounded."""
    names = [name for name in weights if name.endswith(QKV_BIAS)]
    return [name.removesuffix(".qkv.bias") for name in names if is_large(weights[name], arch)]


def is_large(bias: Tensor, arch: Architecture) -> bool:
    """Whether a layer's bias is large in any head of its queries or keys."""
    heads = bias[: sum(arch.qkv_widths[:2])].float().tensor_split(arch.heads + arch.kv_heads)
    return any(head.square().mean() > _LARGE_BIAS**2 for head in heads)


def keep_in_fp32(model: Transformer, layers: Iterable[str]) -> Transformer:
    """Make these attention layers compute in fp32 even under autocast. Returns the model."""
    for name in layers:
        cast(Attention, model.get_submodule(name)).in_fp32 = True
    return model
