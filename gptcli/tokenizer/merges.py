"""The BPE trainer, run as a subprocess by learning.py. It imports nothing of ours, so it starts quickly."""

import json
import math
import os
import random
import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

Merge = Sequence[str]  # the spellings of two pieces

_LONGEST_PIECE = 64  # bytes
_LONGEST_COMPOSITE = 8  # pieces of the first stage; longer ones only store a text's boilerplate
_LONGEST_WORD = 256  # symbols; the trainer's time grows with the square of a word's length
_SECOND_STAGE_CHARS = 8_000_000  # phrases seldom repeat, so the trainer has to hold them all
# The trainer holds each distinct word, at some 100 bytes of memory a byte. Words repeat in ordinary text,
# which stays below this limit. In text without spaces they do not.
_DISTINCT_BYTES = 6_000_000
_WORD = re.compile(r"[^\W\d_]+|\d+|[^\w\s]+|_+|\s{2,}")  # close to GPT-2's split
_FIRST_SYMBOL = 0xE000  # the characters from here on are all valid: the surrogates come before


def within_memory(texts: list[str], limit: int = _DISTINCT_BYTES) -> list[str]:
    """All of the texts or, if their distinct words have over `limit` bytes, a random part that fits."""
    if sum(len(text.encode(errors="replace")) for text in texts) <= limit:
        return texts
    seen: set[str] = set()
    shuffled = random.Random(0).sample(texts, len(texts))
    for count, text in enumerate(shuffled):
        new = set(_WORD.findall(text)) - seen
        seen |= new
        limit -= len("".join(new).encode(errors="replace"))
        if limit < 0:
            return shuffled[:count]
    return texts


def merges_within_words(texts: list[str], count: int) -> list[Merge]:
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _merge(texts, [words], words.alphabet(), min(count, 2 * sum(map(len, texts))), _LONGEST_PIECE)


def merges_in_two_stages(
    texts: list[str], count: int, first_count: int, pattern: str, byte_spellings: str
) -> list[list[Merge]]:
    """Merges within words, and then within the phrases that `pattern` finds."""
    import tiktoken

    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    phrases = [phrase for text in texts for phrase, _ in split.pre_tokenize_str(text) if len(phrase) > 1]
    first = merges_within_words(phrases, min(first_count, sys.maxunicode - _FIRST_SYMBOL - 256))

    # The trainer can only start from characters, so each piece so far is written as one character.
    spellings = dict.fromkeys([*byte_spellings, *map("".join, first)])
    spelling_of = dict(enumerate(spellings, _FIRST_SYMBOL))
    byte_of = {char: byte for byte, char in enumerate(byte_spellings)}
    ranks = {bytes(byte_of[char] for char in spelling): symbol for symbol, spelling in spelling_of.items()}
    encode = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary
    stride = max(math.ceil(sum(map(len, phrases)) / _SECOND_STAGE_CHARS), 1)
    written = ["".join(map(chr, encode(phrase))) for phrase in phrases[::stride]]

    count = min(count - len(first), sum(map(len, written)))
    second = _merge(written, [], map(chr, spelling_of), count, _LONGEST_COMPOSITE)
    return [first, [[part.translate(spelling_of) for part in merge] for merge in second]]


def _merge(
    texts: list[str],
    splits: list[pre_tokenizers.PreTokenizer],
    alphabet: Iterable[str],
    count: int,
    longest: int,
) -> list[Merge]:
    """Merge the commonest pair `count` times, or until none occurs twice.

    The trainer reserves room for `count` merges at once, and aborts the process if it cannot.
    """
    alphabet = list(alphabet)
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.FixedLength(_LONGEST_WORD)])
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + count,
        min_frequency=2,
        max_token_length=longest,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return json.loads(learner.to_str())["model"]["merges"]


def _exit_with_parent() -> None:
    """Exit once the parent is gone. Even a kill closes its pipe, and on any system a write then fails."""
    try:
        while True:
            os.write(sys.stderr.fileno(), b" ")
            time.sleep(0.2)
    except OSError:
        os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    task = json.load(sys.stdin)
    task["texts"] = within_memory(task["texts"])
    stages = merges_in_two_stages(**task) if "pattern" in task else [merges_within_words(**task), []]
    json.dump(stages, sys.stdout)
