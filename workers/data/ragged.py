"""Columns whose rows are lists of any length."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Ragged(NamedTuple):
    """Lists laid end to end. `offsets` has each row's start, as `EmbeddingBag` takes them."""

    values: np.ndarray
    offsets: np.ndarray


Column: TypeAlias = np.ndarray | Ragged


def checked(name: str, column: Ragged) -> Ragged:
    values, offsets = map(np.asarray, column)
    if values.ndim and offsets.ndim == 1 and offsets.dtype.kind in "iu":
        edges = np.append(offsets.astype(np.int64), len(values))
        if edges[0] == 0 and np.diff(edges).min(initial=0) == 0:
            return Ragged(values, edges[:-1])
    raise ValueError(
        f"The offsets of column {name!r} must be each row's start: integers that rise from 0 to "
        "at most the number of values."
    )


def from_lengths(values: np.ndarray, lengths: np.ndarray) -> Ragged:
    return Ragged(values, np.cumsum(lengths, dtype=np.int64) - lengths)


def take(column: Column, rows: np.ndarray | slice) -> Column:
    """Those rows: new arrays, or views for a slice."""
    if not isinstance(column, Ragged):
        return column[rows] if isinstance(rows, slice) else column.take(rows, axis=0)
    values, offsets = column
    if isinstance(rows, slice):
        start, stop = offsets[rows.start], offsets[rows.stop] if rows.stop < len(offsets) else None
        return Ragged(values[start:stop], offsets[rows] - start)
    starts = offsets[rows]
    ends = np.where(rows + 1 < len(offsets), offsets.take(rows + 1, mode="clip"), len(values))
    lengths = ends - starts
    new = np.cumsum(lengths) - lengths
    places = np.repeat(starts - new, lengths) + np.arange(lengths.sum())
    return Ragged(values.take(places, axis=0), new)


def join(parts: Sequence[Column]) -> Column:
    """The rows of all the parts, which are of one kind."""
    lists = [part for part in parts if isinstance(part, Ragged)]
    if not lists:
        return _concatenate(parts)
    offsets, start = [], 0
    for part in lists:
        offsets.append(part.offsets + start)
        start += len(part.values)
    return Ragged(_concatenate([part.values for part in lists]), np.concatenate(offsets))


def _concatenate(arrays: Sequence[Any]) -> np.ndarray:
    """Unlike dtypes are joined as objects, where NumPy might make floats of ids."""
    is_mixed = len({array.dtype for array in arrays}) > 1
    return np.concatenate(arrays, dtype=object if is_mixed else None)
