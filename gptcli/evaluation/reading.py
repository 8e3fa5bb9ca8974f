"""Running a model over sequences whose tokens are all known, without computing a shared opening twice."""

from collections.abc import Sequence

import numpy as np

from gptcli.engines.base import Engine
from gptcli.engines.slots import SlotInput, Slots

_SHORTEST_KEPT = 16  # tokens; attention in torch is faster when every sequence starts afresh


class BatchReader:
    """Reads batch after batch in one cache.

    A sequence's stem is the tokens before its outputs. Neighbours with one stem, such as the choices of a
    question, share it. Each slot also keeps the opening that it read last, such as a system prompt.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._slots = Slots(engine, 1, 1)

    def hidden(self, batch: Sequence[SlotInput], capacity: int) -> np.ndarray:
        """The hidden states of all the outputs, in order. `capacity` is at least the longest length."""
        if self._slots.cache.slots < len(batch) or self._slots.cache.capacity < capacity:
            del self._slots  # so that two caches are never held at once
            self._slots = Slots(self.engine, len(batch), capacity)
        slots, stems = self._slots, [tokens[: len(tokens) - outputs] for tokens, outputs in batch]
        leaders: dict[int, int] = {}  # for each slot that copies its stem, the slot that computes it
        for slot, stem in enumerate(stems):
            if slots.cached(slot, stem) < _SHORTEST_KEPT:
                slots.clear(slot)
            if slot and stem and stem == stems[slot - 1]:
                leaders[slot] = leaders.get(slot - 1, slot - 1)
        if lacking := {
            slot: SlotInput(stems[slot], 0)
            for slot in leaders.values()
            if slots.cached(slot, stems[slot]) < len(stems[slot])
        }:
            slots.hidden(lacking)
        for slot, leader in leaders.items():
            slots.copy(leader, slot, slots.cached(slot, stems[slot]), stems[slot])
        return slots.hidden(dict(enumerate(batch)))
