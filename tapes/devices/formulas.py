"""Formulas (see `tapes.devices.lanes`) in Numba kernels. This imports Numba, so import it late."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from tapes.devices.lanes import LANE, Formula, Lanes
from tapes.devices.simd import WIDTH, Vector

__all__ = ["LANE", "vectorized"]


def _lanes_of(context: Any, builder: Any, value: Any, kind: Any) -> Lanes:
    """A kernel's vector, or its number in every lane."""
    if kind == Vector:
        return Lanes(builder, value)
    number = types.float32 if isinstance(kind, types.Float) else types.uint32
    value = context.cast(builder, value, kind, number)
    empty = ir.VectorType(value.type, WIDTH)(None)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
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


# Each operator in a kernel rounds once: only a formula's are fused.
for _operator in operator.add, operator.sub, operator.mul, operator.truediv:
    _register(_operator, _operator, 1, lambda *kinds: Vector in kinds)
