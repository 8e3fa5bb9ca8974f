"""The frequencies of rotary positions, with RoPE scaling. They are in NumPy, for the native engine too."""

import math
from collections.abc import Callable

import numpy as np

from gptcli.model.architecture import Architecture, RopeScaling

SINUSOID_THETA = 10_000.0


def inverse_frequencies(size: int, theta: float) -> np.ndarray:
    """Radians per position for each pair of `size` numbers, from 1 down to about 1 / theta."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    # In float64, since NumPy's float32 power is one bit off more often than torch's.
    return 1 / (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)


def rope_frequencies(
    arch: Architecture, unscaled: Callable[[int, float], np.ndarray] = inverse_frequencies
) -> np.ndarray:
    """(tables, rotary_width / 2): one table for all layers, or a second for those with a sliding window."""
    table = unscaled(arch.rotary_width, arch.rope_theta)
    if (scaling := arch.rope_scaling) is not None:
        table = _lerp(table, table / scaling.factor, _interpolation_weights(table, scaling, arch.rope_theta))
    if arch.sliding_rope_theta is None:
        return np.stack([table])  # `table[None]` has a stride of 0, which DDP cannot broadcast into
    return np.stack((table, unscaled(arch.rotary_width, arch.sliding_rope_theta)))


def rope_amplitude(arch: Architecture) -> float:
    return arch.rope_scaling.amplitude if arch.rope_scaling else 1.0


@np.errstate(all="ignore")
def _interpolation_weights(frequencies: np.ndarray, scaling: RopeScaling, theta: float) -> np.ndarray:
    """For each frequency, 1 where it is slowed by the whole factor and 0 where it is kept."""
    if scaling.kind == "linear":
        return np.ones_like(frequencies)
    if scaling.kind == "llama3":
        turns = frequencies * scaling.original_context / math.tau
        return ((scaling.fast_turns - turns) / (scaling.fast_turns - scaling.slow_turns)).clip(0, 1)

    # YaRN (Peng et al., 2023) ramps over the index of the pair, not over its turns.
    pairs = len(frequencies)
    fast, slow = (
        pairs * math.log(scaling.original_context / (turns * math.tau), theta)
        for turns in (scaling.fast_turns, scaling.slow_turns)
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    return ((np.arange(pairs, dtype=np.float32) - first) / ((last - first) or 1e-3)).clip(0, 1)


def _lerp(start: np.ndarray, end: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Interpolate as `torch.lerp` does: from the nearer end, with one rounding for product and sum."""
    is_near = weights < 0.5
    steps = np.where(is_near, weights, weights - 1).astype(np.float64) * (end - start)
    return (np.where(is_near, start, end) + steps).astype(np.float32)
