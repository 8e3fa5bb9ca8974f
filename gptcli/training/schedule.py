"""The budget of a run: how much of it is spent, the learning rate there, and what is due after a step."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from gptcli.training.planning.plan import Plan

_EARLY_COOLDOWN = 0.2  # of the steps so far; Hägele et al. find that more gains little
_SAMPLES_IN_A_RUN = 5
_SECONDS_A_WEIGHT_TO_SAMPLE = 2.5e-8  # 64 tokens, each reading every weight at 10 GB/s
_SECONDS_A_WEIGHT_TO_MERGE = 2.5e-8  # to read a base again, add its adapters, write it and load it
_TIME_FOR_A_SAMPLE = 0.03  # of a time budget, at most
_SECONDS_TO_FINISH = 0.4  # at least: to save, load and exit
_TIME_TO_FINISH = 0.02  # of a time budget, if that is less: the kernels' short runs have small models
# The final score is taken in fp32, so it is this much slower than an evaluation in the kernels' formats.
_SLOWER_IN_FP32 = 2.0


def rate_scale(fraction: float, warmup: float, cooldown: float) -> float:
    """The warmup-stable-decay schedule: rise, hold, then fall to zero in a line (Hägele et al., 2024)."""
    rising = fraction / warmup if warmup else 1.0
    falling = (1 - fraction) / cooldown if cooldown else 1.0
    return max(min(rising, 1.0, falling), 0.0)


class Budget:
    """A run's limit in steps, seconds or both. With steps alone, the clock decides nothing."""

    def __init__(self, plan: Plan, clock: Callable[[], float], started: float) -> None:
        """`started` is when the run's time began, on that clock."""
        config, progress = plan.config.train, plan.start.progress
        self._plan, self._config, self._progress = plan, config, progress
        self._clock, self._started = clock, started
        self._most_steps, self._most_seconds = config.steps or math.inf, config.time or math.inf
        self._pace = 1 / plan.expected_steps  # the fraction that a step takes
        self._position = self._middle_of_next_step(progress.fraction)
        self._last_step_ended = self._step_began = clock()
        self._fastest_step = math.inf
        self._seconds: dict[str, deque[float]] = {"evaluate": deque(maxlen=9), "save": deque(maxlen=9)}
        self._first_step = progress.step + 1
        self._evaluation_fits = True  # beside a further step and the end of the run

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    @property
    def rate_scale(self) -> float:
        """The factor on every peak learning rate in the coming step."""
        config, progress = self._config, self._progress
        scale = config.lr_scale * rate_scale(self._position, config.warmup or 0, config.cooldown or 0)
        if progress.early_cooldown is None:
            return scale
        began, last = progress.early_cooldown
        return scale * (last - progress.step + 0.5) / (last - began)

    def steps(self) -> Iterator[int]:
        """Count steps until the run has a reason to stop. Call `spend` in each."""
        self._last_step_ended = self._clock()  # what came before uses up time, but none of the schedule
        while self._progress.stop_reason is None:
            self._progress.step += 1
            self._step_began = self._clock()
            yield self._progress.step

    def spend(self, tokens: int) -> None:
        """Count the step that is done, and spread the rest of the schedule over the steps and time left."""
        progress, now = self._progress, self._clock()
        progress.sequences += self._plan.batch_size
        progress.tokens += tokens
        progress.step_seconds += now - self._step_began
        self._fastest_step = min(self._fastest_step, now - self._step_began)

        share = 1 / (self._most_steps - progress.step + 1)  # of what is left, taken by this step
        fits = True
        if self._most_seconds < math.inf:
            taken, self._last_step_ended = now - self._last_step_ended, now
            left = self._started + self._most_seconds - self.reserve - now
            share = max(share, taken / (taken + left) if left > taken / 2 else 1.0)
            self._pace = (1 - progress.fraction) * share
            fits = left - statistics.median(self._seconds["evaluate"] or [0.0]) > (now - self._step_began) / 2
        fraction = 1.0 if share == 1 else progress.fraction + (1 - progress.fraction) * share
        # Clocks differ, and all ranks must take the same rate and stop at the same step.
        ranks = self._plan.execution.ranks
        progress.fraction, self._position, agreed = ranks.of_rank_0(
            fraction, self._middle_of_next_step(fraction), fits
        )
        self._evaluation_fits = bool(agreed)
        if progress.fraction == 1:
            progress.stop_reason = "steps" if progress.step == self._most_steps else "time"
        elif progress.early_cooldown is not None and progress.step == progress.early_cooldown[1]:
            progress.stop_reason = "early_stop"

    def stop_early(self) -> None:
        """End the run after a short cooldown, as a model gains most while its rates fall to zero."""
        progress = self._progress
        if progress.stop_reason is not None or progress.early_cooldown is not None:
            return
        if self._config.cooldown:
            last = progress.step + math.ceil(_EARLY_COOLDOWN * progress.step)
            progress.early_cooldown = progress.step, last
        else:
            progress.stop_reason = "early_stop"

    def is_time_to_evaluate(self) -> bool:
        is_due = self._progress.step % self._plan.eval_every == 0
        return self._progress.stop_reason is not None or (is_due and self._evaluation_fits)

    def is_time_to_sample(self) -> bool:
        """Whether to sample now: at the first evaluation and a few later ones, if that is quick enough."""
        plan, step, weights = self._plan, self._progress.step, self._plan.arch.matrix_parameters
        if self._progress.stop_reason or not plan.draws_samples:
            return False
        every = math.ceil(plan.expected_steps / plan.eval_every / _SAMPLES_IN_A_RUN)
        is_quick = weights * _SECONDS_A_WEIGHT_TO_SAMPLE <= _TIME_FOR_A_SAMPLE * self._most_seconds
        return is_quick and (step - plan.eval_every) % (every * plan.eval_every) == 0

    def is_time_to_save(self) -> bool:
        progress = self._progress
        is_due = progress.step % (self._config.save_every or self._plan.eval_every) == 0
        return is_due or progress.stop_reason is not None or progress.best_step == progress.step

    @contextmanager
    def timing(self, work: Literal["evaluate", "save"]) -> Iterator[None]:
        """Time work that the end of the run has to do once more."""
        began = self._clock()
        yield
        self._seconds[work].append(self._clock() - began)

    @property
    def reserve(self) -> float:
        """Seconds kept back for the last evaluation and save, the final score, and the final sample."""
        plan, execution = self._plan, self._plan.execution
        if self._seconds["evaluate"]:
            per_sequence = statistics.median(self._seconds["evaluate"]) / plan.evaluation_sequences
        elif self._progress.step > self._first_step:  # the first step is far slower than the rest
            per_sequence = self._fastest_step / plan.batch_size / 3
        else:
            return 0.0
        # Rank 0 takes the final score alone, and reads its text twice, as the windows overlap.
        scored = plan.val.count * min((self._config.val_bytes or math.inf) / plan.corpus.val_bytes, 1)
        scored *= plan.extras.has_final_score
        narrow = execution.quantize or execution.precision
        slower = _SLOWER_IN_FP32 if execution.engine == "native" and narrow != "fp32" else 1.0
        scoring = per_sequence * (2 * scored * slower * execution.ranks.size + plan.evaluation_sequences)
        saving = 1.5 * statistics.median(self._seconds["save"] or [0.0])  # and loading what was saved
        if self._config.lora and not plan.extras.has_final_score:  # whose margin would cover this
            saving += plan.arch.matrix_parameters * _SECONDS_A_WEIGHT_TO_MERGE
        sampling = 2 * plan.arch.matrix_parameters * _SECONDS_A_WEIGHT_TO_SAMPLE
        short = _TIME_TO_FINISH * self._most_seconds if execution.engine == "native" else math.inf
        rest = min(sampling, _TIME_FOR_A_SAMPLE * self._most_seconds) + min(_SECONDS_TO_FINISH, short)
        return scoring + saving + rest

    def _middle_of_next_step(self, fraction: float) -> float:
        """The run's fraction at mid-step, so that neither the first step nor the last has a rate of zero."""
        return fraction + min(self._pace, 1 - fraction) / 2
