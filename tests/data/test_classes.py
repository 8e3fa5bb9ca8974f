import pytest

from gptcli.data.classes import Classes
from gptcli.data.readers.records import Record
from gptcli.data.tables import Template
from gptcli.errors import InputError
from gptcli.tokenizer.characters import CharTokenizer
from tests.support import prose, tiny_checkpoint


def read(tokenizer, window, template, **fields):
    text = Template(template).fill(Record(fields, "row 1"))
    tokens = Classes((), "label", template, window).tokens(tokenizer, text)
    assert len(tokens) <= window
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(3, 4, (3, 4)), (90, 2, (8, 2)), (2, 90, (2, 8)), (90, 40, (5, 5)), (90, 0, (10, 0))],
)
def test_the_longest_fields_are_cut_and_the_templates_words_stay(first, second, expected):
    found = read(CharTokenizer("ab{}|?"), 14, "{{{a}}}|{?b}?", a="a" * first, b="b" * second)
    assert found == "{" + "a" * expected[0] + "}|" + "b" * expected[1] + "?"


@pytest.mark.parametrize("window", range(24, 33))
def test_a_cut_splits_no_character_whatever_the_tokens(window):
    first, second = "日本語" * 30, prose(5)
    found = read(tiny_checkpoint().tokenizer, window, "A: {a} B: {b}.", a=first, b=second)
    kept = found.removeprefix("A: ").removesuffix(".").split(" B: ")
    assert all(kept) and first.startswith(kept[0]) and second.startswith(kept[1])


def test_a_template_that_fills_the_window_is_refused():
    with pytest.raises(InputError, match="no room for its columns in the window of 4 tokens"):
        read(CharTokenizer("ab"), 4, "bbbb{a}", a="a")
