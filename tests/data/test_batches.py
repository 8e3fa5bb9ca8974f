import itertools

import numpy as np
import pytest

from gptcli.data.batches import IGNORED, Batch, ExampleRows, TextWindows
from gptcli.data.tokens import Marked


def epoch(sequences, number=0):
    return sequences.batch(range(number * sequences.count, (number + 1) * sequences.count))


@pytest.mark.parametrize(("length", "context"), [(96, 8), (97, 8), (103, 8), (9, 8), (1000, 1), (4099, 16)])
def test_each_epoch_predicts_every_token(length, context):
    windows = TextWindows(np.arange(length, dtype=np.uint16), context, seed=3)
    for number in range(3):
        inputs, targets = epoch(windows, number)
        assert np.array_equal(targets, (inputs + 1) % length)
        times = np.bincount(targets.flatten(), minlength=length)
        assert times.min() == 1
        assert times.sum() - length == -length % context  # twice: only what fills the last window


def test_epochs_and_seeds_differ_in_order_and_offset():
    tokens = np.arange(1600)
    starts = [
        epoch(TextWindows(tokens, 16, seed), number).inputs[:, 0] for seed in (0, 1) for number in range(4)
    ]
    assert len({tuple(start // 16) for start in starts}) == 8
    assert len({start[0] % 16 for start in starts}) > 3


def test_a_sequence_depends_on_its_number_alone():
    whole = TextWindows(np.arange(100), 8, seed=1).batch(range(40)).inputs
    again = TextWindows(np.arange(100), 8, seed=1)
    assert np.array_equal(again.batch([37, 5, 13]).inputs, whole[[37, 5, 13]])


@pytest.mark.parametrize("context", [2, 3, 8])
def test_every_window_begins_with_one_bos_and_each_epoch_still_predicts_every_token(context):
    tokens = np.arange(1, 101)
    tokens[::7] = 0  # BOS
    for number in range(3):
        inputs, targets = epoch(TextWindows(tokens, context, seed=3, bos=[0]), number)
        assert inputs.shape[1] == context and not inputs[:, 0].any() and inputs[:, 1].all()
        assert set(targets.flatten()) - {IGNORED} == set(tokens)
        pairs = set(zip(inputs[targets != IGNORED], targets[targets != IGNORED], strict=True))
        assert pairs <= set(zip(tokens, np.roll(tokens, -1), strict=True))


def test_each_answer_token_is_a_target_once_an_epoch():
    rng = np.random.default_rng(0)
    tokens = [np.arange(100 * number, 100 * number + 2 + number) for number in range(20)]
    examples = [Marked(ids, (rng.random(len(ids)) < 0.4) & (ids % 100 > 0)) for ids in tokens]
    rows = list(itertools.pairwise(np.cumsum([0, *map(len, tokens)])))
    joined = Marked(*map(np.concatenate, zip(*examples, strict=True)))
    inputs, targets = epoch(ExampleRows(joined, np.array(rows), seed=0))
    scored = targets != IGNORED
    assert sorted(targets[scored]) == sorted(np.concatenate([ids[marks] for ids, marks in examples]))
    assert np.array_equal(inputs[scored], targets[scored] - 1)


def test_micro_batches_drop_padding_and_rows_with_nothing_to_score():
    targets = np.array([[IGNORED, 2, 3], [4, IGNORED, IGNORED], [IGNORED] * 3])
    batch = Batch(np.arange(9).reshape(3, 3), targets)
    assert batch.scored == 3
    assert [part.inputs.tolist() for part in batch.split(1)] == [[[0, 1, 2]], [[3]]]
    assert [part.scored for part in batch.split(2)] == [3]


def test_short_sequences_share_the_room_of_a_full_one():
    lengths = np.array([8, 4, 4, 2, 2, 1])
    targets = np.where(np.arange(8) < lengths[:, None], 1, IGNORED)
    parts = list(Batch(np.zeros_like(targets), targets).split(1, room=8))
    assert [part.inputs.shape for part in parts] == [(1, 8), (2, 4), (3, 2)]
    assert sum(part.scored for part in parts) == lengths.sum()
