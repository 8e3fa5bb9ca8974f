"""Mixed precision (Micikevicius et al., 2018): narrow matrix products, with fp32 weights and optimizer."""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from gptcli import runtime
from gptcli.errors import InputError
from gptcli.model import biases
from gptcli.model.transformer import Transformer
from gptcli.training.distributed import sharding

Precision = Literal["fp32", "bf16", "fp16", "int16"]

_NARROWEST_FOR_CPU_BF16 = 512  # below this width, converting costs more than the products gain
_NARROW_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**14
_LARGEST_SCALE = 2.0**24
_STEPS_BETWEEN_RISES = 500


def choose_precision(wanted: Precision | Literal["auto"], device: torch.device, width: int) -> Precision:
    """Choose fp32, bf16 or fp16 for PyTorch on a device, and a model of this width."""
    if wanted == "bf16" and not runtime.has_bf16(device):
        raise InputError(f"train.precision: this {device.type} device has no bf16 arithmetic. Use auto.")
    if wanted == "fp16" and device.type == "cpu":
        raise InputError("train.precision: fp16 is for GPUs. Use auto.")
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if runtime.has_bf16(device) else "fp16"
    return "bf16" if width >= _NARROWEST_FOR_CPU_BF16 and runtime.has_bf16(device) else "fp32"


def attention_in_fp32(model: Transformer) -> list[str]:
    """The names of the attention layers that must not be rounded. Every rank has to call this."""
    whole = {
        name: sharding.whole(bias.detach()).cpu()
        for name, bias in chain(model.named_parameters(), model.named_buffers())
        if name.endswith(biases.QKV_BIAS) and not bias.is_meta
    }
    return biases.layers_with_large_biases(whole, model.arch)


def exempt_from_autocast(model: Transformer) -> Transformer:
    """Make those layers compute in fp32 under `autocast`. Returns the model."""
    return biases.keep_in_fp32(model, attention_in_fp32(model))


def narrow_frozen_matrices(model: Transformer, precision: Precision) -> None:
    """Hold the frozen matrices as `autocast` would round them for each product, which changes no result.

    The embeddings are in fp32, as the residual stream takes their type. A convolution's taps meet no product.
    """
    exempt = ("embedding.", "position_embedding.", *(f"{name}.qkv." for name in attention_in_fp32(model)))
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and not weight.requires_grad:
            dtype = (
                torch.float32
                if name.startswith(exempt) or name.endswith(".taps")
                else _NARROW_TYPES[precision]
            )
            weight.data = weight.data.to(dtype)


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    """torch's autocast without its cache, which would only hold a narrow copy of the whole model."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    dtype = _NARROW_TYPES.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class LossScale:
    """Scales the loss up and the gradients down again, as fp16 would round small gradients to zero.

    Every choice is made on the device, so the host never waits to hear of an overflow.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST_SCALE, device=device)

    @torch.no_grad()
    def unscale(self, gradients: list[Tensor], step: int) -> None:
        """Divide the gradients by the scale. After an overflow they become zero and the scale halves.

        An overflow at a scale of 1 is not the scale's doing. They then become NaN, which ends the run.
        """
        finite = sharding.norm(gradients).isfinite()
        gradients = [sharding.local(gradient) for gradient in gradients]
        after_overflow = torch.where(self.value > 1, 0.0, torch.nan)
        for gradient in gradients:
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        torch._foreach_mul_(gradients, torch.where(finite, 1 / self.value, after_overflow))
        rise = 2.0 if step % _STEPS_BETWEEN_RISES == 0 else 1.0
        self.value.mul_(torch.where(finite, rise, 0.5)).clamp_(1.0, _LARGEST_SCALE)
