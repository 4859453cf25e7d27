"""Row stores: how a sparse table's rows are looked up and updated."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from parameter_server.storage.checkpoints import WEIGHTS
from parameter_server.storage.row_sets import IDS, RowChanges, RowSet
from parameter_server.storage.sharding import Allocate, Layout, Spread
from tapes.core.semigroups import SparseRows
from tapes.devices import Array, array_module, to_device
from tapes.kernels import take_rows

_ROWS_AT_ONCE = 1 << 16


class RowStore(Protocol):
    """One sparse table. A server opens its shard's rows; the driver only spreads ids.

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

    def row_sets(self) -> list[RowSet]:
        """What a checkpoint holds of the table. The first set has `rows`."""


class FixedTable(RowStore, RowSet):
    """A row for every id below the table's size.

    State, once open: the shard, its rows, and which of them have changed.
    """

    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._spec = layout, layout.tables[name]
        self._shard_spec = layout.table_spec(name)
        self.name, self.index, self.changes = name, IDS + name, RowChanges()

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

    def row_sets(self) -> list[RowSet]:
        return [self]

    def __len__(self) -> int:
        """The last place may lie beyond the table's end."""
        last = np.arange(max(len(self.rows) - 1, 0), len(self.rows))
        return len(self.rows) - int((self.ids_at(last) >= self._spec.shape[0]).sum())

    def spread(self, ids: np.ndarray) -> Spread:
        return self._layout.spread(ids)

    def arrays(self) -> dict[str, Array]:
        return {WEIGHTS + self.name: self.rows}

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        return self._layout.ids_at(self._shard, places)

    def in_order(self, places: np.ndarray | None = None) -> np.ndarray | range:
        return range(len(self)) if places is None else places

    def place(self, ids: np.ndarray) -> np.ndarray:
        return ids // self._layout.shards


def row_stores(layout: Layout) -> dict[str, RowStore]:
    """A store of the right kind for each of the layout's tables."""
    return {name: FixedTable(layout, name) for name in layout.tables}
