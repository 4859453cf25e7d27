"""The entry to our GEMM from Python. This module imports Numba, so import it late."""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels.cpu.gemm import FLOAT, STACK, gemm, matrix_of, submatrix, workspace
from tapes.kernels.cpu.sparse_gemm import sparse_columns, sparse_gemm


@kernel(signature=f"void({STACK}, {STACK}, optional({STACK}), float32, {STACK})")
def batched_gemm(a: Array, b: Array, addend: Array | None, floor: float32, out: Array) -> None:
    """`max(a @ b + addend, floor)`, matrix by matrix. An `addend` of one row goes to every row."""
    memory, scratch, start = workspace()
    rows, depth, columns = shape = a.shape[2], a.shape[3], b.shape[3]
    for n, h in np.ndindex(a.shape[0], a.shape[1]):
        if addend is not None and addend.shape[2] == 1:
            start = int64(addend.ctypes.data), 0, FLOAT
        elif addend is not None:
            start = matrix_of(addend, n, h)
        left, right, target = matrix_of(a, n, h), matrix_of(b, n, h), matrix_of(out, n, h)
        done = sparse_columns(left, shape)
        if done:
            sparse_gemm(left, right, start, floor, target, (rows, depth, done), scratch)
        if done < columns:
            right, rest, target = (
                submatrix(right, 0, done),
                submatrix(start, 0, done),
                submatrix(target, 0, done),
            )
            gemm(left, right, rest, floor, target, (rows, depth, columns - done), scratch)
    memory[0] = 0  # Numba would free it after its last use
