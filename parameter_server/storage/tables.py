"""Row stores: how a sparse table's rows are looked up, updated and exported."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

import numpy as np

from parameter_server.storage.checkpoints import Chunk
from parameter_server.storage.sharding import Allocate, Layout
from tapes.core.semigroups import SparseRows
from tapes.devices import Array, array_module, to_device
from tapes.kernels import take_rows

_ROWS_AT_ONCE = 1 << 16

Read: TypeAlias = Callable[[int, int, int], list[np.ndarray]]
"""`(shard, start, stop)`: those flat elements of each of the shard's arrays being exported."""


class RowStore(Protocol):
    """One sparse table. A server opens its shard's rows; the driver only exports and splits.

    `Layout.spread` gives the shard of an id, and its place there. Rows change only when the
    optimizer commits a `delta`: no other method may change what `look_up` returns in training,
    or a recomputed slot would see another table. No value may depend on the number of shards.
    """

    rows: Array  # once open: what the shard's optimizer updates in place

    def open(self, shard: int, allocate: Allocate) -> None: ...

    def initialise(self, initial_rows: Callable[[np.ndarray], Array]) -> None:
        """Give the rows their values at step 0. `initial_rows` maps ids to those."""

    def look_up(self, places: np.ndarray) -> Array:
        """A copy of the rows at `places`."""

    def delta(self, places: np.ndarray, rows: Array) -> SparseRows:
        """A pushed delta, as the optimizer applies it to `self.rows`."""

    def export(self, keys: list[str], read: Read, read_bytes: int) -> Iterator[Chunk]:
        """The arrays `keys` (rows and optimizer state) in id order, about `read_bytes` a read."""

    def split(self, chunk: Chunk, shard: int) -> Chunk:
        """The part of an exported chunk that `shard` holds, positioned in that shard's array."""


class FixedTable(RowStore):
    """A row for every id below the table's size. State, once open: the shard and its rows."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._spec = layout, layout.tables[name]
        self._shard_spec, self._width = layout.table_spec(name), math.prod(self._spec.shape[1:])

    def open(self, shard: int, allocate: Allocate) -> None:
        self._shard, self.rows = shard, self._shard_spec.at(allocate(self._shard_spec.nbytes))

    def initialise(self, initial_rows: Callable[[np.ndarray], Array]) -> None:
        rows, last_id = self.rows, self._spec.shape[0] - 1
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            places = np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))
            ids = np.minimum(self._layout.ids_at(self._shard, places), last_id)
            rows[start : start + len(ids)] = to_device(initial_rows(ids), array_module(rows))

    def look_up(self, places: np.ndarray) -> Array:
        return take_rows(self.rows, to_device(places, array_module(self.rows)))

    def delta(self, places: np.ndarray, rows: Array) -> SparseRows:
        return SparseRows(places, to_device(rows, array_module(self.rows)))

    def export(self, keys: list[str], read: Read, read_bytes: int) -> Iterator[Chunk]:
        (shape, dtype), shards, width = self._spec, self._layout.shards, self._width
        stride = max(1, read_bytes // (width * dtype.itemsize * len(keys)))
        for first in range(0, self._shard_spec.shape[0], stride):
            ids = np.arange(first * shards, min((first + stride) * shards, shape[0]))
            joined: dict[str, np.ndarray] = {}
            for shard, (which, places) in enumerate(self._layout.spread(ids)):
                arrays = read(shard, first * width, (first + len(places)) * width)
                for key, values in zip(keys, arrays, strict=True):
                    if key not in joined:
                        joined[key] = np.empty((len(ids), width), values.dtype)
                    joined[key][which] = values.reshape(-1, width)
            for key, values in joined.items():
                yield Chunk(key, shape, int(ids[0]) * width, values.reshape(-1))

    def split(self, chunk: Chunk, shard: int) -> Chunk:
        rows = chunk.values.reshape(-1, self._width)
        ids = np.arange(len(rows)) + chunk.start // self._width
        which, places = self._layout.spread(ids)[shard]
        start = int(places[0]) * self._width if len(places) else 0  # a run of ids is one of places
        return chunk._replace(start=start, values=rows[which].reshape(-1))


def row_stores(layout: Layout) -> dict[str, RowStore]:
    """A store of the right kind for each of the layout's tables."""
    return {name: FixedTable(layout, name) for name in layout.tables}
