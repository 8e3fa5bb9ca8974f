"""Searching a vocabulary by prefix, to find where a token can end.

Token healing needs that, and so do superwords (SuperBPE: Liu et al., 2025). They encode as any BPE does,
but the end of a word is no longer sure to end a token.
"""

from bisect import bisect_left, bisect_right
from itertools import takewhile

_CUTS_TRIED = 512  # for each segment; in prose, one of the first few will do


class PieceIndex:
    """A vocabulary's pieces, sorted so that they can be searched by prefix."""

    def __init__(self, pieces: list[bytes | None]) -> None:
        self._pieces = pieces
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self._sorted = sorted(self._ids)
        self.longest = max(map(len, self._ids))

    def id_of(self, piece: bytes) -> int | None:
        return self._ids.get(piece)

    def beginning_with(self, start: bytes) -> list[int]:
        """The tokens whose bytes are `start`, or begin with it."""
        following = self._sorted[bisect_left(self._sorted, start) :]
        return [self._ids[piece] for piece in takewhile(lambda piece: piece.startswith(start), following)]

    def unsettled(self, tokens: list[int]) -> int:
        """The largest number of last tokens whose bytes together begin a longer piece."""
        count, tail = 0, b""
        for taken, token in enumerate(reversed(tokens[-self.longest :]), 1):
            if not (piece := self._pieces[token]):
                break
            tail = piece + tail
            starts_a_character = tail[0] & 0xC0 != 0x80
            if starts_a_character and self._begins_a_piece(tail):
                count = taken
        return count

    def last_boundary(self, window: str) -> int:
        """The last place in `window` that no piece spans. No merge crosses it, so each side encodes alone."""
        for place in range(len(window) - 1, max(len(window) - _CUTS_TRIED, 0), -1):
            before, after = (
                window[max(place - self.longest, 0) : place],
                window[place : place + self.longest],
            )
            if not self._spans(_utf8(before), _utf8(after)):
                return place
        return len(window)

    def _spans(self, before: bytes, after: bytes) -> bool:
        for start in reversed(range(len(before))):
            joined = before[start:]
            for end in range(len(after)):
                if not self._begins_a_piece(joined):
                    break
                joined += after[end : end + 1]
                if joined in self._ids:
                    return True
            else:  # the window ends too soon to tell
                return True
        return False

    def _begins_a_piece(self, start: bytes) -> bool:
        """Whether a longer piece begins with `start`. If any does, the next in sorted order does."""
        place = bisect_right(self._sorted, start)
        return place < len(self._sorted) and self._sorted[place].startswith(start)


def _utf8(text: str) -> bytes:
    """The text's bytes as tiktoken reads them, with U+FFFD for a lone surrogate."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
