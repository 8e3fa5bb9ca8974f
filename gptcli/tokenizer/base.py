"""The interface of every tokenizer."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from gptcli.tokenizer.prefixes import PieceIndex
from gptcli.tokenizer.segments import segments

END_OF_TEXT = "<|endoftext|>"
# For streamed text: it holds back a character that is split over tokens.
utf8_decoder = partial(codecs.getincrementaldecoder("utf-8"), "replace")


class Tokenizer(ABC):
    """Text to token ids and back. "<|endoftext|>" in a text is plain text, never the control token."""

    kind: str
    spans_words = False  # whether a token can reach from one word into the next, as a superword does
    # The bytes of each id: b"" for a control token, None for an id that means nothing.
    pieces: list[bytes | None]
    start_id: int | None  # stands before a document: BOS, else end-of-text
    end_id: int | None  # stands between documents

    @abstractmethod
    def encode_segment(self, text: str, *, first: bool) -> list[int]:
        """Encode a bounded stretch of text; `first` says that nothing comes before it."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The stored form, from which `tokenizer_from_json` builds this tokenizer again."""

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def prompt_prefix(self) -> list[int]:
        """The tokens put before every prompt: BOS, if this tokenizer adds one."""
        return []

    @property
    def lead_in(self) -> list[int]:
        """The tokens to put before `start_id`, for a model that goes astray if that one comes first."""
        return []

    def as_first(self, token: int) -> int:
        """The token to open a window with in the place of this one, when the window is cut from a text."""
        return self.lead_in[-1] if token == self.start_id and self.lead_in else token

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a sample."""
        return frozenset() if self.end_id is None else frozenset({self.end_id})

    @cached_property
    def control_names(self) -> dict[int, str]:
        """The names of the control tokens, which have no bytes, by id."""
        return {} if self.end_id is None else {self.end_id: END_OF_TEXT}

    @cached_property
    def byte_counts(self) -> list[int]:
        return [len(piece or b"") for piece in self.pieces]

    def encode(self, text: str) -> list[int]:
        return [token for ids in self.encode_chunks([text]) for token in ids]

    def encode_array(self, text: str, *, first: bool) -> np.ndarray:
        """Encode a segment into a uint32 array, which may be read-only."""
        return np.array(self.encode_segment(text, first=first), dtype=np.uint32)

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, after BOS if this tokenizer adds one. An empty prompt is the start token."""
        if not text and self.start_id is not None:
            return [*self.lead_in, self.start_id]
        return self.prompt_prefix + self.encode(text)

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        """Encode one text that arrives in chunks, in bounded memory and linear time."""
        for index, segment in enumerate(self.segments(chunks)):
            yield self.encode_segment(segment, first=index == 0)

    def segments(self, chunks: Iterable[str]) -> Iterator[str]:
        """Cut a text into segments of bounded size, which encode as the whole would."""
        return segments(chunks, self.index.last_boundary) if self.spans_words else segments(chunks)

    def unsettled(self, tokens: list[int]) -> int:
        """The number of a prompt's last tokens that could be the start of a superword."""
        return self.index.unsettled(tokens) if self.spans_words else 0

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[token] or b"" for token in ids).decode(errors="replace")

    @cached_property
    def index(self) -> PieceIndex:
        return PieceIndex(self.pieces)
