"""Blocks, the runs of rows that a stream decodes at once, and the cache that holds them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from workers.data import ragged
from workers.data.ragged import Column

_THREADS = 4  # they mostly wait for a store


class RowBlock(NamedTuple):
    """The rows from `first` up to `last` of a row group, which is decoded `size` rows at a time."""

    file: int
    group: int
    group_rows: int
    size: int
    first: int
    last: int

    @property
    def rows(self) -> int:
        return self.last - self.first


class BlockKey(NamedTuple):
    number: int  # of a block in its stream
    epoch: int = -1  # for which it is shuffled, if any


class Decoded:
    """A block's columns. The flat ones of a dtype are one matrix, so one call cuts them all."""

    def __init__(self, columns: Mapping[str, Column], order: np.ndarray | None = None) -> None:
        """With an `order`, the rows are shuffled now, while they are in the processor's cache."""
        flat: defaultdict[np.dtype[Any], dict[str, np.ndarray]] = defaultdict(dict)
        self.names, self.others = tuple(columns), {}
        for name, column in columns.items():
            column = column if order is None else ragged.take(column, order)
            if isinstance(column, np.ndarray) and column.ndim == 1:
                flat[column.dtype][name] = column
            else:
                self.others[name] = column
        self.layout = {dtype: tuple(some) for dtype, some in flat.items()}
        self.matrices = [np.stack(list(some.values())) for some in flat.values()]

    def take(self, rows: np.ndarray | slice) -> "DecodedRows":
        others = [ragged.take(column, rows) for column in self.others.values()]
        return DecodedRows(
            self.names, self.layout, [matrix[:, rows] for matrix in self.matrices], others
        )


class DecodedRows(NamedTuple):
    """Some rows of a decoded block."""

    names: tuple[str, ...]
    layout: dict[np.dtype[Any], tuple[str, ...]]  # the columns of each matrix
    matrices: list[np.ndarray]
    others: list[Column]


def join(parts: Sequence[DecodedRows]) -> dict[str, Any]:
    """A batch of new arrays."""
    (names, layout, *_), (_, layouts, matrices, others) = parts[0], zip(*parts, strict=True)
    if odd := [each for each in layouts if each != layout]:
        raise TypeError(f"A stream's blocks differ in their dtypes: {layout} and {odd[0]}.")
    batch: dict[str, Any] = dict.fromkeys(names)
    for some, cuts in zip(layout.values(), zip(*matrices, strict=True), strict=True):
        batch.update(zip(some, np.ascontiguousarray(np.concatenate(cuts, axis=1)), strict=True))
    rest = [name for name in names if batch[name] is None]
    batch.update(zip(rest, map(ragged.join, zip(*others, strict=True)), strict=True))
    return batch


class BlockCache:
    """Decodes blocks on threads, and holds each for as long as a slot wants it.

    One thread has all the blocks of a row group, which must be read in order.
    State: `_wanted`, the keys of each slot, and `_held`, the block of each of those keys.
    """

    def __init__(self, decode: Callable[[BlockKey], Decoded], blocks: Sequence[RowBlock]) -> None:
        self._decode, self._blocks = decode, blocks
        self._wanted: dict[int, list[BlockKey]] = {}
        self._held: dict[BlockKey, Future[Decoded]] = {}
        self._lock = threading.Lock()
        self._threads = [ThreadPoolExecutor(1, "tapefleet-reader") for _ in range(_THREADS)]

    def get(self, slot: int, needed: list[BlockKey], ahead: list[BlockKey]) -> list[Decoded]:
        """The `needed` blocks. Those `ahead` are started, and the slot's others are let go."""
        with self._lock:
            if self._wanted.get(slot) != (keys := needed + ahead):
                self._wanted[slot] = keys
                wanted = dict.fromkeys(chain.from_iterable(self._wanted.values()))
                self._held = {key: self._held.get(key) or self._start(key) for key in wanted}
            for key in needed:  # one that has failed is read again, so its error is raised here
                if self._held[key].done() and self._held[key].exception():
                    self._held[key] = self._start(key)
            futures = [self._held[key] for key in needed]
        return [future.result() for future in futures]

    def _start(self, key: BlockKey) -> Future[Decoded]:
        block = self._blocks[key.number]
        return self._threads[(block.file + block.group) % _THREADS].submit(self._decode, key)
