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
    return len(os.path.commonprefix(rows))  # type: ignore[arg-type]  # noqa: RUF071


class RowReader:
    """Feeds rows in batches. The prefix, such as a template's instruction, stays cached between calls."""

    cache: Cache

    def __init__(self, engine: Engine, batch_size: int | None = None) -> None:
        self.engine = engine
        self._batch_size = batch_size
        self._capacity = 0
        self._first_row: list[int] = []  # the tokens in slot 0
        self._prefix_held: list[int] = []  # for each slot, how many of those tokens it has too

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
        # Longest first, so that a batch has little padding and running out of memory shows at once.
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        shared = min(shared_length(rows), len(rows[order[-1]]) - 1)
        longest = len(rows[order[0]]) + room
        # The native cache stores a shared prefix once.
        size = self._rows_that_fit(longest - shared * (self.engine.name == "native") + _LEAST_ROOM)
        self._reserve(longest, size)
        size = min(size, self.cache.slots)
        for first in range(0, len(rows), size):
            batch = order[first : first + size]
            self._share(rows[batch[0]][:shared], len(batch))
            feeds = [Feed(slot, shared, rows[index][shared:]) for slot, index in enumerate(batch)]
            states = self.engine.hidden(self.cache, feeds)
            self._first_row = rows[batch[0]]
            yield batch, states

    def _rows_that_fit(self, length: int) -> int:
        fitting = _MOST_CACHE_NUMBERS // max(length * self.engine.arch.cached_per_token, 1)
        return self._batch_size or min(max(fitting, 1), _MOST_SLOTS)

    def _reserve(self, length: int, slots: int) -> None:
        """Make a new cache if this one is too short, or was made for far fewer and longer rows."""
        if length <= self._capacity and slots <= 2 * self.cache.slots:
            return
        capacity = min(length + max(length // 4, _LEAST_ROOM), self.engine.arch.context)
        self.cache = self.engine.new_cache(slots, capacity)
        self._capacity, self._first_row, self._prefix_held = capacity, [], [0] * self.cache.slots

    def _share(self, prefix: list[int], slots: int) -> None:
        """Put the prefix in the first slots, computing and copying only the part that they lack."""
        known = shared_length([prefix, self._first_row])
        self._first_row = prefix[:known]  # in case a pass fails
        self._prefix_held = [min(held, known) for held in self._prefix_held]
        if known < len(prefix):
            self.engine.hidden(self.cache, [Feed(0, known, prefix[known:], outputs=0)])
        for slot in range(1, slots):
            if self._prefix_held[slot] < len(prefix):
                self.cache.copy(0, slot, len(prefix), self._prefix_held[slot])
                self._prefix_held[slot] = len(prefix)
