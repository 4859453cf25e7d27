"""Sums, moments, extrema and products along axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapes.core.dispatch import arrays_of, implements, shape_of, value_of
from tapes.core.primitive import defines
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array
from tapes.ops.elementwise import cast, conjugated, keeping_zeros, zero_to_one

Axes = tuple[int, ...]
Shape = tuple[int, ...]


def axes_of(a: Any, axis: Any) -> Axes:
    rank = len(shape_of(a))
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def kept(reduced: Array, shape: Shape, axes: Axes) -> Array:
    """A reduction's result, or its delta, with the reduced axes back at length 1."""
    return reduced.reshape(tuple([1 if i in axes else n for i, n in enumerate(shape)]))


def as_rows(a: Any, axes: Axes) -> Any:
    """The array with these axes merged into its first."""
    rest = [n for i, n in enumerate(a.shape) if i not in axes]
    return np.moveaxis(a, axes, range(len(axes))).reshape(_count(a.shape, axes), *rest)


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod([shape[i] for i in axes])


@defines(arrays_of, takes_complex=True)
def _sum(x: Array, *, axes: Axes, dtype: Any, keepdims: bool) -> Array:
    return x.sum(axes, dtype, keepdims=keepdims)


@_sum.backward
def _sum_rule(delta: Array, x_shape: Shape, axes: Axes) -> Array:
    return np.broadcast_to(kept(delta, x_shape, axes), x_shape)


@implements(np.sum)
def sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a, axes=axes_of(a, axis), dtype=dtype, keepdims=keepdims)


@defines(arrays_of, takes_complex=True)
def _mean(x: Array, *, axes: Axes, dtype: Any, keepdims: bool) -> Array:
    return x.mean(axes, dtype, keepdims=keepdims)


@_mean.backward
def _mean_rule(delta: Array, x_shape: Shape, axes: Axes) -> Any:
    return _sum_rule(delta / (_count(x_shape, axes) or 1), x_shape, axes)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _mean(a, axes=axes_of(a, axis), dtype=dtype, keepdims=keepdims)


@defines(arrays_of, takes_complex=True)
def _var(x: Array, *, axes: Axes, dtype: Any, ddof: float, keepdims: bool) -> Array:
    return x.var(axes, dtype, ddof=ddof, keepdims=keepdims)


@_var.backward
def _var_rule(delta: Array, x: Array, axes: Axes, ddof: float) -> Array:
    delta, centred = kept(delta, x.shape, axes), x - x.mean(axis=axes, keepdims=True)
    return keep_zeros(conjugated(centred) * (2 * delta / (_count(x.shape, axes) - ddof)), delta)


@implements(np.var)
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return _var(a, axes=axes_of(a, axis), dtype=dtype, ddof=ddof, keepdims=keepdims)


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims), degree=2)


@defines()
def root(x: Array, *, degree: float) -> Array:
    """The root of a sum of powers. At zero that has a kink, where the gradient is taken as 0."""
    return np.sqrt(x) if degree == 2 else x ** (1 / degree)


root.backward(
    keeping_zeros(lambda delta, x, result, degree: delta * (result / (degree * zero_to_one(x))))
)


@defines(arrays_of, takes_complex=True)
def _prod(x: Array, *, axes: Axes, dtype: Any, keepdims: bool) -> Array:
    return x.prod(axes, dtype, keepdims=keepdims)


@_prod.backward
def _prod_rule(delta: Array, x: Array, axes: Axes) -> Array:
    # Each element's slope is the product of the others; zeros are kept out of the division.
    delta, is_zero, factors = kept(delta, x.shape, axes), x == 0, zero_to_one(x)
    no_other_zero = is_zero.sum(axes, keepdims=True) == is_zero
    others = factors.prod(axes, keepdims=True) / factors
    return keep_zeros(delta * others * no_other_zero, delta)


@_prod.decomposed
def _prod_by_halves(x: Any, *, axes: Axes, dtype: Any, keepdims: bool) -> Any:
    """With no division, so that higher derivatives are right at zeros too."""
    factors = cast(as_rows(x, axes), dtype)
    while len(factors) > 1:
        half = len(factors) // 2
        factors = np.concatenate([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    result = factors[0] if len(factors) else factors.sum(axis=0) + 1
    return kept(result, x.shape, axes) if keepdims else result


@implements(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _prod(a, axes=axes_of(a, axis), dtype=dtype, keepdims=keepdims)


@defines(arrays_of)
def _max(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.max(axes, keepdims=keepdims)


@defines(arrays_of)
def _min(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.min(axes, keepdims=keepdims)


@_min.backward
@_max.backward
def _extremum_rule(delta: Array, x: Array, result: Array, axes: Axes) -> Array:
    winners = (x == kept(value_of(result), x.shape, axes)) | np.isnan(x)
    ties = winners.sum(axes, delta.dtype, keepdims=True)
    return (kept(delta, x.shape, axes) / ties) * winners


@implements(np.max, np.amax)
def max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _max(a, axes=axes_of(a, axis), keepdims=keepdims)


@implements(np.min, np.amin)
def min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _min(a, axes=axes_of(a, axis), keepdims=keepdims)


@defines(arrays_of, takes_complex=True)
def _cumsum(x: Array, *, axis: int | None, dtype: Any) -> Array:
    return x.cumsum(axis, dtype)


@_cumsum.backward
def _cumsum_rule(delta: Array, x_shape: Shape, axis: int | None) -> Array:
    along = axis or 0
    return np.flip(np.flip(delta, along).cumsum(along), along).reshape(x_shape)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _cumsum(a, axis=axis, dtype=dtype)


@defines(arrays_of, takes_complex=True)
def _cumprod(x: Array) -> Array:
    return x.cumprod(0)


@_cumprod.backward
def _cumprod_rule(delta: Array, x: Array, result: Array) -> Array:
    """`tails[i] = delta[i] + x[i + 1] * tails[i + 1]`, in rounds that double its reach."""
    tails, factors, span = delta, x[1:], 1
    while span < len(x):
        carried = keep_zeros(factors * tails[span:], tails[span:])
        tails = np.concatenate([tails[:-span] + carried, tails[-span:]])
        factors, span = factors[:-span] * factors[span:], 2 * span
    before = np.concatenate([np.ones_like(result[:1]), result[:-1]])
    return keep_zeros(keep_zeros(before * tails, tails), before)


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """Its rule has no division, so it is right at zeros."""
    a = np.ravel(a) if axis is None or not a.ndim else a
    return np.moveaxis(_cumprod(cast(np.moveaxis(a, axis or 0, 0), dtype)), 0, axis or 0)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    shape = np.shape(a)
    if np.shape(weights) != shape:
        if not isinstance(axis, int) or np.shape(weights) != (shape[axis],):
            raise ValueError("weights must have the array's shape, or the length of its `axis`.")
        weights = np.reshape(weights, (-1, *[1] * (len(shape) - 1 - axis % len(shape))))
    total = sum(np.broadcast_to(weights, shape), axis, keepdims=keepdims)
    return sum(a * weights, axis, keepdims=keepdims) / total
