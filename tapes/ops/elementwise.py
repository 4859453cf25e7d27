"""Elementwise ops. NumPy's ufuncs dispatch on the data, so each serves every device, and tapes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import (
    UNWRAPPED,
    implements,
    is_complex,
    value_of,
    values_of,
)
from tapes.core.primitive import Primitive, defines
from tapes.core.semigroups import as_number
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module, to_device

LOG_2, LOG_10 = math.log(2), math.log(10)
_SIMPLE_EXPONENTS = {-3, -2, -1.5, -1, -0.5, 0.5, 1.5, 2, 3, 4}
_HOST = {np.ndarray, np.float32, np.float64}


def promote(*operands: Any) -> list[Array]:
    """The operands' values, such that `t / np.sqrt(2)` and `t * counts` keep float32.

    A NumPy scalar counts as a Python number, and an integer array takes the floats' dtype.
    """
    if len(operands) == 2:  # the usual cases, kept quick
        left, right = operands
        a = left.value if isinstance(left, UNWRAPPED) else left
        b = right.value if isinstance(right, UNWRAPPED) else right
        if type(a) is type(b) is np.ndarray and a.dtype is b.dtype:
            return [a, b]
        if a is not left and type(a) in _HOST and a.dtype.kind == "f":
            is_tape_like_it = b is not right and type(b) in _HOST and b.dtype is a.dtype
            if is_tape_like_it or type(b) is float or type(b) is int:
                return [a, b]
    values = values_of(*operands)
    floats, integers = None, []
    for position, value in enumerate(values):
        if isinstance(value, np.generic) and not isinstance(operands[position], UNWRAPPED):
            values[position] = as_number(value)
        elif (dtype := getattr(value, "dtype", None)) is not None:
            if dtype.kind in "fc":
                floats = dtype
            elif dtype.kind in "iu":
                integers.append(position)
    if floats is not None:
        for position in integers:
            values[position] = values[position].astype(floats)
        # Python's `1j * np.float64(2)` is a Python number, which has no dtype.
        return [np.result_type(floats, x).type(x) if type(x) is complex else x for x in values]
    return values


def promote_to_arrays(*operands: Any) -> list[Array]:
    """The values as arrays of one device; bare numbers take the dtype of the arrays."""
    values = promote(*operands)
    module = array_module(*values)
    if all(hasattr(value, "dtype") for value in values):
        return [to_device(value, module) for value in values]
    dtype = np.result_type(*[getattr(value, "dtype", value) for value in values])
    return [to_device(value, module, dtype) for value in values]


def alike(*operands: Any) -> list[Any]:
    """For an op made of others: tapes as they are, and the rest as arrays that can meet them."""
    pairs = zip(operands, promote_to_arrays(*operands), strict=True)
    return [operand if isinstance(operand, UNWRAPPED) else array for operand, array in pairs]


def conjugated(x: Any) -> Any:
    """The complex conjugate, with no op for real values."""
    return np.conjugate(x) if is_complex(x) else x


def zero_to_one(divisor: Array) -> Array:
    """The divisor with 1 for 0, for quotients that are zero by convention there."""
    return divisor + (divisor == 0)


def masked(mask: Array, delta: Array) -> Array:
    """The delta where the mask holds. Multiplying would turn an infinite one into NaN."""
    return np.where(mask, delta, 0)


def direction(x: Any) -> Any:
    """`np.sign`, which for complex values is no step function."""
    return x / zero_to_one(abs(x)) if is_complex(x) else np.sign(value_of(x))


def unchanged(delta: Array) -> Array:
    return delta


def keeping_zeros(rule: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise rule whose slope may not be finite, made to keep zero deltas zero."""
    return functools.wraps(rule)(lambda delta, *saved: keep_zeros(rule(delta, *saved), delta))


