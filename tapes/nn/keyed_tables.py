"""The weight of a dynamic embedding: a row for each 64-bit key that has one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapes.core.semigroups import SparseRows
from tapes.core.tables import NormalRows, Table
from tapes.core.weight import seed_for
from tapes.devices import Array, array_module, to_device, to_host
from tapes.kernels import draw_rows, take_rows


class Retention(NamedTuple):
    """Which keys get a row, and for how long."""

    min_count: int = 1
    steps_to_live: int | None = None
    max_rows: int | None = None

    @property
    def counts_keys(self) -> bool:
        """If so, a run's deltas have one more column: how often each key was looked up."""
        return self.min_count > 1


class InitialRows(NamedTuple):
    """The rows that keys start with."""

    seed: int
    std: float

    def fill(self, keys: np.ndarray, rows: np.ndarray, places: np.ndarray) -> None:
        """Write those of `keys` to `rows[places]`."""
        draw_rows(keys, self.seed, self.std, rows, places)


def keys_name(weight_name: str) -> str:
    """`NAME.keys`, for `NAME.weight`."""
    path, dot, _ = weight_name.rpartition(".")
    return f"{path}{dot}keys"


class KeyedTable(Table):
    """State: `keys`, rising, and their rows in `data`. It has none until some are loaded.

    Its delta is `SparseRows`, whose ids are keys.
    """

    source: Callable[..., Array] | None  # it also takes `read`'s `training`

    _instead = ""

    def __init__(self, width: int, std: float, retention: Retention) -> None:
        self._declare((0, width), np.float32)
        self._initialiser, self.initial_std, self.retention = NormalRows(), std, retention
        self.assign(np.zeros(0, np.int64), np.zeros((0, width), np.float32))

    def assign(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Hold these arrays, without a copy or a check, in place of all earlier rows."""
        self._declare(rows.shape, rows.dtype)
        self.keys, self.data = keys, rows

    def initial_rows(self, seed: int, name: str) -> InitialRows:
        return InitialRows(seed_for(seed, name) >> 65, self.initial_std)

    def read(self, keys: np.ndarray, training: bool) -> Array:
        """The rows of sorted, distinct keys. One that has none may start in training."""
        if self.source is not None:
            return self.source(keys, training)
        return self._read_own(0, self.name, keys, training)

    def initial_lookup(self, seed: int, name: str) -> Callable[..., Array]:
        return lambda keys, training: self._read_own(seed, name, keys, training)

    def _read_own(self, seed: int, name: str, keys: np.ndarray, training: bool) -> np.ndarray:
        rows = np.zeros((len(keys), self.shape[1]), np.float32)
        is_found, places = self._find(keys)
        if training and not self.retention.counts_keys:
            self.initial_rows(seed, name).fill(keys[~is_found], rows, np.flatnonzero(~is_found))
        rows = rows.astype(self.dtype, copy=False)  # `gradcheck` widens it
        rows[is_found] = to_host(take_rows(self._data, to_device(places, array_module(self._data))))
        return rows

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each key has a row, and the places of those that have."""
        places = self.keys.searchsorted(keys)
        is_found = places < len(self.keys)
        is_found[is_found] = self.keys[places[is_found]] == keys[is_found]
        return is_found, places[is_found]

    def _dense(self, delta: SparseRows) -> Array:
        is_found, places = self._find(delta.ids)
        return SparseRows(places, delta.rows[np.flatnonzero(is_found)]).to_dense(len(self))

    def __repr__(self) -> str:
        frozen = "" if self.is_trainable else ", frozen"
        return f"KeyedTable({len(self):,} rows of {self.shape[1]}{frozen})"
