"""The one sampler: temperature, top-k, top-p and min-p, in that order, and then a draw.

It works in NumPy, on one row of logits at a time: once the filters have run, rows differ in length, and few
tokens are left. A row's result thus does not depend on its batch.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from gptcli.errors import InputError, RunError

_BLOCK_SIZE = 512
_SUBSET_SIZE = 2048
_REST_ERROR = 1e-5  # far more than two float32 versions of exp differ by
_WEIGHT_ERROR = 1e-6  # more than `exp` and the sums of `inverse_cdf` add up to, relative to a weight
_SMALLEST_TEMPERATURE = 1e-20  # below it, only rounding could tell the result from the argmax
BROKEN_LOGITS = "The logits hold NaN or infinity, so no token can be chosen. The weights are broken."


class Sampler:
    """The sampler's settings, checked once, and their steps on one row of logits."""

    def __init__(
        self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
    ) -> None:
        _check_settings(temperature, top_k, top_p, min_p)
        self.temperature = min(temperature, 1 / _SMALLEST_TEMPERATURE)
        self._top_k, self._top_p, self._min_p = top_k, top_p, min_p
        self.is_softmax = (temperature, top_k, top_p, min_p) == (1, 0, 1, 0)
        # Under a filter, masking a token changes the odds between the others.
        self.truncates = temperature >= _SMALLEST_TEMPERATURE and (top_k, top_p, min_p) != (0, 1, 0)
        self.has_filter = self.truncates or temperature < _SMALLEST_TEMPERATURE  # greedy keeps one token

    def choose(self, logits: np.ndarray, uniform: float) -> tuple[int, float]:
        """A token, and the probability that it had of being drawn."""
        ids, shares = self.filter(logits)
        place = inverse_cdf(shares, uniform) if len(ids) > 1 else 0
        return ids.item(place), shares.item(place)

    def distribution(self, logits: np.ndarray) -> np.ndarray:
        """Every token's probability of being drawn."""
        ids, shares = self.filter(logits)
        result = np.zeros_like(logits)
        result[ids] = shares
        return result

    def choose_among(self, logits: np.ndarray, rest: float, uniform: float) -> int | None:
        """Sample from only the largest logits of a row, in the row's order. The other tokens weigh `rest`.

        Returns the index of the token that the whole row would give, or None if these do not settle that.
        """
        lowest = logits.min()  # tokens that were left out may tie with it
        if not math.isfinite(logits.max()) or np.count_nonzero(logits > lowest) < self._top_k:
            return None
        if self._top_k or self._top_p == 1 or self.temperature < _SMALLEST_TEMPERATURE:
            ids, shares = self.filter(logits)
        elif math.isfinite(rest):
            # Another device summed `rest`, so the nucleus must be the same however that was rounded.
            doubt = _REST_ERROR * (rest + _REST_ERROR)
            ids, shares = self.filter(logits, rest + doubt)
            if len(ids) != len(self.filter(logits, rest - doubt)[0]):
                return None
        else:
            return None
        return ids.item(inverse_cdf(shares, uniform)) if logits[ids].min() > lowest else None

    def bounds(self, uniform: float) -> tuple[float, float]:
        """Two cumulative probabilities around the point that a draw without a filter aims at.

        They allow for another device's rounding. If both fall on one token there, `choose` gives that token.
        """
        doubt = 2 * _WEIGHT_ERROR * uniform * (1 - uniform) + 1e-10
        return 1 - uniform - doubt, 1 - uniform + doubt

    @np.errstate(over="ignore", under="ignore")  # both give a weight of 0, as they should
    def filter(self, logits: np.ndarray, rest: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The ids that pass the filters, in rising order, and their probabilities.

        For top-p, `rest` is the weight of less likely tokens that are not in `logits`.
        """
        best = logits.argmax()  # a NaN, if there is one
        largest = logits.item(best)
        if not math.isfinite(largest):
            raise RunError(BROKEN_LOGITS)
        if self.temperature < _SMALLEST_TEMPERATURE:
            return np.array([best]), np.ones(1, logits.dtype)

        ids = every = _all_ids(len(logits))
        if 0 < self._top_k < len(logits):
            ids = top_ids(logits, self._top_k)
            logits = logits[ids]
        # With the largest logit at 0 nothing overflows, and the likeliest token has weight 1.
        weights = logits - largest
        if self.temperature != 1:
            weights /= self.temperature
        np.exp(weights, out=weights)
        if self._top_p < 1:
            kept = _nucleus(logits, weights, self._top_p, rest)
            ids, weights = kept if ids is every else ids[kept], weights[kept]
        if self._min_p:
            (kept,) = (weights >= self._min_p).nonzero()
            ids, weights = ids[kept], weights[kept]
        weights /= np.add.reduce(weights)
        return ids, weights


@np.errstate(over="ignore", invalid="ignore")  # broken logits give NaN, which the sampler reports
def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _nucleus(logits: np.ndarray, weights: np.ndarray, top_p: float, rest: float) -> np.ndarray:
    """Top-p: the indices of the fewest tokens that hold `top_p` of the mass (Holtzman et al., 2020)."""
    total = float(np.add.reduce(weights, dtype=np.float64)) + rest
    # Tokens lighter than this hold less than 1 - top_p even all together, so they need no sorting.
    (places,) = (weights >= ((1 - top_p) * total - rest) / len(weights)).nonzero()
    heavy = weights[places]
    rising = heavy.copy()
    rising.sort()
    count = bisect_left(_cumulative_sum(rising[:0:-1]), top_p * total) + 1  # with the one that crosses
    places = places[(heavy >= rising[-count]).nonzero()]  # indices are quicker than the mask itself
    # Different logits can round to the same weight.
    return places if len(places) == count else places[top_ids(logits[places], count)]


def top_ids(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values. Ties go to the lower index."""
    if len(values) > _SUBSET_SIZE * 4 and count < _SUBSET_SIZE // 4:
        # A value below a subset's top `count` is below the whole top too. Common tokens have low ids.
        (places,) = (values >= np.partition(values[:_SUBSET_SIZE], -count)[-count]).nonzero()
        if count <= len(places) <= _SUBSET_SIZE * 4:
            return places[top_ids(values[places], count)]
    last = np.partition(values, -count)[-count]
    (places,) = (values >= last).nonzero()
    if (surplus := len(places) - count) > 0:
        (tied,) = (values[places] == last).nonzero()
        places = np.delete(places, tied[-surplus:])
    return places


def inverse_cdf(shares: np.ndarray, uniform: float) -> int:
    """Inverse transform sampling: the index at which the cumulative probability reaches a random point."""
    # Aiming at (0, total] from the left can never land on a token of probability 0.
    start, fraction = 0, 1 - uniform
    if len(shares) > 4 * _BLOCK_SIZE:  # sums are far quicker than running totals, so first find the block
        totals = _cumulative_sum(np.add.reduceat(shares, np.arange(0, len(shares), _BLOCK_SIZE)))
        aim = fraction * totals[-1]
        block = bisect_left(totals, aim)
        before = totals[block - 1] if block else 0.0
        start, fraction = block * _BLOCK_SIZE, (aim - before) / (totals[block] - before)
        shares = shares[start : start + _BLOCK_SIZE]
    totals = _cumulative_sum(shares)
    return start + bisect_left(totals, fraction * totals[-1])


def _cumulative_sum(values: np.ndarray) -> Sequence[float]:
    """The running totals as a memoryview, in which one search is quicker than in an array."""
    return np.add.accumulate(values.astype(np.float64)).data


@functools.lru_cache(maxsize=4)
def _all_ids(vocab_size: int) -> np.ndarray:
    return np.arange(vocab_size)


def _check_settings(temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    if top_k < 0:
        raise InputError(f"top_k must be 0 (off) or more, not {top_k}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1 (off), not {top_p}.")
    if not 0 <= min_p <= 1:
        raise InputError(f"min_p must be between 0 (off) and 1, not {min_p}.")
