"""The tuned form of `SPARSE_ROWS.combine`: one pass over two sorted runs of rows."""

import numpy as np

from tapes.devices import Array, read_only
from tapes.devices.jit import kernel


def merge_rows(left_ids: Array, left: Array, right_ids: Array, right: Array) -> tuple[Array, Array]:
    if left.shape[1:] != right.shape[1:]:
        raise ValueError(f"Rows of shapes {left.shape} and {right.shape} cannot be merged.")
    ids = np.empty(len(left_ids) + len(right_ids), np.int64)
    rows = np.empty((len(ids), left.shape[1]), left.dtype)
    operands = (left_ids, ids), (left, rows), (right_ids, ids), (right, rows)
    count = _merge(*(_operand(array, like.dtype) for array, like in operands), ids, rows)
    return ids[:count], rows[:count]


def _operand(array: Array, dtype: np.dtype) -> Array:
    """Always read-only, so that one compilation serves every transport."""
    return read_only(np.ascontiguousarray(array, dtype))


@kernel
def _merge(
    left_ids: Array, left: Array, right_ids: Array, right: Array, ids: Array, rows: Array
) -> int:
    i = j = count = 0
    while i < len(left_ids) or j < len(right_ids):
        from_left = j == len(right_ids) or (i < len(left_ids) and left_ids[i] <= right_ids[j])
        from_right = i == len(left_ids) or (j < len(right_ids) and right_ids[j] <= left_ids[i])
        ids[count] = left_ids[i] if from_left else right_ids[j]
        if from_left and from_right:
            for column in range(rows.shape[1]):
                rows[count, column] = left[i, column] + right[j, column]
        elif from_left:
            for column in range(rows.shape[1]):
                rows[count, column] = left[i, column]
        else:
            for column in range(rows.shape[1]):
                rows[count, column] = right[j, column]
        i, j, count = i + from_left, j + from_right, count + 1
    return count
