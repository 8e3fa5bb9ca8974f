"""The character-level tokenizer: one token for each character of the training text."""

from typing import Any

from gptcli.errors import InputError
from gptcli.tokenizer.base import Tokenizer


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, alphabet: str) -> None:
        if not isinstance(alphabet, str) or len(set(alphabet)) < len(alphabet):
            raise ValueError("its alphabet is not a string of different characters")
        self.alphabet = alphabet
        self.pieces = [*(character.encode() for character in alphabet), b""]
        self.start_id = self.end_id = len(alphabet)
        self._ids = {character: token for token, character in enumerate(alphabet)}

    def encode_segment(self, text: str, *, first: bool) -> list[int]:
        try:
            return list(map(self._ids.__getitem__, text))
        except KeyError as error:
            unknown = error.args[0]
            raise InputError(
                f"This model reads single characters and never saw {unknown!r} (U+{ord(unknown):04X}). "
                "Remove it, or train with tokenizer.kind bpe or byte, which read any text."
            ) from None

    def to_json(self) -> dict[str, Any]:
        return {"type": "char", "alphabet": self.alphabet}
