"""`Checkpoint`, a loaded model of any format. Only building its `nn.Module` imports torch."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from gptcli.checkpoint.adapters import Adapters
from gptcli.checkpoint.weights import FLOAT_TYPES, Weights, entries, origin_of, type_name
from gptcli.data.classes import Classes
from gptcli.errors import InputError
from gptcli.model.architecture import Architecture
from gptcli.model.edits import find_edit
from gptcli.model.mixers.spec import TensorSpec, tensor_specs
from gptcli.model.shapes import MOST_HEADS, Packing, Quantization, future_tensors, model_tensors
from gptcli.shell import quoted
from gptcli.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from gptcli.model.future import FutureHeads
    from gptcli.model.transformer import Transformer


@dataclass
class Checkpoint:
    source: str  # what to call it in messages
    arch: Architecture
    # Under the names of `Transformer.state_dict()`, in any float type. A loaded model has `Weights`.
    weights: MutableMapping[str, "Tensor"]
    tokenizer: Tokenizer
    chat_template: str | None = None
    documents: Literal["file", "line"] = "file"  # what a document was in the text it learned from
    quantization: Quantization | None = None  # if set, the weights are those of a `QuantizedTransformer`
    future: MutableMapping[str, "Tensor"] = field(default_factory=dict)  # of its `FutureHeads`, if any
    imported: bool = False  # its weights began outside gptcli, so training it further is fine-tuning
    chat_template_file: str | None = None  # for messages, if the template came from a file of its own
    adapters: Adapters | None = None  # `weights` has these merged in already, or is empty
    edits: dict[str, str] = field(default_factory=dict)  # to the model's code, when it was trained
    # The model's own defaults for keys of the config's `generate` section, such as its temperature.
    generate: dict[str, Any] = field(default_factory=dict)
    answer_end: int | None = None  # the token that it ends answers with, if not the chat template's
    classes: Classes | None = None  # set only for a classifier
    # A classifier's head: "weight", of shape (classes, width), with its calibration's temperature folded in.
    classifier: MutableMapping[str, "Tensor"] = field(default_factory=dict)

    @property
    def future_tokens(self) -> int:
        return sum(f"heads.{index}.mix.weight" in self.future for index in range(MOST_HEADS))

    def build_module(self, dropout: float = 0.0, *, keep_bf16: bool = False) -> "Transformer":
        """A module on the CPU, in eval mode, that computes in float32.

        It shares the weights that need no converting. A quantised one can be run but not trained.
        With `keep_bf16`, matrices of that type stay so, for the native kernels to read.
        """
        import torch

        self.check()
        module = self._uninitialised_module(dropout)
        expected = module.state_dict()
        converted = {
            name: w if keep_bf16 and w.ndim == 2 and w.dtype == torch.bfloat16 else w.to(expected[name].dtype)
            for name, w in self.weights.items()
        }
        module.load_state_dict(converted, assign=True)
        return module.eval()

    def build_future(self) -> "FutureHeads | None":
        """The future-token heads, in float32 on the CPU whether or not the model is quantised."""
        from gptcli.model.future import FutureHeads

        if not self.future:
            return None
        self.check()
        heads = FutureHeads(self.arch, self.future_tokens)
        heads.load_state_dict({name: tensor.float() for name, tensor in self.future.items()}, assign=True)
        return heads.eval()

    def with_adapters(self, adapters: Adapters, source: str) -> "Checkpoint":
        """This model with the adapters of `source` merged in."""
        self.check_can_merge(source)
        adapters.check_fit(self.weights, source)
        return replace(self, weights=adapters.merged_later(self.weights), adapters=adapters)

    def check_can_merge(self, source: str) -> None:
        if self.quantization is not None:
            raise InputError(
                f"{self.source} is quantised, so {source} cannot be merged into it. "
                "Name the model that it came from, and add --quantize."
            )

    def check_language_model(self) -> None:
        """Refuse a classifier, for work that needs the next token's logits."""
        if self.classes:
            raise InputError(
                f"{self.source} is a classifier, so it gives labels and predicts no text. "
                f"Use: gptcli classify TEXT -m {quoted(self.source)}"
            )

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
        if find_edit(self.arch):
            model, heads = self._edited_tensors()
        else:
            model = model_tensors(self.arch, self._packings())
            heads = future_tensors(self.arch, self.future_tokens)
        self._check_tensors(self.weights, model, exact_types=self.quantization is not None)
        self._check_tensors(self.future, heads if self.future else {}, exact_types=False)
        head = {"weight": TensorSpec((len(self.classes.labels), self.arch.width))} if self.classes else {}
        self._check_tensors(self.classifier, head, exact_types=False)
        if self.classes and not (self.classes.labels and 0 < self.classes.window <= self.arch.context):
            raise InputError(f"{self.source}: the classifier has no labels, or a window outside its context.")

    def _check_tensors(
        self, weights: Mapping[str, "Tensor"], expected: dict[str, TensorSpec], *, exact_types: bool
    ) -> None:
        tensors = entries(weights)
        for name in sorted(expected.keys() | tensors.keys()):
            if name not in tensors:
                raise InputError(f"{self.source}: the tensor {name} is missing.")
            if name not in expected:
                raise InputError(f"{self.source}: the tensor {name} has no place in this model.")
            if tensors[name].shape != expected[name].shape:
                raise InputError(
                    f"{self.source}: the tensor {name} has shape {list(tensors[name].shape)}, "
                    f"not {list(expected[name].shape)}."
                )
            found, wanted = type_name(tensors[name]), expected[name].dtype
            if found != wanted and (exact_types or found not in FLOAT_TYPES):
                raise InputError(f"{self.source}: the tensor {name} has type {found}, not {wanted}.")

    def _edited_tensors(self) -> list[dict[str, TensorSpec]]:
        """The tensors of the model and of its heads, which are built, as an edit may add or reshape one."""
        import torch

        from gptcli.model.future import FutureHeads

        with torch.device("meta"):
            modules = self._uninitialised_module(), FutureHeads(self.arch, self.future_tokens)
        return [tensor_specs(module) for module in modules]

    def _uninitialised_module(self, dropout: float = 0.0) -> "Transformer":
        from gptcli.model.quantized import QuantizedTransformer
        from gptcli.model.transformer import Transformer

        packings = self._packings()
        if packings is None:
            return Transformer(self.arch, dropout)
        return QuantizedTransformer(self.arch, packings)

    def _packings(self) -> dict[str, Packing] | None:
        """How each matrix is stored, if they are quantised."""
        if self.quantization is None:
            return None
        tensors = entries(self.weights)
        layers = (name.removesuffix(".codes") for name in tensors if name.endswith(".codes"))
        return {layer: Packing.of(tensors, f"{layer}.") for layer in layers}


def weights_for(arch: Architecture, base: Mapping[str, "Tensor"]) -> Weights:
    """A base's weights without those that a model cut from it lacks: later blocks, and an untied head."""

    def is_kept(name: str) -> bool:
        part, index, *_ = f"{name}.".split(".")
        return int(index) < arch.layers if part == "blocks" else not (part == "head" and arch.tied_head)

    kept, origin = {name: entry for name, entry in entries(base).items() if is_kept(name)}, origin_of(base)
    return Weights(kept, origin if len(kept) == len(base) else None)
