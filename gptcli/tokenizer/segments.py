"""Cut text into bounded segments that tokenize as the whole would."""

import re
from collections.abc import Iterable, Iterator

# Bounds the work of one encoder call: their regexes overflow on a run of a million spaces.
SEGMENT_CHARS = 1 << 15

# Places where the split patterns of GPT-2, GPT-4, Llama and Qwen all start a new word.
# The leading `.*` makes each find the last such place.
_WORD_STARTS = [
    re.compile(rf"(?s:.*){place}")
    for place in (r"(?<=\S)(?= \S)", r"(?<=\S\n)(?=[^\W_])", r"(?<=[^\W_])(?=[,.;。，、])")
]


def segments(chunks: Iterable[str]) -> Iterator[str]:
    """The same text again, cut in the same places however it was chunked.

    Only a run of `SEGMENT_CHARS` characters with no word boundary is cut inside a word.
    """
    pending = ""
    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > SEGMENT_CHARS:
            end = _last_word_start(pending, start, start + SEGMENT_CHARS)
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending


def _last_word_start(text: str, start: int, limit: int) -> int:
    window = text[start:limit]
    for pattern in _WORD_STARTS:
        if match := pattern.match(window):
            return start + match.end()
    return limit
