"""Rows as a checkpoint sees them: which have changed, and a snapshot that copies only on write."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import numpy as np

from parameter_server.storage.sharding import Spread
from tapes.devices import Array, array_module, to_device, to_host

IDS = "ids/"
"""Begins the index of rows whose ids are their row numbers. A full checkpoint leaves those out."""
_GONE, _LIVE, _FIRST_COPY = range(3)

ReadRows: TypeAlias = Callable[[np.ndarray], list[np.ndarray]]
"""From places to copies of the live arrays' rows there."""


class RowSet(Protocol):
    """Rows with int64 ids, spread over the shards. On its shard, each row stays at one place.

    The driver uses only `index` and `spread`, of a set that is not open.
    """

    name: str  # of the weight whose optimizer state lies at the same places, or ""
    index: str  # the ids' key in a checkpoint
    changes: "RowChanges"

    def __len__(self) -> int:
        """The rows on this shard."""

    def spread(self, ids: np.ndarray) -> Spread:
        """For each shard: which of `ids` it holds, as `Layout.spread` gives them."""

    def arrays(self) -> dict[str, Array]:
        """By key in a checkpoint, the arrays with a row at each place, apart from the ids."""

    def ids_at(self, places: np.ndarray) -> np.ndarray: ...

    def in_order(self, places: np.ndarray | None = None) -> np.ndarray | range:
        """Those of the rising `places`, or of all, that hold a row, in the order of their ids."""

    def place(self, ids: np.ndarray) -> np.ndarray:
        """Where rows that are being restored go. Any array may grow to make room."""


class RowChanges:
    """What has happened to a shard's rows since the last checkpoint.

    State: a flag for each place, the ids removed, and the snapshot being read, if any.
    Whoever moves the arrays in memory holds `lock`, as another thread may be reading them.
    """

    def __init__(self) -> None:
        self.snapshot: RowSnapshot | None = None
        self.lock = threading.RLock()
        self._is_touched = np.zeros(0, bool)
        self._removed: list[np.ndarray] = []

    def touch(self, places: np.ndarray) -> None:
        """Call this before writing to any array at `places`."""
        if not len(places):
            return
        if (size := int(places.max()) + 1) > len(self._is_touched):
            self._is_touched = _grown(self._is_touched, size)
        self._is_touched[places] = True
        if snapshot := self.snapshot:
            snapshot.preserve(places)

    def forget(self, places: np.ndarray) -> None:
        """The rows there are those of a checkpoint."""
        self._is_touched[places[places < len(self._is_touched)]] = False

    def remove(self, ids: np.ndarray) -> None:
        if len(ids):
            self._removed.append(np.array(ids, np.int64))

    def counts(self) -> tuple[int, int]:
        """How many places were touched, and how many ids removed."""
        return int(np.count_nonzero(self._is_touched)), sum(map(len, self._removed))

    def take(self) -> tuple[np.ndarray, np.ndarray]:
        """The places touched and the ids removed, which are then forgotten."""
        touched, removed = np.flatnonzero(self._is_touched), self._removed
        self._is_touched[touched], self._removed = False, []
        return touched, np.concatenate([np.zeros(0, np.int64), *removed])


class RowSnapshot:
    """Rows as they were at one step, read by one thread while another trains.

    A row is copied only if it is about to change and has not been read yet.
    State: the places in the order of reading, and how many have been read; the copies, and how
    many; and, once a row has changed, where each place's row is: live, among the copies, or gone.
    """

    def __init__(
        self, places: np.ndarray | range, read: ReadRows, lock: AbstractContextManager[bool]
    ) -> None:
        self._places, self._read, self._lock = places, read, lock
        self._copies = read(np.zeros(0, np.int64))
        self._read_count = self._copied = 0
        self._where: np.ndarray | None = None

    def preserve(self, places: np.ndarray) -> None:
        with self._lock:
            if self._where is None:
                self._where = self._unread()
            places = places[places < len(self._where)]
            places = np.unique(places[self._where[places] == _LIVE])
            first, last = self._copied, self._copied + len(places)
            if last > len(self._copies[0]):
                self._copies = [_grown(each, last) for each in self._copies]
            for copies, rows in zip(self._copies, self._read(places), strict=True):
                copies[first:last] = rows
            self._where[places], self._copied = np.arange(first, last) + _FIRST_COPY, last

    def read(self, count: int) -> list[np.ndarray]:
        """The next rows."""
        with self._lock:
            places = self._places_from(self._read_count, count)
            self._read_count += len(places)
            arrays = self._read(places)
            if self._where is not None:
                where, self._where[places] = self._where[places], _GONE
                copied = np.flatnonzero(where >= _FIRST_COPY)
                for rows, copies in zip(arrays, self._copies, strict=True):
                    rows[copied] = copies[where[copied] - _FIRST_COPY]
        return arrays

    def _unread(self) -> np.ndarray:
        places = self._places[self._read_count :]
        dtype = np.min_scalar_type(len(places) + _FIRST_COPY)
        if isinstance(places, range):
            where = np.full(places.stop, _GONE, dtype)
            where[places.start :] = _LIVE
        else:
            where = np.full(int(places.max(initial=0)) + 1, _GONE, dtype)
            where[places] = _LIVE
        return where

    def _places_from(self, start: int, count: int) -> np.ndarray:
        places = self._places[start : start + count]
        if isinstance(places, range):
            return np.arange(places.start, places.stop)
        return places.astype(np.int64)


def rows_at(array: Array, places: np.ndarray) -> np.ndarray:
    """A copy on the host."""
    return to_host(array.take(to_device(places, array_module(array)), axis=0))


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.zeros((max(size, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
