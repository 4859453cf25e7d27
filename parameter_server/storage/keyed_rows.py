"""One shard's keys, each with a place in some arrays; and which of them leave, and when."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from parameter_server.storage.checkpoints import LAST_SEEN
from parameter_server.storage.partitions import Partitions, hashes
from parameter_server.storage.regions import GrowingArray, Region
from parameter_server.storage.row_sets import RowChanges, RowSet
from parameter_server.storage.sharding import Spread

NOTHING = np.zeros(0, np.int64)

_VACANT = np.iinfo(np.int32).max  # the last step of a place with no key
_FULLEST = 0.7  # of the index, which then grows by half
_FIRST_SIZE = 256
_SWEEPS = 64  # in a key's time to live; each reads four bytes a row
_SLACK = 16  # a full partition gives up this part of its rows, and so is seldom searched


@cache
def index_kernels() -> Any:
    from parameter_server.storage import index_kernels

    return index_kernels


class KeyChange(NamedTuple):
    """What a step would do to a set of keys."""

    step: int
    seen: np.ndarray  # places, those of the new keys included
    new_keys: np.ndarray
    new_places: np.ndarray
    leaving: np.ndarray  # places


class KeyedRows(RowSet):
    """Places differ between runs and shards, so nothing may depend on them.

    State, once open: the hash index; by place, the key, the last step that saw it and the
    `columns`; how many places were ever used, and which are vacant again; and the number of keys,
    in all and, under a limit, in each partition.
    """

    def __init__(
        self,
        name: str,
        index: str,
        prefix: str,
        columns: dict[str, np.ndarray],
        partitions: Partitions,
        steps_to_live: int | None,
        limit: int | None,
    ) -> None:
        """`columns` are empty arrays, by key in a checkpoint. `prefix` begins that of the steps."""
        self.name, self.index, self.changes = name, index, RowChanges()
        self.columns, self._prefix, self._partitions = columns, prefix, partitions
        self._steps_to_live, self._quota = steps_to_live, limit and limit // partitions.count

    def open(self, shard: int) -> None:
        self._tags = self._partitions.tags_on(shard)
        self.on_growth: Callable[..., None] = lambda *columns: None
        self.keys, self._last_seen = NOTHING, np.zeros(0, np.int32)
        self._growing = {
            "keys": GrowingArray(self.keys),
            "last_seen": GrowingArray(self._last_seen),
            "buckets": GrowingArray(np.zeros(0, np.uint64)),
        } | {key: GrowingArray(column) for key, column in self.columns.items()}
        self._is_seen = np.zeros(0, bool)  # all false between calls
        self._count = self._used = self._room = 0
        self._vacant, self._sizes = NOTHING, np.zeros(self._partitions.count, np.int64)
        self.buckets = np.zeros(0, np.uint64)
        self._reindex(_FIRST_SIZE)
        self._reserve(_FIRST_SIZE)

    def share(self, new_region: Callable[[], Region]) -> list[np.ndarray]:
        """Move the index, the keys and the columns to such regions, and return them."""
        arrays = {"buckets": self.buckets, "keys": self.keys} | self.columns
        self._growing |= {key: GrowingArray(array, new_region()) for key, array in arrays.items()}
        self.buckets = self._growing["buckets"].reserve(len(self.buckets))
        self._reserve(len(self.keys))
        return [self.buckets, self.keys, *self.columns.values()]

    # A step

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's place, or -1; and which of them have none."""
        return index_kernels().find(self.buckets, self.keys, keys)  # type: ignore[no-any-return]

    def vacancies(self, count: int) -> np.ndarray:
        """The places that the next keys will get. No lookup reaches them, so they can be filled."""
        end = self._used + max(count - len(self._vacant), 0)
        if end > len(self.keys):
            self._reserve(end + max(end // 16, min(end, 1 << 14)))
        fresh = np.arange(self._used, end)
        return np.concatenate([self._vacant[:count], fresh]) if len(self._vacant) else fresh

    def plan(
        self,
        step: int,
        seen: np.ndarray,
        new_keys: np.ndarray,
        new_places: np.ndarray,
        leaving: np.ndarray = NOTHING,
    ) -> KeyChange:
        """The change, with those who expire or are evicted added to `leaving`."""
        self.changes.touch(seen)
        change, lifetime = KeyChange(step, seen, new_keys, new_places, leaving), self._steps_to_live
        if lifetime and (step + 1) % max(lifetime // _SWEEPS, 1) == 0:
            stale = np.flatnonzero(self._last_seen[: self._used] <= max(step - lifetime, -_VACANT))
            change = _with_leaving(change, [stale[~self._among(stale, [seen, leaving])]])
        if self._quota:
            change = _with_leaving(change, self._evicted(change, self._quota))
        return change

    def size_after(self, change: KeyChange) -> int:
        return self._count + len(change.new_keys) - len(change.leaving)

    def apply(self, change: KeyChange) -> None:
        if len(change.new_keys):
            self._insert(change.new_keys, change.new_places)
        self._last_seen[change.seen] = change.step
        if len(places := change.leaving):
            keys = self.keys[places]
            self.changes.touch(places)
            self.changes.remove(keys)
            index_kernels().remove(self.buckets, keys, places)
            self._last_seen[places] = _VACANT
            self._vacant = np.concatenate([places, self._vacant])
            self._tally(keys, -1)

    def _evicted(self, change: KeyChange, quota: int) -> list[np.ndarray]:
        """From each partition that would be too full, the keys unseen longest, then by hash."""
        partitions, new = self._partitions, self._partitions.of(change.new_keys)
        sizes = self._sizes + np.bincount(new, minlength=partitions.count)
        if sizes.max() > quota:
            sizes -= self._histogram(self.keys[change.leaving])
        if not (full := np.flatnonzero(sizes > quota).tolist()):
            return []
        kept = quota - quota // _SLACK if partitions.count > 1 else quota
        members = [self._places_in(partition) for partition in full]
        old = np.concatenate(members)
        ranks = self._last_seen[old].astype(np.int64)
        ranks[self._among(old, [change.seen])] = change.step
        is_staying = ~self._among(old, [change.leaving])
        evicted, start = [], 0
        for partition, places in zip(full, members, strict=True):
            own, start = slice(start, start + len(places)), start + len(places)
            places, is_new = places[is_staying[own]], new == partition
            steps = np.append(ranks[own][is_staying[own]], np.full(is_new.sum(), change.step))
            excess = len(steps) - kept
            last = np.partition(steps, excess - 1)[excess - 1]
            tied, older = np.flatnonzero(steps == last), np.flatnonzero(steps < last)
            keys = np.append(self.keys[places], change.new_keys[is_new])
            chosen = np.append(older, tied[hashes(keys[tied]).argsort()[: excess - len(older)]])
            evicted.append(np.append(places, change.new_places[is_new])[chosen])
        return evicted

    def _places_in(self, partition: int) -> np.ndarray:
        tags, places = self._partitions.tags(partition), np.empty(self._sizes[partition], np.int64)
        index_kernels().places_between(self.buckets, tags[0], tags[-1], places)
        return places

    def _among(self, places: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
        """`np.isin`, at a cost that does not grow with the table."""
        if len(self._is_seen) < len(self.keys):
            self._is_seen = np.zeros(len(self.keys), bool)
        others = np.concatenate(groups)
        self._is_seen[others] = True
        found: np.ndarray = self._is_seen[places]
        self._is_seen[others] = False
        return found

    # Growing

    def _insert(self, keys: np.ndarray, places: np.ndarray) -> None:
        if self._count + len(keys) > self._room:
            self._reindex(int(1.5 * (self._count + len(keys)) / _FULLEST))
        index_kernels().insert(self.buckets, self.keys, keys, places)
        self._used += max(len(places) - len(self._vacant), 0)
        self._vacant = self._vacant[len(places) :]
        self._tally(keys, 1)

    def _tally(self, keys: np.ndarray, sign: int) -> None:
        self._count += sign * len(keys)
        if self._quota:
            self._sizes += sign * self._histogram(keys)

    def _histogram(self, keys: np.ndarray) -> np.ndarray:
        return np.bincount(self._partitions.of(keys), minlength=self._partitions.count)

    def _reindex(self, size: int) -> None:
        kernels = index_kernels()
        old, size = self.buckets[kernels.HEADER :], size + -size % kernels.LINE
        entries = old[old != 0]
        self.buckets = index = self._growing["buckets"].reserve(kernels.HEADER + size)
        index[kernels.HEADER :] = 0
        index[kernels.BUCKETS], index[kernels.FIRST_TAG] = size, self._tags.start
        index[kernels.SCALE] = (size << 32) // len(self._tags)
        kernels.refill(index, entries)
        self._room = int(size * _FULLEST)

    def _reserve(self, length: int) -> None:
        if length > _VACANT:
            raise MemoryError(f"{self.index} has too many keys for one shard. Use more servers.")
        with self.changes.lock:
            self.keys = self._growing["keys"].reserve(length)
            self._last_seen = self._growing["last_seen"].reserve(length)
            self._last_seen[self._used :] = _VACANT
            self.columns = {key: self._growing[key].reserve(length) for key in self.columns}
            self.buckets[index_kernels().PLACES] = length
            self.on_growth(*self.columns.values())

    # For checkpoints

    def __len__(self) -> int:
        return self._count

    def spread(self, ids: np.ndarray) -> Spread:
        return self._partitions.spread(ids)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.columns | {self._prefix + LAST_SEEN: self._last_seen}

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        keys: np.ndarray = self.keys[places]
        return keys

    def in_order(self, places: np.ndarray | None = None) -> np.ndarray:
        if places is None:
            places = np.flatnonzero(self._last_seen != _VACANT)
        else:
            places = places[self._last_seen[places] != _VACANT]
        return places[self.keys[places].argsort()]

    def place(self, ids: np.ndarray) -> np.ndarray:
        """The keys count as seen just before the first step."""
        places, absent = self.find(ids := np.ascontiguousarray(ids, np.int64))
        places[absent] = vacancies = self.vacancies(len(absent))
        self.apply(KeyChange(-1, places, ids[absent], vacancies, NOTHING))
        return places


def _with_leaving(change: KeyChange, more: Iterable[np.ndarray]) -> KeyChange:
    return change._replace(leaving=np.concatenate([change.leaving, *more]))
