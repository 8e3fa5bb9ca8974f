"""Cut text into bounded segments that tokenize as the whole would."""

import re
from collections.abc import Callable, Iterable, Iterator

# Bounds the work of one encoder call: their regexes overflow on a run of a million spaces.
SEGMENT_CHARS = 1 << 15

# Places where the split patterns of GPT-2, GPT-4, Llama and Qwen all start a new word.
# The leading `.*` makes each find the last such place.
_WORD_STARTS = [
    re.compile(rf"(?s:.*){place}")
    for place in (r"(?<=\S)(?= \S)", r"(?<=\S\n)(?=[^\W_])", r"(?<=[^\W_])(?=[,.;。，、])")
]


def last_word_start(window: str) -> int:
    """The offset of the last word in `window`, or the window's end if it has no word boundary."""
    for pattern in _WORD_STARTS:
        if match := pattern.match(window):
            return match.end()
    return len(window)


def segments(chunks: Iterable[str], cut: Callable[[str], int] = last_word_start) -> Iterator[str]:
    """Cut a text into segments, at the same places however it was chunked.

    `cut` is given the next `SEGMENT_CHARS` characters, and says how many of them to take.
    To encode, use `Tokenizer.segments`, as some vocabularies have tokens that cross words.
    """
    pending = ""
    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > SEGMENT_CHARS:
            end = start + cut(pending[start : start + SEGMENT_CHARS])
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending
