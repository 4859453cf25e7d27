"""GEMM, on a 6 by 16 micro-kernel. This module imports Numba, so import it late.

BLAS clears the result, packs both operands, and leaves the bias and the ReLU to further passes.
For the products of a layer, whose operands are rarely in cache, those passes wait for memory.
Here the left operand is mostly read in place, and each result is written once, complete.
Every sum runs in order of depth, whatever the layout of its operands.
"""

from typing import Any

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.simd import (
    WIDTH,
    copy_eight,
    copy_one,
    fma,
    load,
    load_first,
    load_splat,
    prefetch,
    splat,
    store,
    store_first,
    transpose_eight,
    vadd,
    vmax,
)

Matrix = tuple[Any, Any, Any]
"""An address, and the strides in bytes between rows and between columns."""
Lines = tuple[int, int, int, int]
"""Runs of cache lines: an address, the stride between runs, the lines in one and in all."""

FLOAT = 4
LINE = WIDTH * FLOAT  # a row of a tile, and a cache line
NO_FLOOR = float32(-np.inf)

_ROWS = 6  # twelve 256-bit sums, which leaves four registers for the operands
_BLOCK_DEPTH = 256  # so that a block's six rows of the left operand stay in the L1 cache
_BLOCK_BYTES = 128 << 10  # of the right operand, to stay in L2
_NEAR_BYTES = 32 << 10  # an operand that spans no more is not worth packing
_BAND = 8 * _ROWS  # rows of a transposed left operand that are packed at a time: three lines
_STRIP_BYTES = _BLOCK_DEPTH * 8 * FLOAT + LINE

_TRIPLE = "UniTuple(int64, 3)"  # or Numba would compile anew for each constant in a tuple
STACK = 'Array(float32, 4, "A", readonly=True, aligned=False)'


@inlined
def submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    """The submatrix that starts at an element."""
    address, down, across = matrix
    return address + row * down + column * across, down, across


@inlined
def transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@kernel
def workspace() -> tuple[Array, Any, Matrix]:
    """An array to keep alive, the address of its space for packing, and four lines of zeros."""
    memory = np.empty(5 * LINE + _BLOCK_BYTES + 8 * _STRIP_BYTES, np.uint8)
    start = (int64(memory.ctypes.data) + LINE - 1) // LINE * LINE
    for line in range(4):
        store(start + line * LINE, splat(0))
    return memory, start + 4 * LINE, (start, int64(0), int64(0))


@inlined
def _micro_kernel(
    a: Matrix, b: Matrix, addend: Matrix, floor: float32, out: Matrix, shape: tuple[int, int, int]
) -> None:
    """One tile of `out`. Rows beyond the last repeat it.

    `b` has whole lines, even where `out` has not.
    """
    rows, depth, columns = shape
    a0, down, across = a
    last = rows - 1
    a1, a2, a3 = a0 + min(1, last) * down, a0 + min(2, last) * down, a0 + min(3, last) * down
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
    # A counted loop would be unrolled, and its addresses would then not fit the registers.
    at, right, end = 0, b[0], b[0] + depth * b[1]
    if rows > 4:
        a4, a5 = a0 + 4 * down, a0 + min(5, last) * down
        while right != end:
            line = load(right)
            s0 = fma(load_splat(a0 + at), line, s0)
            s1 = fma(load_splat(a1 + at), line, s1)
            s2 = fma(load_splat(a2 + at), line, s2)
            s3 = fma(load_splat(a3 + at), line, s3)
            s4 = fma(load_splat(a4 + at), line, s4)
            s5 = fma(load_splat(a5 + at), line, s5)
            at, right = at + across, right + b[1]
    else:
        while right != end:
            line = load(right)
            s0 = fma(load_splat(a0 + at), line, s0)
            s1 = fma(load_splat(a1 + at), line, s1)
            s2 = fma(load_splat(a2 + at), line, s2)
            s3 = fma(load_splat(a3 + at), line, s3)
            at, right = at + across, right + b[1]

    def finish(row: int, sums: Any) -> None:
        source, target = addend[0] + row * addend[1], out[0] + row * out[1]
        if row < rows and columns == WIDTH:
            store(target, vmax(vadd(sums, load(source)), splat(floor)))
        elif row < rows:
            sums = vadd(sums, load_first(source, columns))
            store_first(target, vmax(sums, splat(floor)), columns)

    finish(0, s0)
    finish(1, s1)
    finish(2, s2)
    finish(3, s3)
    finish(4, s4)
    finish(5, s5)


