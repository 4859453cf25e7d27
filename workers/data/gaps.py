"""How a gap (a missing value) is marked, and how integers keep every bit beside one.

A gap is NaN among numbers and truth values, NaT among times, and None elsewhere. Floats cannot
tell whole numbers past 2**53 apart, so those are never made floats: beside a gap they are Python
ints, and the gap is None.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOATS_EXACT_TO = 2**53


def mark_gaps(values: np.ndarray, gaps: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """`values` with a mark where `gaps` is true. Rows of a longer column need that one's dtype."""
    values = np.asarray(values)
    if dtype is None:
        if not _has_gaps(gaps):
            return values
        dtype = dtype_with_gaps(values, gaps)
    marked = np.empty(values.shape, dtype)
    for field in dtype.names or ():
        marked[field] = mark_gaps(values[field], gaps[field], dtype[field].base)
    if not dtype.names:
        marked[...] = values
        if _has_gaps(gaps):
            marked[gaps] = None  # which NumPy stores as NaN or NaT where the dtype has one
    return marked


def _has_gaps(gaps: Any) -> bool:
    fields = gaps.dtype.names
    return any(_has_gaps(gaps[field]) for field in fields) if fields else bool(gaps.any())


def dtype_with_gaps(values: np.ndarray, gaps: Any) -> np.dtype[Any]:
    dtype = values.dtype
    if not _has_gaps(gaps) or dtype.kind in "fcmM":
        return dtype
    if dtype.names:
        return np.dtype(
            [(f, dtype_with_gaps(values[f], gaps[f]), dtype[f].shape) for f in dtype.names]
        )
    if dtype.kind in "biu":
        ends = (int(end(values, initial=0, where=~gaps)) for end in (np.min, np.max))
        if max(map(abs, ends)) <= FLOATS_EXACT_TO:
            return np.dtype(np.float64)
    return np.dtype(object)


def whole_numbers(numbers: NDArray[np.object_]) -> np.ndarray:
    """Python ints as int64 or else uint64, if either holds them all."""
    least, greatest = numbers.min(), numbers.max()
    for dtype in np.int64, np.uint64:
        if np.iinfo(dtype).min <= least and greatest <= np.iinfo(dtype).max:
            return numbers.astype(dtype)
    return numbers
