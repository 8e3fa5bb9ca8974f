"""The engine for a model whose source code the user has edited, and which may not work with the cache.

`module(tokens)` defines the model, as that is what training runs. An edit such as a token shift, or a
mask built from the length of the queries, is right there and wrong when tokens arrive one at a time.
So this engine compares the two ways, and drops the cache if they differ.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.engines.base import Feed
from gptcli.engines.torch_engine import TorchEngine, TorchFuture
from gptcli.errors import InputError, notes
from gptcli.model.cache import ModelCache
from gptcli.model.edits import has_stock_forward
from gptcli.model.transformer import Transformer

_SHORTEST_CHECK = 64


class EditedEngine(TorchEngine):
    def __init__(self, module: Transformer) -> None:
        super().__init__(module)
        # An edited `forward` cannot be split at the head, so then its logits stand for the hidden states.
        self._is_split = has_stock_forward(module)
        self._uses_cache = self._is_split
        self._checked_length = 0
        self._has_warned = False

    @torch.inference_mode()
    def states(self, cache: ModelCache, feeds: Sequence[Feed]) -> Tensor:
        length = max(feed.start + len(feed.tokens) for feed in feeds)
        if self._uses_cache and length > self._checked_length:
            # Ahead of the text, since an edit such as a sliding window shows only from some length on.
            self._checked_length = min(max(2 * length, _SHORTEST_CHECK), self.arch.context)
            self._uses_cache = self._cache_agrees(self._checked_length)
        if self._uses_cache:
            return super().states(cache, feeds)
        if not self._has_warned and any(feed.start for feed in feeds):
            self._has_warned = True
            notes.warning(
                "The cache does not give the edited module's results, so each token reads the whole text "
                "again. To use the cache, leave Transformer.forward as it is, and keep what a layer needs of "
                "earlier tokens in its mixer's state."
            )
        wanted = []
        for feed in feeds:
            cache.write_tokens(feed.slot, feed.start, feed.tokens)
            states = self._uncached(cache.tokens[feed.slot])
            wanted.append(states[len(states) - feed.outputs :])
        return torch.cat(wanted)

    def head(self, states: Tensor) -> Tensor:
        # A copy, since scoring overwrites the logits.
        return super().head(states) if self._is_split else states.to(torch.float32, copy=True)

    def future(self, checkpoint: Checkpoint, *, exact: bool = False) -> TorchFuture:
        if not self._is_split:
            raise InputError("--draft heads needs the stock Transformer.forward. Try --draft lookup.")
        return super().future(checkpoint)

    def _uncached(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens], device=self.device)
        return (self.module.hidden(ids) if self._is_split else self.module(ids))[0]

    def _cache_agrees(self, length: int) -> bool:
        """Feed random tokens as decoding does: a padded batch of prompts, a chunk, then a single token."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.arch.vocab_size, (length,), generator=generator).tolist()
        expected = self._uncached(tokens)
        tolerance = max(2e-4, 8 * torch.finfo(expected.dtype).eps) * expected.abs().max()
        cache, starts = self.new_cache(2, length), (0, 0)
        for ends in ((length // 2, length // 4), (length - 1, length // 2), (length, length // 2 + 1)):
            spans = [(slot, *span) for slot, span in enumerate(zip(starts, ends, strict=True))]
            feeds = [Feed(slot, start, tokens[start:end], end - start) for slot, start, end in spans]
            try:
                found = super().states(cache, feeds)
            except Exception:  # the edit is the user's code, and has just run well without the cache
                return False
            wanted = torch.cat([expected[start:end] for _, start, end in spans])
            if not ((found - wanted).abs() <= tolerance).all():
                return False
            starts = ends
        return True
