"""Standard errors and confidence intervals of the scores."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_BLOCK_TOKENS = 512
_FEWEST_BLOCKS = 8
_MOST_BLOCKS = 2048  # then neighbours are joined, so that memory does not grow with the text
_CELL_BYTES = 512
_MOST_PAIRED_BLOCKS = 128  # a longer text gets longer blocks, which depend less on each other
_Z_95 = 1.959964


class LossTally:
    """Sums loss and bytes over blocks of text. Neighbouring tokens are not independent; blocks nearly are."""

    def __init__(self) -> None:
        self.tokens = 0
        self._block_tokens = _BLOCK_TOKENS
        self._blocks: list[list[float]] = []  # nats, bytes

    @property
    def nats(self) -> float:
        return math.fsum(nats for nats, _ in self._blocks)

    @property
    def bytes(self) -> int:
        return int(sum(size for _, size in self._blocks))

    def add(self, nats: np.ndarray, sizes: np.ndarray) -> None:
        while len(nats):
            if self.tokens == _MOST_BLOCKS * self._block_tokens:
                self._blocks = np.reshape(self._blocks, (-1, 2, 2)).sum(axis=1).tolist()
                self._block_tokens *= 2
            if self.tokens % self._block_tokens == 0:
                self._blocks.append([0.0, 0.0])
            taken = min(self._block_tokens - self.tokens % self._block_tokens, len(nats))
            self._blocks[-1][0] += float(nats[:taken].sum())
            self._blocks[-1][1] += float(sizes[:taken].sum())
            self.tokens += taken
            nats, sizes = nats[taken:], sizes[taken:]

    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes

    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of bits per byte, from the standard error of a ratio of two sums."""
        count = len(self._blocks)
        if count < _FEWEST_BLOCKS:
            return None
        nats, sizes = np.array(self._blocks).T
        ratio = self.bits_per_byte()
        residuals = nats / math.log(2) - ratio * sizes
        margin = _student_95(count - 1) * float(residuals.std(ddof=1) / math.sqrt(count) / sizes.mean())
        return max(ratio - margin, 0.0), ratio + margin


class LossCells:
    """Loss and bytes by their place in the data, counted in bytes so that any two tokenizers line up."""

    def __init__(self) -> None:
        self.sums: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._sequence, self._offset = 0, 0

    def add(self, sequence: int, nats: np.ndarray, sizes: np.ndarray) -> None:
        """Add the next tokens of a sequence, which is an example or a run of texts."""
        if sequence != self._sequence:
            self._sequence, self._offset = sequence, 0
        ends = self._offset + np.cumsum(sizes)
        cells, self._offset = np.maximum(ends - 1, 0) // _CELL_BYTES, int(ends[-1])
        for cell in np.unique(cells).tolist():
            self.sums[sequence, cell] += nats[cells == cell].sum(), sizes[cells == cell].sum()


def loss_difference_interval(first: LossCells, second: LossCells) -> tuple[float, float] | None:
    """The 95% interval of the first model's bits per byte minus the second's, on the same blocks."""
    places = sorted(first.sums.keys() | second.sums.keys())
    count = min(len(places), _MOST_PAIRED_BLOCKS)
    if count < _FEWEST_BLOCKS:
        return None
    difference, residuals = 0.0, np.zeros(count)
    for sign, cells in ((1, first), (-1, second)):
        blocks = np.array_split(np.array([cells.sums[place] for place in places]), count)
        nats, sizes = np.array([block.sum(axis=0) for block in blocks]).T
        ratio = nats.sum() / sizes.sum()
        difference += sign * float(ratio) / math.log(2)
        residuals += sign * (nats - ratio * sizes) / sizes.mean() / math.log(2)
    margin = _student_95(count - 1) * float(residuals.std(ddof=1)) / math.sqrt(count)
    return difference - margin, difference + margin


def accuracy_difference_interval(first: Sequence[bool], second: Sequence[bool]) -> tuple[float, float]:
    """The 95% interval of the first model's accuracy minus the second's, on the same examples.

    It is Wald's interval after one win and one loss are added (Bonett and Price's adjustment). Without
    them, a few examples that all go one way would give an interval of no width.
    """
    count = len(first) + 2
    wins = (sum(a and not b for a, b in zip(first, second, strict=True)) + 1) / count
    losses = (sum(b and not a for a, b in zip(first, second, strict=True)) + 1) / count
    margin = _Z_95 * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return max(wins - losses - margin, -1.0), min(wins - losses + margin, 1.0)


def mean_difference_interval(pairs: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """The 95% interval of the pairs' mean difference: Student's, or an accuracy's if all are 0 or 1."""
    if pairs and {value for pair in pairs for value in pair} <= {0, 1}:
        return accuracy_difference_interval([a == 1 for a, _ in pairs], [b == 1 for _, b in pairs])
    if len(pairs) < _FEWEST_BLOCKS:
        return None
    differences = np.array([a - b for a, b in pairs])
    margin = _student_95(len(pairs) - 1) * float(differences.std(ddof=1)) / math.sqrt(len(pairs))
    return float(differences.mean()) - margin, float(differences.mean()) + margin


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # stays finite, as strict JSON needs


def _student_95(freedom: int) -> float:
    """Student's t quantile, by its series around the normal one. Within 0.2% from 7 degrees up."""
    z = _Z_95
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
