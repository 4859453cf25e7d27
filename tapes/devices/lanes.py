"""NumPy formulas as SIMD code.

A formula is a function of arrays that uses operators, `np.where`, `clip` and the ufuncs listed
below. Called on `Lanes`, it writes LLVM's code for 16 elements, so one text serves NumPy and the
kernels. Every rounding is chosen here and none by the compiler, so AVX2 and AVX-512 give the same
bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin

Formula = Callable[..., Any]

LANE = np.arange(16)
"""In a formula, each lane's number."""

_WORD = ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), len(LANE)), ir.VectorType(_WORD, len(LANE))
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves that as an exponent
_LOG_2_HEAD = 0.693359375  # short enough for its products with exponents to be exact


class Lanes(NDArrayOperatorsMixin):
    """16 float32s, uint32s or booleans, in a function that is being compiled.

    State: the `builder` that writes the code; the `value`; and, for a product, its `factors`,
    with which a sum becomes a fused multiply-add.
    """

    def __init__(self, builder: Any, value: Any, factors: tuple[Lanes, ...] = ()) -> None:
        self.builder, self.value, self.factors = builder, value, factors

    @property
    def is_float(self) -> bool:
        return bool(self.value.type == _FLOATS)

    @property
    def dtype(self) -> Any:
        return np.dtype(np.float32 if self.is_float else np.uint32)

    def emit(self, instruction: str, *operands: Any) -> Lanes:
        values = (each.value if isinstance(each, Lanes) else each for each in operands)
        return Lanes(self.builder, getattr(self.builder, instruction)(*values))

    def call(self, name: str, *others: Lanes) -> Lanes:
        """One of LLVM's functions of floats."""
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * (1 + len(others)))
        module, name = self.builder.module, f"llvm.{name}.v{len(LANE)}f32"
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.emit("call", function, [each.value for each in (self, *others)])

    def view(self, dtype: Any) -> Lanes:
        return self.emit("bitcast", self, _FLOATS if dtype is np.float32 else _WORDS)

    def take(self, order: Any) -> Lanes:
        return self.emit("shuffle_vector", self, self, _WORDS(order.tolist()))

    def clip(self, low: Any, high: Any) -> Any:
        x: Any = self
        x = np.where(x < low, low, x)
        return np.where(x > high, high, x)

    def alike(self, *operands: Any) -> list[Lanes]:
        """Lanes and constants as lanes of one type: floats, if any of them is."""
        is_float = any(x.is_float if isinstance(x, Lanes) else type(x) is float for x in operands)

        def convert(x: Any) -> Lanes:
            if isinstance(x, Lanes):
                return x.emit("uitofp", x, _FLOATS) if is_float and not x.is_float else x
            numbers = np.full(len(LANE), x, np.float32 if is_float else np.uint32).tolist()
            return Lanes(self.builder, (_FLOATS if is_float else _WORDS)(numbers))

        return [convert(x) for x in operands]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None) -> Any:
        first, *others = self.alike(*operands)
        if ufunc in _COMPARISONS:
            ordered = "fcmp_unordered" if ufunc is np.not_equal else "fcmp_ordered"
            compare = ordered if first.is_float else "icmp_unsigned"
            return self.emit(compare, _COMPARISONS[ufunc], first, *others)
        if first.is_float:
            return _OF_FLOATS[ufunc](first, *others)
        return self.emit(_OF_WORDS[ufunc], first, *others)

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        return self.emit("select", operands[0], *self.alike(*operands[1:]))


def _add(a: Lanes, b: Lanes) -> Lanes:
    product, term = (a, b) if a.factors else (b, a)
    if not product.factors:
        return a.emit("fadd", a, b)
    return product.factors[0].call("fmuladd", product.factors[1], term)


def _negative(x: Lanes) -> Lanes:
    factors = (_negative(x.factors[0]), x.factors[1]) if x.factors else ()
    return Lanes(x.builder, x.builder.fneg(x.value), factors)


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """By Horner's rule, from the highest coefficient."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _exp_parts(x: Any) -> tuple[Any, Any, Any]:
    """A power of two, a small r and a q, such that `exp(x) = power * (1 + r * q)`."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    twos = shifted - _ROUNDER
    r = x + twos * -_LOG_2_HEAD + twos * (_LOG_2_HEAD - math.log(2))
    q = _polynomial(r, [1 / math.factorial(n) for n in range(7, 0, -1)])
    return (shifted.view(np.uint32) << 23).view(np.float32), r, q


def _exp(x: Any) -> Any:
    """For x below 88."""
    power, r, q = _exp_parts(x)
    return np.where(x < -87, 0, power * (r * q + 1))


def _tanh(x: Any) -> Any:
    size = abs(x)
    power, r, q = _exp_parts(np.where(size > 10, 10, size) * 2)
    expm1 = r * q * power + (power - 1)
    return (expm1 / (expm1 + 2)).call("copysign", x)


def _log(x: Any) -> Any:
    """For x that is NaN, or else positive, finite and normal."""
    root_of_half = 0x3F3504F3
    bits = x.view(np.uint32) + (0x3F800000 - root_of_half)
    twos = (bits >> 23) - 127.0
    near_one = ((bits & 0x7FFFFF) + root_of_half).view(np.float32)
    s = (near_one - 1) / (near_one + 1)
    series = s * _polynomial(s * s, [2 / n for n in (9, 7, 5, 3, 1)])
    return np.where(x != x, x, twos * math.log(2) + series)


_COMPARISONS = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}
_OF_WORDS = {
    np.add: "add",
    np.multiply: "mul",
    np.bitwise_and: "and_",
    np.bitwise_or: "or_",
    np.bitwise_xor: "xor",
    np.left_shift: "shl",
    np.right_shift: "lshr",
}
_OF_FLOATS: dict[Any, Formula] = {
    np.add: _add,
    np.subtract: lambda a, b: _add(a, -b),
    np.multiply: lambda a, b: Lanes(a.builder, a.builder.fmul(a.value, b.value), (a, b)),
    np.divide: lambda a, b: a.emit("fdiv", a, b),
    np.negative: _negative,
    np.absolute: lambda x: x.call("fabs"),
    np.sign: lambda x: np.where(x < 0, -1.0, np.where(x > 0, 1.0, abs(x))),
    np.sqrt: lambda x: x.call("sqrt"),
    np.exp: _exp,
    np.log: _log,
    np.tanh: _tanh,
}


def keep_zeros(input_delta: Any, delta: Any) -> Any:
    """`input_delta`, with 0 for each NaN where `delta` is 0. See `tapes.core.zero_deltas`."""
    return np.where((input_delta != input_delta) & (delta == 0), 0, input_delta)
