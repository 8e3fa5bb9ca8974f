"""The model summary: its tensors by part, their memory and the KV cache's, and its position encoding."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.errors import RunError
from gptcli.model.frequencies import rope_amplitude
from gptcli.model.mixers import MIXERS
from gptcli.model.positions import RotaryEmbedding, rope_tables, sinusoids
from gptcli.model.quantized import QuantizedTransformer, matrix_shapes
from gptcli.model.transformer import Transformer
from gptcli.quantization.quantize import EXTRA_BITS, packing_for

_FUTURE, _CLASSIFIER = "future-token heads", "classifier head"
_TYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.float64: "f64"}
_POSITIONS = {"rope": 128, "sinusoidal": 128, "learned": 1024}  # over more, the high frequencies would blur
_EXPLANATIONS = {
    "rope": "Rotary: each pair of numbers in a query or key is turned by an angle that grows with the "
    "position, some pairs fast and some slowly. Shown: the cosines of the angles, then their sines.",
    "sinusoidal": "Sinusoidal: fixed sines and cosines, from fast to slow, are added to the embeddings.",
    "learned": "Learned: each position has a trained vector, which is added to the token's embedding.",
}


class PositionEncoding:
    def __init__(self, checkpoint: Checkpoint) -> None:
        arch = checkpoint.arch
        positions = torch.arange(min(arch.context, _POSITIONS[arch.positions]))
        if arch.positions == "learned":
            values = checkpoint.weights["position_embedding.weight"][positions].float()
        elif arch.positions == "sinusoidal":
            values = sinusoids(positions, arch.width)
        else:
            rotation = RotaryEmbedding.at(positions, rope_tables(arch), rope_amplitude(arch))
            values = torch.cat(rotation, dim=-1)[:, 0]
        if not values.isfinite().all():
            raise RunError("The position embedding holds NaN or infinity. The weights are broken.")
        self.explanation = _EXPLANATIONS[arch.positions]
        self.values = values.T  # (numbers, positions)
        # The colour scale ends at the 99th percentile, so that outliers do not wash out the rest.
        sizes = values.abs().flatten()
        self.limit = float(sizes.kthvalue(max(round(0.99 * len(sizes)), 1)).values) or 1.0

    @property
    def similarity(self) -> Tensor:
        """(positions, positions): the cosine between the encodings of two positions."""
        unit = F.normalize(self.values, dim=0)
        return unit.T @ unit


@dataclass(frozen=True)
class TensorKind:
    name: str  # with * for the number of a layer or future-token head
    shape: list[int]
    count: int

    @property
    def parameters(self) -> int:
        return self.count * math.prod(self.shape)

    @property
    def size(self) -> str:
        return " × ".join(f"{side:,}" for side in self.shape)


@dataclass(frozen=True)
class ModelPart:
    name: str
    tensors: list[TensorKind]  # none for a head that is the embedding again

    @property
    def parameters(self) -> int:
        return sum(tensor.parameters for tensor in self.tensors)


class ModelSummary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.check()
        self.model, self.arch = checkpoint.source, checkpoint.arch
        self.tokenizer = checkpoint.tokenizer.kind
        with torch.device("meta"):  # shapes alone, and the same whether or not the checkpoint is quantised
            plain = Transformer(self.arch)
        future = checkpoint.build_future()
        extra = {f"classifier.{name}": weight for name, weight in checkpoint.classifier.items()}
        extra |= future.named_parameters("future") if future else ()
        self.parts = _parts(plain.state_dict() | extra)
        # As in `train`'s count, those extra heads are left out of the parameters and the weights' bytes.
        self._extra = [part.name for part in self.parts if part.name in (_CLASSIFIER, _FUTURE)]
        self.parameters = sum(part.parameters for part in self.parts if part.name not in self._extra)
        types = {_TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)) for tensor in checkpoint.weights.values()}
        self.stored_as = checkpoint.quantization or " and ".join(sorted(types))
        self.stored_bytes = _bytes(checkpoint.weights)
        self.weight_bytes = _bytes_by_format(plain)
        self.future_bytes = _bytes(checkpoint.future)
        self.kv_bytes_per_token = 4 * self.arch.cached_per_token  # the keys and values, in float32
        self.state_bytes = 4 * self.arch.state_size
        self.positions = PositionEncoding(checkpoint)

    def share(self, part: ModelPart) -> float:
        return part.parameters / sum(each.parameters for each in self.parts)

    @property
    def facts(self) -> list[tuple[str, str]]:
        arch = self.arch
        norm = {"rms": "RMSNorm", "layer": "LayerNorm"}[arch.norm]
        place = "before each sublayer" if arch.norm_first else "after each sum"
        mlp = {"swiglu": "SwiGLU", "geglu": "GeGLU", "gelu": "GELU", "relu": "ReLU"}[arch.mlp]
        place = "before and after each sublayer" if arch.sandwich_norm else place
        sliding = f"{arch.sliding_window or 0:,} tokens, in {len(arch.sliding_layers)} layers"
        mixers = ", ".join(f"{name} in {arch.layers_with(name)}" for name in dict.fromkeys(arch.mixers))
        heads = f"{arch.heads}, of size {arch.head_dim}; {arch.kv_heads} for keys and values"
        delta = (
            f"{arch.delta.value_heads}, each with a state of {arch.delta.key_dim} × {arch.delta.value_dim}"
        )
        return [
            ("family", arch.family),
            ("parameters", f"{self.parameters:,}" + "".join(f", without the {n}" for n in self._extra)),
            ("layers", f"{arch.layers}, of width {arch.width:,}"),
            *([("mixers", mixers)] if arch.mixers != ("attention",) else []),
            *([("heads", heads + "; gated" * arch.attention_gate)] if "attention" in arch.mixers else []),
            *([("DeltaNet heads", delta)] if "delta_net" in arch.mixers else []),
            ("MLP", f"{mlp}, {arch.mlp_width:,} hidden units"),
            ("norm", f"{norm} {place}" + ", and on queries and keys" * arch.qk_norm),
            ("context", f"{arch.context:,} tokens, {arch.positions} positions"),
            *([("sliding window", sliding)] if arch.sliding_layers else []),
            ("vocabulary", f"{arch.vocab_size:,} entries, {self.tokenizer}"),
        ]

    @property
    def memory(self) -> list[tuple[str, int]]:
        return [
            (f"weights as stored ({self.stored_as})", self.stored_bytes),
            ("weights in f32", self.weight_bytes["f32"]),
            ("weights in f16 or bf16", self.weight_bytes["f16"]),
            ("weights in int8", self.weight_bytes["int8"]),
            ("weights in int4, about", self.weight_bytes["int4"]),
            *([(_FUTURE, self.future_bytes)] if self.future_bytes else []),
            ("KV cache in f32, one token", self.kv_bytes_per_token),
            ("KV cache in f32, full context", self.kv_bytes_per_token * self.arch.context),
            *([("one recurrent state", self.state_bytes)] if self.state_bytes else []),
        ]

    def to_json(self) -> Iterator[dict[str, Any]]:
        yield {
            "model": self.model,
            "family": self.arch.family,
            "architecture": self.arch.to_json(),
            "parameters": self.parameters,
            "parts": [{"parameters": part.parameters} | dataclasses.asdict(part) for part in self.parts],
            "stored_as": self.stored_as,
            "stored_bytes": self.stored_bytes,
            "weight_bytes": self.weight_bytes,
            "future_bytes": self.future_bytes,
            "kv_bytes_per_token": self.kv_bytes_per_token,
            "kv_bytes_full_context": self.kv_bytes_per_token * self.arch.context,
            "state_bytes": self.state_bytes,
        }


def _parts(tensors: Mapping[str, Tensor]) -> list[ModelPart]:
    # The first pattern that a tensor's name has decides its part.
    patterns = {
        _FUTURE: r"^future\.",
        _CLASSIFIER: r"^classifier\.",
        "token embedding": r"^embedding\.",
        "position embedding": r"^position_embedding\.",
        "norms": r"norm\.",
        **{name: rf"^blocks\.\*\.{name}\." for name in MIXERS},
        "MLP": r"\.mlp\.",
        "head": r"^head\.",
        "other": r"",  # what an edit to the model has added
    }
    alike: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(tensor)
    kinds: dict[str, list[TensorKind]] = {} if "classifier.weight" in tensors else {"head": []}
    for name, group in alike.items():
        part = next(part for part, pattern in patterns.items() if re.search(pattern, name))
        kinds.setdefault(part, []).append(TensorKind(name, list(group[0].shape), len(group)))
    order = ["token embedding", "position embedding", *MIXERS, "MLP", "norms", "head", "other"]
    return [ModelPart(name, kinds[name]) for name in (*order, _CLASSIFIER, _FUTURE) if name in kinds]


def _bytes_by_format(plain: Transformer) -> dict[str, int]:
    def quantised(block_bits: int, other_bits: int) -> int:
        packings = {
            n: packing_for(block_bits if n.startswith("blocks.") else other_bits)
            for n in matrix_shapes(plain)
        }
        with torch.device("meta"):
            return _bytes(QuantizedTransformer(plain.arch, packings).state_dict())

    full, four, five = _bytes(plain.state_dict()), quantised(4, 6), quantised(5, 6)
    # Which layers int4 gives more bits is known only after calibrating; their share is known now.
    int4 = round(four + EXTRA_BITS * (five - four))
    return {"f32": full, "f16": full // 2, "bf16": full // 2, "int8": quantised(8, 8), "int4": int4}


def _bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
