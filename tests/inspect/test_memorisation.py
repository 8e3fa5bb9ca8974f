import pytest

from gptcli.inspect.history import LoggedSample
from gptcli.inspect.memorisation import mark_copies

TEXT = "one two three four five six seven eight nine ten eleven twelve"


def marked(text, pieces, **options):
    sample = LoggedSample(1, text)
    mark_copies([sample], pieces, **options)
    assert "".join(part for part, _ in sample.stretches) == text
    return [part for part, copied in sample.stretches if copied], sample.copied


def test_eight_words_in_a_row_are_a_copy_and_seven_are_not():
    run = "two three four five\nsix  seven eight nine"
    assert marked(f"so {run} then", [TEXT]) == ([run], 0.8)
    assert marked("so two three four five six seven eight then", [TEXT]) == ([], 0)


@pytest.mark.parametrize("words", [1, 3, 8])
def test_a_copy_may_lie_across_pieces(words):
    split = TEXT.split()
    pieces = [" " + " ".join(split[start : start + words]) for start in range(0, 12, words)]
    assert marked(TEXT, pieces) == ([TEXT], 1)


def test_in_a_list_a_whole_line_is_a_copy():
    assert marked("emma\nemm\n\nann lee\nann", ["emma", "ann lee"], by_line=True) == (
        ["emma", "ann lee"],
        0.6,
    )


def test_chinese_is_counted_by_the_character():
    assert marked("他說學而時習之不亦說乎嗎", ["子曰學而時習之不亦說乎有朋"]) == (
        ["學而時習之不亦說乎"],
        0.75,
    )


def test_an_empty_sample_copies_nothing():
    assert marked("", [TEXT]) == ([], 0)
