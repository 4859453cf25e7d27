"""Arithmetic on 64-bit keys: the distinct ones, their hashes, and the rows that they start with."""

from functools import cache
from statistics import NormalDist

import numpy as np

from tapes.devices import Array
from tapes.kernels.routine import Routine

GAMMA = np.uint64(0x9E3779B97F4A7C15)
QUANTILE_BITS = 12  # of an element's 32; the others place it between two quantiles
FRACTION_BITS = 32 - QUANTILE_BITS


def mix(bits: Array) -> Array:
    """SplitMix64's finaliser, a bijection of uint64s. Numba compiles it too."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@cache
def quantiles() -> Array:
    """Of the standard normal. Reading them takes no logarithm, whose bits follow the processor."""
    count = (1 << QUANTILE_BITS) + 1
    return np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)], np.float32)


@Routine
def distinct_keys(keys: Array) -> tuple[Array, Array]:
    """`np.unique(keys, return_inverse=True)`, for flat host int64s."""
    return np.unique(keys, return_inverse=True)


@Routine
def draw_rows(keys: Array, seed: int, std: float, rows: Array, places: Array) -> None:
    """Set the float32 `rows[places]` to normal values that follow from each key and the seed."""
    width = rows.shape[1]
    counters = np.arange(1, (width + 1) // 2 + 1, dtype=np.uint64) * GAMMA
    pairs = mix(mix(keys.view(np.uint64) ^ np.uint64(seed))[:, None] + counters)
    bits = pairs.astype("<u8", copy=False).view("<u4")[:, :width]
    low, high = (quantiles()[(bits >> FRACTION_BITS) + side] for side in (0, 1))
    fraction = (bits & ((1 << FRACTION_BITS) - 1)).astype(np.float32) * 2.0**-FRACTION_BITS
    rows[places] = (low + (high - low) * fraction) * np.float32(std)
