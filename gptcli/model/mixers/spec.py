"""Finding a mixer by its name: its class, and the shapes and costs that plans and checkpoints need."""

import dataclasses
import functools
import importlib
import importlib.util
import math
from typing import Any, NamedTuple

from gptcli.errors import InputError
from gptcli.model.mixers import MIXERS


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"


class LinearSpec(NamedTuple):
    outputs: int
    inputs: int
    bias: bool = False


class MixerSpec(NamedTuple):
    """The tensors and costs of one layer's mixer."""

    linears: dict[str, LinearSpec]
    other_tensors: dict[str, TensorSpec]
    cached_per_token: int  # numbers that each token adds to the cache
    # Multiplications beside the one by each weight: for each token, and for each token that it looks back at.
    work_per_token: int
    work_per_pair: int
    state_size: int = 0  # numbers in a recurrent state

    @property
    def matrix_parameters(self) -> int:
        others = sum(math.prod(one.shape) for one in self.other_tensors.values() if len(one.shape) > 1)
        return others + sum(one.outputs * one.inputs for one in self.linears.values())


def mixer_class(name: str) -> Any:
    return getattr(importlib.import_module(_module_name(name)), MIXERS[name])


@functools.lru_cache(maxsize=256)
def mixer_spec(name: str, arch: Any) -> MixerSpec:
    """The spec of a mixer in this `Architecture`, read from its module.

    A mixer that the native engine runs must be known without torch, so it states its spec in NAME_spec.py.
    """
    if importlib.util.find_spec(stated := f"{_module_name(name)}_spec"):
        return importlib.import_module(stated).spec(arch)
    return measured_spec(name, arch)


def measured_spec(name: str, arch: Any) -> MixerSpec:
    import torch

    with torch.device("meta"):
        mixer = mixer_class(name)(dataclasses.replace(arch, mixers=(name,)), 0)
    linears = {
        path: LinearSpec(layer.out_features, layer.in_features, layer.bias is not None)
        for path, layer in mixer.named_modules()
        if isinstance(layer, torch.nn.Linear)
    }
    in_linears = {f"{path}.{part}" for path in linears for part in ("weight", "bias")}
    others = {path: tensor for path, tensor in tensor_specs(mixer).items() if path not in in_linears}
    costs = (mixer.cached_per_token, mixer.work_per_token, mixer.work_per_pair, mixer.state_size)
    return MixerSpec(linears, others, *costs)


def tensor_specs(module: Any) -> dict[str, TensorSpec]:
    """The shape and type of each tensor that an `nn.Module` saves."""
    return {
        path: TensorSpec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for path, tensor in module.state_dict().items()
    }


def _module_name(name: str) -> str:
    if name not in MIXERS:  # a checkpoint names its mixers, and must not choose what is imported
        raise InputError(
            f"model.mixers names {name!r:.80}, but gptcli/model/mixers/ lists only {', '.join(MIXERS)}."
        )
    return f"{__package__}.{name}"
