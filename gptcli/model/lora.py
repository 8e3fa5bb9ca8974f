"""LoRA (Hu et al., 2021): freeze a matrix, and learn a low-rank change to it."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.model.architecture import Architecture
from gptcli.model.lora_targets import AdapterSpec, Projection, projections, whole_layers
from gptcli.model.mixers.spec import mixer_spec
from gptcli.model.transformer import Transformer


class Adapter(nn.Module):
    """A low-rank change to some outputs of a linear layer, computed from the layer's input."""

    def __init__(self, spec: AdapterSpec, a: Tensor, dropout: float) -> None:
        super().__init__()
        self.spec, self.dropout = spec, dropout
        self.a = nn.Parameter(a)  # (rank, inputs)
        self.b = nn.Parameter(torch.zeros(spec.stop - spec.start, len(a)))  # so training starts unchanged

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(x, self.dropout, self.training)
        return F.linear(F.linear(x, self.a) * self.spec.scale, self.b)


class LoraLinear(nn.Module):
    """A frozen linear layer and its adapters. A fused layer may have one for each of its projections."""

    def __init__(self, frozen: nn.Linear, adapters: Iterable[Adapter]) -> None:
        super().__init__()
        self.weight, self.bias = frozen.weight, frozen.bias
        self.adapters = nn.ModuleList(adapters)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        for adapter in self.adapters:
            assert isinstance(adapter, Adapter)
            change, before, after = adapter(x), adapter.spec.start, y.shape[-1] - adapter.spec.stop
            y = y + (F.pad(change, (before, after)) if before or after else change)
        return y


def lora_parameters(arch: Architecture, rank: int, targets: Sequence[str] = ()) -> int:
    """The number of weights that `add_lora` adds."""
    total = 0
    for mixer in set(arch.mixers):
        places = _adapted_rows(arch, mixer, targets)
        total += arch.layers_with(mixer) * sum(one.inputs + one.stop - one.start for one in places)
    return rank * total


def _adapted_rows(arch: Architecture, mixer: str, targets: Sequence[str]) -> list[Projection]:
    """The places that get an adapter, in a block with this mixer."""
    if not targets:
        return whole_layers(mixer, mixer_spec(mixer, arch).linears) + whole_layers("mlp", arch.mlp_linears)
    return [one for one in projections(arch, targets) if one.layer.partition(".")[0] in (mixer, "mlp")]


def add_lora(
    module: Transformer,
    rank: int,
    seed: int,
    *,
    alpha: float | None = None,
    targets: Sequence[str] = (),
    dropout: float = 0.0,
) -> None:
    """Freeze the model, and give an adapter to each target. By default each linear layer gets one."""
    generator = torch.Generator().manual_seed(seed)
    # With the default, one learning rate suits every rank (Kalajdzievski, "rsLoRA", 2023).
    scale = (8 / rank) ** 0.5 if alpha is None else alpha / rank
    module.requires_grad_(False)
    for name, layer in list(module.blocks.named_modules(prefix="blocks")):
        if not isinstance(layer, nn.Linear):
            continue
        rows, inputs = [(0, layer.out_features)], layer.in_features
        if targets:
            chosen = projections(module.arch, targets)
            rows = [(one.start, one.stop) for one in chosen if one.layer == name.split(".", 2)[2]]
        adapters = [
            Adapter(
                AdapterSpec(name, start, stop, scale),
                torch.randn(rank, inputs, generator=generator) * inputs**-0.5,
                dropout,
            )
            for start, stop in rows
        ]
        if adapters:
            module.set_submodule(name, LoraLinear(layer, adapters).train(layer.training))


def adapter_specs(module: Transformer) -> dict[str, AdapterSpec]:
    """The adapters by name. The weights of the adapter NAME are NAME.a and NAME.b."""
    return {name: layer.spec for name, layer in module.named_modules() if isinstance(layer, Adapter)}
