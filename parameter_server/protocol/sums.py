"""Pushes added to one another along the fixed tree, which gives the bits that a shard would get."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from parameter_server.optim.fusion.cpu import add
from parameter_server.protocol.messages import Push
from parameter_server.storage.sharding import Allocate, Layout
from tapes import SPARSE_ROWS, Named, Semigroup, SparseRows
from tapes.devices import Array


class _Rows(Semigroup[list[Any]]):
    def combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        total = SPARSE_ROWS.combine(SparseRows(*left), SparseRows(*right))
        return [total.ids, total.rows]


_TABLES = Named(_Rows())


class _Sum(NamedTuple):
    push: Push
    is_ours: bool  # whether its dense deltas lie in one of our buffers, and so may be added to


class _Span:
    """The bytes that one shard holds of one bucket. State: the sums that wait for a sibling, the
    nodes that have come, and the numbers of the buffers not yet in use.
    """

    def __init__(self, layout: Layout, shard: int, bucket: int) -> None:
        self.where = layout.spans[shard][bucket]
        self.pieces = [each for each in layout.pieces[shard] if each.bucket == bucket]
        dtypes = {each.spec.dtype for each in self.pieces}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else None
        self.clear()

    def clear(self) -> None:
        self.waiting: dict[range, _Sum] = {}
        self.seen: set[range] = set()
        self.unused = count()


class PartialSums:
    """Adds each push to its sibling as soon as both are here, so the last needs few additions.

    State: the siblings among the expected slots, each span's sums, and the buffers that hold them.
    """

    def __init__(self, layout: Layout, allocate: Allocate) -> None:
        self._nbytes, self._allocate = layout.nbytes, allocate
        self._buffers: list[Array] = []
        self._siblings: Mapping[range, range] = {}
        self._spans = {
            (shard, bucket): _Span(layout, shard, bucket)
            for shard in range(layout.shards)
            for bucket in range(layout.buckets)
        }

    def begin(self, siblings: Mapping[range, range]) -> None:
        """Start on another update. The last one's sums will be overwritten."""
        self._siblings = siblings
        for span in self._spans.values():
            span.clear()

    def add(self, push: Push) -> Push | None:
        """Take a push, and return the sum that it completes, if any."""
        span, node = self._spans[push.shard, push.bucket], range(push.first, push.last)
        if node in span.seen:
            return None
        span.seen.add(node)
        total = _Sum(push, is_ours=False)
        while sibling := self._siblings.get(node):
            if not (other := span.waiting.pop(sibling, None)):
                span.waiting[node] = total
                return None
            total = self._combine(span, total, other)
            node = range(total.push.first, total.push.last)
        return total.push

    def flush(self) -> Iterator[Push]:
        """Give up the unfinished sums. From now on every push is complete by itself."""
        self._siblings = {}
        for span in self._spans.values():
            while span.waiting:
                yield span.waiting.popitem()[1].push

    def _combine(self, span: _Span, one: _Sum, other: _Sum) -> _Sum:
        # Float addition does commute, so whichever operand is ours can take the result.
        if one.push.dense is None or (other.is_ours and not one.is_ours):
            one, other = other, one
        (left, is_ours), right = one, other.push
        dense, untouched = left.dense, left.untouched
        if right.dense is not None:
            dense = left.dense if is_ours else self._buffer(next(span.unused))[span.where]
            untouched = [name for name in untouched if name in right.untouched]
            _add_dense(span, left, right, dense)
            is_ours = True
        push = left._replace(
            first=min(left.first, right.first),
            last=max(left.last, right.last),
            count=left.count + right.count,
            dense=dense,
            untouched=untouched,
            sparse=_TABLES.combine(left.sparse, right.sparse),
        )
        return _Sum(push, is_ours)

    def _buffer(self, number: int) -> Array:
        if number == len(self._buffers):
            self._buffers.append(self._allocate(self._nbytes))
        return self._buffers[number]


@np.errstate(all="ignore")  # the shards find and report what is not finite
def _add_dense(span: _Span, left: Push, right: Push, out: Array) -> None:
    """An untouched weight's bytes are left over from an earlier step, so they are not added."""
    assert left.dense is not None and right.dense is not None
    if span.dtype and not (left.untouched or right.untouched):
        first = left.dense.view(span.dtype)
        add(
            first,
            right.dense.view(span.dtype),
            first if out is left.dense else out.view(span.dtype),
        )
        return
    for piece in span.pieces:
        offset = piece.offset - span.where.start
        first, second, total = (piece.spec.at(x, offset) for x in (left.dense, right.dense, out))
        if piece.name in left.untouched:
            total[...] = second
        elif piece.name in right.untouched:
            total[...] = first
        else:
            add(first, second, first if out is left.dense else total)
