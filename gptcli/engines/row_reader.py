"""`RowReader`: the last hidden state of many short texts, whose shared prefix is computed once."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from gptcli.engines.base import Engine
from gptcli.engines.slots import SlotInput, Slots

_MOST_SLOTS = 64
_MOST_CACHE_NUMBERS = 1 << 26
_LEAST_ROOM = 64  # tokens after the prefix, so that a longer row seldom needs a new cache


class RowReader:
    """Feeds rows in batches. The prefix, such as a template's instruction, stays cached between calls."""

    slots: Slots

    def __init__(self, engine: Engine, batch_size: int | None = None) -> None:
        self.engine = engine
        self._batch_size = batch_size
        self._capacity = 0

    def last_states(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The hidden state at each row's last token, (rows, width)."""
        states = np.empty((len(rows), self.engine.arch.width), np.float32)
        for batch, found in self.batches(rows):
            states[batch] = found
        return states

    def batches(self, rows: Sequence[list[int]], room: int = 0) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield the indices of each batch's rows, and their last states.

        Until the next batch, row `batch[i]` is in slot `i` of `slots`, with `room` for more tokens after it.
        """
        if not rows:
            return
        is_native, longest = self.engine.name == "native", max(map(len, rows)) + room
        prefix = rows[0][: min(len(os.path.commonprefix(rows)), min(map(len, rows)) - 1)]  # noqa: RUF071
        # The native cache stores a shared prefix once.
        size = self._rows_that_fit(longest - len(prefix) * is_native + _LEAST_ROOM)
        self._reserve(longest, size)
        slots, size = self.slots, min(size, self.slots.cache.slots, len(rows))
        if slots.cached(0, prefix) < len(prefix):
            slots.hidden({0: SlotInput(prefix, outputs=0)})
        for slot in range(1, size):
            slots.share_prefix(slot, prefix, least=1)
        for batch in (_by_opening if is_native else _by_length)(rows, size):
            if not is_native:  # whose rounding would otherwise depend on the rows that came before
                for slot in range(len(batch)):
                    slots.claim([slot], prefix)
            yield batch, slots.hidden({slot: SlotInput(rows[index]) for slot, index in enumerate(batch)})

    def _rows_that_fit(self, length: int) -> int:
        fitting = _MOST_CACHE_NUMBERS // max(self.engine.arch.cached_per_slot(length), 1)
        return self._batch_size or min(max(fitting, 1), _MOST_SLOTS)

    def _reserve(self, length: int, count: int) -> None:
        """Make a new cache if this one is too short, or was made for far fewer and longer rows."""
        if length <= self._capacity and count <= 2 * self.slots.cache.slots:
            return
        capacity = min(length + max(length // 4, _LEAST_ROOM), self.engine.arch.context)
        self.slots, self._capacity = Slots(self.engine, count, capacity), capacity


def _by_length(rows: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches of indices, longest first: they have little padding, and a lack of memory shows at once."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    return [order[first : first + size] for first in range(0, len(rows), size)]


def _by_opening(rows: Sequence[list[int]], size: int) -> list[list[int]]:
    """Batches in which each slot gets a run of the sorted rows, so a row reuses the last one's opening."""
    order, count = sorted(range(len(rows)), key=rows.__getitem__), -(-len(rows) // size)
    return [order[first::count] for first in range(count)]
