"""OpenAI's published vocabularies, by their names in tiktoken."""

import json

import tiktoken

from gptcli.errors import InputError
from gptcli.storage import hub
from gptcli.storage.network import cause_of, retrying
from gptcli.tokenizer.base import END_OF_TEXT
from gptcli.tokenizer.bpe import BpeTokenizer, unspell
from gptcli.tokenizer.patterns import TIKTOKEN_PATTERNS

_GPT2_MODEL = "openai-community/gpt2"
_GPT2_VOCABULARY = "vocab.json"


def named_tokenizer(name: str) -> BpeTokenizer:
    """The vocabulary of this name. It is downloaded once, and checkpoints hold their own copy."""
    return _gpt2_from_hub() if name == "gpt2" else _from_tiktoken(name)


def _gpt2_from_hub() -> BpeTokenizer:
    """GPT-2's tokenizer. Its ids are in the order of their merges, so vocab.json is enough."""
    folder = hub.cached_folder(_GPT2_MODEL)
    if folder is None or not (folder / _GPT2_VOCABULARY).is_file():
        try:
            hub.list_files(_GPT2_MODEL)
            folder = hub.download(_GPT2_MODEL, [_GPT2_VOCABULARY])
        except InputError as error:
            raise _unavailable("gpt2", str(error)) from error
    path = folder / _GPT2_VOCABULARY
    try:
        ids = json.loads(path.read_bytes())
        end_id = ids.pop(END_OF_TEXT)
        ranks = {unspell(spelling): token for spelling, token in ids.items()}
        return BpeTokenizer("gpt2", _pieces(ranks, [end_id]), end_id)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and it will be downloaded again.") from error


def _from_tiktoken(name: str) -> BpeTokenizer:
    if name not in TIKTOKEN_PATTERNS:
        raise InputError(f"No vocabulary is named {name!r}. There are gpt2, {', '.join(TIKTOKEN_PATTERNS)}.")
    try:
        encoding = retrying(lambda: tiktoken.get_encoding(name), name)
    except (OSError, ValueError) as error:
        raise _unavailable(name, f"tiktoken could not fetch and store it: {cause_of(error)}.") from error
    # These attributes are how tiktoken's own README builds one encoding from another.
    pieces = _pieces(encoding._mergeable_ranks, list(encoding._special_tokens.values()))
    return BpeTokenizer(name, pieces, encoding.eot_token, TIKTOKEN_PATTERNS[name])


def _pieces(ranks: dict[bytes, int], control_ids: list[int]) -> list[bytes | None]:
    by_id = {token: piece for piece, token in ranks.items()} | dict.fromkeys(control_ids, b"")
    return [by_id.get(token) for token in range(max(by_id) + 1)]


def _unavailable(name: str, problem: str) -> InputError:
    return InputError(
        f"The {name} vocabulary is not cached. {problem} With tokenizer.kind set to bpe, none is downloaded."
    )
