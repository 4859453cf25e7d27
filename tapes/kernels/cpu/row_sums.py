"""The sum of a matrix's rows. This module imports Numba, so import it late."""

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, load, splat, store
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, address_of, load_up_to

_GRAIN = 1 << 16  # elements


@inlined
def _sum_range(first: int, last: int, x: Array, sums: Array) -> None:
    (count, width), blocks, down = x.shape, len(sums), x.strides[0]
    for block in range(first, last):
        start, stop = count * block // blocks, count * (block + 1) // blocks
        totals = address_of(sums) + block * sums.strides[0]
        for i in range(start, stop, 8):  # few enough rows for the prefetcher to follow
            for j in range(0, width, WIDTH):
                total = splat(0)
                for row in range(i, min(i + 8, stop)):
                    total = total + load_up_to(address_of(x) + row * down + j * FLOAT, width - j)
                store(totals + j * FLOAT, total + load(totals + j * FLOAT))


@kernel(signature=f"void({any_c_array(2)}, int64, float32[::1])")
def sum_of_rows(x: Array, blocks: int, out: Array) -> None:
    """Blocks of rows are summed apart, and their sums are added in order."""
    sums = np.zeros((blocks, -(-len(out) // WIDTH) * WIDTH), np.float32)
    parallel_for(_sum_range, blocks, _GRAIN * blocks // (len(x) * sums.shape[1]) + 1, (x, sums))
    for block in range(1, blocks):
        for j in range(len(out)):
            sums[0, j] += sums[block, j]
    for j in range(len(out)):
        out[j] = sums[0, j]
