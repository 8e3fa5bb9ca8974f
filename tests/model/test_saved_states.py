"""The saved states, on an engine whose state is simply the text that it has read."""

import itertools
import random

import pytest

from gptcli.model.saved_states import NO_STATE, SavedStates, state_rows

_TOKENS = itertools.count()  # so that no two texts agree by chance


class Reader:
    def __init__(self, slots):
        self.saved, self.rows, self.texts = SavedStates(slots), [None] * state_rows(slots), [[]] * slots

    def feed(self, *feeds):
        """Check each span, and return the number of tokens read."""
        for slot, start, tokens, _ in feeds:
            self.texts[slot] = self.texts[slot][:start] + tokens
        with self.saved.plan(feeds) as spans:
            for slot, start, tokens, _, before, after in spans:
                earlier = [] if before == NO_STATE else self.rows[before]
                self.rows[after] = earlier + list(tokens)
                assert len(earlier) == start and self.rows[after] == self.texts[slot][: start + len(tokens)]
        ends = [(span.slot, span.start + len(span.tokens), span.outputs) for span in spans if span.outputs]
        assert ends == [(slot, len(self.texts[slot]), outputs) for slot, *_, outputs in feeds if outputs]
        return sum(len(span.tokens) for span in spans)

    def add(self, count, back=0, outputs=1, slot=0):
        return self.feed((slot, len(self.texts[slot]) - back, fresh(count), outputs))

    def copy(self, source, target, length):
        self.saved.copy(source, target, length)
        self.texts[target] = self.texts[source][:length]


def fresh(count):
    return list(itertools.islice(_TOKENS, count))


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_any_feeds_and_copies_read_the_right_state(slots):
    reader, rng = Reader(slots), random.Random(0)
    for _ in range(1000):
        source, target = rng.randrange(slots), rng.randrange(slots)
        reader.copy(source, target, max(len(reader.texts[source]) - rng.choice([0, 0, 3, 50]), 0))
        feeds = []
        for slot in rng.sample(range(slots), rng.randint(1, slots)):
            start = max(len(reader.texts[slot]) - rng.choice([0, 0, 1, 6, 30, 400]), 0)
            tokens = rng.choices(range(2), k=rng.choice([1, 1, 2, 5, 40, 150]))
            feeds.append((slot, start, tokens, min(rng.choice([0, 1, 1, 4]), len(tokens))))
        reader.feed(*feeds)


def test_decoding_updates_one_state_in_place():
    reader = Reader(1)
    assert [reader.add(count) for count in (1, 1, 1)] == [1, 1, 1]
    assert sum(row is not None for row in reader.rows) == 1


def test_rejected_guesses_cost_only_the_accepted_ones_again():
    reader = Reader(1)
    reader.add(500)
    reader.add(6, outputs=6)
    assert {reader.add(6, back=3, outputs=6) for _ in range(50)} == {3 + 6}


@pytest.mark.parametrize("chunks", [[500], [128, 128, 128, 2]])
def test_a_chat_that_rewrites_its_last_turn_reads_little_more_than_that_turn(chunks):
    reader = Reader(2)
    for _ in range(5):
        for count in chunks:
            reader.add(count)
        for _ in range(20):  # an answer, with drafts
            reader.add(3, outputs=3)
        for _ in range(10):  # and other users' requests
            reader.add(300, back=len(reader.texts[1]), slot=1)
        assert reader.add(1, back=60 + 4) <= 1 + 17


def test_an_instruction_is_read_again_once_at_most():
    reader = Reader(8)
    reader.add(500 + 200)
    for slot in range(1, 8):
        reader.copy(0, slot, 500)
    assert reader.feed(*((slot, 500, fresh(200), 1) for slot in range(8))) == 500 + 8 * 200
    for turn in range(40):  # some rows also begin alike
        shared = turn % 3 * 7
        assert reader.add(200 - shared, back=200 - shared, slot=turn % 8) <= 200


def test_a_short_question_after_an_instruction_starts_near_it():
    reader = Reader(1)
    reader.add(500 + 40)
    assert reader.add(40, back=40) <= 129


def test_beams_share_their_parents_state():
    reader = Reader(3)
    reader.add(100)
    for length in range(100, 120):
        for slot in range(3):
            reader.copy(length % 3 * (length > 100), slot, length)
        assert reader.feed(*((slot, length, fresh(1), 1) for slot in range(3))) == 3


def test_an_interrupted_pass_leaves_no_state_that_was_not_computed():
    reader = Reader(1)
    reader.add(50)
    with pytest.raises(KeyboardInterrupt), reader.saved.plan([(0, 50, [1], 1)]) as spans:
        reader.rows[spans[0].after] = ["half written"]
        raise KeyboardInterrupt
    assert reader.add(1) == 51
