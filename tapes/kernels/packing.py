"""Sequences without their padding: step after step, and within a step the longest sequence first.

The sequences that are still running are then the first rows of each step.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array


def packed_order(lengths: Array) -> tuple[Array, Array, Array]:
    """The sequences, longest first; and each packed row's step, and its place in that order."""
    order = np.argsort(-lengths, kind="stable")
    steps, places = np.nonzero(np.arange(lengths.max(initial=0))[:, None] < lengths[order])
    return order, steps, places


class Packing(NamedTuple):
    """Where the rows of a padded `(steps, sequences, width)` array are once they are packed.

    An array of states has a row for each sequence's start, and then one after each packed row.
    Indices are slices where they can be, which spares copies.
    """

    key: Any  # the packed rows in the padded array
    shape: tuple[int, ...]  # what `key` selects, without the width
    order: Any  # the sequences, longest first
    starts: Array  # each step's first state, from the start on; then twice the number of states
    before: Any  # the state before each packed row
    last: Any  # each sequence's last state, in `order`

    def gather(self, padded: Array) -> Array:
        return np.ascontiguousarray(padded[self.key]).reshape(-1, padded.shape[-1])

    def scatter(self, rows: Array, padded: Array) -> None:
        """Write the rows to their places, and zeros to the padding."""
        if rows.size < padded.size:
            padded[...] = 0
        padded[self.key] = rows.reshape(*self.shape, -1)


def packing_of(steps: int, count: int, lengths: Array | None, backwards: bool) -> Packing:
    """If `backwards`, each sequence is packed from its own end."""
    if lengths is None:
        return _of_equal_lengths(steps, count, backwards)
    order, times, places = packed_order(lengths)
    sizes, lengths = np.bincount(times), lengths[order]
    starts = np.concatenate([[0, count], sizes, [0]]).cumsum()
    key = lengths[places] - 1 - times if backwards else times, order[places]
    last = starts[lengths] + np.arange(count)
    return Packing(key, times.shape, order, starts, starts[times] + places, last)


@functools.lru_cache(64)
def _of_equal_lengths(steps: int, count: int, backwards: bool) -> Packing:
    key, size = slice(None, None, -1 if backwards else 1), steps * count
    starts = np.minimum(np.arange(steps + 3), steps + 1) * count
    return Packing(key, (steps, count), slice(None), starts, slice(size), slice(size, None))
