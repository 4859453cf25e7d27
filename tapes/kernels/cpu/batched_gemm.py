"""Python's way into the compiled products. This module imports Numba, so import it late."""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels.cpu.gemm import FLOAT, STACK, matrix_of, multiply, part, workspace
from tapes.kernels.cpu.sparse_gemm import columns_that_gain, multiply_without_zeros


@kernel(signature=f"void({STACK}, {STACK}, optional({STACK}), float32, {STACK})")
def multiply_stacks(a: Array, b: Array, addend: Array | None, floor: float32, out: Array) -> None:
    """`max(a @ b + addend, floor)`, matrix by matrix. An `addend` of one row goes to every row."""
    memory, room, start = workspace()
    rows, depth, columns = shape = a.shape[2], a.shape[3], b.shape[3]
    for n, h in np.ndindex(a.shape[0], a.shape[1]):
        if addend is not None and addend.shape[2] == 1:
            start = int64(addend.ctypes.data), 0, FLOAT
        elif addend is not None:
            start = matrix_of(addend, n, h)
        left, right, target = matrix_of(a, n, h), matrix_of(b, n, h), matrix_of(out, n, h)
        done = columns_that_gain(left, shape)
        if done:
            multiply_without_zeros(left, right, start, floor, target, (rows, depth, done), room)
        if done < columns:
            right, rest, target = part(right, 0, done), part(start, 0, done), part(target, 0, done)
            multiply(left, right, rest, floor, target, (rows, depth, columns - done), room)
    memory[0] = 0  # Numba would free it after its last use
