"""A faster spelling of a split pattern splits alike."""

import itertools

import pytest
import tiktoken

from gptcli.tokenizer.patterns import FASTER_SPELLINGS

# One of each kind of character that the patterns tell apart.
KINDS = "'slé7², \n\u3000"


@pytest.mark.parametrize("pattern", FASTER_SPELLINGS)
def test_on_every_short_text(pattern):
    texts = ["".join(kinds) for length in range(1, 6) for kinds in itertools.product(KINDS, repeat=length)]
    # Each of these texts is a token, so the ids show exactly where the cuts fell.
    pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *(text.encode() for text in texts)])
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    slow, fast = (
        tiktoken.Encoding("test", pat_str=spelling, mergeable_ranks=ranks, special_tokens={})
        for spelling in (pattern, FASTER_SPELLINGS[pattern])
    )
    assert len(slow.encode_ordinary("sl  s")) == 3
    assert [text for text in texts if slow.encode_ordinary(text) != fast.encode_ordinary(text)] == []
