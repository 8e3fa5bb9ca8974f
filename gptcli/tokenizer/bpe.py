"""Byte-level BPE (Sennrich et al., 2016; Radford et al., 2019), encoded by tiktoken."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from gptcli.tokenizer.base import END_OF_TEXT, Tokenizer
from gptcli.tokenizer.patterns import FASTER_SPELLINGS, GPT2_PATTERN, KNOWN_PATTERNS, PHRASE_PATTERN

# GPT-2's files spell each byte as one visible character, and later formats kept the habit.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_CHAR_OF_BYTE = {byte: byte for byte in _VISIBLE} | {byte: 256 + i for i, byte in enumerate(_HIDDEN)}
_BYTE_OF_CHAR = {char: byte for byte, char in _CHAR_OF_BYTE.items()}


def spell(piece: bytes) -> str:
    """A piece in GPT-2's printable spelling: b" the" is "Ġthe"."""
    return piece.decode("latin-1").translate(_CHAR_OF_BYTE)


def unspell(spelling: str) -> bytes:
    return spelling.translate(_BYTE_OF_CHAR).encode("latin-1")


class BpeTokenizer(Tokenizer):
    """A byte-level BPE. An id is also a merge rank: the merge that gives the lower id goes first."""

    def __init__(
        self, kind: str, pieces: list[bytes | None], end_id: int, pattern: str = GPT2_PATTERN
    ) -> None:
        self.kind = kind
        self.pieces = pieces
        self.start_id = self.end_id = end_id
        self.pattern = pattern
        self.spans_words = pattern == PHRASE_PATTERN
        ranks = {piece: token for token, piece in enumerate(pieces) if piece}
        # Given any of these faults, tiktoken panics instead of raising.
        if len(ranks) < sum(map(bool, pieces)):
            raise ValueError("two of its tokens have the same bytes")
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("a BPE vocabulary needs a token for each of the 256 bytes")
        if type(end_id) is not int or not 0 <= end_id < len(pieces) or pieces[end_id] != b"":
            raise ValueError("its end_id is not the id of an end-of-text token")
        if pattern not in KNOWN_PATTERNS:
            raise ValueError("its pattern is not one that this version of gptcli splits text by")
        import tiktoken  # not at the top, since a Hub model needs only `unspell`

        # The special token is never allowed. With none, tiktoken's search for one stops at every character.
        self._encoding = tiktoken.Encoding(
            kind,
            pat_str=FASTER_SPELLINGS.get(pattern, pattern),
            mergeable_ranks=ranks,
            special_tokens={END_OF_TEXT: end_id},
        )

    @classmethod
    def from_merged(cls, kind: str, merged: Iterable[bytes], pattern: str = GPT2_PATTERN) -> Self:
        """A vocabulary of the 256 bytes, then the merged pieces in order, then end-of-text."""
        pieces: list[bytes | None] = [*(bytes([byte]) for byte in range(256)), *merged, b""]
        return cls(kind, pieces, len(pieces) - 1, pattern)

    def encode_segment(self, text: str, *, first: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def encode_array(self, text: str, *, first: bool) -> np.ndarray:
        try:  # this builds no list, so it hardly holds the GIL
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:  # surrogates, which only the other call replaces
            return super().encode_array(text, first=first)

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "bpe",
            "kind": self.kind,
            "pattern": self.pattern,
            "end_id": self.end_id,
            "pieces": [None if piece is None else spell(piece) for piece in self.pieces],
        }
