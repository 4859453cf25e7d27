"""Merging streams of rows that are sorted by id: those of several shards, or of a chain."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class RowBatch(NamedTuple):
    """Rising ids, and each array's rows for them. With no arrays, the ids are of removed rows."""

    ids: np.ndarray
    arrays: list[np.ndarray] | None

    def select(self, which: slice | np.ndarray) -> "RowBatch":
        return RowBatch(self.ids[which], self.arrays and [each[which] for each in self.arrays])


def merged(streams: Iterable[Iterable[RowBatch]]) -> Iterator[RowBatch]:
    """One stream in the order of ids. For an id in several, the last of them decides."""
    sources = [(batch for batch in stream if len(batch.ids)) for stream in streams]
    heads = {source: batch for source in sources if (batch := next(source, None))}
    while heads:
        last = min(batch.ids[-1] for batch in heads.values())  # no stream has more up to here
        ready = []
        for source, batch in list(heads.items()):
            count = int(np.searchsorted(batch.ids, last, "right"))
            if count:
                ready.append(batch.select(slice(count)))
            if count < len(batch.ids):
                heads[source] = batch.select(slice(count, None))
            elif following := next(source, None):
                heads[source] = following
            else:
                del heads[source]
        if joined := _joined(ready):
            yield joined


def _joined(batches: list[RowBatch]) -> RowBatch | None:
    """None if no row is left."""
    held = [batch.arrays for batch in batches if batch.arrays is not None]
    if len(batches) == 1 or not held:
        return batches[0] if held else None
    ids = np.concatenate([batch.ids for batch in batches])
    has_row = np.concatenate([np.full(len(each.ids), each.arrays is not None) for each in batches])
    order = np.argsort(ids, kind="stable")
    is_last = np.append(ids[order[1:]] != ids[order[:-1]], True)
    chosen = order[is_last & has_row[order]]
    rows = (np.cumsum(has_row) - 1)[chosen]
    arrays = [np.concatenate(parts).take(rows, axis=0) for parts in zip(*held, strict=True)]
    return RowBatch(ids[chosen], arrays) if len(chosen) else None
