"""A fast-starting Hugging Face tokenizer, ready in milliseconds from merge tables that are cached.

The `tokenizers` library takes longer to build a large vocabulary than the model takes to read a prompt. So
at first it is built with the single characters alone. It then still normalises the text, splits it into
words and spells those, and only the merges are applied here. A long text gets the whole library.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache, cached_property
from hashlib import sha256
from itertools import groupby, pairwise

import numpy as np
import safetensors.numpy
import tokenizers

from gptcli.storage.cache import remembered
from gptcli.tokenizer.huggingface import BYTE_TOKEN, HubTokenizer, build_backend

TABLES_VERSION = 1  # raise it when the same definition would give other tables
SMALLEST_CACHED = 1 << 18  # characters; a shorter definition is built in a few milliseconds
MOST_CHARACTERS = 2048  # over all texts; for more, building the library pays

_NO_MERGE = (2**32, -1)  # a rank after all others, and no token


def cached_tokenizer(definition: str, roles: dict[str, str], stop_ids: Iterable[int]) -> HubTokenizer:
    """A tokenizer that behaves as `HubTokenizer(definition, roles, stop_ids)`, and starts sooner."""
    stop_ids = list(stop_ids)
    build = cache(lambda: HubTokenizer(definition, roles, stop_ids))
    if len(definition) < SMALLEST_CACHED:
        return build()
    key = (TABLES_VERSION, tokenizers.__version__, roles, sha256(definition.encode()).hexdigest())
    tables = remembered("tokenizers", key, lambda: make_tables(build()))
    return QuickTokenizer(definition, roles, stop_ids, tables) if tables else build()


def make_tables(tokenizer: HubTokenizer) -> bytes:
    """The tables for a `QuickTokenizer`. They are empty if merges alone do not decide a word's tokens."""
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    ids = model["vocab"]

    def is_basic(spelling: str) -> bool:
        return len(spelling) == 1 or spelling == model.get("unk_token") or bool(BYTE_TOKEN.match(spelling))

    # An added token keeps its id only as a part of the small vocabulary, where it must not spell a word.
    added = {token.content: number for number, token in tokenizer.added_tokens.items()}
    if model.get("ignore_merges") or any(map(is_basic, added.keys() - ids.keys())):
        return b""
    basic = {spelling: token for spelling, token in ids.items() if is_basic(spelling)}
    definition["model"] = model | {"vocab": basic | added | tokenizer.control_tokens, "merges": []}

    merges = {}
    for rank, merge in enumerate(model["merges"]):
        if not (isinstance(merge, str) and merge.startswith("#version")):  # the first line of a merges.txt
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            merges[_pair(ids[left], ids[right])] = rank, ids[left + right]
    pairs = sorted(merges)
    tables: dict[str, np.ndarray] = {
        "definition": np.frombuffer(json.dumps(definition).encode(), np.uint8),
        "bytes": np.frombuffer(b"".join(filter(None, tokenizer.pieces)), np.uint8),
        "lengths": np.array([-1 if piece is None else len(piece) for piece in tokenizer.pieces], np.int32),
        "pairs": np.array(pairs, np.uint64),
        "merges": np.array([merges[pair] for pair in pairs], np.uint32).reshape(-1, 2),
    }
    return safetensors.numpy.save(tables)


class QuickTokenizer(HubTokenizer):
    def __init__(
        self, definition: str, roles: dict[str, str], stop_ids: Iterable[int], tables: bytes
    ) -> None:
        """`tables` are those of a `HubTokenizer` with the same definition and roles."""
        self._tables = safetensors.numpy.load(tables)
        self._characters = 0  # encoded so far
        super().__init__(self._tables["definition"].tobytes().decode(), roles, stop_ids)
        self.definition = definition

    @cached_property
    def _whole_backend(self) -> tokenizers.Tokenizer:
        return self._with_control_tokens(build_backend(self.definition))

    def _pieces(self, vocabulary: dict[str, int]) -> list[bytes | None]:
        data, lengths = self._tables["bytes"].tobytes(), self._tables["lengths"]
        ends = [0, *lengths.clip(0).cumsum().tolist()]
        pieces: list[bytes | None] = [data[start:end] for start, end in pairwise(ends)]
        for gap in np.flatnonzero(lengths < 0):
            pieces[gap] = None
        return pieces

    def _ids(self, text: str, *, continuing: bool) -> list[int]:
        self._characters += len(text)
        if continuing or self._characters > MOST_CHARACTERS:
            return super()._ids(text, continuing=continuing)
        spelled = self._backend.encode(text, add_special_tokens=False)
        words = groupby(zip(spelled.word_ids, spelled.ids, strict=True), key=lambda entry: entry[0])
        return [token for _, word in words for token in self._merged([token for _, token in word])]

    def _merged(self, tokens: list[int]) -> list[int]:
        """BPE on one word: apply the merge that was learned first, leftmost first, until none applies."""
        merges = [self._merge(*pair) for pair in pairwise(tokens)]
        while (best := min(merges, default=_NO_MERGE)) != _NO_MERGE:
            place = merges.index(best)
            tokens[place : place + 2] = [best[1]]
            start = max(place - 1, 0)  # only the pairs beside the new token change
            merges[start : place + 2] = [self._merge(*pair) for pair in pairwise(tokens[start : place + 2])]
        return tokens

    def _merge(self, left: int, right: int) -> tuple[int, int]:
        """The rank of the merge of these two tokens, and the token that it gives."""
        pairs, merges, pair = self._tables["pairs"].data, self._tables["merges"], _pair(left, right)
        place = bisect_left(pairs, pair)
        if place == len(pairs) or pairs[place] != pair:
            return _NO_MERGE
        return merges.item(place, 0), merges.item(place, 1)


def _pair(left: int, right: int) -> int:
    return left << 32 | right
