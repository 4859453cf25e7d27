"""NumPy formulas as SIMD code for Numba kernels. This module imports Numba, so import it late.

A formula is a function of arrays that uses operators, `np.where` and the ufuncs listed below.
Called on `Lanes`, it writes LLVM's code for 16 elements, so one text serves NumPy and the kernels.
Every rounding is chosen here and none by the compiler, so AVX2 and AVX-512 give the same bits.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapes.devices.simd import WIDTH, Vector

Formula = Callable[..., Any]

LANE = np.arange(WIDTH)
"""In a formula, each lane's number."""

_WORD = ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(_WORD, WIDTH)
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
        name = f"llvm.{name}.v{WIDTH}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.emit("call", function, [each.value for each in (self, *others)])

    def view(self, dtype: Any) -> Lanes:
        return self.emit("bitcast", self, _FLOATS if dtype is np.float32 else _WORDS)

    def take(self, order: Any) -> Lanes:
        return self.emit("shuffle_vector", self, self, _WORDS(order.tolist()))

    def alike(self, *operands: Any) -> list[Lanes]:
        """Lanes and constants as lanes of one type: floats, if any of them is."""
        is_float = any(x.is_float if isinstance(x, Lanes) else type(x) is float for x in operands)

        def convert(x: Any) -> Lanes:
            if isinstance(x, Lanes):
                return x.emit("uitofp", x, _FLOATS) if is_float and not x.is_float else x
            numbers = np.full(WIDTH, x, np.float32 if is_float else np.uint32).tolist()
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
    np.sqrt: lambda x: x.call("sqrt"),
    np.exp: _exp,
    np.log: _log,
    np.tanh: _tanh,
}


def _lanes_of(context: Any, builder: Any, value: Any, kind: Any) -> Lanes:
    """A kernel's vector, or its number in every lane."""
    if kind == Vector:
        return Lanes(builder, value)
    number = types.float32 if isinstance(kind, types.Float) else types.uint32
    value = context.cast(builder, value, kind, number)
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _WORD(0))
    return Lanes(builder, first).take(0 * LANE)


def _register(name: Any, formula: Formula, results: int, accepts: Callable[..., bool]) -> None:
    """Have Numba compile a call of `name` as `formula`."""
    returned = Vector if results == 1 else types.UniTuple(Vector, results)

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, kinds: Any, keywords: Any) -> Any:
            return returned(*map(types.unliteral, kinds)) if accepts(*kinds) else None

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        given = zip(operands, signature.args, strict=True)
        found = formula(*(_lanes_of(context, builder, *each) for each in given))
        if results == 1:
            return found.value
        return context.make_tuple(builder, returned, [each.value for each in found])

    infer_global(name, types.Function(Typing))
    if name is not formula:
        lower_builtin(name, types.VarArg(types.Any))(generate)
        return
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(name, *kinds)(generate)


def vectorized(formula: Formula, results: int = 1) -> Formula:
    """`formula`, for kernels to call on `Vector`s and numbers. It gives `Vector`s."""
    name = functools.wraps(formula)(lambda *operands: formula(*operands))
    _register(name, formula, results, lambda *kinds: True)
    return name


def one_of(formulas: Sequence[Formula], results: int) -> Formula:
    """For kernels, `(number, *operands)`: the formula with that number, which gives a tuple."""

    def choose(number: Lanes, *operands: Lanes) -> list[Lanes]:
        builder = number.builder
        slots = [cgutils.alloca_once(builder, _FLOATS) for _ in range(results)]
        chosen = builder.extract_element(number.value, _WORD(0))
        for place, formula in enumerate(formulas):
            with builder.if_then(builder.icmp_unsigned("==", chosen, _WORD(place))):
                for slot, result in zip(slots, formula(*operands), strict=False):
                    builder.store(result.value, slot)
        return [Lanes(builder, builder.load(slot)) for slot in slots]

    return vectorized(choose, results)


# Each operator in a kernel rounds once: only a formula's are fused.
for _operator in operator.add, operator.sub, operator.mul, operator.truediv:
    _register(_operator, _operator, 1, lambda *kinds: Vector in kinds)
