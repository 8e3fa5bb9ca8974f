"""Loading a tokenizer of any kind from its stored form, a checkpoint's vocabulary.json."""

from typing import Any

from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.bpe import BpeTokenizer, unspell
from gptcli.tokenizer.characters import CharTokenizer


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    match stored["type"]:
        case "bpe":
            pieces = [None if spelling is None else unspell(spelling) for spelling in stored["pieces"]]
            return BpeTokenizer(stored["kind"], pieces, stored["end_id"], stored["pattern"])
        case "char":
            return CharTokenizer(stored["alphabet"])
        case "huggingface":
            from gptcli.tokenizer.quick import cached_tokenizer

            tokenizer = cached_tokenizer(stored["definition"], stored["roles"], stored["stop_ids"])
            if (pad := stored.get("pad_id")) is not None:
                tokenizer.pad_id = range(tokenizer.vocab_size).index(pad)  # which refuses any other value
            return tokenizer
    raise ValueError(f"unknown tokenizer type {stored['type']!r}")
