"""Taking rows from a table, and adding rows into one."""

from typing import TypeAlias

import numpy as np

from tapes.devices import Array, array_module
from tapes.devices.jit import kernel
from tapes.kernels.routine import Routine, may_compile, operand

_MANY_IDS = 1 << 10

ALL = slice(None)
Rows: TypeAlias = Array
"""`ALL`, or host ids that are in range."""


@Routine
def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, for ids that are in range. On a device others give some row, and no error."""
    return table.take(ids, axis=0)


@take_rows.register
def _take_rows(table: Array, ids: Array) -> Array:
    out = np.empty((*ids.shape, *table.shape[1:]), np.float32)
    _move_rows(table, ids.ravel(), out.reshape(ids.size, *table.shape[1:]), ALL)
    return out


@Routine
def move_rows(source: Array, taken: Rows, target: Array, placed: Rows) -> Array:
    """`target[placed] = source[taken]`, for a C-contiguous `target`."""
    xp = array_module(target)
    rows = source if isinstance(taken, slice) else source.take(xp.asarray(taken), axis=0)
    target[placed if isinstance(placed, slice) else xp.asarray(placed)] = rows
    return target


@move_rows.register
def _move_rows(source: Array, taken: Rows, target: Array, placed: Rows) -> Array:
    if source.ndim != 2 or not source.flags.c_contiguous:
        return move_rows.plain(source, taken, target, placed)
    from tapes.kernels.cpu.gather import copy_rows

    taken, placed = (
        None if isinstance(ids, slice) else np.ascontiguousarray(ids, np.int64)
        for ids in (taken, placed)
    )
    copy_rows(source, taken, target, placed)
    return target


def distinct(ids: Array, bound: int) -> tuple[Array, Array]:
    """`np.unique(ids, return_inverse=True)`, for flat host int64s from 0 to below `bound`."""
    bits = len(ids).bit_length()
    if len(ids) < _MANY_IDS or bound.bit_length() + bits > 63 or not may_compile.get():
        return np.unique(ids, return_inverse=True)
    keys = ids << bits | np.arange(len(ids))  # sorting values is far quicker than an argsort
    keys.sort()
    places = np.empty_like(keys)
    return keys[: _distinct_loop(keys, bits, places)], places


@kernel
def _distinct_loop(keys: Array, bits: int, places: Array) -> int:
    """Leaves the distinct ids at the start of `keys`, and returns their number."""
    count, last = 0, -1
    for key in keys:
        count += key >> bits != last
        keys[count - 1] = last = key >> bits
        places[key & ((1 << bits) - 1)] = count - 1
    return count


@Routine
def sum_by_id(rows: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, each the sum, in order, of the `rows` that carry its id."""
    xp = array_module(rows)
    table = xp.zeros((count, rows.shape[1]), rows.dtype)
    xp.add.at(table, ids, rows)
    return table


@sum_by_id.register
def _sum_by_id(rows: Array, ids: Array, count: int) -> Array:
    table = np.zeros((count, rows.shape[1]), np.float32)
    _sum_by_id_loop(operand(rows), operand(ids, dtype=np.int64), table)
    return table


@kernel
def _sum_by_id_loop(rows: Array, ids: Array, table: Array) -> None:
    for i in range(len(ids)):
        target = ids[i]
        for j in range(rows.shape[1]):
            table[target, j] += rows[i, j]
