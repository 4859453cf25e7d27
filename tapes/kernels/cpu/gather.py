"""Copying, summing and merging rows. This module imports Numba, so import it late."""

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, prefetch
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, address_of, load_up_to, store_up_to

_AHEAD = 16  # rows being prefetched at a time, as each one misses every cache
_SHARE = 1 << 15  # elements that are worth a thread
_IDS = any_c_array(1, "int64")


@kernel(no_cpython_wrapper=True)
def _copy_range(
    first: int, last: int, source: Array, taken: Array, target: Array, placed: Array
) -> None:
    for i in range(first, last):
        if i + _AHEAD < len(taken):
            start = np.int64(source.ctypes.data) + taken[i + _AHEAD] * source.strides[0]
            for line in range(0, min(source.strides[0], 512), 64):
                prefetch(start + line)
        row = np.uint64(taken[i] if len(taken) else i)
        place = np.uint64(placed[i] if len(placed) else i)
        for j in range(np.uint64(source.shape[1])):
            target[place, j] = source[row, j]


@kernel(signature=f"void({any_c_array(2)}, {_IDS}, float32[:, ::1], {_IDS}, int64)")
def copy_rows(source: Array, taken: Array, target: Array, placed: Array, count: int) -> None:
    """`target[placed] = source[taken]`, for `count` rows. No ids stand for all rows, in order."""
    parallel_for(_copy_range, count, _SHARE // source.shape[1], (source, taken, target, placed))


@kernel(no_cpython_wrapper=True)
def _columns_range(first: int, last: int, wide: Array, parts: Array, is_joining: bool) -> None:
    at = address_of(wide) + first * wide.shape[1] * FLOAT
    for row in range(first, last):
        for part in range(len(parts)):
            width = parts[part, 1]
            own = parts[part, 0] + row * width * FLOAT
            source, target = (own, at) if is_joining else (at, own)
            for j in range(0, width, WIDTH):
                values = load_up_to(source + j * FLOAT, width - j)
                store_up_to(target + j * FLOAT, values, width - j)
            at += width * FLOAT


@kernel(signature=f"void({any_c_array(2)}, int64[:, ::1], boolean)")
def copy_columns(wide: Array, parts: Array, is_joining: bool) -> None:
    """Between `wide` and the matrices that it joins: a row of `parts` is an address and a width."""
    parallel_for(_columns_range, len(wide), _SHARE // wide.shape[1], (wide, parts, is_joining))


@kernel(no_cpython_wrapper=True)
def _sum_range(first: int, last: int, rows: Array, ids: Array, table: Array) -> None:
    """A thread goes through all the ids, and takes those of its own part of the table."""
    flat, width = table.reshape(-1), rows.shape[1]
    for j in range(np.uint64(first * width), np.uint64(last * width)):
        flat[j] = 0
    own, count = np.empty(len(ids) + 1, np.uint64), 0
    for i in range(len(ids)):  # with no branch, which would be mispredicted half of the time
        own[count] = i
        count += (first <= ids[i]) & (ids[i] < last)
    for i in own[:count]:
        target = np.uint64(ids[i])
        for j in range(np.uint64(width)):
            table[target, j] += rows[i, j]


@kernel(signature=f"void({any_c_array(2)}, {_IDS}, float32[:, ::1])")
def sum_rows(rows: Array, ids: Array, table: Array) -> None:
    grain = _SHARE * len(table) // (rows.size + table.size)
    parallel_for(_sum_range, len(table), grain, (rows, ids, table))


@kernel(signature=f"void({any_c_array(2)}, {_IDS}, float32[:, ::1], int32[:, ::1])")
def argmax_rows(rows: Array, ids: Array, maxima: Array, winners: Array) -> None:
    """`winners` starts as `len(rows)`, and `maxima` as anything."""
    for i in range(len(ids)):
        target = np.uint64(ids[i])
        is_first = winners[target, 0] == len(rows)
        for j in range(np.uint64(rows.shape[1])):
            value, best = rows[i, j], maxima[target, j]
            wins = is_first | ((best == best) & (not value <= best))
            maxima[target, j] = value if wins else best
            winners[target, j] = np.int32(i) if wins else winners[target, j]


@kernel(no_cpython_wrapper=True)
def _merge_range(
    first: int, last: int, left: Array, right: Array, sources: Array, merged: Array
) -> None:
    for row in range(np.uint64(first), np.uint64(last)):
        i, j = sources[row, 0], sources[row, 1]
        if i >= 0 and j >= 0:
            for column in range(np.uint64(merged.shape[1])):
                merged[row, column] = left[i, column] + right[j, column]
        else:
            side, at = left if j < 0 else right, np.uint64(max(i, j))
            for column in range(np.uint64(merged.shape[1])):
                merged[row, column] = side[at, column]


@kernel
def merge_rows(
    left_ids: Array, left: Array, right_ids: Array, right: Array, ids: Array, merged: Array
) -> int:
    """Merge two sorted runs of ids, and then their rows. Returns the number of rows written."""
    sources = np.empty((len(ids), 2), np.int64)  # each row's place on either side, or -1
    i = j = count = 0
    beyond = np.iinfo(np.int64).max
    while i + j < len(ids):
        ours = left_ids[np.uint64(i)] if i < len(left_ids) else beyond
        theirs = right_ids[np.uint64(j)] if j < len(right_ids) else beyond
        from_left = (ours <= theirs) & (i < len(left_ids))
        from_right = (theirs <= ours) & (j < len(right_ids))
        ids[count] = min(ours, theirs)
        sources[count, 0], sources[count, 1] = (i + 1) * from_left - 1, (j + 1) * from_right - 1
        i, j, count = i + from_left, j + from_right, count + 1
    parallel_for(
        _merge_range, count, _SHARE // max(left.shape[1], 1), (left, right, sources, merged)
    )
    return count
