"""Timing whether speculative decoding is faster: some passes with a draft, then a few without."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

DRAFTED_PASSES = 32
PLAIN_PASSES = 5
SHORTEST_PAUSE = 256
LONGEST_PERIOD = 4096  # in passes, of a pause or between trials
_MOST_LOSS = 2  # in passes; a trial ends early once guessing has cost this much more than it has saved
_OUTLIERS = 2  # the slowest passes, such as the one in which a draft model reads the prompt


@dataclass
class Payoff:
    """Trials that time decoding with and without a draft. A repeated verdict holds for twice as long."""

    needed: float  # the speed-up at which the draft stays on
    speedup: float = 1.0  # in the last trial
    is_off: bool = False
    _drafted: list[tuple[float, float]] = field(default_factory=list)  # seconds, and tokens for a sequence
    _plain: list[float] = field(default_factory=list)
    _shortest: float = math.inf
    _loss: float = 0.0
    _period: int = 0
    _waiting: int = 0  # passes until the next trial

    @property
    def drafts(self) -> bool:
        """Whether the next pass may have guesses."""
        if self._waiting:
            return not self.is_off
        return len(self._drafted) < DRAFTED_PASSES and self._loss < _MOST_LOSS

    def in_passes(self, seconds: float) -> float:
        """A time as a multiple of the shortest pass so far."""
        return seconds / self._shortest

    def add(self, guessing: float, seconds: float, tokens: float) -> None:
        """Record a pass: the seconds spent guessing, the seconds of the pass, and the tokens drawn."""
        self._shortest = min(self._shortest, seconds or math.inf)
        if self._waiting:
            self._waiting -= 1
        elif self.drafts:
            self._drafted.append((guessing + seconds, tokens))
            # A pass loses 1 at most, so that a stall, or a draft model's reading a prompt, does not decide.
            self._loss += min(self.in_passes(guessing) - (tokens - 1), 1)
        else:
            self._plain.append(seconds)
            if len(self._plain) == PLAIN_PASSES:
                self._judge()

    def _judge(self) -> None:
        # A busy machine stalls some passes. So each counts as the median of those that gave as many tokens.
        alike: dict[int, list[float]] = defaultdict(list)
        kept = sorted(self._drafted)[: max(len(self._drafted) - _OUTLIERS, 1)]
        for taken, given in kept:
            alike[round(given)].append(taken)
        seconds = sum(len(each) * statistics.median(each) for each in alike.values())
        tokens = sum(given for _, given in kept)
        was_off = self.is_off
        if seconds:  # a coarse clock may see none
            self.speedup = tokens * statistics.median(self._plain) / seconds
            self.is_off = self.speedup < self.needed
        period = 2 * self._period if self.is_off == was_off else 0
        self._waiting = self._period = min(max(period, SHORTEST_PAUSE), LONGEST_PERIOD)
        self._drafted, self._plain, self._loss = [], [], 0.0
