import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gptcli.errors import InputError
from gptcli.export.vocabulary import as_hub_tokenizer
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import learn_alphabet
from tests.pretrained import MIXED, tiktoken_like
from tests.tokenizer.superwords import AWKWARD, superwords


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.text("ab ", min_size=2, max_size=5), unique=True, max_size=20), st.text("ab ", max_size=40)
)
def test_merges_encode_as_ranks_do_whatever_the_pieces_and_their_order(pieces, text):
    ours = BpeTokenizer.from_merged("bpe", [piece.encode() for piece in pieces])
    text = "\n".join([text, *pieces])
    assert as_hub_tokenizer(ours).encode(text) == ours.encode(text)


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_tiktokens_splits_and_gaps_carry_over(name):
    ours = tiktoken_like(name)
    theirs = as_hub_tokenizer(ours)
    for text in [*MIXED, "a  \n  \n  b \n  "]:
        assert theirs.encode(text) == ours.encode(text)
    assert (theirs.end_id, theirs.pieces) == (ours.end_id, [piece or b"" for piece in ours.pieces])


def test_a_character_outside_the_alphabet_is_still_an_error():
    with pytest.raises(InputError, match="U\\+00E9"):
        as_hub_tokenizer(learn_alphabet(["abc"])).encode("abé")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=40).map("".join))
def test_superwords_carry_over(text):
    assert as_hub_tokenizer(superwords()).encode(text) == superwords().encode(text)
