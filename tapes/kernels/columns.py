"""Batch norm's passes over a matrix that has a column for each channel."""

from typing import Any

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

Arrays = tuple[Array, ...]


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


@Routine
def column_moments(x: Array) -> Array:
    """The number of rows, each column's sum, and each column's sum of squares, in float64."""
    xp = array_module(x)
    sums = column_sums(x, x, xp.zeros(x.shape[1], x.dtype))
    return xp.concatenate([xp.full(1, float(len(x))), *sums])


def mean_and_variance(count: Any, moments: Array) -> tuple[Array, Array]:
    totals, squares = moments[1:].reshape(2, -1)
    mean = totals / count
    return mean, np.maximum(squares / count - mean * mean, 0)


def normalize_by(
    x: Array, weight: Array, bias: Array, mean: Array, variance: Array, eps: float
) -> Arrays:
    """The result, and three terms for each column: its center, its scale and its gain."""
    center = mean.astype(x.dtype)
    scale = (1 / np.sqrt(variance.astype(np.float64) + eps)).astype(x.dtype)
    gain = scale * weight
    return map_columns(x, center, gain, bias), center, scale, gain


@Routine
def normalize_columns(x: Array, weight: Array, bias: Array, moments: Array, eps: float) -> Arrays:
    """`normalize_by` the matrix's own `column_moments`."""
    return normalize_by(x, weight, bias, *mean_and_variance(max(len(x), 1), moments), eps)


@Routine
def column_deltas(x: Array, center: Array, scale: Array, gain: Array, delta: Array) -> Arrays:
    """The deltas of the weight and the bias; then the slope and offset for `mix_columns`.

    Those two stand for the way in which the rows move their own mean and variance.
    """
    total, product = (part.astype(x.dtype) for part in column_sums(delta, x, center))
    weight_delta, pull = product * scale, gain / -max(len(x), 1)
    return weight_delta, total, pull * scale * weight_delta, pull * total
