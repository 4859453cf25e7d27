"""A worker's part of the fixed tree: the sum of its slots' deltas over one node."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from parameter_server.optim.fusion.cpu import add
from parameter_server.protocol.tree import halves
from tapes import SPARSE_ROWS, Named, Semigroup, SparseRows
from tapes.devices import Array
from workers.models import OnDelta
from workers.worker.buffers import DeltaBuffer, DeltaPool


class Sum(NamedTuple):
    deltas: dict[str, Any]
    weight: float  # the count that the deltas are to be divided by
    compressed: dict[str, dict[str, Array]]


Compute: TypeAlias = Callable[[int, DeltaBuffer, OnDelta | None], Sum]  # a slot, into that buffer


class _IntoLeft(Semigroup[Any]):
    """Addition that reuses the left operand, which is always in a buffer of this worker's."""

    def combine(self, left: Any, right: Any) -> Any:
        if isinstance(left, SparseRows):
            return SPARSE_ROWS.combine(left, right)
        return add(left, right, out=left)


_DELTAS = Named(_IntoLeft())


def reduce(
    node: range, compute: Compute, buffer: DeltaBuffer, pool: DeltaPool, on_delta: OnDelta | None
) -> Sum:
    """The sum over `node`, in `buffer`.

    `on_delta` gets each weight's sum as the backward pass of the node's last slot finishes it.
    """
    if len(node) == 1:
        return compute(node.start, buffer, on_delta)
    first, second = halves(node)
    # With a listener for every slot, all of them replay one trace.
    left = reduce(first, compute, buffer, pool, on_delta and _ignore)
    added: set[str] = set()

    def add_early(name: str, delta: Array, count: float) -> None:
        assert on_delta
        if name in left.deltas:
            delta = add(left.deltas[name], delta, out=left.deltas[name])
        left.deltas.update(buffer.hold({name: delta}))
        added.add(name)
        on_delta(name, left.deltas[name], left.weight + count)

    assert buffer.update is not None
    spare = pool.take(buffer.update)
    right = reduce(second, compute, spare, pool, on_delta and add_early)
    for name in added:
        del right.deltas[name]
    deltas = buffer.hold(_DELTAS.combine(left.deltas, right.deltas))
    spare.update = None
    return Sum(deltas, left.weight + right.weight, {})


def _ignore(*_: object) -> None:
    pass
