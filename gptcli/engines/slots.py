"""The KV cache with prefix caching: each slot remembers its tokens, so that none is computed twice."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from gptcli.engines.base import Cache, Engine, Feed

ResultT = TypeVar("ResultT")


class SlotInput(NamedTuple):
    """All of a slot's tokens for one forward pass, including those that are cached already."""

    tokens: list[int]
    outputs: int = 1  # how many of the last tokens need the logits of what follows them; may be 0


class Slots:
    """An engine's cache, and the tokens that each of its slots holds."""

    def __init__(self, engine: Engine, count: int, capacity: int) -> None:
        self.engine = engine
        self.cache = engine.new_cache(count, capacity)
        self._tokens: list[list[int]] = [[] for _ in range(count)]

    def cached(self, slot: int, tokens: list[int]) -> int:
        """The length of the prefix of `tokens` that the slot has cached."""
        held = self._tokens[slot]
        count = min(len(held), len(tokens))
        if held[:count] == tokens[:count]:
            return count
        tail = max(count - 32, 0)  # they usually differ near the end, and comparing slices is faster
        start = tail if held[:tail] == tokens[:tail] else 0
        return next(place for place in range(start, count) if held[place] != tokens[place])

    def closest(self, candidates: Iterable[int], tokens: list[int]) -> int:
        """The first of the slots with the longest cached prefix of `tokens`."""
        return max(candidates, key=lambda slot: self.cached(slot, tokens))

    def claim(self, candidates: Iterable[int], tokens: list[int]) -> int:
        """Take the closest slot, and cut its tokens to the prefix that it shares with `tokens`."""
        slot = self.closest(candidates, tokens)
        del self._tokens[slot][self.cached(slot, tokens) :]
        return slot

    def share_prefix(self, slot: int, tokens: list[int], least: int) -> int:
        """Copy the longest prefix of `tokens` that any slot has, if this one gains at least `least` tokens.

        Returns the length that it has cached then. The native engine stores a shared page only once.
        """
        own = self.cached(slot, tokens)
        if (end := own + least) > len(tokens):
            return own
        opening = tokens[:end]
        if not (holders := [other for other, held in enumerate(self._tokens) if held[:end] == opening]):
            return own
        source = self.closest(holders, tokens)
        self.copy(source, slot, own, tokens[: self.cached(source, tokens)])
        return len(self._tokens[slot])

    def forward(self, inputs: Mapping[int, SlotInput]) -> np.ndarray:
        """One forward pass. Its logits have a row for each output, in the order of the inputs.

        Only what a slot lacks is fed: one token while decoding, the new turn in a chat.
        """
        return self._run(self.engine.forward, inputs)

    def lacks_one(self, slot: int, tokens: list[int]) -> bool:
        """Whether `tokens`, which must begin with the slot's own, are just one longer than those."""
        return len(tokens) == len(self._tokens[slot]) + 1

    def extend(
        self, tokens: list[tuple[int, int]], forward: Callable[[Cache, list[Feed]], ResultT]
    ) -> ResultT:
        """A forward pass that adds one token to each slot. It skips prefix matching, so it is quicker."""
        held, feeds = self._tokens, []
        for slot, token in tokens:
            feeds.append(Feed(slot, len(held[slot]), [token]))
        results = forward(self.cache, feeds)
        for slot, token in tokens:
            held[slot].append(token)
        return results

    def hidden(self, inputs: Mapping[int, SlotInput]) -> np.ndarray:
        """One forward pass that returns the hidden states before the head."""
        return self._run(self.engine.hidden, inputs)

    def fork(self, windows: list[list[int]]) -> np.ndarray:
        """The logits after each window, (windows, vocab). Each copies the longest cached prefix."""
        slots = range(self.cache.slots)
        holders = {
            tuple(held): slot for slot, held in enumerate(self._tokens)
        }  # saves comparing each with all
        stems = [tuple(window[:-1]) for window in windows]
        sources = [holders[stem] if stem in holders else self.closest(slots, list(stem)) for stem in stems]
        # The first window to extend a slot keeps it. The others get copies, in slots that none extends.
        spare = iter(sorted(set(slots) - set(sources)))
        inputs: dict[int, SlotInput] = {}
        for source, window in zip(sources, windows, strict=True):
            slot = next(spare) if source in inputs else source
            start, length = self.cached(slot, window), self.cached(source, window[:-1])
            if start < length:
                self.copy(source, slot, start, window[:length])
            inputs[slot] = SlotInput(window)
        return self.forward(inputs)

    def clear(self, slot: int) -> None:
        self._tokens[slot] = []

    def copy(self, source: int, slot: int, start: int, tokens: list[int]) -> None:
        """Give a slot these tokens, which `source` has cached. The slot has the first `start` already."""
        del self._tokens[slot][start:]  # still true if the copy is interrupted
        self.cache.copy(source, slot, len(tokens), start)
        self._tokens[slot] = tokens

    def _run(
        self, forward: Callable[[Cache, list[Feed]], np.ndarray], inputs: Mapping[int, SlotInput]
    ) -> np.ndarray:
        feeds: list[Feed] = []
        rows: list[int] = []
        copies = []
        prefills: dict[tuple[int, ...], tuple[int, int]] = {}  # the slot that reads them, and its first row
        fed_rows = 0
        for slot, (tokens, outputs) in inputs.items():
            start = min(self.cached(slot, tokens), len(tokens) - outputs)
            del self._tokens[slot][start:]  # still true if the engine is interrupted
            source, first_row = slot, fed_rows
            if not start or len(tokens) - start > outputs:  # samples of one prompt share its prefill
                source, first_row = prefills.setdefault((outputs, *tokens), (slot, fed_rows))
            if source == slot:
                feeds.append(Feed(slot, start, tokens[start:], outputs))
                fed_rows += outputs
            else:
                copies.append((source, slot, len(tokens)))
            rows += range(first_row, first_row + outputs)

        results = forward(self.cache, feeds)
        for source, target, length in copies:
            self.cache.copy(source, target, length)
        for slot, given in inputs.items():
            self._tokens[slot] = given.tokens.copy()
        return results[rows] if copies else results
