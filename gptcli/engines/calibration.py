"""What each layer's input typically looks like, found without any text."""

from typing import NamedTuple

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.model.layers import Linear

PROBE_TOKENS = 128


class InputStatistics(NamedTuple):
    mean: Tensor  # (columns,)
    spread: Tensor  # the root mean square about that mean

    @classmethod
    def of(cls, inputs: Tensor) -> "InputStatistics":
        # A first token's activations are unlike any other's, by orders of magnitude
        # (Sun et al., "Massive Activations in Large Language Models", 2024).
        rest = inputs[0, 1:] if inputs.shape[1] > 1 else inputs[0]
        return cls(rest.mean(0), rest.std(0, correction=0))


@torch.no_grad()
def measure_inputs(checkpoint: Checkpoint) -> dict[str, InputStatistics]:
    """Statistics by the name of the layer, from one pass over made-up tokens."""
    module = checkpoint.build_module()
    statistics = {}
    for name, layer in module.named_modules():
        if isinstance(layer, Linear):
            layer.register_forward_pre_hook(
                lambda _, inputs, name=name: statistics.update({name: InputStatistics.of(inputs[0])})
            )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that the last bits, and with them the codes, do not depend on --threads
    try:
        hidden = module.hidden(_probe(checkpoint)[None])
        statistics["embedding" if checkpoint.arch.tied_head else "head"] = InputStatistics.of(hidden)
    finally:
        torch.set_num_threads(threads)
    return statistics


def _probe(checkpoint: Checkpoint) -> Tensor:
    """Random ids that favour the low ones, as text does: a vocabulary learns its common tokens first."""
    count = min(PROBE_TOKENS, checkpoint.arch.context)
    uniform = torch.rand(count, generator=torch.Generator().manual_seed(0))
    return (uniform**3 * checkpoint.tokenizer.vocab_size).long()
