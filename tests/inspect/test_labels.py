import pytest

from gptcli.inspect.labels import Token, label, percent, shortened, visible
from gptcli.tokenizer.learning import byte_tokenizer
from tests.inspect.made_runs import EMOJI


@pytest.mark.parametrize(
    ("piece", "shown"),
    [
        (b" the", "␣the"),
        (b"\n", r"\n"),
        (b"\\n", r"\\n"),
        (b"\x1b[31m", r"\x1b[31m"),
        ("中".encode(), "中"),
        (b"a\xe4\xb8", r"a\xe4\xb8"),
        (b"\xa0", r"\xa0"),
        ("\xa0".encode(), r"\u00a0"),
        ("\u202eab".encode(), r"\u202eab"),
        ("\u200d♂".encode(), r"\u200d♂"),
        ("♂\u200d".encode(), r"♂\u200d"),
        ("\ufe0f".encode(), r"\ufe0f"),
        (b"<script>$x$", "<script>$x$"),
    ],
)
def test_a_label_shows_every_byte(piece, shown):
    assert label(piece) == shown


@pytest.mark.parametrize("emoji", [*EMOJI, "\U0001faff"])
def test_an_emoji_is_itself_and_is_never_cut_into_its_parts(emoji):
    assert visible(f"a {emoji}\xa0b") == f"a {emoji}\xa0b" and label(emoji.encode()) == emoji
    if not emoji[0].isalpha():
        assert shortened(emoji * 9, 3) == f"{emoji * 2}…"
        assert shortened(emoji * 9, 3, keep_end=True) == f"…{emoji * 2}"


@pytest.mark.parametrize(
    "hidden", ["\u200b", "\u200d", "\u202e", "\ufeff", "\U000e0041", "\U000e0002", "\uffff"]
)
def test_what_hides_in_a_text_is_spelled_out(hidden):
    assert visible(f"a{hidden}b") == ascii(f"a{hidden}b").strip("'")


def test_tokens_with_no_bytes_go_by_name():
    tokenizer = byte_tokenizer()
    assert Token.of(tokenizer, tokenizer.end_id).label == "<|endoftext|>"
    assert Token.of(tokenizer, 300).label == "<300>"


def test_only_the_impossible_is_zero_percent():
    assert [percent(share) for share in (0, 1e-9, 0.0006, 1)] == ["0.0%", "<0.1%", "0.1%", "100.0%"]
