"""Tapes of arrays, and the way every op is written, here and by users:

def softplus(x):
    value = stop_gradient(x)
    return UnaryTape.of(np.logaddexp(0, value), x, lambda delta: delta / (1 + np.exp(-value)))
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from tapes.core.dispatch import UNWRAPPED, node_for, value_of
from tapes.core.methods import ArrayMethods
from tapes.core.nodes import JointOperation, Leaf, Node, Operation, Rule
from tapes.core.scope import Scope, active
from tapes.core.tape import Duplicate, ReferenceCount, SemigroupTape, Tape
from tapes.core.untaped import plain, untaped
from tapes.devices import Array, array_module, read_only, to_device


class _ConstantCount(ReferenceCount[None, Any]):
    """The handles of a constant. No scope owns them, as a constant may outlive many."""

    __slots__ = ()

    is_trainable = False

    def __init__(self) -> None:
        self._handles, self._is_closed, self._on_last_close = 1, False, ()


class ArrayTape(ArrayMethods, SemigroupTape[Array, Array]):
    """An array's value, and a handle on the node that gathers its deltas.

    `ArrayTape(array)` is a constant. With `is_trainable=True` it is a leaf, which gets the sum of
    its deltas in `raw_backward`.
    """

    __slots__ = ("_handle", "_node", "delta", "input", "value")

    _node: Node | None
    _handle: ReferenceCount[Any, Any] | None

    def __init__(self, value: Array, *, is_trainable: bool = False) -> None:
        self.value = array_module(value).asarray(value)
        self._node = self._handle = None
        if is_trainable:
            require_floating(self.dtype, "A trainable tape")
            self._node = self._handle = Leaf(self.shape, self.dtype, self.raw_backward)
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
        if self._handle is None:  # A constant is counted only once somebody asks.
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

    def _graph_node(self, scope: Scope | None) -> Node:
        node, handle = self._node, self._handle
        assert node is not None and handle is not None
        if handle._is_closed or (node._scope is not scope and node._scope is not None):
            raise RuntimeError(
                "This tape is closed, or belongs to another gradient scope, so no gradient can "
                "reach it. To carry its value over, or into a rule, use tapes.stop_gradient(t)."
            )
        return node

    def __reduce__(self) -> Any:
        if self.is_trainable:
            raise TypeError("A trainable tape cannot be pickled; pass tapes.stop_gradient(t).")
        return ArrayTape, (self.value,)

    def __repr__(self) -> str:
        return f"ArrayTape({self.value!r}, is_trainable={self.is_trainable})"


class _OpTape(ArrayTape):
    """The result of an op. It is trainable if any upstream is."""

    __slots__ = ()

    def _link(self, value: Array, edges: Iterable[tuple[Any, Any]]) -> tuple[list[Node], list[Any]]:
        """Take the value; return the trainable upstreams' nodes, and what came with each."""
        if not isinstance(value, np.ndarray):
            if isinstance(value, ArrayMethods):
                raise TypeError(
                    "An op's value must be a plain array: compute it from tapes.stop_gradient(x)."
                )
            if not hasattr(value, "dtype"):
                value = np.asarray(value)
        self.value = value
        self._node = self._handle = None
        scope, nodes, kept = active.get(), [], []
        for upstream, rule in edges if scope is None or scope.is_recording else ():
            node = node_for(upstream, scope)
            if node is not None:
                nodes.append(node)
                kept.append(rule)
        if nodes and self.value.dtype.kind != "f":
            require_floating(self.value.dtype, "The result of an op on a trainable tape")
        return nodes, kept

    def _or_plain(self, upstreams: Iterable[Any]) -> Any:
        if self._node is not None:
            return self
        scope = active.get()
        kinds, is_plain = UNWRAPPED if scope and scope.keeps_tapes else Tape, True
        for upstream in upstreams:
            if isinstance(upstream, kinds):
                return self
            is_plain = is_plain and not isinstance(upstream, ArrayMethods)
        return self.value if is_plain else untaped(self.value)


class UnaryTape(_OpTape):
    """A tape over one upstream. `rule(delta)` gives the upstream's delta, if it needs one."""

    __slots__ = ()

    def __init__(self, value: Array, upstream: Any, rule: Rule) -> None:
        nodes, rules = self._link(value, ((upstream, rule),))
        if nodes:
            self._node = self._handle = Operation(self.value, nodes, rules)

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
        nodes, rules = self._link(value, ((left, left_rule), (right, right_rule)))
        if nodes:
            self._node = self._handle = Operation(self.value, nodes, rules)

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
        nodes, positions = self._link(value, zip(upstreams, range(len(upstreams)), strict=True))
        if nodes:
            self._node = self._handle = JointOperation(self.value, nodes, positions, rule)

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


def require_floating(dtype: np.dtype[Any], subject: str) -> None:
    if dtype.kind == "c":
        raise TypeError(
            f"{subject} is {dtype}, but gradients of complex numbers are not supported. Keep the "
            "real and the imaginary part in two floating-point arrays."
        )
    if dtype.kind != "f":
        raise TypeError(
            f"{subject} must be floating-point, not {dtype}: convert it with .astype(np.float32)."
        )
