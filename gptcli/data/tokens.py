"""Tokenizing plain-text documents: BOS and end-of-text between them, and control tokens inside them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gptcli.config.schema import ControlTokens
from gptcli.data.examples import Example
from gptcli.errors import notes
from gptcli.tokenizer.base import Tokenizer

SPELLED_NOTE = (
    "The text mentions control tokens of the model, and they are read as ordinary characters. "
    "To read each as its one token: --set data.control_tokens=true"
)
_SAMPLED_DOCUMENTS = 1000
_FEW_DOCUMENTS = 10  # documents


class Marked(NamedTuple):
    """Tokens with a loss mask: `scored` marks those that are to be predicted."""

    tokens: np.ndarray
    scored: np.ndarray  # bool; never the first, which nothing predicts


def begins_with_control_token(text: str, tokenizer: Tokenizer) -> bool:
    """Whether a text opens with a control token, and so is formatted for the model already."""
    return text.lstrip().startswith(tuple(tokenizer.control_names.values()))


def settle_control_tokens(
    setting: ControlTokens | None, documents: Iterable[str | Example], tokenizer: Tokenizer
) -> ControlTokens:
    """The control-token mode: `data.control_tokens` if set, or else on if most documents use them."""
    if setting is not None:
        return setting
    names = tuple(tokenizer.control_names.values())
    texts = [_bare_text(document) for document in itertools.islice(documents, _SAMPLED_DOCUMENTS)]
    formatted: Iterable[bool]
    if len(texts) < _FEW_DOCUMENTS:
        formatted = (text.strip().startswith(names) or text.strip().endswith(names) for text in texts)
    else:
        formatted = map(TextEncoder(tokenizer).has_controls, texts)
    return "outside-messages" if 2 * sum(formatted) > len(texts) else False


def _bare_text(document: str | Example) -> str:
    """The text that no chat template will format."""
    if isinstance(document, str):
        return document
    return "" if document.templated else "".join(turn["content"] for turn in document.messages)


class TextEncoder:
    """A tokenizer for data. With `control_tokens`, those that a text spells out are read as tokens."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: ControlTokens = False) -> None:
        self.tokenizer = tokenizer
        self.reads_controls = bool(control_tokens)
        self._controls = {spelling: token for token, spelling in tokenizer.control_names.items()}
        spellings = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(spellings)
        self._longest = max(map(len, self._controls), default=0)
        self._noted = False

    @cached_property
    def bos(self) -> list[int]:
        """The BOS tokens that begin every document and window, for a model that needs them."""
        return self.tokenizer.prompt_prefix

    def opening(self, *, first: bool) -> list[int]:
        """The tokens before a document: the end of the one before it, and BOS."""
        token = self.tokenizer.start_id if first else self.tokenizer.end_id
        if first and self.bos:
            return self.bos
        return ([] if token is None else [token]) + self.bos

    def training_opening(self, *, first: bool) -> list[int]:
        """The tokens before a document in training, where the first document follows the last in a ring."""
        return self.opening(first=first and not (self.bos or self.reads_controls))

    def without_start(self, text: str, opening: list[int]) -> str:
        """Strip the last token of `opening` from a document's start, so that it does not occur twice."""
        return text.removeprefix(self.spell(opening[-1:])) if self.reads_controls else text

    def without_end(self, text: str) -> str:
        """A document without the end token that it spells out, as one will follow it anyway."""
        if not self.reads_controls or self.tokenizer.end_id is None:
            return text
        end, stripped = self.tokenizer.control_names[self.tokenizer.end_id], text.rstrip()
        return stripped.removesuffix(end) if stripped.endswith(end) else text

    def document_segments(self, chunks: Iterable[str]) -> Iterator[str]:
        """The segments of a whole document, without an end token that it spells out."""
        waiting: list[str] = []
        for segment in self.segments(chunks):
            yield from waiting
            waiting = [segment]
        yield from map(self.without_end, waiting)

    def encode_start(self, segment: str, opening: list[int]) -> np.ndarray:
        """The first segment of a document, which follows `opening`."""
        return self.encode_segment(self.without_start(segment, opening), first=True)

    def encode_document(self, chunks: Iterable[str], opening: list[int]) -> Iterator[np.ndarray]:
        """The ids that follow `opening`, with a note the first time that a control token is read as text."""
        for index, segment in enumerate(self.document_segments(chunks)):
            if not self._noted and self.misses_controls(segment):
                self._noted = True
                notes.warning(SPELLED_NOTE)
            yield self.encode_segment(segment, first=False) if index else self.encode_start(segment, opening)

    def has_controls(self, text: str) -> bool:
        return bool(self._control.search(text))

    def misses_controls(self, text: str) -> bool:
        return not self.reads_controls and self.has_controls(text)

    def segments(self, chunks: Iterable[str]) -> Iterator[str]:
        """The tokenizer's segments, but never cut inside a control token."""
        if not self.reads_controls:
            yield from self.tokenizer.segments(chunks)
            return
        waiting = ""
        for segment in self.tokenizer.segments(chunks):
            tail = max(len(waiting) - self._longest, 0)
            for match in self._control.finditer(waiting[tail:] + segment[: self._longest]):
                if (over := tail + match.end() - len(waiting)) > 0 and tail + match.start() < len(waiting):
                    waiting, segment = waiting + segment[:over], segment[over:]
                    break
            if waiting and len(segment) >= self._longest:
                yield waiting
                waiting = ""
            waiting += segment
        if waiting:
            yield waiting

    def encode_segment(self, text: str, *, first: bool) -> np.ndarray:
        if not self.reads_controls:
            return self.tokenizer.encode_array(text, first=first)
        ids, done = [], 0
        for match in self._control.finditer(text):
            if match.start() > done:
                ids += self.tokenizer.encode_segment(text[done : match.start()], first=first and not done)
            ids.append(self._controls[match[0]])
            done = match.end()
        if done < len(text):
            ids += self.tokenizer.encode_segment(text[done:], first=first and not done)
        return np.array(ids, np.uint32)

    def encode(self, text: str, *, first: bool = True) -> list[int]:
        segments = enumerate(self.segments([text]))
        arrays = (self.encode_segment(part, first=first and not at) for at, part in segments)
        return [token for ids in arrays for token in ids.tolist()]

    def encode_prompt(self, text: str) -> list[int]:
        """A prompt's ids, with exactly one BOS even if the text spells it."""
        if not text:
            return self.tokenizer.encode_prompt("")
        ids = self.encode(text)
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def spell(self, tokens: Iterable[int]) -> str:
        """The text of tokens, with the names of control tokens."""
        names, pieces = self.tokenizer.control_names, self.tokenizer.pieces
        spelled = (pieces[token] or names.get(token, "").encode() for token in tokens)
        return b"".join(spelled).decode(errors="replace")
