"""Gathering, summing and merging rows by id."""

import numpy as np

from tapes.devices import Array, on_host, read_only
from tapes.devices.jit import kernel
from tapes.kernels import rows
from tapes.kernels.cpu.operands import operand
from tapes.kernels.rows import ALL, Rows

# These two take ids first.
rows.distinct.dtype = rows.merge_rows.dtype = np.dtype(np.int64)
rows.distinct.least_size, rows.merge_rows.least_size = 1 << 10, 0


@rows.take_rows.register_cpu
def take_rows(table: Array, ids: Array) -> Array:
    out = np.empty((*ids.shape, *table.shape[1:]), np.float32)
    move_rows(table, ids.ravel(), out.reshape(ids.size, *table.shape[1:]), ALL)
    return out


@rows.move_rows.register_cpu
def move_rows(source: Array, taken: Rows, target: Array, placed: Rows) -> Array:
    if source.ndim != 2 or not source.flags.c_contiguous:
        return rows.move_rows.plain(source, taken, target, placed)
    from tapes.kernels.cpu.gather import copy_rows

    taken, placed = (
        None if isinstance(ids, slice) else np.ascontiguousarray(ids, np.int64)
        for ids in (taken, placed)
    )
    copy_rows(source, taken, target, placed)
    return target


@rows.sum_by_id.register_cpu
def sum_by_id(rows: Array, ids: Array, count: int) -> Array:
    table = np.zeros((count, rows.shape[1]), np.float32)
    _sum_by_id_loop(operand(rows), operand(ids, dtype=np.int64), table)
    return table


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
    count = _merge_rows_loop(*operands, ids, merged)
    return ids[:count], merged[:count]


@kernel
def _sum_by_id_loop(rows: Array, ids: Array, table: Array) -> None:
    for i in range(len(ids)):
        target = ids[i]
        for j in range(rows.shape[1]):
            table[target, j] += rows[i, j]


@kernel
def _distinct_loop(keys: Array, bits: int, inverse: Array) -> int:
    """Leaves the distinct ids at the start of `keys`, and returns their number."""
    count, last = 0, -1
    for key in keys:
        count += key >> bits != last
        keys[count - 1] = last = key >> bits
        inverse[key & ((1 << bits) - 1)] = count - 1
    return count


@kernel
def _merge_rows_loop(
    left_ids: Array, left: Array, right_ids: Array, right: Array, ids: Array, merged: Array
) -> int:
    """One pass over both sorted runs. Returns the number of rows written."""
    i = j = count = 0
    while i < len(left_ids) or j < len(right_ids):
        from_left = j == len(right_ids) or (i < len(left_ids) and left_ids[i] <= right_ids[j])
        from_right = i == len(left_ids) or (j < len(right_ids) and right_ids[j] <= left_ids[i])
        ids[count] = left_ids[i] if from_left else right_ids[j]
        if from_left and from_right:
            for column in range(merged.shape[1]):
                merged[count, column] = left[i, column] + right[j, column]
        elif from_left:
            for column in range(merged.shape[1]):
                merged[count, column] = left[i, column]
        else:
            for column in range(merged.shape[1]):
                merged[count, column] = right[j, column]
        i, j, count = i + from_left, j + from_right, count + 1
    return count
