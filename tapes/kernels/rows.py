"""Rows of a table by id: gathering, scattering, summing and merging them."""

from typing import TypeAlias

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

ALL = slice(None)
Rows: TypeAlias = Array
"""`ALL`, or host ids that are in range."""


@Routine
def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, for ids that are in range. On a device others give some row, and no error."""
    return table.take(ids, axis=0)


@Routine
def move_rows(source: Array, taken: Rows, target: Array, placed: Rows) -> Array:
    """`target[placed] = source[taken]`, for a C-contiguous `target`."""
    xp = array_module(target)
    rows = source if isinstance(taken, slice) else source.take(xp.asarray(taken), axis=0)
    target[placed if isinstance(placed, slice) else xp.asarray(placed)] = rows
    return target


@Routine
def distinct(ids: Array, bound: int) -> tuple[Array, Array]:
    """`np.unique(ids, return_inverse=True)`, for flat host int64s from 0 to below `bound`."""
    return np.unique(ids, return_inverse=True)


@Routine
def sum_by_id(rows: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, each the sum, in order, of the `rows` that carry its id."""
    xp = array_module(rows)
    table = xp.zeros((count, rows.shape[1]), rows.dtype)
    xp.add.at(table, ids, rows)
    return table


@Routine
def argmax_by_id(rows: Array, ids: Array, count: int) -> Array:
    """For each id and column, the first of its rows that is largest or NaN; or else `len(rows)`."""
    xp, (length, width) = array_module(rows), rows.shape
    maxima = xp.full((count, width), -np.inf, rows.dtype)
    xp.maximum.at(maxima, ids, rows)
    positions = xp.arange(length, dtype=np.int32)[:, None]
    winners = xp.full((count, width), length, np.int32)
    xp.minimum.at(winners, ids, xp.where((rows == maxima[ids]) | (rows != rows), positions, length))
    return winners


@Routine
def merge_rows(left_ids: Array, left: Array, right_ids: Array, right: Array) -> tuple[Array, Array]:
    """The ids and rows of the sum of two sets of rows. Ids are sorted, distinct and on the host."""
    if left.shape[1:] != right.shape[1:]:
        raise ValueError(f"Rows of shapes {left.shape} and {right.shape} cannot be merged.")
    xp, ids = array_module(left), np.union1d(left_ids, right_ids).astype(np.int64, copy=False)
    merged = xp.full((len(ids), *left.shape[1:]), -0.0, left.dtype)  # -0.0 + x has x's bits
    merged[xp.asarray(ids.searchsorted(left_ids))] = left
    merged[xp.asarray(ids.searchsorted(right_ids))] += right
    return ids, merged
