"""Tapes of arrays, and opaque ops: those that a user makes from a value and a closure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from tapes.core.dispatch import UNWRAPPED, first_order_only, node_for, value_of
from tapes.core.methods import ArrayMethods
from tapes.core.nodes import Leaf, Node, Operation, require_floating, require_real_op
from tapes.core.scope import Scope, active
from tapes.core.tape import Duplicate, ReferenceCount, SemigroupTape, Tape
from tapes.core.untaped import plain, untaped
from tapes.devices import Array, array_module, read_only, to_device
from tapes.devices.recording import refuse

Rule: TypeAlias = Callable[[Array], Any]
"""From the delta of an op's result to that of an upstream. It must not write to its argument."""


class _ConstantCount(ReferenceCount[None, Any]):
    """The handles of a constant. No scope owns them, as a constant may outlive many."""

    __slots__ = ()

    is_trainable = False

    def __init__(self) -> None:
        self._handles, self._is_closed, self._on_last_close, self._scope = 1, False, (), None


class ArrayTape(ArrayMethods, SemigroupTape[Array, Array]):
    """An array's value, and a handle on the node that gathers its deltas.

    `ArrayTape(array)` is a constant. With `is_trainable=True` it is a leaf, which gets the sum of
    its deltas in `raw_backward`.

    State: the node, which a constant lacks, and this tape's own handle on it.
    """

    __slots__ = ("_handle", "_node", "delta", "input", "value")

    _node: Node | None
    _handle: ReferenceCount[Any, Any] | None

    def __init__(self, value: Array, *, is_trainable: bool = False) -> None:
        self.value = to_device(value, array_module(value))
        self._node = self._handle = None
        if is_trainable:
            require_floating(self.dtype, "A trainable tape")
            refuse("makes a trainable tape by hand")
            self._node = self._handle = Leaf(
                self.shape, self.dtype, active.get(), self.raw_backward
            )
            self._node._on_last_close = (self.close_upstreams,)

    @classmethod
    def _on(cls, value: Array, handle: ReferenceCount[Any, Any]) -> Self:
        tape = cls.__new__(cls)
        tape.value, tape._handle = value, handle
        counter = handle._counter()
        tape._node = counter if isinstance(counter, Node) else None
        return tape

    @property
    def is_trainable(self) -> bool:
        return self._node is not None

    def force_backward(self, delta: Array) -> None:
        if self._node is not None:
            module = array_module(self.value)
            delta = to_device(value_of(delta), module)
            if not delta.shape:
                delta = module.broadcast_to(delta, self.shape)
            self._node.force_backward(delta)

    def duplicate(self) -> ArrayTape:
        self._check_open("be duplicated")
        return ArrayTape._on(self.value, Duplicate(self._counter()))

    def raw_backward(self, delta: Array) -> None:
        """Hook of a trainable leaf. By default the sum is kept as `delta`."""
        self.delta = delta

    def _own_handle(self) -> ReferenceCount[Any, Any]:
        if self._handle is None:  # A constant's handle is created on first use.
            self._handle = _ConstantCount()
        return self._handle

    def _counter(self) -> ReferenceCount[Any, Any]:
        return self._own_handle()._counter()

    def _check_open(self, action: str) -> None:
        if self._handle is not None:
            self._handle._check_open(action)

    def _close(self, *, flush: bool) -> None:
        self._own_handle()._close(flush=flush)

    def _needs_delta(self, scope: Scope | None) -> bool:
        return self._node is not None and (scope is None or scope.is_recording)

    def _graph_node(self, scope: Scope | None) -> Node | None:
        node = self._node
        if node is None:
            return None
        owner, is_open = node._scope, not self._handle._is_closed  # type: ignore[union-attr]
        if is_open and owner is scope:
            return node
        if not is_open or scope is None or (owner is not None and not scope.is_within(owner)):
            raise RuntimeError(
                "This tape is closed, or belongs to another gradient scope, so no gradient can "
                "reach it. To carry its value over, or into a rule, use tapes.stop_gradient(t)."
            )
        if owner is None:  # made by hand, outside any scope
            return node if scope.levels[-1].targets is None else None
        return node if owner in scope.levels else None  # None if a `no_grad` block lies between

    def __reduce__(self) -> Any:
        if self.is_trainable:
            raise TypeError("A trainable tape cannot be pickled; pass tapes.stop_gradient(t).")
        return ArrayTape, (self.value,)

    def __repr__(self) -> str:
        return f"ArrayTape({self.value!r}, is_trainable={self.is_trainable})"


