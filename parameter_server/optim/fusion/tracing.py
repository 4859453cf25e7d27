"""Run built-in links on symbols instead of arrays, to learn what they do to one element.

Every number that meets a symbol becomes an argument of the program and not part of it. So a
new learning rate or step count needs no new kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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


class Trace(NamedTuple):
    """A program, the scalars of this step, and each link's counters as they will be after it."""

    program: Program
    scalars: tuple[float, ...]
    counters: list[State]


class _Recorder:
    """State: the operations and the scalars that have been recorded so far."""

    def __init__(self) -> None:
        self.operations: list[tuple[str, ...]] = []
        self.scalars: list[float] = []

    def record(self, operation: str, *operands: "_Symbol | float") -> "_Symbol":
        names = [operation]
        for operand in operands:
            if isinstance(operand, _Symbol):
                names.append(operand.name)
            else:
                names.append(f"s{len(self.scalars)}")
                self.scalars.append(float(operand))
        self.operations.append(tuple(names))
        return _Symbol(self, f"t{len(self.operations) - 1}")


def _operators(operation: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda self, *others: self.recorder.record(operation, self, *others),
        lambda self, other: self.recorder.record(operation, other, self),
    )


@dataclass(slots=True)
class _Symbol:
    recorder: _Recorder
    name: str

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __neg__ = _operators("negative")[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "_Symbol":
        return self.recorder.record(ufunc.__name__, *operands)


def is_traceable(link: object) -> bool:
    """Whether this link's methods are built in, and so are written to be traced."""
    methods = (getattr(type(link), name, None) for name in ("init", "update"))
    modules = (str(getattr(method, "__module__", "")) for method in methods)
    return all(module.startswith("parameter_server.optim.") for module in modules)


def trace(links: Sequence[tuple[Any, Sequence[str], State]], count: float, step: int) -> Trace:
    """Trace the division by `count`, the links and the subtraction from the weight.

    A link is given as its optimizer, the keys of its state arrays, and its counters.
    """
    recorder = _Recorder()
    weight = _Symbol(recorder, "x0")
    delta = _Symbol(recorder, "delta") / count
    results: list[str] = []
    counters_after = []
    for optimizer, keys, counters in links:
        first = len(results) + 1
        state: State = {key: _Symbol(recorder, f"x{i}") for i, key in enumerate(keys, first)}
        state.update(counters)
        delta = optimizer.update(delta, state, weight, step)
        results += [state.pop(key).name for key in keys]
        counters_after.append(state)
    results.insert(0, (weight - delta).name)
    program = Program(tuple(recorder.operations), tuple(results), len(recorder.scalars))
    return Trace(program, tuple(recorder.scalars), counters_after)
