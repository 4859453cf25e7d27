"""Traced numbers that follow from the step alone.

They are known before a replay starts, so Python may branch on them. Each comparison becomes a
condition of the trace, and a call that would go the other way gets a trace of its own.
"""

import operator
from collections.abc import Callable
from typing import Any

from tapes.compiler.proxy import Proxy

Formula = Callable[[], Any]


class NumberProxy(Proxy):
    """Further state: the formula that gives its value at any step, and the trace's conditions."""

    __slots__ = ("_conditions", "_formula")

    def __init__(self, proxy: Proxy, formula: Formula, conditions: list[Formula]) -> None:
        super().__init__(proxy._value, proxy._tracer)
        self._variable, self._formula, self._conditions = proxy._variable, formula, conditions

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))


def _operator(name: str, function: Callable[..., Any], *, is_reflected: bool = False) -> None:
    def method(self: NumberProxy, *others: Any) -> Any:
        if not all(type(each) in (int, float, NumberProxy) for each in others):
            return getattr(Proxy, name)(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        formulas, values = zip(*map(_formula_and_value, operands), strict=True)

        def formula() -> Any:
            return function(*map(operator.call, formulas))

        if type(answer := function(*values)) is bool:
            self._conditions.append(lambda: formula() is answer)
            return answer
        return NumberProxy(getattr(Proxy, name)(self, *others), formula, self._conditions)

    setattr(NumberProxy, name, method)


def _formula_and_value(number: Any) -> tuple[Formula, Any]:
    if type(number) is NumberProxy:
        return number._formula, number._value
    return lambda: number, number


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and":
    _operator(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _operator(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
for _name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs":
    _operator(f"__{_name}__", getattr(operator, _name))
