"""From a worker's summed deltas to its pushes: one for each shard and bucket."""

from collections.abc import Iterable
from typing import Any

from parameter_server.protocol.messages import Lease, Outbox, Push, server_address
from parameter_server.storage.sharding import Layout, Piece
from parameter_server.storage.tables import row_stores
from tapes import SparseRows
from tapes.devices import Array, to_host
from workers.worker.buffers import DeltaBuffer
from workers.worker.reduction import Sum


class Pusher:
    """Pushes one node of the tree at a time.

    State: that node with its lease, buffer and outbox; the deltas that came early; and for each
    bucket yet to be pushed, how many of its deltas have not.
    """

    def __init__(self, layout: Layout, is_remote: bool) -> None:
        self._layout, self._is_remote, self._tables = layout, is_remote, row_stores(layout)
        self._servers = list(map(server_address, range(layout.shards)))
        self._sizes = {n: len(layout.names[n]) for n in reversed(range(layout.buckets))}
        self._pieces = [  # in each shard's span of each bucket
            [[each for each in pieces if each.bucket == n] for n in range(layout.buckets)]
            for pieces in layout.pieces
        ]

    def begin(self, lease: Lease, node: range, buffer: DeltaBuffer, outbox: Outbox) -> None:
        self._lease, self._node, self._buffer, self._outbox = lease, node, buffer, outbox
        self._early = Sum({}, 0.0, {})
        self._missing = self._sizes.copy()

    def add(self, name: str, delta: Array | dict[str, Array], count: float) -> bool:
        """Take a final delta, in the buffer or compressed. Returns whether its bucket went."""
        bucket, early = self._layout.bucket_of[name], self._early
        (early.compressed if isinstance(delta, dict) else early.deltas)[name] = delta
        self._missing[bucket] -= 1
        if self._missing[bucket] or not bucket:  # the tables' rows go with the first, at the end
            return False
        self._push([bucket], early._replace(weight=count), {})
        del self._missing[bucket]
        return True

    def finish(self, total: Sum) -> None:
        """Push the buckets that are left."""
        tables = {}
        for name in self._layout.tables:
            if (delta := total.deltas.get(name)) is not None:
                tables[name] = self._split_rows(name, delta)
        self._push(self._missing, total, tables)

    def _push(self, buckets: Iterable[int], total: Sum, tables: dict[str, list[Any]]) -> None:
        lease, node, layout = self._lease, self._node, self._layout
        untouched = layout.dense.keys() - total.deltas
        spans = self._buffer.outgoing() if len(untouched) < len(layout.dense) else None
        untouched = untouched - total.compressed.keys() if spans or total.compressed else set()
        header = lease.update, lease.work, node.start, node.stop, total.weight
        for bucket in buckets:
            for shard, server in enumerate(self._servers):
                pieces, dense = self._pieces[shard][bucket], spans[shard][bucket] if spans else None
                left_out = [x.name for x in pieces if x.name in untouched] if untouched else []
                push = Push(*header, dense, left_out, {}, {}, bucket, shard, lease.cuts)
                for piece in pieces if total.compressed else ():
                    if (payload := total.compressed.get(piece.name)) is not None:
                        push.compressed[piece.name] = self._share(payload, piece)
                for name, shares in () if bucket else tables.items():
                    push.sparse[name] = shares[shard]
                self._outbox[lease.via or server].append(push)

    def _share(self, payload: dict[str, Array], piece: Piece) -> dict[str, Array]:
        """Where weights may be cut, a payload has one number for each of their elements."""
        part = slice(piece.start, piece.start + piece.spec.size) if self._layout.split else ...
        return {key: self._export(array[part]) for key, array in payload.items()}

    def _split_rows(self, table: str, delta: SparseRows) -> list[list[Array]]:
        if not self._is_remote and self._layout.shards == 1:  # it can read them where they are
            return [[delta.ids, delta.rows]]
        spread = self._tables[table].spread(delta.ids)
        return self._buffer.split_rows(table, self._export(delta.rows), spread)

    def _export(self, array: Array) -> Array:
        return to_host(array) if self._is_remote else array
