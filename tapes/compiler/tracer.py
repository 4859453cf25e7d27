"""Recording one call. The tapes run as usual, on proxies, and every step is noted in order.

A primitive's forward function and each of its rules are one step, and so is each NumPy call on a
plain array. The tapes' own work, from counting handles to undoing broadcasts, leaves only the
array operations that it decided on. So a replay calls the same functions on the same arrays in the
same order, which is why it gives the same bits.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapes.compiler.lines import running_line
from tapes.compiler.memory import OuterMemory
from tapes.compiler.numbers import Formula, NumberProxy
from tapes.compiler.proxy import FunctionProxy, Proxy, is_proxy, is_tape, real
from tapes.compiler.trace import MethodCall, Step, Trace, Variable, variables_in
from tapes.compiler.trees import Container, leaves, map_leaves
from tapes.core.primitive import Primitive
from tapes.core.scope import rng
from tapes.devices import on_host
from tapes.devices.recording import Function, Recorder, recorder

ARRAYS = (np.ndarray, np.generic)
_STALE = "reads a weight or a buffer that the same call has updated"

# Their results' shapes follow the values. A replay checks all other shapes that Python looked at.
_COUNTING = {np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, MethodCall("nonzero")}


class AbortedError(Exception):
    """The traced call may not have the eager bits, so it must be made again."""


class Tracer(Recorder):
    """State, for one call:

    refusal: the line and the reason, once something has happened that cannot be replayed. The
        call then goes on to its end all the same, so that Python runs once for each call.
    owners: the weights and modules whose state was loaded.
    conditions: what must hold of the step for a call to take the branches that this one took.
    the steps so far, the stores and which of them are still due, and the loaded proxies.
    """

    def __init__(self) -> None:
        self.refusal: tuple[str, str] | None = None
        self.owners: list[Any] = []
        self.conditions: list[Formula] = []
        self._steps: list[Step] = []
        self._stores: list[Step] = []
        self._due: list[Callable[[], Any]] = []
        self._loaded: dict[Any, Any] = {}
        self._stored: set[int] = set()
        self._counted: set[Variable] = set()
        self._memory = OuterMemory()
        self._generator, self._errors = rng(), np.geterr()
        self._frame: Any = None
        self._is_aborted = False

    def run(
        self, function: Callable[..., Any], inputs: Sequence[Any], writable: Sequence[Any]
    ) -> tuple[Any, Trace]:
        """Call `function` on a proxy for each of `inputs`. It may write to the `writable` ones.

        Unless there was a refusal, the call's stores wait for `apply_stores`.
        """
        proxies = [Proxy(value, self) for value in inputs]
        allowed = set(map(id, writable))
        self._memory.add([value for value in inputs if id(value) not in allowed])
        self._frame, token = sys._getframe(), recorder.set(self)
        try:
            result = function(*proxies)
            if self._is_aborted:  # the function caught the error
                raise AbortedError
            variables, draws = [each._variable for each in proxies], (rng,) in self._loaded
            returned = map_leaves(_own_copy, self._template(result))
            trace = Trace(variables, self._steps, self._stores, returned, draws)
            if not self.refusal and (line := self._memory.overwritten()) is not None:
                self.refusal = line, "uses a constant array that is overwritten afterwards"
            return real(result), trace
        finally:
            recorder.reset(token)
            self._frame, self._loaded, self._memory = None, {}, OuterMemory()  # proxies may be kept

    def apply_stores(self) -> None:
        due, self._due = self._due, []
        token = recorder.set(None)
        try:
            for store in due:
                store()
        finally:
            recorder.reset(token)

    # What the layers below report

    def call(self, function: Function, arguments: Any, options: Any, *, converts: bool) -> Any:
        given = list(leaves((arguments, options)))
        if not any(map(is_proxy, given)) or any(map(is_tape, given)):
            return function(*arguments, **options)
        result = self._evaluate(function, arguments, options)
        if converts and result is real(arguments[0]):
            return arguments[0]
        proxy = self._record(step := Step(function, arguments, options), result)
        if step.imitates_tape:
            proxy._plain = arguments[0]
        return proxy

    def apply(
        self, primitive: Primitive, function: Function, /, *arguments: Any, **options: Any
    ) -> Any:
        if any(map(is_tape, leaves(arguments))):  # a rule that an outer gradient is recording
            return function(*arguments, **options)
        step = Step(function, list(arguments), options, primitive=primitive)
        result = self._record(step, self._evaluate(function, arguments, options))
        if step.is_forward_of("getitem"):
            self._note_masks(options["key"], step)
        return result

    def assume(self, predicate: Function, arguments: Any) -> Any:
        answer = self._evaluate(predicate, arguments, {})
        return self._record(Step(predicate, arguments, is_assumption=True), answer)

    def load(self, owner: Any, function: Function, *arguments: Any) -> Any:
        if id(owner) in self._stored:
            self.refuse(_STALE)
            return self._evaluate(function, arguments, {})
        key = function, *map(id, arguments)
        if key not in self._loaded:
            value = self._evaluate(function, arguments, {})
            if not on_host(value):
                self.refuse("computes on a GPU")
                return value
            self.owners.append(owner)
            self._memory.add(value, owner)
            step = Step(function, list(arguments), is_assumption=True)
            self._loaded[key] = self._record(step, value)
            self.describe(step.outputs)
        return self._loaded[key]

    def store(self, owner: Any, function: Function, arguments: Any) -> None:
        self._due.append(functools.partial(function, *real(arguments)))
        self._stored.add(id(owner))
        self._stores.append(Step(function, self._template(list(arguments))))
        if self.refusal:
            self.apply_stores()

    def generator(self, stream: Any) -> Any:
        if stream is not self._generator:
            self.refuse("draws from another random stream than that of its caller")
            return stream
        if (rng,) not in self._loaded:
            self._loaded[rng,] = self._record(Step(rng, []), stream)
        return self._loaded[rng,]

    def number(self, read: Formula) -> Any:
        return NumberProxy(self._record(Step(read, []), read()), read, self.conditions)

    def refuse(self, reason: str) -> None:
        if self._frame is not None:
            self.refusal = self.refusal or (running_line(self._frame), reason)
            self.apply_stores()

    def abort(self, reason: str) -> None:
        """Refuse, and have the call made again eagerly."""
        if self._frame is not None:
            self.refusal = self.refusal or (running_line(self._frame), reason)
            self._is_aborted = True
            raise AbortedError

    # What proxies report

    def compute(self, function: Any, arguments: Any, options: Any, target: Any = None) -> Any:
        """A NumPy function, a method or an operator, which writes to `target` if there is one."""
        if recorder.get() is not self:
            self.refuse("uses a traced value in a primitive or a thread that it was not passed to")
            return function(*real(arguments), **real(options))
        if any(map(is_tape, leaves((arguments, options)))):
            self.refuse("passes a tape or a weight to a plain array's method")
            return function(*real(arguments), **real(options))
        result = self._evaluate(function, arguments, options)
        if not all(isinstance(x, ARRAYS) or _is_number(x) or x is None for x in leaves(result)):
            self.refuse(f"makes a {type(result).__name__} of a traced value")
            return result
        step = Step(function, arguments, options)
        proxies = self._record(step, result)
        # A function that returns nothing, or one of its constant arguments, has written to one.
        arrays = _arrays_in(arguments)
        written = _arrays_in([target, options.get("out")]) + [x for x in arrays if x is result]
        written += arrays[:1] if result is None else []
        if any(map(self._memory.holds, real(written))):
            self.refuse("writes into an argument, a weight or a constant; start from np.zeros_like")
        if function in _COUNTING or (function is np.where and len(arguments) == 1):
            self._counted.update(variables_in(step.outputs))
        elif function is operator.getitem:
            self._note_masks(arguments[1], step)
        return proxies

    def describe(self, variable: Variable) -> None:
        variable.is_checked = True
        if variable in self._counted:
            self.refuse("needs a size that follows the values, as that of a mask's selection does")

    # Steps

    def _evaluate(self, function: Function, arguments: Any, options: Any) -> Any:
        arguments, options = real(arguments), real(options)
        if self._stored and not self._stored.isdisjoint(self._memory.owners_of(arguments)):
            self.refuse(_STALE)
        token = recorder.set(None)
        try:
            return function(*arguments, **options)
        except Exception as error:
            # Without `refuse`, as the stores must wait: the error may end the call.
            reason = f"raises a {type(error).__name__} that is then caught"
            self.refusal = self.refusal or (running_line(self._frame), reason)
            raise
        finally:
            recorder.reset(token)

    def _record(self, step: Step, result: Any) -> Any:
        """Add a step whose arguments are still proxies, and return proxies for its result."""
        if (errors := np.geterr()) != self._errors:
            self._errors = errors
            self._steps.append(Step(np.seterr, [], dict(errors)))
        step.line, given = running_line(self._frame), [list(step.arguments), dict(step.options)]
        step.arguments, step.options = self._template(given, step.line)
        proxies, step.outputs = self._outputs(result)
        self._steps.append(step)
        return proxies

    def _outputs(self, result: Any) -> tuple[Any, Any]:
        if result is None or type(result) is bool:
            return result, result
        kind = type(result)  # a rule's `Into` or `Patch` stays whole
        if kind in (tuple, list) or (issubclass(kind, tuple) and "numpy" in kind.__module__):
            pairs = [self._outputs(part) for part in result]
            proxies = Container(kind).build(*(proxy for proxy, _ in pairs))
            return proxies, [variable for _, variable in pairs]
        if is_proxy(result) or is_tape(result):
            self.refuse("makes a weight or a tape of its own from a traced value")
            return result, None
        proxy = (FunctionProxy if callable(result) else Proxy)(result, self)
        return proxy, proxy._variable

    def _template(self, tree: Any, line: str = "") -> Any:
        """The tree with variables for this trace's proxies. All else in it is a constant."""

        def variable_or_constant(leaf: Any) -> Any:
            if is_proxy(leaf) and leaf._tracer is self:
                return leaf._variable
            constant = leaf._value if is_proxy(leaf) else leaf
            if isinstance(constant, np.ndarray):
                self._memory.add_constant(constant, line)
            return constant

        return map_leaves(variable_or_constant, tree)

    def _note_masks(self, key: Any, step: Step) -> None:
        if any(is_proxy(part) and part._variable.dtype == np.bool_ for part in leaves(key)):
            self._counted.update(variables_in(step.outputs))


def _is_number(value: Any) -> bool:
    """Not a bool, which Python can test with `is`."""
    return type(value) in (int, float)


def _own_copy(leaf: Any) -> Any:
    """The caller may write to a constant that it was returned."""
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def _arrays_in(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, np.ndarray)]
