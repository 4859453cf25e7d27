"""GEMM for other kernels to call. This module imports Numba, so import it late.

The code is that of `tapes.kernels.cpu.matmul`. Kernels find it by name, so none compiles it again.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.simd import splat, store
from tapes.kernels.cpu.matmul.blocks import SCRATCH_BYTES
from tapes.kernels.cpu.matmul.layout import LINE
from tapes.kernels.cpu.matmul.library import host_multiplier

MatrixTuple = tuple[Any, Any, Any]
"""An address, and the strides in bytes between rows and between columns."""

NO_FLOOR = float32(-np.inf)
STACK = 'Array(float32, 4, "A", readonly=True, aligned=False)'

_TRIPLE = "UniTuple(int64, 3)"  # or Numba would compile anew for each constant in a tuple
_SYMBOL = "tapefleet_gemm"
_gemm = types.ExternalFunction(
    _SYMBOL, types.void(*[types.int64] * 9, types.float32, *[types.int64] * 7)
)
binding.add_symbol(_SYMBOL, host_multiplier().library.address("gemm"))


@kernel(
    signature=f"void({_TRIPLE}, {_TRIPLE}, {_TRIPLE}, float32, {_TRIPLE}, {_TRIPLE}, int64)",
    no_cpython_wrapper=True,
)
def gemm(
    a: MatrixTuple,
    b: MatrixTuple,
    addend: MatrixTuple,
    floor: float32,
    out: MatrixTuple,
    shape: tuple[int, int, int],
    scratch: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, for a `shape` of rows, depth and columns, none zero.

    The rows of `out` and `addend`, which may be one matrix, are dense. It uses one thread.
    """
    _gemm(*(a + b + addend + (floor,) + out + shape + (scratch,)))


@kernel(no_cpython_wrapper=True)
def workspace() -> tuple[Array, Any, MatrixTuple]:
    """An array to keep alive, the address of its space for packing, and four lines of zeros."""
    memory = np.empty(5 * LINE + SCRATCH_BYTES, np.uint8)
    start = (int64(memory.ctypes.data) + LINE - 1) // LINE * LINE
    for line in range(4):
        store(start + line * LINE, splat(0))
    return memory, start + 4 * LINE, (start, int64(0), int64(0))


@inlined
def submatrix(matrix: MatrixTuple, row: int, column: int) -> MatrixTuple:
    """The submatrix that starts at an element."""
    address, down, across = matrix
    return address + row * down + column * across, down, across


@inlined
def transposed(matrix: MatrixTuple) -> MatrixTuple:
    return matrix[0], matrix[2], matrix[1]


@inlined
def matrix_of(stack: Array, batch: int, head: int) -> MatrixTuple:
    strides = stack.strides
    return int64(stack.ctypes.data) + batch * strides[0] + head * strides[1], strides[2], strides[3]
