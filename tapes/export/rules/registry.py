"""Rules and formulas, by a step's function or by the name of a built-in primitive."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
FORMULAS: dict[Any, Callable[..., Any]] = {}


def _registering(table: dict[Any, Any], keys: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(map(inspect.unwrap, keys), function))
        return function

    return register


def rule(*keys: Any) -> Callable[[Function], Function]:
    """Decorate `(graph, out, *arguments)`, where `out` has the result's shape and dtype.

    It adds nodes and names the result, or returns a constant. It may use the trace's shapes in the
    nodes' inputs, but not in their attributes. `NotImplemented` leaves the step to its formula.
    """
    return _registering(RULES, keys)


def formula(*keys: Any) -> Callable[[Function], Function]:
    """Decorate the same function written in other NumPy calls, to be traced in the step's place."""
    return _registering(FORMULAS, keys)