def define_ufunc(
    ufunc: Any, *rules: Callable[..., Array] | None, forward: Any = None, takes_complex: bool = True
) -> Primitive:
    """A ufunc as a primitive, whose inputs are named `x`, or `a` and `b`.

    `forward` is the same function as a Python operator, which is far quicker on scalars.
    """
    convert = values_of if ufunc.nin == 1 else promote
    op = Primitive(ufunc, convert=convert, run=forward, takes_complex=takes_complex)
    op.backward(*rules)
    return implements(ufunc)(op)


def _linear(ufunc: Any) -> None:
    define_ufunc(ufunc, lambda delta: ufunc(delta))


define_ufunc(np.negative, lambda delta: -delta)
for _function in np.positive, np.deg2rad, np.radians, np.rad2deg, np.degrees:
    _linear(_function)

_UNARY_RULES: dict[Any, Callable[..., Array]] = {
    np.absolute: lambda delta, x: delta * conjugated(direction(x)),
    np.fabs: lambda delta, x: delta * np.sign(x),
    np.square: lambda delta, x: delta * (2 * x),
    np.log: lambda delta, x: delta / x,
    np.log2: lambda delta, x: delta / (x * LOG_2),
    np.log10: lambda delta, x: delta / (x * LOG_10),
    np.log1p: lambda delta, x: delta / (1 + x),
    np.expm1: lambda delta, x: delta * np.exp(x),
    np.sin: lambda delta, x: delta * np.cos(x),
    np.cos: lambda delta, x: -delta * np.sin(x),
    np.arcsin: lambda delta, x: delta / np.sqrt((1 - x) * (1 + x)),
    np.arccos: lambda delta, x: -delta / np.sqrt((1 - x) * (1 + x)),
    np.arctan: lambda delta, x: delta / (1 + x * x),
    np.sinh: lambda delta, x: delta * np.cosh(x),
    np.cosh: lambda delta, x: delta * np.sinh(x),
    np.arcsinh: lambda delta, x: delta / np.hypot(x, 1),
    np.arccosh: lambda delta, x: delta / np.sqrt((x - 1) * (x + 1)),
    np.arctanh: lambda delta, x: delta / ((1 - x) * (1 + x)),
    np.exp: lambda delta, result: delta * result,
    np.exp2: lambda delta, result: delta * result * LOG_2,
    np.sqrt: lambda delta, result: delta / (2 * result),
    np.cbrt: lambda delta, result: delta / (3 * result * result),
    np.reciprocal: lambda delta, result: -delta * result * result,
    np.tan: lambda delta, result: delta * (1 + result * result),
    np.tanh: lambda delta, result: delta * (1 - result * result),
}
for _function, _rule in _UNARY_RULES.items():
    _is_for_reals = _function in (np.arcsinh, np.arccosh)  # Their rules miss the complex branch.
    define_ufunc(_function, keeping_zeros(_rule), takes_complex=not _is_for_reals)


def _scaled(input_delta: Array, delta: Array, factor: Array) -> Array:
    """`keep_zeros` for a product or quotient. An ordinary number cannot make a NaN."""
    is_ordinary = type(factor) in (int, float) and 1e-4 < abs(factor) < 1e4  # in float16 too
    return input_delta if is_ordinary else keep_zeros(input_delta, delta)


def _raised(a: Array, b: Array) -> Array:
    """`a ** b`. NumPy's float32 power is slow and follows the processor, so avoid it if we can."""
    is_simple = type(b) in (int, float) and b in _SIMPLE_EXPONENTS
    if not is_simple or getattr(a, "dtype", None) != np.float32:
        return a**b
    factors = [a] * int(abs(b)) + ([np.sqrt(a)] if b % 1 else [])
    result = functools.reduce(operator.mul, factors)
    return 1 / result if b < 0 else result


def _base_rule(delta: Array, a: Array, b: Array) -> Array:
    if isinstance(b, int | float) and b:
        return delta * (b * (a if b == 2 else _raised(a, b - 1)))
    return delta * b * (a + ((a == 0) & (b == 0))) ** (b - 1)  # 0**0 has no pole


