"""From a trace to a graph, for one batch size.

A step that no input reaches is computed now. Any other has a rule that adds nodes, or else is
traced in its turn: as a formula, a decomposition or a tape's op, down to steps that have rules.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapes.compiler.trace import MethodCall, Step, Variable, variables_in
from tapes.compiler.tracer import Tracer
from tapes.compiler.trees import leaves, map_leaves
from tapes.core.dispatch import OPS
from tapes.core.methods import ArrayMethods
from tapes.core.scipy_names import key_of
from tapes.core.scope import rng
from tapes.core.untaped import plain
from tapes.devices import check_range
from tapes.export.graph import REFUSED, Graph, RefusalError, Tensor, value_of
from tapes.export.rules import arrays, elementwise, indexing, layers, special, tables  # noqa: F401
from tapes.export.rules.registry import FORMULAS, RULES

_CHECKS = np.seterr, inspect.unwrap(check_range)
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHERS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_IN_PLACE = {getattr(operator, f"__i{name}__"): ufunc for name, ufunc in _BINARY.items()}
_UFUNCS = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in (_BINARY | _OTHERS).items()}


class _Tracer(Tracer):
    def abort(self, reason: str) -> None:
        """An export does not need the eager bits."""


def convert(graph: Graph, function: Callable[..., Any], given: Any, above: tuple[Any, ...]) -> Any:
    """`function(*given[0], **given[1])` on tensors. `above` are the steps that it is a part of."""
    tensors, tracer = list(dict.fromkeys(_tensors_in(given))), _Tracer()

    def call(*proxies: Any) -> Any:
        proxy_of = dict(zip(tensors, proxies, strict=True))
        arguments, options = map_leaves(
            lambda x: proxy_of[x] if type(x) is Tensor else plain(x), given
        )
        return function(*arguments, **options)

    _, trace = tracer.run(call, [plain(tensor.value) for tensor in tensors], [])
    if tracer.refusal:
        raise RefusalError(tracer.refusal[1], graph.line if above else tracer.refusal[0])
    if trace.stores:
        raise RefusalError("changes a buffer or a weight; call the model's eval() first")
    conversion = _Conversion(graph, dict(zip(trace.inputs, tensors, strict=True)), above)
    for step in trace.steps:
        graph.line = graph.line if above else step.line
        conversion.add(step)
    return conversion.resolve(trace.result)


class _Conversion:
    """State: each variable's tensor or constant, and the views whose base has been written to."""

    def __init__(self, graph: Graph, known: dict[Variable, Any], above: tuple[Any, ...]) -> None:
        self._graph, self._known, self._above = graph, known, above
        self._stale: dict[Variable, Any] = {}  # each with what was written

    def resolve(self, tree: Any) -> Any:
        if not self._stale.keys().isdisjoint(variables_in(tree)):
            reason = "reads an array that was changed through a view of it; write to a .copy()"
            raise RefusalError(reason, self._graph.line)
        return map_leaves(lambda x: self._known[x] if type(x) is Variable else x, tree)

    def add(self, step: Step) -> None:
        if step.function in _CHECKS:
            return
        if step.function is rng:
            raise RefusalError("draws random numbers; call the model's eval() first", step.line)
        if step.primitive and step.function is not step.primitive.forward:
            raise RefusalError("takes a gradient", step.line)
        if step.function is operator.setitem:
            self._allow_write_back(*step.arguments)
        arguments, options = self.resolve([step.arguments, step.options])
        target = next(leaves(options.pop("out", None)))
        if step.function is operator.setitem or step.function in _IN_PLACE:
            target = arguments[0]
        result = _evaluate(step.function, arguments, options, target)
        if any(_tensors_in([arguments, options])):
            result = self._lower(step, result, arguments, options)
        if target is not None:
            self._rebind(value_of(target), result)
        for variable, part in zip(leaves(step.outputs), _parts(step.outputs, result), strict=True):
            if type(variable) is Variable:
                self._known[variable] = part

    def _allow_write_back(self, target: Any, key: Any, value: Any) -> None:
        """`x[key] += y` writes to a view of `x`, and then assigns that view to `x[key]`."""
        written = self._stale.get(target)
        if written is not None and np.shares_memory(written, value_of(self.resolve(value))):
            del self._stale[target]

    def _rebind(self, old: np.ndarray, new: Any) -> None:
        """ONNX has no writes, so each name of an array that was written to gets the new one."""
        if not old.flags.writeable or old.shape != new.shape:  # then `+=` acts as on a tape
            return
        for variable, known in self._known.items():
            if isinstance(array := value_of(known), np.ndarray) and np.shares_memory(array, old):
                if array.__array_interface__ == old.__array_interface__:
                    self._known[variable] = _viewed_as(type(array), new)
                else:
                    self._stale[variable] = value_of(new)

    def _lower(self, step: Step, result: Any, arguments: list[Any], options: Any) -> Any:
        """The tensors for a step's `result`. One that is refused may turn out not to be needed."""
        graph = self._graph
        main, *residuals = result if step.primitive and step.primitive.residuals else [result]

        def refusal(reason: str = "has no ONNX form") -> RefusalError:
            return RefusalError(f"uses {_title(step)}, which {reason}", graph.line)

        def refused(error: Exception, values: Any) -> Any:
            return map_leaves(lambda x: Tensor(graph.add(REFUSED, error=error), x), values)

        try:
            lowered = self._apply(step, main, arguments, options)
        except Exception as cause:  # whatever a rule or a formula cannot take
            if self._above:
                raise
            error = refusal(cause.reason) if isinstance(cause, RefusalError) else refusal()
            if main is None or type(main) is bool:  # it wrote to an array, or chose a branch
                raise error from cause
            error.__cause__ = cause
            lowered = refused(graph.refusal_among(_tensors_in(arguments)) or error, main)
        return [lowered, *refused(refusal(), residuals)] if residuals else lowered

    def _apply(self, step: Step, result: Any, arguments: list[Any], options: Any) -> Any:
        graph, key = self._graph, _key(step)
        if rule := RULES.get(inspect.unwrap(key)):
            out = Tensor("", result)
            if (made := rule(graph, out, *arguments, **options)) is not NotImplemented:
                return Tensor(made, result) if isinstance(made, str) else made
        # A formula may use its own op in a simpler case, but then it goes round in a circle.
        if self._above.count(key) > 1 or (function := _expansion(step, key)) is None:
            raise NotImplementedError(_title(step))
        made = convert(graph, function, [arguments, options], (*self._above, key))
        parts = iter(leaves(made))

        def typed(value: Any) -> Any:
            part, dtype = next(parts), np.asarray(value).dtype
            return Tensor(graph.name_of(part, dtype), value) if type(part) is Tensor else value

        return map_leaves(typed, result)


