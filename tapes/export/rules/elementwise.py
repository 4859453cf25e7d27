"""Ufuncs, choices and casts."""

import math
from functools import partial
from typing import Any

import numpy as np

from tapes.compiler.trace import MethodCall
from tapes.core.semigroups import as_number
from tapes.core.untaped import imitate_tape
from tapes.devices import as_array, read_only, to_device, to_host
from tapes.export.graph import Graph, RefusalError, Tensor, is_text, value_of, working_dtype
from tapes.export.rules.registry import formula, rule
from tapes.ops.indexing import index_array

_ARITHMETIC = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.fabs: "Abs",
    np.matmul: "MatMul",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.float_power: "Pow",
    np.sin: "Sin",
    np.tan: "Tan",
    np.sinh: "Sinh",
    np.cosh: "Cosh",
    np.tanh: "Tanh",
    np.arcsin: "Asin",
    np.arccos: "Acos",
    np.arctan: "Atan",
    np.arcsinh: "Asinh",
    np.arccosh: "Acosh",
    np.arctanh: "Atanh",
    np.bitwise_and: "BitwiseAnd",
    np.bitwise_or: "BitwiseOr",
    np.bitwise_xor: "BitwiseXor",
}
_OF_FLOATS = {
    np.maximum: "Max",
    np.minimum: "Min",
    np.sign: "Sign",
    np.floor: "Floor",
    np.ceil: "Ceil",
    np.rint: "Round",
}
_COMPARISONS = {
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
}
_LOGIC = {np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not"}


def _arithmetic(op: str, graph: Graph, out: Tensor, *operands: Any, dtype: Any = None) -> str:
    return graph.compute(op, out.dtype, *map(_operand, operands))


def _of_floats(op: str, graph: Graph, out: Tensor, *operands: Any) -> Any:
    return _arithmetic(op, graph, out, *operands) if out.dtype.kind == "f" else NotImplemented


def _compare(op: str, graph: Graph, out: Tensor, *operands: Any) -> str:
    values = [value_of(x) for x in operands]
    arrays = [np.asarray(x) for x in values]
    if any(is_text(x.dtype) for x in arrays):
        if op != "Equal" or not all(is_text(x.dtype) for x in arrays):
            raise RefusalError("orders text, or compares it with numbers")
        return graph.add(op, *(graph.name_of(x) for x in operands))
    dtype = np.result_type(*map(_operand, values))
    if dtype == np.float16:  # so that a Python number is rounded as NumPy rounds it
        operands = tuple(x if type(x) is Tensor else np.asarray(x, dtype) for x in operands)
    working = np.int64 if op == "Equal" and dtype.kind == "u" else working_dtype(op, dtype)
    return graph.add(op, *(graph.name_of(x, working) for x in operands))


def _logic(op: str, graph: Graph, out: Tensor, *operands: Any) -> str:
    return graph.add(op, *(graph.name_of(x, bool) for x in operands))


def _operand(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, list | tuple) else x


for _table, _rule in (
    *((_ARITHMETIC, _arithmetic), (_OF_FLOATS, _of_floats)),
    *((_COMPARISONS, _compare), (_LOGIC, _logic)),
):
    for _ufunc, _op in _table.items():
        rule(_ufunc)(partial(_rule, _op))


@rule(np.cos)
def _cos(graph: Graph, out: Tensor, x: Tensor) -> Any:
    """Older releases of onnxruntime have only the sine in float64, which a table's dates need."""
    return NotImplemented if out.dtype == np.float64 else graph.compute("Cos", out.dtype, x)


@rule(np.isnan)
def _is_nan(graph: Graph, out: Tensor, x: Tensor) -> str:
    return graph.add("IsNaN", graph.name_of(x, np.float32))


@rule(np.fmod)
def _fmod(graph: Graph, out: Tensor, a: Any, b: Any) -> Any:
    if out.dtype.kind != "f":  # onnxruntime would take integers through floats
        return NotImplemented
    return graph.compute("Mod", out.dtype, _operand(a), _operand(b), fmod=1)


@rule(np.remainder)
def _remainder(graph: Graph, out: Tensor, a: Any, b: Any) -> Any:
    if out.dtype.kind == "f":
        return NotImplemented
    return graph.compute("Mod", out.dtype, _operand(a), _operand(b))


@formula(np.remainder)
def _float_remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(rest * np.sign(b) < 0, rest + b, rest)


@rule(np.floor_divide)
def _floor_divide(graph: Graph, out: Tensor, a: Any, b: Any) -> Any:
    if out.dtype.kind == "f":
        return NotImplemented
    working = working_dtype("Div", out.dtype)
    a, b = graph.name_of(a, working), graph.name_of(b, working)
    quotient = graph.add("Div", graph.add("Sub", a, graph.add("Mod", a, b)), b)
    return graph.cast(quotient, working, out.dtype)


@rule(np.where)
def _where(graph: Graph, out: Tensor, mask: Any, a: Any, b: Any) -> str:
    working = np.int64 if out.dtype.kind == "u" else working_dtype("Where", out.dtype)
    choices = graph.name_of(a, working), graph.name_of(b, working)
    return graph.cast(graph.add("Where", graph.name_of(mask, bool), *choices), working, out.dtype)


@rule(np.positive, np.copy, MethodCall("copy"), MethodCall("astype"), np.astype, index_array)
@rule(imitate_tape, read_only, as_number, as_array, to_host, to_device)
def _convert(graph: Graph, out: Tensor, x: Tensor, *settings: Any, **options: Any) -> str:
    return graph.name_of(x, out.dtype)


@formula(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    x = np.where(x == math.inf, limits.max if posinf is None else posinf, x)
    x = np.where(x == -math.inf, limits.min if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)


@formula(np.clip)
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bound in zip([np.maximum, np.minimum] * 2, (a_min, a_max, min, max), strict=True):
        x = x if bound is None else limit(x, bound)
    return x


@formula(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


@formula(np.arctan2)
def _arctan2(y: Any, x: Any) -> Any:
    angle = np.arctan(np.where(y == 0, 0, y / x))
    return np.where(np.signbit(x), angle + np.copysign(math.pi, y), angle)


@formula(np.logaddexp)
def _logaddexp(a: Any, b: Any) -> Any:
    gap = np.where(a == b, 0, abs(a - b))  # they may both be infinite
    return np.maximum(a, b) + np.log1p(np.exp(-gap))


@formula(np.log1p)
def _log1p(x: Any) -> Any:
    rounded = 1 + x
    return np.log(rounded) + np.where(abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0)


@formula(np.hypot)
def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    return large * np.sqrt(1 + np.square(np.where(small == large, 1, small / large)))


@formula(np.round, np.around)
def _round(x: Any, decimals: int = 0) -> Any:
    if x.dtype.kind in "iu" and decimals >= 0:
        return x
    return np.rint(x * 10.0**decimals) / 10.0**decimals


_FORMULAS: dict[Any, Any] = {
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
    np.cos: lambda x: np.sin(x + math.pi / 2),
    np.exp2: lambda x: 2.0**x,
    np.expm1: lambda x: np.tanh(x / 2) * (np.exp(x) + 1),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.logaddexp2: lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.floor_divide: lambda a, b: np.rint((a - a % b) / b),
    np.signbit: lambda x: (x < 0) | (1 / x < 0),
    np.copysign: lambda a, b: np.where(np.signbit(b), -abs(a), abs(a)),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, (np.sign(x) + 1) / 2),
    np.fmax: lambda a, b: np.where((a > b) | np.isnan(b), a, b),
    np.fmin: lambda a, b: np.where((a < b) | np.isnan(b), a, b),
    np.not_equal: lambda a, b: np.logical_not(a == b),
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: (
        (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b))
    ),
    np.invert: lambda x: np.logical_not(x) if x.dtype == bool else x ^ ~x.dtype.type(0),
    np.left_shift: lambda a, b: a * 2**b,
    np.right_shift: lambda a, b: a // 2**b,
    # These are reached only with integers.
    np.maximum: lambda a, b: np.where(a > b, a, b),
    np.minimum: lambda a, b: np.where(a < b, a, b),
    np.sign: lambda x: np.where(x < 0, -1, x > 0),
    np.fmod: lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    **dict.fromkeys([np.floor, np.ceil], lambda x: x),
}
for _function, _formula in _FORMULAS.items():
    formula(_function)(_formula)
