"""Which shard holds what.

Dense weights lie end to end in one run of bytes. Neighbours form a bucket, and each shard holds a
span of every bucket, which crosses as one array. So whichever layers are on their way, all the
shards' links carry them. Tables are spread by row.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from parameter_server.optim.stepping import BLOCK
from tapes.devices import Array
from tapes.nn.keyed_tables import InitialRows, Retention

_ALIGNMENT = 64
_MOST_BUCKETS = 16
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

Allocate: TypeAlias = Callable[[int], Array]  # that many zeroed bytes, which peers read cheaply
Spread: TypeAlias = list[tuple[np.ndarray | slice, np.ndarray]]


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def at(self, buffer: Array, offset: int = 0) -> Array:
        """Such an array, as a view of a buffer of bytes."""
        if isinstance(buffer, np.ndarray):
            return np.ndarray(self.shape, self.dtype, buffer, offset)
        return buffer[offset : offset + self.nbytes].view(self.dtype).reshape(self.shape)


class Piece(NamedTuple):
    """The flat elements of a weight from `start`, at byte `offset` of the run of bytes."""

    name: str
    start: int
    offset: int
    spec: WeightSpec
    bucket: int = 0

    def of(self, memory: Array) -> Array:
        return self.spec.at(memory, self.offset)


class Layout:
    """Where each dense weight lies in the bytes, and which bytes and rows each shard holds.

    A bucket has the weights `names[bucket]` in the bytes `bounds[bucket]`, of which a shard holds
    `spans[shard][bucket]`.
    """

    def __init__(
        self,
        dense: Mapping[str, WeightSpec],
        tables: Mapping[str, WeightSpec],
        shards: int,
        *,
        split: bool,
        bucket_bytes: int | None = None,
        dynamic: Mapping[str, tuple[Retention, InitialRows]] | None = None,
    ) -> None:
        """With `split`, a weight may be cut between shards, at a multiple of `BLOCK` elements.

        A bucket has at least `bucket_bytes`, but for the first. With None there is only one.
        `dynamic` has the settings of those `tables` that are keyed by raw ids.
        """
        self.dynamic = dict(dynamic or {})
        self.dense, self.tables, self.shards = dict(dense), dict(tables), shards
        self.split = split
        self._offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, spec in dense.items():
            self._offsets[name] = self.nbytes
            self.nbytes += spec.nbytes + -spec.nbytes % _ALIGNMENT
        self.names = self._group(bucket_bytes) if bucket_bytes and dense else [list(dense)]
        self.buckets = len(self.names)
        self.bucket_of = {name: n for n, names in enumerate(self.names) for name in names}
        self.spans: list[list[slice]] = [[] for _ in range(shards)]
        self.pieces: list[list[Piece]] = [[] for _ in range(shards)]
        starts = [self._offsets[names[0]] for names in self.names[1:]]
        self.bounds = [slice(*ends) for ends in pairwise([0, *starts, self.nbytes])]
        for bucket, bounds in enumerate(self.bounds):
            self._share_out(bucket, bounds.start, bounds.stop)

    def recut(self, shards: int, bucket_bytes: int | None) -> "Layout":
        """The same weights in the same bytes, with other shards and buckets."""
        return Layout(
            self.dense,
            self.tables,
            shards,
            split=self.split,
            bucket_bytes=bucket_bytes,
            dynamic=self.dynamic,
        )

    def views(self, whole: Array) -> dict[str, Array]:
        """Each dense weight, as a view of a buffer of `nbytes` bytes."""
        return {name: spec.at(whole, self._offsets[name]) for name, spec in self.dense.items()}

    def bucket_views(self, bucket: int, memory: Array) -> dict[str, Array]:
        """Each weight of a bucket, as a view of a buffer that has only that bucket's bytes."""
        names, start = self.names[bucket], self.bounds[bucket].start
        return {name: self.dense[name].at(memory, self._offsets[name] - start) for name in names}

    def table_spec(self, name: str) -> WeightSpec:
        """The shape of one shard's part of a table."""
        (rows, *width), dtype = self.tables[name]
        return WeightSpec((-(-rows // self.shards), *width), dtype)

    def spread(self, ids: np.ndarray) -> Spread:
        """For each shard: which of `ids` it holds, and their places in its part of the table.

        Each run of `shards` ids goes one to each shard, starting from a shard picked by a hash. So
        neither neighbouring ids nor ids at a stride pile up, and places need no lookup table.
        """
        if self.shards == 1:
            return [(slice(None), ids)]
        places = ids // self.shards
        turned = ids + self._rotation(places)
        owners = turned - turned // self.shards * self.shards  # NumPy's % is far slower
        held = [np.flatnonzero(owners == shard) for shard in range(self.shards)]
        return [(which, places[which]) for which in held]

    def ids_at(self, shard: int, places: np.ndarray) -> np.ndarray:
        """The inverse of `spread`. The last place may hold an id beyond the table's end."""
        ids: np.ndarray = places * self.shards + (shard - self._rotation(places)) % self.shards
        return ids

    @staticmethod
    def _rotation(places: np.ndarray) -> np.ndarray:
        return ((places.astype(np.uint64) * _GOLDEN_RATIO) >> np.uint64(40)).astype(np.int64)

    def _group(self, least: int) -> list[list[str]]:
        """From the last weight on, as the backward pass goes. What is left over is quick to send,
        and it is what the end of a step and the start of the next wait for.
        """
        least, stop = max(least, -(-self.nbytes // _MOST_BUCKETS)), self.nbytes
        groups: list[list[str]] = [[]]
        for name in reversed(self.dense):
            groups[-1].append(name)
            if stop - self._offsets[name] >= least:
                stop = self._offsets[name]
                groups.append([])
        return [group[::-1] for group in reversed(groups) if group]

    def _share_out(self, bucket: int, start: int, stop: int) -> None:
        even = (start + (stop - start) * shard // self.shards for shard in range(1, self.shards))
        cuts = [self._cut_near(position, bucket, stop) for position in even]
        spans = [slice(*ends) for ends in pairwise([start, *cuts, stop])]
        if bucket:  # weights that stay whole make uneven spans: the least loaded takes the longest
            spans.sort(key=_length, reverse=True)
        by_load = sorted(range(self.shards), key=lambda n: sum(map(_length, self.spans[n])))
        for shard, span in zip(by_load, spans, strict=True):
            self.spans[shard].append(span)
            self.pieces[shard] += self._pieces_in(span, bucket)

    def _cut_near(self, position: int, bucket: int, stop: int) -> int:
        """The nearest of all the places allowed, so that a later cut never precedes an earlier."""
        cuts = [stop]
        for name in self.names[bucket]:
            spec = self.dense[name]
            start, block = self._offsets[name], BLOCK * spec.dtype.itemsize
            cuts.append(start)
            if self.split and start < position < start + spec.nbytes:
                below = position - (position - start) % block
                cuts += range(below, start + spec.nbytes, block)[:2]
        return min(cuts, key=lambda cut: abs(cut - position))

    def _pieces_in(self, span: slice, bucket: int) -> Iterator[Piece]:
        for name in self.names[bucket]:
            spec = self.dense[name]
            offset, itemsize = self._offsets[name], spec.dtype.itemsize
            first, last = max(offset, span.start), min(offset + spec.nbytes, span.stop)
            if first < last:
                shape = ((last - first) // itemsize,) if self.split else spec.shape
                start = (first - offset) // itemsize
                yield Piece(name, start, first, WeightSpec(shape, spec.dtype), bucket)


def _length(span: slice) -> int:
    return int(span.stop - span.start)
