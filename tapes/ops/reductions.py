"""Sums, moments, extrema and norms along axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapes.core.array_tape import UnaryTape
from tapes.core.dispatch import array_of, implements, value_of, without_rule
from tapes.core.zero_deltas import keeping_zeros
from tapes.devices import Array, array_module
from tapes.ops.elementwise import nonzero


class _Axes:
    """The axes that a reduction runs over, and how to get back from its result."""

    __slots__ = ("axes", "count", "kept", "shape")

    def __init__(self, shape: tuple[int, ...], axis: Any) -> None:
        rank = len(shape)
        self.shape = shape
        self.axes = tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)
        self.kept = tuple([1 if i in self.axes else n for i, n in enumerate(shape)])
        self.count = math.prod([shape[i] for i in self.axes])

    def spread(self, reduced: Array) -> Array:
        return array_module(reduced).broadcast_to(reduced.reshape(self.kept), self.shape)

    def reach(self, delta: Array) -> Array:
        return delta.reshape(self.kept) != 0


@implements(np.sum)
def sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = array_of(a)
    over = _Axes(x.shape, axis)
    return UnaryTape.of(x.sum(over.axes, dtype, keepdims=keepdims), a, over.spread)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = array_of(a)
    over = _Axes(x.shape, axis)
    result = x.mean(over.axes, dtype, keepdims=keepdims)
    return UnaryTape.of(result, a, lambda delta: over.spread(delta / (over.count or 1)))


@implements(np.var)
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    x = array_of(a)
    over = _Axes(x.shape, axis)

    def rule(delta: Array) -> Array:
        centred = x - x.mean(over.axes, keepdims=True)
        return centred * (2 * delta.reshape(over.kept) / (over.count - ddof))

    return UnaryTape.of(
        x.var(over.axes, dtype, ddof=ddof, keepdims=keepdims), a, keeping_zeros(rule, over.reach)
    )


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return _root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims), 2)


def _root(total: Any, degree: float) -> Any:
    """The root of a sum of powers. At zero that has a kink, where the gradient is taken as 0."""
    x = value_of(total)
    y = np.sqrt(x) if degree == 2 else x ** (1 / degree)
    return UnaryTape.of(y, total, keeping_zeros(lambda delta: delta * (y / (degree * nonzero(x)))))


@implements(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = array_of(a)
    over = _Axes(x.shape, axis)

    def rule(delta: Array) -> Array:
        # Each element's slope is the product of the others; zeros are kept out of the division.
        is_zero, factors = x == 0, nonzero(x)
        no_other_zero = is_zero.sum(over.axes, keepdims=True) == is_zero
        others = factors.prod(over.axes, keepdims=True) / factors
        return delta.reshape(over.kept) * others * no_other_zero

    return UnaryTape.of(
        x.prod(over.axes, dtype, keepdims=keepdims), a, keeping_zeros(rule, over.reach)
    )


def _extremum(name: str, a: Any, axis: Any, keepdims: bool) -> Any:
    x = array_of(a)
    over = _Axes(x.shape, axis)
    y = getattr(x, name)(over.axes, keepdims=keepdims)

    def rule(delta: Array) -> Array:
        winners = (x == y.reshape(over.kept)) | np.isnan(x)
        ties = winners.sum(over.axes, delta.dtype, keepdims=True)
        return winners * (delta.reshape(over.kept) / ties)

    return UnaryTape.of(y, a, rule)


@implements(np.max, np.amax)
def max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extremum("max", a, axis, keepdims)


@implements(np.min, np.amin)
def min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _extremum("min", a, axis, keepdims)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    x = array_of(a)
    module, shape, along = array_module(x), x.shape, axis or 0

    def rule(delta: Array) -> Array:
        return module.flip(module.flip(delta, along).cumsum(along), along).reshape(shape)

    return UnaryTape.of(x.cumsum(axis, dtype), a, rule)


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


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _Axes(np.shape(x), axis).axes
    if ord is None or (ord, len(axes)) in (("fro", 2), (2, 1)):
        return _root(sum(x * x, axes, keepdims=keepdims), 2)
    if len(axes) == 2:
        return _matrix_norm(x, ord, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is not a norm over {len(axes)} axes.")
    if ord == 0:
        return (value_of(x) != 0).sum(axes, x.dtype, keepdims=keepdims)
    if math.isinf(ord):
        return (max if ord > 0 else min)(abs(x), axes, keepdims=keepdims)
    return _root(sum(abs(x) ** ord, axes, keepdims=keepdims), ord)


def _matrix_norm(x: Any, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    if ord not in (1, -1, math.inf, -math.inf):
        return without_rule(np.linalg.norm, (x, ord, axes, keepdims), {}, f" with ord={ord!r}")
    sums = sum(abs(x), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return (max if ord > 0 else min)(sums, axes, keepdims=keepdims)
