"""Elementwise ops. NumPy's ufuncs dispatch on the data, so each serves every device.

A rule refers only to the arrays that it needs, and the others are freed after the forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.array_tape import BinaryTape, NaryTape, UnaryTape
from tapes.core.dispatch import (
    UNWRAPPED,
    array_of,
    call_on_values,
    implements,
    needs_delta,
    value_of,
    values_of,
)
from tapes.core.nodes import Rule
from tapes.core.zero_deltas import keeping_zeros
from tapes.devices import Array, array_module, on_host

LOG_2, LOG_10 = math.log(2), math.log(10)


def promote(*operands: Any) -> list[Array]:
    """The operands' values, such that `t / np.sqrt(2)` and `t * counts` keep float32.

    A NumPy scalar counts as a Python number, and an integer array takes the floats' dtype.
    """
    if len(operands) == 2:  # the usual case, kept quick
        a, b = value_of(operands[0]), value_of(operands[1])
        if type(a) is type(b) is np.ndarray and a.dtype is b.dtype:
            return [a, b]
    values = values_of(*operands)
    floats, integers = None, []
    for position, value in enumerate(values):
        if isinstance(value, np.generic) and not isinstance(operands[position], UNWRAPPED):
            values[position] = value.item()
        elif (dtype := getattr(value, "dtype", None)) is not None:
            if dtype.kind == "f":
                floats = dtype
            elif dtype.kind in "iu":
                integers.append(position)
    if floats is not None:
        for position in integers:
            values[position] = values[position].astype(floats)
    return values


def nonzero(divisor: Array) -> Array:
    """The divisor with 1 for 0, for quotients that are zero by convention there."""
    return divisor + (divisor == 0)


def _same(delta: Array) -> Array:
    return delta


def _by_input(ufunc: Any, rule: Callable[[Array, Array], Array]) -> None:
    @implements(ufunc)
    def op(operand: Any) -> Any:
        x = value_of(operand)
        return UnaryTape.of(ufunc(x), operand, keeping_zeros(lambda delta: rule(delta, x)))


def _by_output(ufunc: Any, rule: Callable[[Array, Array], Array]) -> None:
    @implements(ufunc)
    def op(operand: Any) -> Any:
        y = ufunc(value_of(operand))
        return UnaryTape.of(y, operand, keeping_zeros(lambda delta: rule(delta, y)))


def _linear(ufunc: Any) -> None:
    @implements(ufunc)
    def op(operand: Any) -> Any:
        return UnaryTape.of(ufunc(value_of(operand)), operand, ufunc)


def _scaling(ufunc: Any, factor: Array) -> Rule:
    """The rule that multiplies or divides by `factor`. An ordinary number cannot make a NaN."""

    def rule(delta: Array) -> Array:
        return ufunc(delta, factor)

    is_ordinary = type(factor) in (int, float) and 1e-4 < abs(factor) < 1e4  # in float16 too
    return rule if is_ordinary else keeping_zeros(rule)


def _binary(value: Array, left: Any, right: Any, left_rule: Rule, right_rule: Rule) -> Any:
    return BinaryTape.of(value, left, right, keeping_zeros(left_rule), keeping_zeros(right_rule))


def only(mask: Array, delta: Array) -> Array:
    """The delta where the mask holds. Multiplying would turn an infinite one into NaN."""
    return array_module(delta).where(mask, delta, 0)


for _ufunc in np.negative, np.positive, np.deg2rad, np.radians, np.rad2deg, np.degrees:
    _linear(_ufunc)

_by_input(np.absolute, lambda delta, x: delta * np.sign(x))
_by_input(np.fabs, lambda delta, x: delta * np.sign(x))
_by_input(np.square, lambda delta, x: delta * (2 * x))
_by_input(np.log, np.divide)
_by_input(np.log2, lambda delta, x: delta / (x * LOG_2))
_by_input(np.log10, lambda delta, x: delta / (x * LOG_10))
_by_input(np.log1p, lambda delta, x: delta / (1 + x))
_by_input(np.expm1, lambda delta, x: delta * np.exp(x))
_by_input(np.sin, lambda delta, x: delta * np.cos(x))
_by_input(np.cos, lambda delta, x: -delta * np.sin(x))
_by_input(np.arcsin, lambda delta, x: delta / np.sqrt((1 - x) * (1 + x)))
_by_input(np.arccos, lambda delta, x: -delta / np.sqrt((1 - x) * (1 + x)))
_by_input(np.arctan, lambda delta, x: delta / (1 + x * x))
_by_input(np.sinh, lambda delta, x: delta * np.cosh(x))
_by_input(np.cosh, lambda delta, x: delta * np.sinh(x))
_by_input(np.arcsinh, lambda delta, x: delta / np.hypot(x, 1))
_by_input(np.arccosh, lambda delta, x: delta / np.sqrt((x - 1) * (x + 1)))
_by_input(np.arctanh, lambda delta, x: delta / ((1 - x) * (1 + x)))
_by_output(np.exp, lambda delta, y: delta * y)
_by_output(np.exp2, lambda delta, y: delta * y * LOG_2)
_by_output(np.sqrt, lambda delta, y: delta / (2 * y))
_by_output(np.cbrt, lambda delta, y: delta / (3 * y * y))
_by_output(np.reciprocal, lambda delta, y: -delta * y * y)
_by_output(np.tan, lambda delta, y: delta * (1 + y * y))
_by_output(np.tanh, lambda delta, y: delta * (1 - y * y))


@implements(np.add)
def add(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    return BinaryTape.of(a + b, left, right, _same, _same)


@implements(np.subtract)
def subtract(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    return BinaryTape.of(a - b, left, right, _same, np.negative)


@implements(np.multiply)
def multiply(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    return BinaryTape.of(a * b, left, right, _scaling(np.multiply, b), _scaling(np.multiply, a))


@implements(np.divide)
def divide(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    y = a / b
    return BinaryTape.of(
        y, left, right, _scaling(np.divide, b), keeping_zeros(lambda delta: -delta * y / b)
    )


@implements(np.remainder)
def remainder(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    return BinaryTape.of(a % b, left, right, _same, keeping_zeros(lambda delta: -delta * (a // b)))


@implements(np.power)
def power(base: Any, exponent: Any) -> Any:
    a, b = promote(base, exponent)

    def base_rule(delta: Array) -> Array:
        if isinstance(b, int | float) and b >= 1:
            return delta * (b * (a if b == 2 else a ** (b - 1)))
        return delta * b * (a + ((a == 0) & (b == 0))) ** (b - 1)  # 0**0 has no pole

    def exponent_rule(delta: Array) -> Array:
        return delta * a**b * np.log(nonzero(a))

    return _binary(a**b, base, exponent, base_rule, exponent_rule)


def _extremum(ufunc: Any, beats: Any) -> None:
    def share(delta: Array, own: Array, other: Array) -> Array:
        # Ties are rare, so on the host it pays to look for them first.
        won, tied = only(beats(own, other), delta), own == other
        if on_host(delta) and not np.any(tied):
            return won
        return array_module(delta).where(tied, 0.5 * delta, won)

    @implements(ufunc)
    def op(left: Any, right: Any) -> Any:
        a, b = promote(left, right)
        return BinaryTape.of(
            ufunc(a, b), left, right, lambda d: share(d, a, b), lambda d: share(d, b, a)
        )


_extremum(np.maximum, np.greater)
_extremum(np.minimum, np.less)


def _log_sum(ufunc: Any, exponential: Any) -> None:
    def share(own: Array, total: Array) -> Array:
        # Where both terms are -inf, neither gets a share, and -inf - -inf is avoided.
        return exponential(own - array_module(total).where(total == -math.inf, 0, total))

    @implements(ufunc)
    def op(left: Any, right: Any) -> Any:
        a, b = promote(left, right)
        y = ufunc(a, b)
        return _binary(y, left, right, lambda d: d * share(a, y), lambda d: d * share(b, y))


_log_sum(np.logaddexp, np.exp)
_log_sum(np.logaddexp2, np.exp2)


@implements(np.hypot)
def hypot(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    y = np.hypot(a, b)
    return _binary(y, left, right, lambda d: d * a / nonzero(y), lambda d: d * b / nonzero(y))


@implements(np.arctan2)
def arctan2(left: Any, right: Any) -> Any:
    a, b = promote(left, right)
    return _binary(
        np.arctan2(a, b),
        left,
        right,
        lambda delta: delta * b / nonzero(a * a + b * b),
        lambda delta: -delta * a / nonzero(a * a + b * b),
    )


@implements(np.where)
def where(condition: Any, left: Any = None, right: Any = None) -> Any:
    if left is None and right is None:
        return value_of(condition).nonzero()
    mask, a, b = values_of(condition, *promote(left, right))
    module = array_module(mask, a, b)
    mask = module.asarray(mask)
    return BinaryTape.of(
        module.where(mask, a, b),
        left,
        right,
        lambda delta: only(mask, delta),
        lambda delta: module.where(mask, 0, delta),
    )


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """On a bound, the delta goes to the input."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if array_of(a).dtype.kind != "f" and not needs_delta(low) and not needs_delta(high):
        return call_on_values(np.clip, (a, low, high), {})
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    x, least, most = promote(a, low, high)
    return NaryTape.of(
        np.minimum(np.maximum(x, least), most),
        (a, low, high),
        lambda delta: (
            lambda: only((x >= least) & (x <= most), delta),
            lambda: only((x < least) & (least <= most), delta),
            lambda: only((x > most) | (least > most), delta),
        ),
    )


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    value = value_of(x)
    result = array_module(value).nan_to_num(value, nan=nan, posinf=posinf, neginf=neginf)
    return UnaryTape.of(result, x, lambda delta: only(np.isfinite(value), delta))


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    """A cast to integers or booleans is a step function, so its result is plain."""
    result = value_of(x).astype(dtype, copy=copy)
    return result if result.dtype.kind in "biu" else UnaryTape.of(result, x, _same)


@implements(np.copy)
def copy(a: Any) -> Any:
    return UnaryTape.of(value_of(a).copy(), a, _same)
