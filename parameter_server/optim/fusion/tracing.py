"""Run built-in links on symbols instead of arrays, to learn what they do to one element.

Every number that meets a symbol becomes an argument of the program and not part of it. So a
new learning rate or step count needs no new kernel.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from parameter_server.optim.base import State

_TEMPLATES = {  # in Python, in C
    "add": ("{0} + {1}", "{0} + {1}"),
    "subtract": ("{0} - {1}", "{0} - {1}"),
    "multiply": ("{0} * {1}", "{0} * {1}"),
    "divide": ("{0} / {1}", "{0} / {1}"),
    "negative": ("-{0}", "-{0}"),
    "sqrt": ("np.sqrt({0})", "sqrt({0})"),
    "sign": ("abs({0}) if {0} == 0 else np.sign({0})", "({0} > 0) - ({0} < 0)"),
    "maximum": ("{1} if {0} < {1} else {0}", "{0} < {1} ? {1} : {0}"),
    "minimum": ("{1} if {0} > {1} else {0}", "{0} > {1} ? {1} : {0}"),
}


class Program(NamedTuple):
    """Straight-line code on `delta`, scalars `s0...` and elements `x0...` (the weight, then state).

    Operation `i` gives `t{i}`. `results` names the new value of each `x`.
    """

    operations: tuple[tuple[str, ...], ...]
    results: tuple[str, ...]
    scalar_count: int

    def assignments(self, language: Literal["python", "c"]) -> Iterator[str]:
        for index, (operation, *operands) in enumerate(self.operations):
            yield f"t{index} = {_TEMPLATES[operation][language == 'c'].format(*operands)}"


class UpdateTrace(NamedTuple):
    """A program, the scalars of this step, and each link's counters as they will be after it."""

    program: Program
    scalars: tuple[float, ...]
    counters: list[State]


_scalars: ContextVar[list[float]] = ContextVar("scalars")  # of the trace under way


def _operand(value: "_Symbol | float") -> "_Symbol | int":
    """A number is recorded, and stands in an expression as its index among the scalars."""
    if isinstance(value, _Symbol):
        return value
    (scalars := _scalars.get()).append(float(value))
    return len(scalars) - 1


def _operators(operation: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda self, other: _symbol(operation, self, _operand(other)),
        lambda self, other: _symbol(operation, _operand(other), self),
    )


class _Symbol:
    """An operation on operands or, with none, the input of that name."""

    def __init__(self, name: str, *operands: "_Symbol | int") -> None:
        self.name, self.operands = name, operands

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")

    def __neg__(self) -> "_Symbol":
        return _symbol("negative", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "_Symbol":
        return _symbol(ufunc.__name__, *map(_operand, operands))


# Equal expressions are one object. So after the first step, a trace only looks things up.
_symbol = cache(_Symbol)


@cache
def _element(index: int) -> _Symbol:
    return _symbol(f"x{index}")


@cache
def _program(scalar_count: int, *results: _Symbol) -> Program:
    operations: list[tuple[str, ...]] = []

    @cache
    def name_of(value: _Symbol | int) -> str:
        if isinstance(value, int):
            return f"s{value}"
        if not value.operands:
            return value.name
        operations.append((value.name, *map(name_of, value.operands)))
        return f"t{len(operations) - 1}"

    names = tuple(map(name_of, results))
    return Program(tuple(operations), names, scalar_count)


def is_built_in(link: object) -> bool:
    """Whether this link's methods are ours. If it is elementwise, they are written to be traced."""
    methods = (getattr(type(link), name, None) for name in ("init", "update"))
    modules = (str(getattr(method, "__module__", "")) for method in methods)
    return all(module.startswith("parameter_server.optim.") for module in modules)


def trace(
    links: Sequence[tuple[Any, Collection[str], State]], count: float, step: int
) -> UpdateTrace:
    """Trace the division by `count`, the links and the subtraction from the weight.

    A link is given as its optimizer, the keys of its state arrays, and its counters.
    """
    scalars: list[float] = []
    _scalars.set(scalars)
    weight, delta = _element(0), _symbol("delta") / count
    results: list[_Symbol] = []
    counters_after = []
    for optimizer, keys, counters in links:
        state = counters.copy()
        for index, key in enumerate(keys, len(results) + 1):
            state[key] = _element(index)
        delta = optimizer.update(delta, state, weight, step)
        results += map(state.pop, keys)
        counters_after.append(state)
    stepped = weight - delta
    return UpdateTrace(_program(len(scalars), stepped, *results), tuple(scalars), counters_after)
