"""Batch norm's passes over a matrix that has a column for each channel."""

import numpy as np

from tapes.devices import Array
from tapes.kernels.routine import Routine


@Routine
def column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    """The sums down the columns of `left` and of `left * (right - center)`, in float64."""
    return (
        left.sum(axis=0, dtype=np.float64),
        (left.astype(np.float64) * (right - center)).sum(axis=0),
    )


@Routine
def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    """`(x - center) * slope + offset`, each of the three holding one number for each column."""
    return (x - center) * slope + offset


@Routine
def mix_columns(
    x: Array, center: Array, slope: Array, offset: Array, other: Array, gain: Array
) -> Array:
    """`map_columns` of `x`, plus `other * gain`."""
    result = other * gain
    result += map_columns(x, center, slope, offset)
    return result
