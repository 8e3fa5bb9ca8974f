"""What a classifier knows besides its weights: its labels, and how a row becomes the tokens that it reads."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from gptcli.errors import InputError
from gptcli.tokenizer.base import Tokenizer

Label = str | bool | int | float


class FilledText(str):
    """A filled template that remembers its fields, so that they alone can be cut."""

    __slots__ = ("parts",)
    parts: list[str]  # the template's own words and the fields, in turn

    @classmethod
    def of(cls, parts: list[str]) -> Self:
        text = cls("".join(parts))
        text.parts = parts
        return text


@dataclass(frozen=True)
class Classes:
    labels: tuple[Label, ...]  # as they were written, in the order of the head's rows
    label_field: str  # the column that they were in
    template: str  # makes the text of a row: "{text}" if that is the column "text"
    window: int  # the most tokens that are read of a text

    def tokens(self, tokenizer: Tokenizer, text: str, on_cut: Callable[[], None] = lambda: None) -> list[int]:
        """The tokens that are read, after BOS if the tokenizer adds one. The head reads the last's state."""
        tokens = tokenizer.encode_prompt(text)
        if len(tokens) > self.window:
            if isinstance(text, FilledText):
                tokens = tokenizer.encode_prompt(with_fields_cut(text, tokenizer, self.window))
            on_cut()
        return tokens[: self.window]


def with_fields_cut(text: str, tokenizer: Tokenizer, window: int) -> str:
    """A filled template whose longest fields have lost their ends, so that it fits. Other texts stay."""
    if not isinstance(text, FilledText):
        return text
    parts, fields = text.parts.copy(), list(map(tokenizer.encode, text.parts[1::2]))

    def total(longest: int) -> int:
        return sum(min(len(field), longest) for field in fields)

    room = window  # for the fields. Tokens merge across their edges, so it is found by trying.
    while longest := bisect.bisect_right(range(1, window + 1), room, key=total):
        for at, field in zip(range(1, len(parts), 2), fields, strict=True):
            if len(field) > longest:
                size = sum(tokenizer.byte_counts[token] for token in field[:longest])
                parts[at] = parts[at].encode()[:size].decode(errors="ignore")
        if (excess := len(tokenizer.encode_prompt("".join(parts))) - window) <= 0:
            return "".join(parts)
        room = total(longest) - excess
    raise InputError(
        f"The template's own words leave no room for its columns in the window of {window:,} tokens. "
        "Shorten the template, or train with a larger --context."
    )