def _exponent_rule(delta: Array, a: Array, b: Array) -> Array:
    return delta * a**b * np.log(zero_to_one(a + 0j if is_complex(b) else a))


add = define_ufunc(np.add, unchanged, unchanged, forward=operator.add)
define_ufunc(np.subtract, unchanged, lambda delta: -delta, forward=operator.sub)
multiply = define_ufunc(
    np.multiply,
    lambda delta, b: _scaled(delta * b, delta, b),
    lambda delta, a: _scaled(delta * a, delta, a),
    forward=operator.mul,
)
define_ufunc(
    np.divide,
    lambda delta, b: _scaled(delta / b, delta, b),
    keeping_zeros(lambda delta, b, result: -delta * result / b),
    forward=operator.truediv,
)
define_ufunc(np.remainder, unchanged, keeping_zeros(lambda delta, a, b: -delta * (a // b)))
define_ufunc(
    np.fmod, unchanged, keeping_zeros(lambda delta, a, b, result: delta * np.rint((result - a) / b))
)
define_ufunc(
    np.copysign,
    keeping_zeros(lambda delta, a, result: delta * np.sign(a) * np.sign(result)),
    None,
)
define_ufunc(
    np.power,
    keeping_zeros(_base_rule),
    keeping_zeros(_exponent_rule),
    forward=_raised,
)
define_ufunc(
    np.hypot,
    keeping_zeros(lambda delta, a, result: delta * a / zero_to_one(result)),
    keeping_zeros(lambda delta, b, result: delta * b / zero_to_one(result)),
)
define_ufunc(
    np.arctan2,
    keeping_zeros(lambda delta, a, b: delta * b / zero_to_one(a * a + b * b)),
    keeping_zeros(lambda delta, a, b: -delta * a / zero_to_one(a * a + b * b)),
)


def _log_sum(ufunc: Any, exponential: Any) -> None:
    def slope(own: Array, total: Array) -> Array:
        # Where both terms are -inf, neither gets a share, and -inf - -inf is avoided.
        return exponential(own - np.where(total == -math.inf, 0, total))

    define_ufunc(
        ufunc,
        keeping_zeros(lambda delta, a, result: delta * slope(a, result)),
        keeping_zeros(lambda delta, b, result: delta * slope(b, result)),
    )


_log_sum(np.logaddexp, np.exp)
_log_sum(np.logaddexp2, np.exp2)


def over_x(top: Any, x: Any, series: Sequence[float], factor: Any = 1) -> Any:
    """`top / x`. Near 0, where its slope would cancel, it is `factor` times a series in `x * x`."""
    is_near = abs(x) < 0.5
    square: Any = np.square(np.where(is_near, x, 0))
    near = functools.reduce(lambda total, term: total * square + term, series[::-1])
    return np.where(is_near, factor * near, top / np.where(is_near, 1, x))


_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = x * math.pi
    return over_x(np.sin(angle), angle, _SINC_SERIES)


@defines(takes_complex=True)
def _astype(x: Array, *, dtype: Any, copy: bool) -> Array:
    return x.astype(dtype, copy=copy)


_astype.backward(unchanged)  # The node restores the input's dtype.


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    """A cast to integers or booleans is a step function, so its result is plain."""
    return _astype(value_of(x) if np.dtype(dtype).kind in "biu" else x, dtype=dtype, copy=copy)


def cast(x: Any, dtype: Any) -> Any:
    """An array or tape in `dtype`, with no op if it has that already or `dtype` is None."""
    return x if dtype is None or x.dtype == dtype else astype(x, dtype)


def as_floats(x: Any) -> Any:
    """Integers as float64. In a tape's float32, large ones such as times would lose their gaps."""
    return cast(x, np.float64) if x.dtype.kind in "biu" else x


@defines(takes_complex=True)
def _copy(x: Array) -> Array:
    return x.copy()


_copy.backward(unchanged)


@implements(np.copy)
def copy(a: Any) -> Any:
    return _copy(a)