def tape_on(value: Array, node: Node) -> ArrayTape:
    """A tape with a further handle on an open node, which the scope of the node's level closes."""
    scope = node._scope or ((inner := active.get()) and inner.levels[-1])
    if scope is None or scope.forward_done:  # The scope has ended, so share the node's handle.
        return ArrayTape._on(value, node)
    scope.handles.append(handle := Duplicate(node))
    return ArrayTape._on(value, handle)


def plain_result(value: Any) -> Array:
    """What a user's op computed, as an array."""
    if isinstance(value, ArrayMethods) and not isinstance(value, np.ndarray):
        raise TypeError(
            "An op's value must be a plain array: compute it from tapes.stop_gradient(x)."
        )
    return plain(value) if hasattr(value, "dtype") else np.asarray(value)


class _OpTape(ArrayTape):
    """The result of an op. It is trainable if any upstream is."""

    __slots__ = ()

    @classmethod
    def _on_node(cls, value: Array, node: Node | None) -> Self:
        tape = cls.__new__(cls)
        tape.value = value
        tape._node = tape._handle = node
        return tape

    @classmethod
    def _constant(cls, value: Array, upstreams: Sequence[Any], scope: Scope | None) -> Any:
        """A result that needs no delta: a tape if an upstream is one, and otherwise an array."""
        kinds, is_plain = UNWRAPPED if scope and scope.keeps_tapes else Tape, True
        for upstream in upstreams:
            if type(upstream) is not np.ndarray:
                if isinstance(upstream, kinds):
                    return cls._on_node(value, None)
                is_plain = is_plain and not isinstance(upstream, ArrayMethods)
        return value if is_plain else untaped(value)

    def _link(self, value: Array, upstreams: Sequence[Any], rules: Rule | list[Rule]) -> None:
        refuse(f"makes an opaque op, a {type(self).__name__}, and not a tapes.primitive")
        self.value, self._node, self._handle = plain_result(value), None, None
        scope = active.get()
        if scope is None or scope.is_recording:
            nodes = [node_for(upstream, scope) for upstream in upstreams]
            if any(nodes):
                require_real_op("An opaque op", self.value, nodes)
                self._node = self._handle = OpaqueOperation(self.value, nodes, scope, rules)

    def _or_plain(self, upstreams: Sequence[Any]) -> Any:
        return self if self._node else self._constant(self.value, upstreams, active.get())


class OpaqueOperation(Operation):
    """The node of an op whose rules are closures over plain values.

    On a nested level they still give the right first derivative. The outer level sees that as an
    op whose own rule raises, so there is an error only if a second derivative is really taken.
    """

    __slots__ = ("_rules",)

    def __init__(
        self,
        result: Array,
        inputs: list[Node | None],
        scope: Scope | None,
        rules: Rule | list[Rule],
    ) -> None:
        """`rules` is one joint rule, or a list with a rule for each input."""
        Operation.__init__(self, result, inputs, scope)
        self._rules: Any = rules
        if isinstance(rules, list):  # Drop those that will not run, and the arrays that they hold.
            self._rules = [node and rule for node, rule in zip(self.inputs, rules, strict=True)]
        if self.outer_inputs:
            self.outer = OpaqueOperation(result, self.outer_inputs, scope, rules)

    def raw_backward(self, delta: Array) -> None:
        rules, given = self._rules, value_of(delta)
        outer = [node for node in self.outer_inputs or () if node]
        if isinstance(delta, ArrayTape) and delta._node:
            outer.append(delta._node)
        input_deltas = None if isinstance(rules, list) else rules(given)
        for position, node in enumerate(self.inputs):
            if node is None:
                continue
            rule = rules[position] if input_deltas is None else rules
            input_delta = rule(given) if input_deltas is None else input_deltas[position]
            input_delta = input_delta() if callable(input_delta) else input_delta
            if isinstance(input_delta, Tape):
                raise TypeError(
                    "A rule must return a plain array: compute it from values, not tapes."
                )
            if input_delta is not None:
                node.force_backward(
                    _first_order_tape(node._dense(input_delta), outer, rule)
                    if outer
                    else input_delta
                )

    def close_upstreams(self) -> None:
        Operation.close_upstreams(self)
        self._rules = None


