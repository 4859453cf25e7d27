"""Copying rows from all over a large table. This module imports Numba, so import it late."""

from numpy import int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.simd import prefetch
from tapes.kernels.cpu.operands import any_c_array

_AHEAD = 16  # rows being prefetched at a time, as each one misses every cache
_IDS = f"optional({any_c_array(1, 'int64')})"


@kernel(signature=f"void({any_c_array(2)}, {_IDS}, float32[:, ::1], {_IDS})")
def copy_rows(source: Array, taken: Array | None, target: Array, placed: Array | None) -> None:
    count, width = len(source) if taken is None else len(taken), source.shape[1]
    for i in range(count):
        if taken is not None and i + _AHEAD < count:
            start = int64(source.ctypes.data) + taken[i + _AHEAD] * source.strides[0]
            for line in range(0, min(source.strides[0], 512), 64):
                prefetch(start + line)
        row, place = i if taken is None else taken[i], i if placed is None else placed[i]
        for j in range(width):
            target[place, j] = source[row, j]
