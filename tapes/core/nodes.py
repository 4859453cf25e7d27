"""The graph behind array tapes. A node has no value, so an unneeded activation is freed at once.

The delta of a complex `z = x + iy` is `dL/dx - i dL/dy`, as in JAX. So the rule of a holomorphic op
is its rule for reals, with no conjugate, and a real value takes the real part of a complex delta.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapes.core.scope import Scope
from tapes.core.semigroups import SparseRows, SparseRowsMonoid
from tapes.core.tape import NOTHING, SemigroupTape, Tape, work_list
from tapes.devices import Array, array_module, to_host

_HOST_VALUES = np.generic, np.ndarray
_PLAIN = {np.ndarray, np.float32, np.float64}


class Into(NamedTuple):
    """A delta that can be computed in place: `write(out)`, as in `matmul(a, b, out=out)`.

    `out` is None, or a C-contiguous buffer of the upstream's shape and dtype. `write` returns
    `out` or a new array that nothing else refers to.
    """

    write: Callable[[Array | None], Array]


class Patch(NamedTuple):
    """A delta that is zero outside `key`, so that n slices cost n slices and not n arrays."""

    key: Any
    delta: Array
    may_repeat: bool = False

    def add_to(self, total: Array) -> Array:
        if self.may_repeat and total.dtype.kind == "c":  # which CuPy's `add.at` does not take
            self._replace(delta=self.delta.real).add_to(total.real)
            self._replace(delta=self.delta.imag).add_to(total.imag)
        elif self.may_repeat:
            array_module(total).add.at(total, self.key, self.delta)
        else:
            total[self.key] += self.delta
        return total

    def added_to_copy(self, held: Array, shape: Any, dtype: Any, out: Array | None) -> Array:
        total = array_module(self.delta).empty(shape, dtype) if out is None else out
        total[...] = held
        return self.add_to(total)


def unbroadcast(delta: Array, shape: tuple[int, ...]) -> Array:
    """Sum a delta over the axes along which a value of `shape` was broadcast."""
    extra = delta.ndim - len(shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(shape, delta.shape[extra:], strict=True)):
        raise ValueError(f"A delta of shape {delta.shape} does not fit a value of shape {shape}.")
    stretched = [axis for axis, n in enumerate(shape, extra) if n != delta.shape[axis]]
    return delta.sum(axis=(*range(extra), *stretched)).reshape(shape)


class Node(SemigroupTape[None, Array]):
    """Gathers the deltas of one array, in that array's shape and dtype.

    It adds in place only where it owns the sum: a delta that it was handed may be shared. On a
    nested level the deltas are tapes of the levels around it.

    State: the sum so far, whether it owns that array, a buffer that the sum may be written to, and
    `outer`, the same array's node on the next level out that tracks it.
    """

    __slots__ = ("_buffer", "_is_owner", "dtype", "outer", "shape")

    value = None

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, scope: Scope | None, buffer: Array | None = None
    ) -> None:
        self._open(scope)
        self.shape = shape
        self.dtype = dtype
        self.outer: Node | None = None
        self._accumulated = NOTHING
        self._buffer = buffer
        self._is_owner = False

    def force_backward(self, delta: Any) -> None:
        held, kind = self._accumulated, delta.__class__  # not `type`, for a trace's proxies
        if kind in _PLAIN:
            pass
        elif kind is Patch:
            self._add_patch(delta)
            return
        elif kind is Into:
            delta = delta.write(self._buffer if held is NOTHING else None)
        elif kind is float or kind is int:
            delta = np.full(self.shape, delta, self.dtype)
        elif isinstance(delta, Tape):
            delta, self._is_owner = delta if delta.is_trainable else delta.value, False
        if delta.shape != self.shape:
            delta = unbroadcast(delta, self.shape)
        if delta.dtype != self.dtype:
            if delta.dtype.kind == "c" and self.dtype.kind != "c":
                delta = delta.real
            delta = delta.astype(self.dtype)

        if held is NOTHING:
            self._accumulated, self._is_owner = delta, kind is Into
        elif self._is_owner:
            self._accumulated += delta
        elif self._buffer is not None:
            self._accumulated, self._is_owner = np.add(held, delta, out=self._buffer), True
        else:
            self._accumulated, self._is_owner = self.semigroup.combine(held, delta), True

    def _add_patch(self, patch: Patch) -> None:
        total = self._accumulated
        if isinstance(total, Tape):
            self.force_backward(self._dense(patch))
        elif total is NOTHING or not self._is_owner or not self.shape:  # a 0-d sum is immutable
            held = 0 if total is NOTHING else total
            self._accumulated = patch.added_to_copy(held, self.shape, self.dtype, self._buffer)
            self._is_owner = True
        else:
            self._accumulated = patch.add_to(total)

    def _dense(self, delta: Any) -> Array:
        """Any one delta as an array of this node's shape and dtype."""
        spare = Node(self.shape, self.dtype, None)
        spare.force_backward(delta)
        return spare._accumulated


