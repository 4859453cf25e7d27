"""Blocks, the runs of rows that a stream decodes at once, and the cache that holds them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from workers.data import ragged
from workers.data.ragged import Column

_THREADS = 4  # they mostly wait for a store


class Block(NamedTuple):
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


class Decoded:
    """A block's columns. The flat ones of a dtype are one matrix, so one call takes their rows."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        flat: defaultdict[np.dtype[Any], dict[str, np.ndarray]] = defaultdict(dict)
        self.names, self.others = tuple(columns), {}
        for name, column in columns.items():
            if isinstance(column, np.ndarray) and column.ndim == 1 and not column.dtype.hasobject:
                flat[column.dtype][name] = column
            else:
                self.others[name] = column
        self.layout = {dtype: tuple(some) for dtype, some in flat.items()}
        self.matrices = [np.stack(list(some.values())).T.copy() for some in flat.values()]

    def take(self, rows: np.ndarray) -> list[Column]:
        return [ragged.take(column, rows) for column in (*self.matrices, *self.others.values())]

    def batch(self, parts: Sequence[list[Column]]) -> dict[str, Any]:
        """Join what was taken from blocks like this one."""
        joined: Any = map(ragged.join, zip(*parts, strict=True))
        batch = dict.fromkeys(self.names)
        for names in self.layout.values():
            batch.update(zip(names, next(joined).T.copy(), strict=True))
        batch.update(zip(self.others, joined, strict=True))
        return batch


class BlockCache:
    """Decodes blocks on threads, and keeps the `room` rows that were last asked for.

    One thread has all the blocks of a row group, which must be read in order.
    State: `_held`, by block and least recent first, and `_rows`, the sum of their rows.
    """

    def __init__(self, decode: Callable[[Block], Decoded], room: int) -> None:
        self._decode, self._room = decode, room
        self._held: dict[Block, Future[Decoded]] = {}
        self._rows = 0
        self._lock = threading.Lock()
        self._threads = [ThreadPoolExecutor(1, "tapefleet-reader") for _ in range(_THREADS)]

    def request(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._future(block, is_needed=False)

    def get(self, block: Block) -> Decoded:
        return self._future(block, is_needed=True).result()

    def _future(self, block: Block, *, is_needed: bool) -> Future[Decoded]:
        """A block that failed is read again when it is needed, so the error is raised there."""
        with self._lock:
            if (future := self._held.pop(block, None)) is None:
                self._rows += block.rows
            elif is_needed and future.done() and future.exception():
                future = None
            if future is None:
                thread = self._threads[(block.file + block.group) % _THREADS]
                future = thread.submit(self._decode, block)
            self._held[block] = future
            while self._rows > self._room and len(self._held) > 1:
                oldest = next(iter(self._held))
                self._rows -= oldest.rows
                del self._held[oldest]
            return future
