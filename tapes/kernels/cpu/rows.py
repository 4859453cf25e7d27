"""Gathering, summing and merging rows by id."""

from functools import cache
from typing import Any

import numpy as np

from tapes.devices import Array, on_host, read_only
from tapes.devices.jit import kernel
from tapes.kernels import rows
from tapes.kernels.rows import ALL, Rows

# These two take ids first.
rows.distinct.dtype = rows.merge_rows.dtype = np.dtype(np.int64)
rows.distinct.least_size, rows.merge_rows.least_size = 1 << 10, 0

_IN_ORDER = np.zeros(0, np.int64)


@cache
def _kernels() -> Any:
    from tapes.kernels.cpu import gather

    return gather


@rows.take_rows.register_cpu
def take_rows(table: Array, ids: Array) -> Array:
    out = np.empty((*ids.shape, *table.shape[1:]), np.float32)
    move_rows(table, ids.ravel(), out.reshape(ids.size, *table.shape[1:]), ALL)
    return out


@rows.move_rows.register_cpu
def move_rows(source: Array, taken: Rows, target: Array, placed: Rows) -> Array:
    if source.ndim != 2 or not source.flags.c_contiguous:
        return rows.move_rows.plain(source, taken, target, placed)
    count = len(source if isinstance(taken, slice) else taken)
    _kernels().copy_rows(source, _as_ids(taken), target, _as_ids(placed), count)
    return target


def _as_ids(ids: Rows) -> Array:
    return _IN_ORDER if isinstance(ids, slice) else np.ascontiguousarray(ids, np.int64)


@rows.sum_by_id.register_cpu
def sum_by_id(rows: Array, ids: Array, count: int) -> Array:
    table = np.empty((count, rows.shape[1]), np.float32)
    _kernels().sum_rows(np.ascontiguousarray(rows), _as_ids(ids), table)
    return table


@rows.argmax_by_id.register_cpu
def argmax_by_id(rows: Array, ids: Array, count: int) -> Array:
    winners = np.full((count, rows.shape[1]), len(rows), np.int32)
    maxima = np.empty(winners.shape, np.float32)
    _kernels().argmax_rows(np.ascontiguousarray(rows), _as_ids(ids), maxima, winners)
    return winners


@rows.distinct.register_cpu
def distinct(ids: Array, bound: int) -> tuple[Array, Array]:
    bits = len(ids).bit_length()
    if bound.bit_length() + bits > 63:
        return rows.distinct.plain(ids, bound)
    keys = ids << bits | np.arange(len(ids))  # sorting values is far quicker than an argsort
    keys.sort()
    inverse = np.empty_like(keys)
    return keys[: _distinct_loop(keys, bits, inverse)], inverse


@rows.merge_rows.register_cpu
def merge_rows(left_ids: Array, left: Array, right_ids: Array, right: Array) -> tuple[Array, Array]:
    is_float_matrix = on_host(left) and left.ndim == 2 and left.dtype.char in "fd"
    if not is_float_matrix or left.shape[1:] != right.shape[1:]:
        return rows.merge_rows.plain(left_ids, left, right_ids, right)
    ids = np.empty(len(left_ids) + len(right_ids), np.int64)
    merged = np.empty((len(ids), left.shape[1]), left.dtype)
    given = (left_ids, ids), (left, merged), (right_ids, ids), (right, merged)
    # Always read-only, so that one compilation serves every transport.
    operands = (read_only(np.ascontiguousarray(array, like.dtype)) for array, like in given)
    count = _kernels().merge_rows(*operands, ids, merged)
    return ids[:count], merged[:count]


@kernel
def _distinct_loop(keys: Array, bits: int, inverse: Array) -> int:
    """Leaves the distinct ids at the start of `keys`, and returns their number."""
    count, last = 0, -1
    for key in keys:
        count += key >> bits != last
        keys[count - 1] = last = key >> bits
        inverse[key & ((1 << bits) - 1)] = count - 1
    return count
