"""`RowReader`: the last hidden state of many short texts, whose shared prefix is computed once."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from gptcli.engines.base import Cache, Engine, Feed

_MOST_SLOTS = 64
_MOST_CACHE_NUMBERS = 1 << 26
_LEAST_ROOM = 64  # tokens after the prefix, so that a longer row seldom needs a new cache


def shared_length(rows: Sequence[list[int]]) -> int:
    """The number of tokens that all the rows begin with."""
    return len(os.path.commonprefix(rows))  # noqa: RUF071


class RowReader:
    """Feeds rows in batches. The prefix, such as a template's instruction, stays cached between calls."""

    cache: Cache

    def __init__(self, engine: Engine, batch_size: int | None = None) -> None:
        self.engine = engine
        self._batch_size = batch_size
        self._capacity = 0
        self._held: list[list[int]] = []  # the tokens in each slot

    def last_states(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The hidden state at each row's last token, (rows, width)."""
        states = np.empty((len(rows), self.engine.arch.width), np.float32)
        for batch, found in self.batches(rows):
            states[batch] = found
        return states

    def batches(self, rows: Sequence[list[int]], room: int = 0) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield the indices of each batch's rows, and their last states.

        Until the next batch, row `batch[i]` is in slot `i` of `cache`, with `room` for more tokens after it.
        """
        if not rows:
            return
        is_native, longest = self.engine.name == "native", max(map(len, rows)) + room
        prefix = rows[0][: min(shared_length(rows), min(map(len, rows)) - 1)]
        # The native cache stores a shared prefix once.
        size = self._rows_that_fit(longest - len(prefix) * is_native + _LEAST_ROOM)
        self._reserve(longest, size)
        size = min(size, self.cache.slots, len(rows))
        self._share(prefix, size)
        for batch in (_by_opening if is_native else _by_length)(rows, size):
            feeds = []
            for slot, index in enumerate(batch):
                row = rows[index]
                start = shared_length([self._held[slot], row[:-1]]) if is_native else len(prefix)
                feeds.append(Feed(slot, start, row[start:]))
            yield batch, self._feed(feeds)

    def _rows_that_fit(self, length: int) -> int:
        fitting = _MOST_CACHE_NUMBERS // max(length * self.engine.arch.cached_per_token, 1)
        return self._batch_size or min(max(fitting, 1), _MOST_SLOTS)

    def _reserve(self, length: int, slots: int) -> None:
        """Make a new cache if this one is too short, or was made for far fewer and longer rows."""
        if length <= self._capacity and slots <= 2 * self.cache.slots:
            return
        capacity = min(length + max(length // 4, _LEAST_ROOM), self.engine.arch.context)
        self.cache = self.engine.new_cache(slots, capacity)
        self._capacity, self._held = capacity, [[] for _ in range(slots)]

    def _share(self, prefix: list[int], slots: int) -> None:
        """Put the prefix in the first slots, computing and copying only the part that they lack."""
        for slot in range(slots):
            if (known := shared_length([prefix, self._held[slot]])) == len(prefix):
                continue
            if slot == 0:
                self._feed([Feed(0, known, prefix[known:], outputs=0)])
            else:
                self.cache.copy(0, slot, len(prefix), known)
                self._held[slot] = prefix.copy()

    def _feed(self, feeds: list[Feed]) -> np.ndarray:
        for feed in feeds:  # first, so that it is still true if the pass fails
            del self._held[feed.slot][feed.start :]
        states = self.engine.hidden(self.cache, feeds)
        for feed in feeds:
            self._held[feed.slot] += feed.tokens
        return states


def _by_length(rows: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches of indices, longest first: they have little padding, and a lack of memory shows at once."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    return [order[first : first + size] for first in range(0, len(rows), size)]


def _by_opening(rows: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches in which each slot gets a run of the sorted rows, so a row reuses the last one's opening."""
    order, count = sorted(range(len(rows)), key=rows.__getitem__), -(-len(rows) // size)
    return [order[first::count] for first in range(count)]
