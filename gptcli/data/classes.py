"""What a classifier knows besides its weights: its labels, and how a row becomes the tokens that it reads."""

from dataclasses import dataclass

from gptcli.tokenizer.base import Tokenizer

Label = str | bool | int | float


@dataclass(frozen=True)
class Classes:
    labels: tuple[Label, ...]  # as they were written, in the order of the head's rows
    label_field: str  # the column that they were in
    template: str  # makes the text of a row: "{text}" if that is the column "text"
    window: int  # the most tokens that are read of a text

    def tokens(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """The start of a text, after BOS if the tokenizer adds one. The head reads the last token's state."""
        return tokenizer.encode_prompt(text)[: self.window]