def _key(step: Step) -> Any:
    """What finds a step's rule: a function, or the name of a built-in primitive."""
    function, primitive = step.function, step.primitive
    if primitive and primitive.is_built_in:
        ufunc = getattr(np, primitive.name, None)
        return ufunc if isinstance(ufunc, np.ufunc) else primitive.name
    return _IN_PLACE.get(function) or _UFUNCS.get(function) or key_of(function)


def _expansion(step: Step, key: Any) -> Any:
    """The same function in simpler steps, if there is one."""
    if formula := FORMULAS.get(inspect.unwrap(key)):
        return formula
    if step.primitive:
        return step.primitive.decomposition or step.function
    if isinstance(key, MethodCall):
        return getattr(ArrayMethods, key.name, None)
    if key is getattr:
        return lambda x, name: x if name == "value" else getattr(ArrayMethods, name).fget(x)
    return OPS.get(key)


def _title(step: Step) -> str:
    if step.primitive:
        return step.primitive.name
    if isinstance(function := _key(step), MethodCall):
        return f".{function.name}()"
    if isinstance(function, str):
        return function
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{ufunc.__name__}.{name}"
    return f".{step.arguments[1]}" if function is getattr else name


def _evaluate(function: Callable[..., Any], arguments: Any, options: Any, target: Any) -> Any:
    """A write goes to a copy of its `target`, which is returned."""
    arguments, options = map_leaves(value_of, [arguments, options])
    copy = None if target is None else value_of(target).copy()
    if function is operator.setitem or function in _IN_PLACE:
        arguments[0] = copy
    elif copy is not None:
        options["out"] = copy
    with np.errstate(all="ignore"):
        result = function(*arguments, **options)
    return copy if result is None else result


def _viewed_as(kind: type, array: Any) -> Any:
    view = value_of(array).view(kind)
    return Tensor(array.name, view) if type(array) is Tensor else view


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(tree) if type(leaf) is Tensor)


def _parts(outputs: Any, result: Any) -> list[Any]:
    """The result's part for each of a step's outputs."""
    if type(outputs) is not list:
        return [result]
    return [x for pair in zip(outputs, result, strict=True) for x in _parts(*pair)]
