"""Training batches. Sequence number n is a function of the seed and n, so resuming is exact."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gptcli.data.tokens import Marked
from gptcli.storage.hashing import derive_seed

IGNORED = -100  # a target that adds nothing to the loss


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # (sequences, time)
    targets: np.ndarray  # the token after each input, or IGNORED

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(vars(self).values())

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    @property
    def terms(self) -> int:
        """The number of terms that the loss averages over: tokens, or pairs."""
        return self.scored

    def select(self, rows: slice | np.ndarray, length: int | None = None) -> "Batch":
        return Batch(self.inputs[rows, :length], self.targets[rows, :length])

    def share(self, rank: int, ranks: int) -> "Batch":
        """The rows that one of several ranks takes, which may be none."""
        return self.select(slice(rank, None, ranks))

    def padding(self) -> "Batch":
        """The smallest batch of this kind, in which nothing is scored."""
        return Batch(np.zeros((1, 1), np.int64), np.full((1, 1), IGNORED, np.int64))

    def split(self, size: int, room: int = 0) -> Iterator["Batch"]:
        """Micro-batches of `size` sequences, without the padding that none of them needs.

        If each of those has `room` for that many tokens, several short sequences take the place of one.
        """
        ends = np.where(self.targets != IGNORED, np.arange(1, self.targets.shape[1] + 1), 0).max(axis=1)
        start = 0
        while longest := int(ends[start:].max(initial=0)):
            rows = slice(start, start + size * max(room // longest, 1))
            if length := ends[rows].max():
                yield self.select(rows, length)
            start = rows.stop


@dataclass(frozen=True)
class PairBatch(Batch):
    """Row 2i is a prompt with its chosen answer, and row 2i + 1 the same prompt with the rejected one."""

    answers: np.ndarray  # (sequences,): each row's own number, which is the same in every epoch

    @property
    def terms(self) -> int:
        return len(self.inputs) // 2

    def select(self, rows: slice | np.ndarray, length: int | None = None) -> "PairBatch":
        return PairBatch(self.inputs[rows, :length], self.targets[rows, :length], self.answers[rows])

    def share(self, rank: int, ranks: int) -> "PairBatch":
        return self.select(np.arange(len(self.inputs)) // 2 % ranks == rank)

    def padding(self) -> "PairBatch":
        return PairBatch(np.zeros((2, 1), np.int64), np.full((2, 1), IGNORED, np.int64), np.full(2, -1))

    def split(self, size: int, room: int = 0) -> Iterator[Batch]:
        return super().split(max(size - size % 2, 2), room)


@dataclass(frozen=True)
class LabelBatch(Batch):
    """Texts to classify. A row's target is its class, at every place that is not padding."""

    @classmethod
    def of(cls, texts: Sequence[np.ndarray], classes: Sequence[int]) -> "LabelBatch":
        """The rows, longest first, so that micro-batches need little padding."""
        inputs = np.zeros((len(texts), max(map(len, texts))), dtype=np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, index in enumerate(sorted(range(len(texts)), key=lambda index: -len(texts[index]))):
            length = len(texts[index])
            inputs[row, :length], targets[row, :length] = texts[index], classes[index]
        return cls(inputs, targets)

    @property
    def terms(self) -> int:
        return len(self.inputs)


class Sequences(Protocol):
    @property
    def count(self) -> int:
        """The sequences in one epoch."""

    def batch(self, numbers: Sequence[int]) -> Batch: ...


class TextWindows:
    """Windows of a text. Each epoch cuts them at a new offset and takes them in a new order.

    The text is a ring, so the offset drops nothing, and the last document too is followed by a break.
    For a model that needs it, each window begins with `bos`, or with `as_first` of its first token.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        context: int,
        seed: int,
        bos: Sequence[int] = (),
        as_first: Callable[[int], int] = int,
    ) -> None:
        self._tokens = tokens
        self._as_first = as_first
        self._context = context
        self._seed = seed
        self._bos = list(bos) if len(bos) < context else []
        self._stride = context - len(self._bos)
        self.count = math.ceil(len(tokens) / self._stride)

    def batch(self, numbers: Sequence[int]) -> Batch:
        places = places_of(numbers, self.count, self._seed)
        starts = np.array([index * self._stride + key % self._stride for index, key in places])
        windows = self._tokens[(starts[:, None] + np.arange(self._context + 1)) % len(self._tokens)]
        windows = windows.astype(np.int64)
        if not (size := len(self._bos)):
            windows[:, 0] = [self._as_first(token) for token in windows[:, 0].tolist()]
            return Batch(windows[:, :-1].copy(), windows[:, 1:].copy())
        lacking = (windows[:, :size] != self._bos).any(axis=1)
        windows[lacking, size:] = windows[lacking, :-size]
        windows[lacking, :size] = self._bos
        targets = windows[:, 1:].copy()
        targets[lacking, :size] = IGNORED  # a token in mid-text does not follow from BOS
        return Batch(windows[:, :-1].copy(), targets)


class ExampleRows:
    """One example a row, padded on the right."""

    def __init__(self, examples: Marked, rows: np.ndarray, seed: int) -> None:
        self._examples = examples  # all of them in a row
        self._rows = rows  # (count, 2): the start and the end of each
        self._seed = seed
        self.count = len(self._rows)

    def batch(self, numbers: Sequence[int]) -> Batch:
        places = places_of(numbers, self.count, self._seed)
        rows = [_row(self._examples, *self._rows[index]) for index, _ in places]
        rows.sort(key=lambda row: -len(row.tokens))  # so that micro-batches need little padding
        return _padded(rows)

    def shared_prompt(self) -> float:
        """The unscored tokens with which a typical example begins like another of its step."""
        batch = self.batch(range(min(self.count, 16)))
        inputs, targets = batch.select(np.lexsort(batch.inputs.T[::-1]))
        alike = (inputs[1:] == inputs[:-1]) & (targets[1:] == IGNORED)
        return float(np.median(alike.cumprod(axis=1).sum(axis=1))) if len(alike) else 0.0


class PairRows:
    """Preference pairs, for DPO. Only the answers and their end tokens are targets."""

    def __init__(self, examples: Marked, rows: np.ndarray, seed: int, first: int = 0) -> None:
        """`first` is the number of pairs in earlier parts of the data, whose answers are numbered first."""
        self._examples = examples
        self._rows = rows  # (count, 2, 2): the start and the end of each side
        self._seed, self._first = seed, first
        self.count = len(self._rows)

    def batch(self, numbers: Sequence[int]) -> PairBatch:
        return self._batch_of(self._longest_first([i for i, _ in places_of(numbers, self.count, self._seed)]))

    def each_once(self, numbers: range, size: int) -> Iterator[PairBatch]:
        """Batches of `size` pairs, which together hold each pair among `numbers` once."""
        places = places_of(numbers[: 2 * self.count], self.count, self._seed)  # that many span a whole epoch
        indexes = self._longest_first(sorted({index for index, _ in places}))
        return (self._batch_of(indexes[start : start + size]) for start in range(0, len(indexes), size))

    def _longest_first(self, indexes: list[int]) -> np.ndarray:
        """The pairs sorted by length, so that micro-batches need little padding."""
        spans = self._rows[indexes].astype(np.int64)
        return np.array(indexes)[np.argsort((spans[..., 0] - spans[..., 1]).min(axis=1), kind="stable")]

    def _batch_of(self, indexes: np.ndarray) -> PairBatch:
        rows = _padded([_row(self._examples, *side) for index in indexes for side in self._rows[index]])
        return PairBatch(rows.inputs, rows.targets, (2 * (self._first + indexes[:, None]) + [0, 1]).ravel())


@dataclass(frozen=True)
class LabelledTexts:
    """One text a row, with its class."""

    tokens: list[np.ndarray]
    classes: list[int]
    seed: int = 0

    @property
    def count(self) -> int:
        return len(self.tokens)

    def batch(self, numbers: Sequence[int]) -> LabelBatch:
        rows = [index for index, _ in places_of(numbers, self.count, self.seed)]
        return LabelBatch.of([self.tokens[row] for row in rows], [self.classes[row] for row in rows])

    def first_rows(self, tokens: float) -> LabelBatch:
        """The first texts, up to about this many tokens in all."""
        rows = 1 + int(np.searchsorted(np.cumsum([len(text) for text in self.tokens]), tokens))
        return LabelBatch.of(self.tokens[:rows], self.classes[:rows])


def _row(examples: Marked, start: int, end: int) -> Marked:
    return Marked(examples.tokens[start:end].astype(np.int64), examples.scored[start:end])


def _padded(rows: list[Marked]) -> Batch:
    inputs = np.zeros((len(rows), max(len(row.tokens) for row in rows) - 1), dtype=np.int64)
    targets = np.full_like(inputs, IGNORED)
    for number, (tokens, scored) in enumerate(rows):
        inputs[number, : len(tokens) - 1] = tokens[:-1]
        targets[number, : len(tokens) - 1] = np.where(scored[1:], tokens[1:], IGNORED)
    return Batch(inputs, targets)


def places_of(numbers: Sequence[int], count: int, seed: int) -> Iterator[tuple[int, int]]:
    """For each sequence number, the item it stands for and its epoch's random key."""
    keys = {epoch: derive_seed(seed, "epoch", epoch) for epoch in {number // count for number in numbers}}
    for number in numbers:
        epoch, index = divmod(number, count)
        yield shuffled(index, count, keys[epoch]), keys[epoch]


def shuffled(index: int, count: int, key: int) -> int:
    """The place of `index` in the permutation of range(count) that `key` picks. It needs no table."""
    bits = max(count.bit_length(), 4)
    mask = (1 << bits) - 1
    while True:
        # Each operation is one-to-one on numbers of this many bits, so the whole is too.
        for shift in (0, 11, 22, 33):
            index = (index + (key >> shift)) * 0x9E3779B97F4A7C15 & mask
            index ^= index >> bits // 2
        if index < count:  # otherwise follow the cycle on, until it comes back into range
            return index