@kernel
def pack_panels(b: Matrix, depth: int, columns: int, scratch: int) -> None:
    """Copy each 16 columns to `depth` lines of their own, the last padded with zeros."""
    source, down, across = b
    panel, whole, rest = depth * LINE, columns // WIDTH, columns % WIDTH
    if across == FLOAT:
        for k in range(depth):
            row = source + k * down
            for j in range(whole):
                prefetch(row + 4 * down + j * LINE)
                store(scratch + j * panel + k * LINE, load(row + j * LINE))
            if rest:
                store(scratch + whole * panel + k * LINE, load_first(row + whole * LINE, rest))
        return
    if rest:
        for k in range(depth):
            store(scratch + whole * panel + k * LINE, splat(0))
    for j in range(0, columns, 8):
        first, target = source + j * across, scratch + j // WIDTH * panel + j % WIDTH * FLOAT
        squared = depth // 8 * 8 if down == FLOAT and j + 8 <= columns else 0
        for k in range(0, squared, 8):
            for n in range(4):  # the next eight columns, half of them at a time
                prefetch(first + (8 + k % 16 // 2 + n) * across + k * FLOAT)
            transpose_eight(first + k * FLOAT, across, target + k * LINE, LINE)
        for n in range(min(8, columns - j)):
            for k in range(squared, depth):
                copy_one(first + n * across + k * down, target + k * LINE + n * FLOAT)


@kernel
def _pack_strips(a: Matrix, rows: int, depth: int, scratch: int) -> None:
    """Copy each six rows of a transposed matrix to a strip of eight floats a column."""
    source, _, across = a
    quick = max(rows - 2, 0) // _ROWS  # those after which two more may be read
    for k in range(depth):
        column, target = source + k * across, scratch + k * 8 * FLOAT
        for strip in range(quick):
            copy_eight(column + strip * _ROWS * FLOAT, target + strip * _STRIP_BYTES)
        for i in range(quick * _ROWS, min(rows, _BAND)):
            copy_one(column + i * FLOAT, target + i // _ROWS * _STRIP_BYTES + i % _ROWS * FLOAT)


@inlined
def _lines_of(matrix: Matrix, rows: int, columns: int) -> Lines:
    address, down, across = matrix
    if down == FLOAT:
        rows, columns, down = columns, rows, across
    length = -(-columns // WIDTH)
    return address, down, length, rows * length


@kernel
def _multiply_block(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: float32,
    out: Matrix,
    shape: tuple[int, int, int],
    scratch: int,
    upcoming: Lines,
) -> None:
    """One block of the product. It prefetches `upcoming`, the right operand's next block."""
    rows, depth, columns = shape
    is_near = rows <= WIDTH or depth * b[1] <= _NEAR_BYTES
    if not (is_near and b[1] > 0 and b[2] == FLOAT and columns % WIDTH == 0):
        pack_panels(b, depth, columns, scratch)
        b = scratch, LINE, depth * FLOAT
    packs_left = a[1] == FLOAT and depth * a[2] > _NEAR_BYTES
    strips, panels = scratch + _BLOCK_BYTES, -(-columns // WIDTH)
    # Each tile prefetches its share of the left operand's next rows.
    lines = -(-depth // WIDTH) if a[2] == FLOAT else 0
    share = -(-(depth if packs_left else lines) // (panels * (8 if packs_left else 1)))
    run, stride, length, left_over = upcoming
    fetched, quota = 0, left_over * _ROWS // (rows * panels) + 1
    i = 0
    while i < rows:
        height = 4 if rows - i == 8 and not packs_left else min(_ROWS, rows - i)
        left = submatrix(a, i, 0)
        if packs_left:
            if i % _BAND == 0:
                _pack_strips(left, min(rows - i, _BAND + 2), depth, strips)
            left = strips + i % _BAND // _ROWS * _STRIP_BYTES, FLOAT, 8 * FLOAT
        for panel in range(panels):
            j = panel * WIDTH
            target = submatrix(out, i, j)
            for row in range(height):
                prefetch(target[0] + row * target[1] + LINE - FLOAT)
            if packs_left:
                first = (i % _BAND // _ROWS * panels + panel) * share
                for k in range(first, min(first + share, depth)):
                    for line in range(4):
                        prefetch(submatrix(a, i - i % _BAND + _BAND, k)[0] + line * LINE)
            else:
                for line in range(panel * share, min((panel + 1) * share, lines)):
                    for row in range(_ROWS):
                        prefetch(left[0] + (height + row) * left[1] + line * LINE)
            for _ in range(min(quota, left_over)):
                prefetch(run + fetched * LINE)
                fetched, left_over = fetched + 1, left_over - 1
                if fetched == length:
                    fetched, run = 0, run + stride
            size = height, depth, min(WIDTH, columns - j)
            _micro_kernel(left, submatrix(b, 0, j), submatrix(addend, i, j), floor, target, size)
        i += height


@kernel(signature=f"void({_TRIPLE}, {_TRIPLE}, {_TRIPLE}, float32, {_TRIPLE}, {_TRIPLE}, int64)")
def gemm(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: float32,
    out: Matrix,
    shape: tuple[int, int, int],
    scratch: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, for a `shape` of rows, depth and columns, none zero.

    The rows of `out` and `addend`, which may be one matrix, are dense.
    """
    rows, depth, columns = shape
    block_depth = -(-depth // -(-depth // _BLOCK_DEPTH))
    block_depth = min(-(-block_depth // 8) * 8, depth)
    widest = _BLOCK_BYTES // (block_depth * LINE) * WIDTH
    block_width = -(-columns // (-(-columns // widest) * WIDTH)) * WIDTH
    for j in range(0, columns, block_width):
        target = submatrix(out, 0, j)
        for k in range(0, depth, block_depth):
            next_k, next_j = (
                (k + block_depth, j) if k + block_depth < depth else (0, j + block_width)
            )
            size = min(block_depth, depth - next_k), max(min(block_width, columns - next_j), 0)
            _multiply_block(
                submatrix(a, 0, k),
                submatrix(b, k, j),
                target if k else submatrix(addend, 0, j),
                floor if k + block_depth >= depth else NO_FLOOR,
                target,
                (rows, min(block_depth, depth - k), min(block_width, columns - j)),
                scratch,
                _lines_of(submatrix(b, next_k, next_j), size[0], size[1]),
            )


@inlined
def matrix_of(stack: Array, batch: int, head: int) -> Matrix:
    strides = stack.strides
    return int64(stack.ctypes.data) + batch * strides[0] + head * strides[1], strides[2], strides[3]
