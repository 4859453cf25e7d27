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
        """For each shard: which of `ids` it holds, and what its `place` takes for them."""

    def arrays(self) -> dict[str, Array]:
        """By key in a checkpoint, the arrays with a row at each place, apart from the ids."""

    def ids_at(self, places: np.ndarray) -> np.ndarray: ...

    def in_order(self, places: np.ndarray | None = None) -> np.ndarray:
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

    def remove(self, ids: np.ndarray) -> None:
        if len(ids):
            self._removed.append(np.array(ids, np.int64))

    def counts(self) -> tuple[int, int]:
        """How many places were touched, and how many ids removed."""
        return int(np.count_nonzero(self._is_touched)), sum(map(len, self._removed))

    def take(self) -> tuple[np.ndarray, np.ndarray]:
        """The places touched and the ids removed, which are then forgotten."""
        touched, removed = self._is_touched, self._removed
        self._is_touched, self._removed = np.zeros(len(touched), bool), []
        return _narrow(np.flatnonzero(touched)), np.concatenate([np.zeros(0, np.int64), *removed])


class RowSnapshot:
    """Rows as they were at one step, read by one thread while another trains.

    A row is copied only if it is about to change and has not been read yet.
    State: the places in the order of reading; whether each is still to be read from the live
    arrays; and the copies, with each place's number among them, from 1.
    """

    def __init__(
        self, places: np.ndarray, read: ReadRows, lock: AbstractContextManager[bool]
    ) -> None:
        self._places, self._read = _narrow(places), read
        self._is_unread = np.zeros(int(places.max(initial=0)) + 1, bool)
        self._is_unread[self._places] = True
        self._numbers = np.zeros(len(self._is_unread), np.min_scalar_type(len(places)))
        self._copies, self._copied = read(places[:0]), 0
        self._lock = lock

    def preserve(self, places: np.ndarray) -> None:
        with self._lock:
            places = places[places < len(self._is_unread)]
            places = np.unique(places[self._is_unread[places]])
            first, last = self._copied, self._copied + len(places)
            if last > len(self._copies[0]):
                self._copies = [_grown(each, last) for each in self._copies]
            for copies, rows in zip(self._copies, self._read(places), strict=True):
                copies[first:last] = rows
            self._is_unread[places], self._numbers[places] = False, np.arange(first, last) + 1
            self._copied = last

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Each row can be read once."""
        places = self._places[start:stop].astype(np.int64)
        with self._lock:
            arrays, numbers = self._read(places), self._numbers[places]
            copied = np.flatnonzero(numbers)
            for rows, copies in zip(arrays, self._copies, strict=True):
                rows[copied] = copies[numbers[copied] - 1]
            self._is_unread[places] = False
        return arrays


def rows_at(array: Array, places: np.ndarray) -> np.ndarray:
    """A copy on the host."""
    return to_host(array.take(to_device(places, array_module(array)), axis=0))


def _narrow(places: np.ndarray) -> np.ndarray:
    """In 64 bits, the places of a narrow table's rows would be a large part of its size."""
    return places.astype(np.min_scalar_type(places.max(initial=0)), copy=False)


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.zeros((max(size, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
