"""Tables of a fixed size, and the store for each of a layout's tables."""

from collections.abc import Callable

import numpy as np

from parameter_server.storage.checkpoints import WEIGHTS
from parameter_server.storage.dynamic_tables import DynamicTable
from parameter_server.storage.regions import Region
from parameter_server.storage.row_sets import IDS, RowChanges, RowSet
from parameter_server.storage.row_stores import RowStore, TableChange
from parameter_server.storage.sharding import Allocate, Layout, Spread
from parameter_server.storage.weights import INDArrayWeight
from tapes.core.semigroups import SparseRows
from tapes.core.tables import Table
from tapes.devices import Array, array_module, to_device
from tapes.kernels import take_rows

_ROWS_AT_ONCE = 1 << 16


class FixedTable(RowStore, RowSet):
    """A row for every id below the table's size.

    State, once open: the shard, its rows, and which of them have changed.
    """

    rows: Array = None

    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._spec = layout, layout.tables[name]
        self._shard_spec = layout.table_spec(name)
        self.name, self.index, self.changes = name, IDS + name, RowChanges()

    def open(self, shard: int, allocate: Allocate) -> None:
        self._shard, self.rows = shard, self._shard_spec.at(allocate(self._shard_spec.nbytes))

    def bind(self, weight: INDArrayWeight) -> None:
        """Its rows never move."""

    def initialise(self, weight: Table, seed: int) -> None:
        initial_rows = weight.initial_lookup(seed, self.name)
        rows, last_id = self.rows, self._spec.shape[0] - 1
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            places = np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))
            ids = np.minimum(self._layout.ids_at(self._shard, places), last_id)
            rows[start : start + len(ids)] = to_device(initial_rows(ids), array_module(rows))

    def share(self, new_region: Callable[[], Region]) -> list[Array]:
        return [self.rows]

    def attach(self, segments: Callable[[], list[np.ndarray]]) -> None:
        self.rows = self._shard_spec.at(segments()[0])

    def look_up(self, places: np.ndarray, training: bool = False) -> Array:
        return take_rows(self.rows, to_device(places, array_module(self.rows)))

    def delta(self, places: np.ndarray, rows: Array) -> SparseRows:
        return SparseRows(places, to_device(rows, array_module(self.rows)))

    def plan(self, delta: SparseRows | None, step: int) -> TableChange:
        if delta:
            self.changes.touch(delta.ids)
        return TableChange(delta)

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
        places: np.ndarray = ids // self._layout.shards
        return places


def row_stores(layout: Layout) -> dict[str, RowStore]:
    """A store of the right kind for each of the layout's tables."""
    return {
        name: DynamicTable(layout, name) if name in layout.dynamic else FixedTable(layout, name)
        for name in layout.tables
    }
