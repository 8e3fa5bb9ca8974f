"""A model in memory, wherever it came from."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.tokenizer.base import Tokenizer


@dataclass
class Checkpoint:
    source: str  # what to call it in messages
    arch: Architecture
    weights: dict[str, Tensor]  # under the names of `Transformer.state_dict()`, in any float type
    tokenizer: Tokenizer
    chat_template: str | None = None
    documents: Literal["file", "line"] = "file"  # what a document was in the text it learned from

    def build_module(self, dropout: float = 0.0) -> Transformer:
        """A float32 module on the CPU, in eval mode. It shares the weights that are float32 already."""
        self.check()
        module = Transformer(self.arch, dropout)
        module.load_state_dict({name: tensor.float() for name, tensor in self.weights.items()}, assign=True)
        return module.eval()

    def check(self) -> None:
        """Refuse weights or a tokenizer that do not fit the architecture."""
        if self.tokenizer.vocab_size > self.arch.vocab_size:
            raise InputError(
                f"{self.source}: the tokenizer has {self.tokenizer.vocab_size} ids, "
                f"but the model has only {self.arch.vocab_size}."
            )
        if self.arch.layers > len(self.weights):  # before building that many blocks
            raise InputError(
                f"{self.source}: {len(self.weights)} tensors cannot hold {self.arch.layers} layers."
            )
        with torch.device("meta"):
            expected = Transformer(self.arch).state_dict()
        for name in sorted(expected.keys() | self.weights.keys()):
            if name not in self.weights:
                raise InputError(f"{self.source}: the tensor {name} is missing.")
            if name not in expected:
                raise InputError(f"{self.source}: the tensor {name} has no place in this model.")
            if self.weights[name].shape != expected[name].shape:
                raise InputError(
                    f"{self.source}: the tensor {name} has shape {list(self.weights[name].shape)}, "
                    f"not {list(expected[name].shape)}."
                )
