"""A table keyed by raw ids, which admits, expires and evicts its rows.

All of that is planned before the shard votes, and happens when the step commits. Each decision
follows from one key's history or from its hash partition, so it is the same on any shards.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from parameter_server.optim.update import DistinctRows
from parameter_server.storage.checkpoints import TABLES, WEIGHTS
from parameter_server.storage.keyed_rows import NOTHING, KeyChange, KeyedRows, index_kernels
from parameter_server.storage.partitions import Partitions
from parameter_server.storage.regions import GrowingArray, Region
from parameter_server.storage.row_sets import RowSet
from parameter_server.storage.row_stores import RowStore, TableChange
from parameter_server.storage.sharding import Allocate, Layout, Spread
from parameter_server.storage.weights import INDArrayWeight
from tapes.core.semigroups import SparseRows
from tapes.devices import Array, to_host
from tapes.kernels import take_rows
from tapes.nn.keyed_tables import KeyedTable, keys_name

WAITING_PER_ROW = 4  # under a row limit, so many more keys may wait for admission
_ROWS_AT_ONCE = 1 << 16


class DynamicTable(RowStore):
    """State, once open: the keys with rows, the keys that wait to be seen often enough, and the
    optimizer's weight with its state. Once attached instead: a shard's index, keys and rows.
    """

    def __init__(self, layout: Layout, name: str) -> None:
        self._retention, self._initial = layout.dynamic[name]
        self._width, self._rows_key = layout.tables[name].shape[1], WEIGHTS + name
        _, lifetime, limit = self._retention
        partitions, prefix = Partitions(name, limit, layout.shards), f"{TABLES}{name}/"
        rows = {self._rows_key: np.zeros((0, self._width), np.float32)}
        index = WEIGHTS + keys_name(name)
        self._admitted = KeyedRows(name, index, prefix, rows, partitions, lifetime, limit)
        self._waiting = None
        if self._retention.counts_keys:
            prefix, limit = f"{prefix}waiting/", limit and WAITING_PER_ROW * limit
            self._counts_key = f"{prefix}counts"
            counts = {self._counts_key: np.zeros(0, np.int64)}
            self._waiting = KeyedRows(
                "", f"{prefix}keys", prefix, counts, partitions, lifetime, limit
            )
        self._weight: INDArrayWeight | None = None
        self._attach: Callable[[], list[np.ndarray]] | None = None

    @property
    def rows(self) -> np.ndarray:
        return self._admitted.columns[self._rows_key]

    def row_sets(self) -> list[RowSet]:
        return [self._admitted] if self._waiting is None else [self._admitted, self._waiting]

    def spread(self, ids: np.ndarray) -> Spread:
        return self._admitted.spread(ids)

    def open(self, shard: int, allocate: Allocate) -> None:
        """The table is on the host, and private until it is shared."""
        self._shard = shard
        self._admitted.open(shard)
        if self._waiting is not None:
            self._waiting.open(shard)

    def bind(self, weight: INDArrayWeight) -> None:
        """Have the optimizer's state of `rows` grow with them."""
        self._weight = weight
        state = {key: GrowingArray(array) for key, array in weight.state.items() if array.ndim}
        # Not a method: a cycle would keep a dead generation's table until the collector came by.
        self._admitted.on_growth = partial(_resize, weight, state)
        _resize(weight, state, self.rows)

    def initialise(self, weight: KeyedTable, seed: int) -> None:
        """Take the rows that the model was given."""
        for start in range(0, len(weight.keys), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            which, keys = self.spread(weight.keys[part])[self._shard]
            places = self._admitted.place(keys)
            self.rows[places] = weight.value[part][which]
            self._restart(places)

    # Reading

    def share(self, new_region: Callable[[], Region]) -> list[np.ndarray]:
        return self._admitted.share(new_region)

    def attach(self, segments: Callable[[], list[np.ndarray]]) -> None:
        self._attach = segments
        self._map(segments())

    def look_up(self, places: np.ndarray, training: bool = False) -> Array:
        """`places` are keys."""
        kernels, rows = index_kernels(), np.empty((len(places), self._width), np.float32)
        if self._attach is None:
            arrays = self._admitted.buckets, self._admitted.keys, self.rows
        else:
            index, keys, held = self._mapped
            is_whole = kernels.HEADER + index.item(kernels.BUCKETS) <= len(index)
            if not is_whole or index.item(kernels.PLACES) > min(len(keys), len(held)):
                self._map(self._attach())  # the server grows a segment, and then says so here
            arrays = self._mapped
        absent = kernels.read(*arrays, places, rows)
        if len(absent) and training and self._waiting is None:
            self._initial.fill(places[absent], rows, absent)
        return rows

    def _map(self, segments: list[np.ndarray]) -> None:
        index, keys, rows = segments
        rows = np.ndarray((len(rows) // (4 * self._width), self._width), np.float32, rows)
        self._mapped = index.view(np.uint64), keys.view(np.int64), rows

    # A step

    def delta(self, places: np.ndarray, rows: Array) -> SparseRows:
        return SparseRows(places, to_host(rows))

    def plan(self, delta: SparseRows | None, step: int) -> TableChange:
        """New rows are filled in at vacant places, for the optimizer to update with the others."""
        admitted, keys = self._admitted, NOTHING if delta is None else delta.ids
        places, absent = admitted.find(keys)
        new_keys, waiting, counts = keys[absent], None, NOTHING
        if self._waiting is None:
            places[absent] = new_places = self._start_rows(new_keys)
            seen, rows = places, delta and delta.rows
        else:
            sightings = NOTHING if delta is None else delta.rows[absent, -1].astype(np.int64)
            new_keys, waiting, counts = self._count(self._waiting, new_keys, sightings, step)
            new_places = self._start_rows(new_keys)
            found = np.flatnonzero(places >= 0)  # a key that read zeros gets no delta
            places, rows = places[found], delta and take_rows(delta.rows, found)[:, :-1].copy()
            seen = np.concatenate([places, new_places])
        change = admitted.plan(step, seen, new_keys, new_places)
        sizes = [len(admitted), admitted.size_after(change)]
        finish = partial(self._finish, change, waiting, counts)
        return TableChange(delta and DistinctRows(places, rows), sizes, finish)

    def _finish(self, change: KeyChange, waiting: KeyChange | None, counts: np.ndarray) -> None:
        self._admitted.apply(change)
        if self._waiting is not None and waiting:
            self._waiting.columns[self._counts_key][waiting.seen] = counts
            self._waiting.apply(waiting)

    def _count(
        self, waiting: KeyedRows, keys: np.ndarray, sightings: np.ndarray, step: int
    ) -> tuple[np.ndarray, KeyChange, np.ndarray]:
        """Those of the rowless `keys` that are admitted, and the others' change and counts."""
        places, _ = waiting.find(keys)
        is_known = places >= 0
        counts = sightings + waiting.columns[self._counts_key][places] * is_known
        is_admitted = counts >= self._retention.min_count
        is_new = ~is_known & ~is_admitted
        places[is_new] = new_places = waiting.vacancies(int(is_new.sum()))
        leaving = places[is_known & is_admitted]
        change = waiting.plan(step, places[~is_admitted], keys[is_new], new_places, leaving)
        return keys[is_admitted], change, counts[~is_admitted]

    def _start_rows(self, keys: np.ndarray) -> np.ndarray:
        if not len(keys):
            return NOTHING
        places = self._admitted.vacancies(len(keys))
        self._initial.fill(keys, self.rows, places)
        self._restart(places)
        return places

    def _restart(self, places: np.ndarray) -> None:
        assert self._weight is not None
        self._weight._restart_rows(places)


def _resize(weight: INDArrayWeight, state: dict[str, GrowingArray], rows: np.ndarray) -> None:
    weight._move_to(rows, {key: each.reserve(len(rows)) for key, each in state.items()})
