"""Attention maps: the scores, mask and softmax weights that the fused kernel never stores."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.errors import InputError, RunError, notes
from gptcli.generation.defaults import ModelDefaults
from gptcli.generation.prompts import last_tokens, text_prompt
from gptcli.inspect.labels import Token
from gptcli.model.edits import find_edit
from gptcli.model.mixers.attention import Attention
from gptcli.model.transformer import Transformer

_CELLS_IN_A_FILE = 5_000_000  # over all of its maps
_TOKENS_IN_A_FILE = 1024


class Steps(NamedTuple):
    """One head's attention by stage. Each is (time, time): a row for each query, a column for each key."""

    scores: Tensor
    masked: Tensor
    weights: Tensor


@dataclass(frozen=True)
class AttentionMaps:
    """The queries and keys, from which each map is made on demand. All at once could fill the memory."""

    model: str
    prompt: str
    tokens: list[Token]
    layers: list[int]  # the layers and heads to show
    heads: list[int]
    queries: dict[int, Tensor]  # for each layer, (heads, time, head_dim)
    keys: dict[int, Tensor]  # for each layer, (kv_heads, time, head_dim)
    windows: dict[int, int]  # of the layers that have a sliding window

    @property
    def is_one_head(self) -> bool:
        return len(self.layers) == len(self.heads) == 1

    def kv_head(self, head: int) -> int:
        """The KV head of a query head. In grouped-query attention, neighbours share one."""
        layer = self.layers[0]
        return head // (len(self.queries[layer]) // len(self.keys[layer]))

    def steps(self, layer: int, head: int) -> Steps:
        count = len(self.tokens)
        q, k = self.queries[layer][head, :count], self.keys[layer][self.kv_head(head), :count]
        scores = q @ k.T / math.sqrt(q.shape[-1])
        distance = torch.arange(count)[:, None] - torch.arange(count)
        masked = scores.masked_fill((distance < 0) | (distance >= self.windows.get(layer, count)), -torch.inf)
        return Steps(scores, masked, masked.softmax(-1))

    def first(self, count: int) -> Self:
        """The maps of the first `count` tokens, which are exact since attention is causal."""
        return replace(self, tokens=self.tokens[:count])

    def for_a_file(self, cells: int = _CELLS_IN_A_FILE) -> Self:
        """The maps of as many tokens as fit in a page or plot of `cells` cells."""
        room = min(math.isqrt(cells // (len(self.layers) * len(self.heads))), _TOKENS_IN_A_FILE)
        if room < len(self.tokens):
            advice = "--json has all" if room == _TOKENS_IN_A_FILE else "--layer and --head make more room"
            notes.warning(f"The file shows the first {room:,} of {len(self.tokens):,} tokens. {advice}.")
        return self.first(room)

    def to_json(self) -> Iterator[dict[str, Any]]:
        tokens = [token.to_json() for token in self.tokens]
        for layer in self.layers:
            for head in self.heads:
                steps = self.steps(layer, head)
                record = {"model": self.model, "layer": layer, "head": head, "kv_head": self.kv_head(head)}
                record["tokens"] = tokens
                if self.is_one_head:
                    record |= {"scores": steps.scores.tolist(), "mask": steps.masked.isfinite().tolist()}
                yield record | {"weights": steps.weights.tolist()}


def attention_maps(
    model: LoadedModel,
    text: str,
    options: SamplingConfig,
    layer: int | None = None,
    head: int | None = None,
    control_tokens: ControlTokens | None = None,
) -> AttentionMaps:
    """The maps for the tokens that `generate --no-heal` would feed. No `layer` or `head` means all."""
    arch = model.checkpoint.arch
    layers, heads = _chosen("layer", layer, arch.layers), _chosen("head", head, arch.heads)
    attending = [number for number in range(arch.layers) if arch.mixer(number) == "attention"]
    if not attending:
        raise InputError(f"{model.name} has no attention.")
    if not (layers := [number for number in layers if number in attending]):
        others = ", ".join(map(str, attending))
        raise InputError(f"{model.name} has no attention in layer {layer}. Give --layer one of: {others}.")
    options = ModelDefaults(model.checkpoint).under(options).model_copy(update={"heal": False})
    ids = text_prompt(text, model.checkpoint, options, control_tokens).tokens
    if len(ids) > arch.context:
        notes.warning(
            f"The text has {len(ids):,} tokens. It is cut to the last {arch.context:,}, the context."
        )
        ids = last_tokens(ids, arch.context, model.tokenizer)
        text = "…" + model.tokenizer.decode(ids)
    with model.computing("Give a shorter text."):
        queries, keys = _queries_and_keys(model.module(), ids, layers)
    if not all(tensor.isfinite().all() for tensor in (*queries.values(), *keys.values())):
        raise RunError("The queries or keys hold NaN or infinity. The weights are broken.")
    tokens = [Token.of(model.tokenizer, token) for token in ids]
    if edit := find_edit(arch):
        notes.warning(
            f"The maps apply the stock mask and softmax to your queries and keys, though {edit}. "
            "An edit to those two steps does not show in them."
        )
    windows = {layer: window for layer in layers if (window := arch.window(layer))}
    return AttentionMaps(model.name, text, tokens, layers, heads, queries, keys, windows)


def _chosen(name: str, number: int | None, count: int) -> list[int]:
    if number is not None and not 0 <= number < count:
        raise InputError(f"--{name} {number}: this model's {name}s are numbered 0 to {count - 1}.")
    return list(range(count)) if number is None else [number]


@torch.inference_mode()
def _queries_and_keys(
    module: Transformer, ids: list[int], layers: list[int]
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    queries, keys = {}, {}

    def keep(attention: Attention, inputs: tuple[Any, ...]) -> None:
        q, k, *_ = attention.project(*inputs[:2])
        queries[attention.layer], keys[attention.layer] = q[0].float().cpu(), k[0].float().cpu()

    with ExitStack() as hooks:
        for layer in layers:
            attention = module.get_submodule(f"blocks.{layer}.attention")
            hooks.enter_context(attention.register_forward_pre_hook(keep))
        module.hidden(torch.tensor([ids], device=module.frequencies.device))
    return queries, keys
