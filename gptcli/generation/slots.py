"""A cache that remembers which tokens each of its slots holds, so that none is read twice."""

from collections.abc import Mapping

from torch import Tensor

from gptcli.engines.base import Engine, Feed


class Slots:
    def __init__(self, engine: Engine, count: int, capacity: int) -> None:
        self.engine = engine
        self.cache = engine.new_cache(count, capacity)
        self._held: list[list[int]] = [[] for _ in range(count)]

    def next_logits(self, windows: Mapping[int, list[int]]) -> Tensor:
        """For each slot and its tokens, the logits of the token that follows: (slots, vocab).

        Only what a slot lacks is fed: one token while decoding, the new turn in a chat.
        """
        feeds: list[Feed] = []
        rows = []
        copies = []
        prefills: dict[tuple[int, ...], int] = {}
        for slot, window in windows.items():
            start = _shared_length(self._held[slot], window[:-1])
            self._held[slot] = window[:start]  # still true if the engine is interrupted
            # Samples of one prompt share its prefill.
            row = len(feeds) if start else prefills.setdefault(tuple(window), len(feeds))
            if row == len(feeds):
                feeds.append(Feed(slot, start, window[start:]))
            else:
                copies.append((feeds[row].slot, slot, len(window)))
            rows.append(row)

        logits = self.engine.forward(self.cache, feeds)
        for source, target, length in copies:
            self.cache.copy(source, target, length)
        for slot, window in windows.items():
            self._held[slot] = window.copy()
        return logits[rows] if copies else logits


def _shared_length(held: list[int], wanted: list[int]) -> int:
    if held == wanted:
        return len(held)
    differences = (index for index, (old, new) in enumerate(zip(held, wanted, strict=False)) if old != new)
    return next(differences, min(len(held), len(wanted)))
