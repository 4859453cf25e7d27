"""The graph behind array tapes. A node has no value, so an unneeded activation is freed at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapes.core.semigroups import SPARSE_ROWS, SparseRows
from tapes.core.tape import NOTHING, SemigroupTape, Tape, work_list
from tapes.devices import Array, array_module

Rule: TypeAlias = Callable[[Array], Any]
"""From the delta of an op's result to that of an upstream. It must not write to its argument."""

_HOST_VALUES = np.generic, np.ndarray


class Into(NamedTuple):
    """A delta that can be computed in place: `write(out)`, as in `matmul(a, b, out=out)`.

    `out` is None, or a C-contiguous buffer of the upstream's shape and dtype. `write` returns
    `out` or a new array that nothing else refers to.
    """

    write: Callable[[Array | None], Array]


class Patch(NamedTuple):
    """A delta that is zero outside `index`, so that n slices cost n slices and not n arrays."""

    key: Any
    delta: Array
    may_repeat: bool = False


def unbroadcast(delta: Array, shape: tuple[int, ...]) -> Array:
    """Sum a delta over the axes along which a value of `shape` was broadcast."""
    extra = delta.ndim - len(shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(shape, delta.shape[extra:], strict=True)):
        raise ValueError(f"A delta of shape {delta.shape} does not fit a value of shape {shape}.")
    stretched = [axis for axis, n in enumerate(shape, extra) if n != delta.shape[axis]]
    return delta.sum(axis=(*range(extra), *stretched)).reshape(shape)


class Node(SemigroupTape[None, Array]):
    """Gathers the deltas of one array, in that array's shape and dtype.

    It adds in place only where it owns the sum: a delta that it was handed may be shared.
    """

    __slots__ = ("_buffer", "_is_owner", "dtype", "shape")

    value = None

    def __init__(self, shape: tuple[int, ...], dtype: Any, buffer: Array | None = None) -> None:
        SemigroupTape.__init__(self)
        self.shape = shape
        self.dtype = dtype
        self._buffer = buffer
        self._is_owner = False

    def force_backward(self, delta: Any) -> None:
        held, kind = self._accumulated, type(delta)
        if kind is Patch:
            self._add_patch(*delta)
            return
        if kind is Into:
            delta = delta.write(self._buffer if held is NOTHING else None)
        elif kind is float or kind is int:
            delta = np.full(self.shape, delta, self.dtype)
        elif isinstance(delta, Tape):
            raise TypeError("A rule must return a plain array: compute it from values, not tapes.")
        if delta.shape != self.shape:
            delta = unbroadcast(delta, self.shape)
        if delta.dtype != self.dtype:
            delta = delta.astype(self.dtype)

        if held is NOTHING:
            self._accumulated, self._is_owner = delta, kind is Into
        elif self._is_owner:
            self._accumulated += delta
        elif self._buffer is not None:
            self._accumulated, self._is_owner = np.add(held, delta, out=self._buffer), True
        else:
            self._accumulated, self._is_owner = self.semigroup.combine(held, delta), True

    def _add_patch(self, key: Any, delta: Array, may_repeat: bool) -> None:
        module, total = array_module(delta), self._accumulated
        if not self._is_owner or not self.shape:  # NumPy's 0-d sums are immutable scalars.
            held = 0 if total is NOTHING else total
            total = module.empty(self.shape, self.dtype) if self._buffer is None else self._buffer
            total[...] = held
            self._accumulated, self._is_owner = total, True
        if may_repeat:
            module.add.at(total, key, delta)
        else:
            total[key] += delta


class Leaf(Node):
    """Where the graph ends: the sum goes to `sink`."""

    __slots__ = ("_sink",)

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        sink: Callable[[Any], object],
        buffer: Array | None = None,
    ) -> None:
        super().__init__(shape, dtype, buffer)
        self._sink = sink

    def raw_backward(self, delta: Array) -> None:
        if type(delta) is not np.ndarray and isinstance(delta, _HOST_VALUES):
            delta = np.asarray(delta)
        self._sink(delta)

    def close_upstreams(self) -> None:
        self._accumulated, self._buffer = NOTHING, None
        del self._sink


class SparseLeaf(Leaf):
    """The leaf of a weight whose delta is `SparseRows`. A dense use touches every row."""

    __slots__ = ()

    semigroup = SPARSE_ROWS

    def force_backward(self, delta: Any) -> None:
        if not isinstance(delta, SparseRows):
            dense = Node(self.shape, self.dtype)
            dense.force_backward(delta)
            delta = SparseRows(np.arange(self.shape[0], dtype=np.int64), dense._accumulated)
        rows = delta.rows.astype(self.dtype, copy=False)
        SemigroupTape.force_backward(self, SparseRows(delta.ids, rows))


class Operation(Node):
    """An op's node: a handle on each trainable upstream, and a rule for each."""

    __slots__ = ("_rules", "_upstreams")

    def __init__(self, value: Array, upstreams: Sequence[Node], rules: Sequence[Any]) -> None:
        Node.__init__(self, value.shape, value.dtype)
        self._upstreams = upstreams
        self._rules = rules
        for upstream in upstreams:
            upstream._handles += 1

    def raw_backward(self, delta: Array) -> None:
        for upstream, rule in zip(self._upstreams, self._rules, strict=False):
            share = rule(delta)
            if share is not None:
                upstream.force_backward(share)

    def close_upstreams(self) -> None:
        work_list.get().extend(self._upstreams)
        self._upstreams = self._rules = ()
        self._accumulated = NOTHING


class JointOperation(Operation):
    """An op with one rule for all upstreams; `positions` says which of its deltas are wanted."""

    __slots__ = ("_positions",)

    def __init__(
        self, value: Array, upstreams: Sequence[Node], positions: Sequence[int], rule: Rule
    ) -> None:
        Operation.__init__(self, value, upstreams, (rule,))
        self._positions = positions

    def raw_backward(self, delta: Array) -> None:
        shares = self._rules[0](delta)
        for upstream, position in zip(self._upstreams, self._positions, strict=True):
            share = shares[position]
            if share is not None:
                upstream.force_backward(share() if callable(share) else share)
