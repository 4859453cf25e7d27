"""A trace as a Python function of straight-line code, with its buffers planned.

Every array is dropped after its last use, and an elementwise step writes its result over an
operand that dies there, which is still in the cache.
"""

import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tapes.compiler.trace import MethodCall, Step, Trace, Variable, variables_in
from tapes.compiler.trees import split
from tapes.core.untaped import wraps_untaped

_UFUNCS = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
}
_LEAST_REUSED = 1 << 13  # elements; a smaller array is quicker to allocate than to examine


class DivergenceError(Exception):
    """A replay has left the path of its trace. It has changed only the random stream."""

    def __init__(self, step: Step, cause: Exception) -> None:
        super().__init__(step, cause)
        self.step, self.cause = step, cause


class UnexpectedOutputError(Exception):
    """A step gave another shape, dtype or answer than it did in the trace."""


class ReplayFunction:
    """State: `source`, with a line for each step, and the function compiled from it."""

    def __init__(self, trace: Trace) -> None:
        self.draws, self._steps = trace.draws, trace.steps
        self._constants: dict[str, Any] = {"unexpected": _unexpected, "spare": _spare}
        self._names: dict[Variable, str] = {}
        lines = [f"def replay({', '.join(map(self._name, trace.inputs))}):"]
        for step, dying in zip(trace.steps, _last_uses(trace), strict=True):
            statements = [*self._statements(step, dying), *(f"del {self._name(v)}" for v in dying)]
            lines.append(f"    {'; '.join(statements)}")
        stores = [(step.function, step.arguments) for step in trace.stores]
        lines.append(f"    return {self._expression((trace.result, stores), copies=True)}")
        self.source = "\n".join(lines)
        exec(compile(self.source, "<replay>", "exec"), self._constants)
        self._function = self._constants.pop("replay")

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, list[tuple[Any, Any]]]:
        """The result, and the stores that are due, each as a function and its arguments."""
        token = wraps_untaped.set(True)
        try:
            with np.errstate():
                return self._function(*inputs)  # type: ignore[no-any-return]
        except Exception as error:
            inner = error.__traceback__.tb_next  # type: ignore[union-attr]
            assert inner
            raise DivergenceError(self._steps[inner.tb_lineno - 2], error) from None
        finally:
            wraps_untaped.reset(token)

    def _statements(self, step: Step, dying: list[Variable]) -> list[str]:
        function, arguments = step.function, list(map(self._expression, step.arguments))
        options = [f"{name}={self._expression(value)}" for name, value in step.options.items()]
        if (buffer := _reusable(step, dying)) is not None:
            function, options = _UFUNCS.get(function, function), ["out=out"]
        callee = self._constant(function)
        if isinstance(function, MethodCall):
            callee = f"{arguments.pop(0)}.{function.name}"
        checks: list[str] = []
        call = f"{self._target(step.outputs, checks)} = {callee}({', '.join(arguments + options)})"
        if step.is_assumption and type(step.outputs) is Variable:
            checks.append(f"{self._name(step.outputs)}.strides == {step.outputs.strides}")
        tests = [f"{' and '.join(checks)} or unexpected()"] if checks else []
        if buffer is None:
            return [call, *tests]
        return [f"out = spare({self._name(buffer)})", call, "del out", *tests]

    def _target(self, outputs: Any, checks: list[str]) -> str:
        if type(outputs) is list:
            return f"[{', '.join(self._target(part, checks) for part in outputs)}]"
        name = self._name(outputs if type(outputs) is Variable else Variable())
        if type(outputs) is not Variable:
            checks.append(f"{name} is {outputs}")
        elif outputs.is_checked and outputs.shape is not None:
            shape, dtype = outputs.shape, self._constant(outputs.dtype)
            checks.append(f"{name}.shape == {shape} and {name}.dtype == {dtype}")
        return name

    def _expression(self, tree: Any, *, copies: bool = False) -> str:
        """With `copies`, nothing that could be written to is shared between calls."""
        if type(tree) is Variable:
            return self._name(tree)
        if copies and isinstance(tree, np.ndarray):
            return f"{self._constant(tree)}.copy('K')"
        if (found := split(tree)) is None or not (copies or any(variables_in(tree))):
            return self._constant(tree)
        container, parts = found
        listed = "".join(f"{self._expression(part, copies=copies)}, " for part in parts)
        if container.kind in (tuple, list):
            return f"({listed})" if container.kind is tuple else f"[{listed}]"
        return f"{self._constant(container.build)}({listed})"

    def _name(self, variable: Variable) -> str:
        return self._names.setdefault(variable, f"v{len(self._names)}")

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _last_uses(trace: Trace) -> list[list[Variable]]:
    """For each step, the variables that nothing after it needs."""
    seen, dying = trace.kept, []
    for step in reversed(trace.steps):
        used = dict.fromkeys(itertools.chain(step.reads, variables_in(step.outputs)))
        dying.append([variable for variable in used if variable not in seen])
        seen.update(used)
    return dying[::-1]


def _reusable(step: Step, dying: list[Variable]) -> Variable | None:
    """An operand of an elementwise step that dies in it, and is laid out like its result."""
    ufunc, result = _UFUNCS.get(step.function, step.function), step.outputs
    if not isinstance(ufunc, np.ufunc) or ufunc.signature or step.options or ufunc.nout > 1:
        return None
    operands = step.reads
    if any(each.kind is not np.ndarray for each in [result, *operands]):
        return None
    layout = result.shape, result.dtype, result.strides
    fitting = (x for x in operands if (x.shape, x.dtype, x.strides) == layout)
    is_large = np.prod(result.shape) >= _LEAST_REUSED
    return next((x for x in fitting if x in dying), None) if is_large else None


def _references(array: Any) -> tuple[int, int]:
    base = array.base
    return sys.getrefcount(array), 0 if base is None else sys.getrefcount(base)


def _spare(array: Any) -> Any:
    """The array, if only one variable can reach its memory; else None.

    A view or a rule's closure may still hold it, which no trace shows. Reference counts do.
    """
    base = array.base
    owner = array if base is None else base
    is_own = type(owner) is np.ndarray and owner.flags.owndata and array.flags.writeable
    del base, owner
    return array if is_own and _references(array) in _UNSHARED else None


def _unshared_counts() -> set[tuple[int, int]]:
    """What `_spare` sees of a lone array and a lone view. That varies with Python's version."""

    def spare(array: Any) -> tuple[int, int]:
        return _references(array)

    lone, view = np.empty(2), np.empty(2)[:1]
    return {spare(lone), spare(view)}


_UNSHARED = _unshared_counts()


def _unexpected() -> NoReturn:
    raise UnexpectedOutputError