def _first_order_tape(input_delta: Array, upstreams: list[Any], rule: Rule) -> Any:
    """An opaque rule's result as a tape that raises if it gets a delta."""

    def fail(delta: Array) -> NoReturn:
        name = getattr(rule, "__qualname__", repr(rule)).rsplit(".<locals>", 1)[0]
        code = getattr(rule, "__code__", None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        raise first_order_only(f"The op {name.rpartition('<locals>.')[2]}{place}")

    scope = active.get()
    if scope is None or not scope.is_recording:
        return input_delta
    return NaryTape._on_node(input_delta, OpaqueOperation(input_delta, upstreams, scope, fail))


class UnaryTape(_OpTape):
    """A tape over one upstream. `rule(delta)` gives the upstream's delta, if it needs one."""

    __slots__ = ()

    def __init__(self, value: Array, upstream: Any, rule: Rule) -> None:
        self._link(value, (upstream,), [rule])

    @classmethod
    def of(cls, value: Array, upstream: Any, rule: Rule) -> Any:
        """The tape; or just `value` if the upstream is plain, so one op serves both."""
        return cls(value, upstream, rule)._or_plain((upstream,))


class BinaryTape(_OpTape):
    """A tape over two upstreams, with a rule for each. Rules need not undo broadcasting."""

    __slots__ = ()

    def __init__(
        self, value: Array, left: Any, right: Any, left_rule: Rule, right_rule: Rule
    ) -> None:
        self._link(value, (left, right), [left_rule, right_rule])

    @classmethod
    def of(cls, value: Array, left: Any, right: Any, left_rule: Rule, right_rule: Rule) -> Any:
        """The tape; or just `value` if both upstreams are plain."""
        return cls(value, left, right, left_rule, right_rule)._or_plain((left, right))


class NaryTape(_OpTape):
    """A tape over any number of upstreams, whose deltas may share work.

    `rule(delta)` gives one entry per upstream: a delta, None, or a function without arguments
    that is called only if that upstream is trainable.
    """

    __slots__ = ()

    def __init__(self, value: Array, upstreams: Sequence[Any], rule: Rule) -> None:
        self._link(value, upstreams, rule)

    @classmethod
    def of(cls, value: Array, upstreams: Sequence[Any], rule: Rule) -> Any:
        """The tape; or just `value` if all upstreams are plain."""
        return cls(value, upstreams, rule)._or_plain(upstreams)


class Literal(ArrayMethods, Tape[Any, Any]):
    """A constant of any type. It is never trainable, and closing it does nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def is_trainable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Literal({self.value!r})"


class Throw(Literal):
    """A failed forward pass: reading its value raises the exception."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception

    @property
    def value(self) -> Any:
        raise self.exception

    def __repr__(self) -> str:
        return f"Throw({self.exception!r})"


def stop_gradient(operand: Any) -> Array:
    """The plain value of a tape or weight, read-only, as the backward pass may still need it."""
    operand = plain(operand)
    value = value_of(operand)
    return value if value is operand else read_only(value)