class Leaf(Node):
    """Where the graph ends: the sum goes to `sink`."""

    __slots__ = ("_sink",)

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        scope: Scope | None,
        sink: Callable[[Any], object],
        buffer: Array | None = None,
    ) -> None:
        super().__init__(shape, dtype, scope, buffer)
        self._sink = sink

    def raw_backward(self, delta: Array) -> None:
        if type(delta) is not np.ndarray and isinstance(delta, _HOST_VALUES):
            delta = to_host(delta)
        self._sink(delta)

    def close_upstreams(self) -> None:
        self._accumulated, self._buffer = NOTHING, None
        del self._sink


class SparseLeaf(Leaf):
    """The leaf of a weight whose delta is `SparseRows`. A dense use touches every row."""

    __slots__ = ()

    semigroup = SparseRowsMonoid()

    def force_backward(self, delta: Any) -> None:
        if not isinstance(delta, SparseRows):
            delta = SparseRows(np.arange(self.shape[0], dtype=np.int64), self._dense(delta))
        rows = delta.rows.astype(self.dtype, copy=False)
        SemigroupTape.force_backward(self, SparseRows(delta.ids, rows))


class Operation(Node):
    """An op's node on one level.

    State, besides a node's:
        inputs: for each input its node on this level, on which a handle is held; or None.
        outer_inputs: each input's node on the levels around this one, if any input has one.
    """

    __slots__ = ("inputs", "outer_inputs")

    def __init__(self, result: Array, inputs: list[Node | None], scope: Scope | None) -> None:
        """`inputs` are the innermost nodes. The op goes on the innermost level among them."""
        if result.dtype.kind not in "fc":
            require_floating(result.dtype, "The result of an op on a trainable tape")
        self.outer_inputs: list[Node | None] | None = None
        while scope is not None and scope.outer is not None:
            own = [node if node and node._scope is scope else None for node in inputs]
            if any(own):
                rest = [
                    node.outer if node else other for node, other in zip(own, inputs, strict=True)
                ]
                inputs, self.outer_inputs = own, rest if any(rest) else None
                break
            scope = scope.outer
        self._open(scope)  # What follows is `Node.__init__`, without the cost of a call.
        self.shape, self.dtype, self._accumulated = result.shape, result.dtype, NOTHING
        self.outer = self._buffer = None
        self._is_owner = False
        self.inputs: Sequence[Node | None] = inputs
        for node in inputs:
            if node is not None:
                node._handles += 1

    def close_upstreams(self) -> None:
        work_list.get().extend(filter(None, self.inputs))
        self.inputs, self.outer_inputs, self._accumulated = [], None, NOTHING


def require_real_op(name: str, result: Array, inputs: list[Node | None]) -> None:
    """For an op whose rules were written for real values."""
    for each in result, *inputs:
        if each is not None and each.dtype.kind == "c":
            raise TypeError(
                f"{name} has no gradient rule for complex values. Give it z.real and z.imag, or "
                "abs(z)."
            )


def require_floating(dtype: np.dtype[Any], subject: str) -> None:
    if dtype.kind == "c":
        raise TypeError(
            f"{subject} is {dtype}, but must be real. Keep the real and the imaginary part in two "
            "floating-point arrays, and compute with `a + 1j * b`."
        )
    if dtype.kind != "f":
        raise TypeError(
            f"{subject} must be floating-point, not {dtype}: convert it with .astype(np.float32)."
        )
