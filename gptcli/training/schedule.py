"""How much of the budget is spent, and the learning rate that goes with it."""

import time


def rate_scale(fraction: float, warmup: float, cooldown: float) -> float:
    """Rise, hold, then fall to zero in a straight line (Hägele et al., 2024)."""
    rising = fraction / warmup if warmup else 1.0
    falling = (1 - fraction) / cooldown if cooldown else 1.0
    return max(min(rising, 1.0, falling), 0.0)


class Budget:
    """Steps, seconds, or whichever runs out first. With steps alone, the clock decides nothing."""

    def __init__(self, steps: int | None, seconds: float | None, started: float, expected_steps: int) -> None:
        self.steps = steps
        self.seconds = seconds
        self.started = started  # of the command, on the monotonic clock, less what it ran before a resume
        self.reserve = 0.0  # seconds kept for the last evaluation, save and sample
        self._pace = 1 / expected_steps
        self._last_tick = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def begin(self) -> None:
        """What came before the first step uses up time, but none of the schedule."""
        self._last_tick = time.monotonic()

    def middle_of_next_step(self, fraction: float) -> float:
        """Taking the rate there wastes neither the first step nor the last on a rate of zero."""
        return fraction + min(self._pace, 1 - fraction) / 2

    def advance(self, step: int, fraction: float) -> float:
        """The fraction spent once `step` is done: what is left is spread over the steps and time left."""
        share = 0.0 if self.steps is None else 1 / (self.steps - step + 1)
        if self.seconds is not None:
            now = time.monotonic()
            taken, self._last_tick = now - self._last_tick, now
            left = self.started + self.seconds - self.reserve - now
            share = max(share, taken / (taken + left) if left > taken / 2 else 1.0)
            self._pace = (1 - fraction) * share
        return 1.0 if share == 1 else fraction + (1 - fraction) * share
