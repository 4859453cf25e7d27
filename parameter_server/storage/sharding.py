"""Which shard holds what.

Dense weights lie end to end in one run of bytes, and each shard holds a slice of it, so a
worker's weights and deltas each cross as one array per shard. Tables are spread by row.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from parameter_server.optim.stepping import BLOCK
from tapes.devices import Array

_ALIGNMENT = 64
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
    """The flat elements of a weight from `start`, at byte `offset` of their shard's slice."""

    name: str
    start: int
    offset: int
    spec: WeightSpec

    def of(self, memory: Array) -> Array:
        return self.spec.at(memory, self.offset)


class Layout:
    """Where each dense weight lies in the bytes, and which slice and rows each shard holds."""

    def __init__(
        self,
        dense: Mapping[str, WeightSpec],
        tables: Mapping[str, WeightSpec],
        shards: int,
        *,
        split: bool,
    ) -> None:
        """With `split`, a weight may be cut between shards, at a multiple of `BLOCK` elements."""
        self.dense, self.tables, self.shards = dict(dense), dict(tables), shards
        self._split = split
        self._offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, spec in dense.items():
            self._offsets[name] = self.nbytes
            self.nbytes += spec.nbytes + -spec.nbytes % _ALIGNMENT
        cuts = [self._cut_near(self.nbytes * shard // shards) for shard in range(1, shards)]
        self.slices = [slice(*ends) for ends in pairwise([0, *cuts, self.nbytes])]
        self.pieces = [list(self._pieces_in(span)) for span in self.slices]

    def views(self, whole: Array) -> dict[str, Array]:
        """Each dense weight, as a view of a buffer of `nbytes` bytes."""
        return {name: spec.at(whole, self._offsets[name]) for name, spec in self.dense.items()}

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

    def _cut_near(self, position: int) -> int:
        """The nearest of all the places allowed, so that a later cut never precedes an earlier."""
        cuts = [self.nbytes]
        for name, spec in self.dense.items():
            start, block = self._offsets[name], BLOCK * spec.dtype.itemsize
            cuts.append(start)
            if self._split and start < position < start + spec.nbytes:
                below = position - (position - start) % block
                cuts += range(below, start + spec.nbytes, block)[:2]
        return min(cuts, key=lambda cut: abs(cut - position))

    def _pieces_in(self, span: slice) -> Iterator[Piece]:
        for name, spec in self.dense.items():
            offset, itemsize = self._offsets[name], spec.dtype.itemsize
            first, last = max(offset, span.start), min(offset + spec.nbytes, span.stop)
            if first < last:
                shape = ((last - first) // itemsize,) if self._split else spec.shape
                start = (first - offset) // itemsize
                yield Piece(name, start, first - span.start, WeightSpec(shape, spec.dtype))
