"""A server's side of saving and restoring: its arrays, under their keys in a checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from parameter_server.storage.checkpoints import OPTIMIZER, WEIGHTS, Chunk
from parameter_server.storage.row_sets import RowSet, RowSnapshot, rows_at
from parameter_server.storage.sharding import WeightSpec
from parameter_server.storage.weights import INDArrayWeights
from tapes.devices import Array, array_module, to_device, to_host

Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Contents(NamedTuple):
    """What a shard holds."""

    arrays: dict[str, Shapes]  # by weight: all but the rows of tables
    rows: dict[str, dict[str, WeightSpec]]  # by row set's index: one row of each of its arrays


class KeptRows(NamedTuple):
    kept: int
    total: int
    removed: np.ndarray


class Kept(NamedTuple):
    contents: Contents
    rows: dict[str, KeptRows]


class ShardState:
    """State: the arrays, the row sets by index, and the arrays kept for a checkpoint."""

    def __init__(
        self,
        weights: INDArrayWeights,
        row_sets: Iterable[RowSet] = (),
        extras: Sequence[Mapping[str, Mapping[str, Array]]] = (),
    ) -> None:
        """Each of `extras` has further arrays of a dense weight, by its name and their keys."""
        self._weights, self._row_sets = weights, {each.index: each for each in row_sets}
        tables = {each.name for each in self._row_sets.values()}
        self._live: dict[str, dict[str, Array]] = {}
        for name, weight in weights.items():
            state = self._state_of(name)
            if name in tables:
                self._live[name] = {key: array for key, array in state.items() if not array.ndim}
            else:
                more = {key: x for extra in extras for key, x in extra[name].items()}
                self._live[name] = {WEIGHTS + name: weight.data, **state, **more}
        self._by_key = {key: each for own in self._live.values() for key, each in own.items()}
        self._kept: dict[str, Array] = {}

    def contents(self) -> Contents:
        arrays = {name: {k: x.shape for k, x in own.items()} for name, own in self._live.items()}
        return Contents(arrays, {i: self._row_specs(rows) for i, rows in self._row_sets.items()})

    def sizes(self) -> tuple[int, int]:
        """About how many bytes an increment would take, and a full checkpoint."""
        increment = full = sum(array.nbytes for array in self._by_key.values())
        for rows in self._row_sets.values():
            row_bytes = sum(spec.nbytes for spec in self._row_specs(rows).values())
            touched, removed = rows.changes.counts()
            increment += touched * row_bytes + 8 * (touched + removed)
            full += len(rows) * row_bytes
        return increment, full

    def keep(self, copy: bool, is_full: bool = True) -> Kept:
        """Keep the present values for reading: all rows, or those changed since the last `keep`.

        Dense arrays need a `copy` if training is to go on. Rows are copied as they change.
        """
        self._kept = {key: _host_copy(x) if copy else x for key, x in self._by_key.items()}
        kept = {}
        for index, rows in self._row_sets.items():
            touched, removed = rows.changes.take()
            places = rows.in_order(None if is_full else touched)
            read = partial(self._read_live, rows)
            rows.changes.snapshot = RowSnapshot(places, read, rows.changes.lock)
            kept[index] = KeptRows(len(places), len(rows), removed[:0] if is_full else removed)
        return Kept(self.contents(), kept)

    def read(self, keys: list[str], start: int, stop: int) -> list[np.ndarray]:
        return [to_host(self._kept[key].reshape(-1)[start:stop]) for key in keys]

    def read_rows(self, index: str, count: int) -> list[np.ndarray]:
        """The next kept rows, in the order of their ids: those ids, then each array's rows."""
        snapshot = self._row_sets[index].changes.snapshot
        assert snapshot
        return snapshot.read(count)

    def release(self) -> None:
        self._kept = {}
        for rows in self._row_sets.values():
            rows.changes.snapshot = None

    def write(self, chunks: list[Chunk]) -> None:
        for key, _, start, values in chunks:
            flat = self._by_key[key].reshape(-1)
            flat[start : start + len(values)] = to_device(values, array_module(flat))

    def write_rows(self, index: str, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        rows = self._row_sets[index]
        places = rows.place(ids)
        rows.changes.forget(places)
        for key, array in self._row_arrays(rows).items():
            if key in values:
                module = array_module(array)
                array[to_device(places, module)] = to_device(values[key], module)

    def _state_of(self, name: str) -> dict[str, Array]:
        state = self._weights[name].state if name else {}
        return {f"{OPTIMIZER}{name}/{key}": array for key, array in state.items()}

    def _row_arrays(self, rows: RowSet) -> dict[str, Array]:
        return rows.arrays() | {key: x for key, x in self._state_of(rows.name).items() if x.ndim}

    def _row_specs(self, rows: RowSet) -> dict[str, WeightSpec]:
        return {key: WeightSpec(x.shape[1:], x.dtype) for key, x in self._row_arrays(rows).items()}

    def _read_live(self, rows: RowSet, places: np.ndarray) -> list[np.ndarray]:
        return [rows.ids_at(places), *(rows_at(x, places) for x in self._row_arrays(rows).values())]


def _host_copy(array: Array) -> np.ndarray:
    return array.copy() if isinstance(array, np.ndarray) else to_host(array)
