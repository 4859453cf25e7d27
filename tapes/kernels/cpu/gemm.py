"""Matrix products, a tile of 6 by 16 sums at a time. This module imports Numba, so import it late.

BLAS clears the result, packs both operands, and leaves the bias and the ReLU to further passes.
For the products of a layer, whose operands are rarely in cache, those passes wait for memory.
Here the left operand is mostly read where it lies, and each result is written once, finished.
Every sum runs in order of depth, wherever its operands lie.
"""

from typing import Any

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.simd import (
    WIDTH,
    at_least,
    copy_eight,
    copy_one,
    load,
    load_first,
    load_splat,
    multiply_add,
    plus,
    prefetch,
    splat,
    store,
    store_first,
    transpose_eight,
)

Matrix = tuple[Any, Any, Any]
"""An address, and the strides in bytes between rows and between columns."""
Lines = tuple[int, int, int, int]
"""Runs of cache lines: an address, the stride between runs, the lines in one and in all."""

FLOAT = 4
LINE = WIDTH * FLOAT  # a row of a tile, and a cache line
NO_FLOOR = float32(-np.inf)

_ROWS = 6  # twelve 256-bit sums, which leaves four registers for the operands
_DEEPEST = 256  # of a block, so that its six rows of the left operand stay in the first cache
_BLOCK_BYTES = 128 << 10  # of the right operand, to stay in the second
_NEAR_BYTES = 32 << 10  # an operand that spans no more is not worth packing
_BAND = 8 * _ROWS  # rows of a transposed left operand that are packed at a time: three lines
_STRIP_BYTES = _DEEPEST * 8 * FLOAT + LINE

_THREE = "UniTuple(int64, 3)"  # or Numba would compile anew for each constant in a tuple
STACK = 'Array(float32, 4, "A", readonly=True, aligned=False)'


@inlined
def part(matrix: Matrix, row: int, column: int) -> Matrix:
    """What lies below and to the right of an element."""
    address, down, across = matrix
    return address + row * down + column * across, down, across


@inlined
def transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[2], matrix[1]


@kernel
def workspace() -> tuple[Array, Any, Matrix]:
    """An array to keep alive, the address of its room for packing, and four lines of zeros."""
    memory = np.empty(5 * LINE + _BLOCK_BYTES + 8 * _STRIP_BYTES, np.uint8)
    start = (int64(memory.ctypes.data) + LINE - 1) // LINE * LINE
    for line in range(4):
        store(start + line * LINE, splat(0))
    return memory, start + 4 * LINE, (start, int64(0), int64(0))


@inlined
def _tile(
    a: Matrix, b: Matrix, addend: Matrix, floor: float32, out: Matrix, shape: tuple[int, int, int]
) -> None:
    """Rows beyond the last repeat it. `b` has whole lines, even where `out` has not."""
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
            s0 = multiply_add(load_splat(a0 + at), line, s0)
            s1 = multiply_add(load_splat(a1 + at), line, s1)
            s2 = multiply_add(load_splat(a2 + at), line, s2)
            s3 = multiply_add(load_splat(a3 + at), line, s3)
            s4 = multiply_add(load_splat(a4 + at), line, s4)
            s5 = multiply_add(load_splat(a5 + at), line, s5)
            at, right = at + across, right + b[1]
    else:
        while right != end:
            line = load(right)
            s0 = multiply_add(load_splat(a0 + at), line, s0)
            s1 = multiply_add(load_splat(a1 + at), line, s1)
            s2 = multiply_add(load_splat(a2 + at), line, s2)
            s3 = multiply_add(load_splat(a3 + at), line, s3)
            at, right = at + across, right + b[1]

    def finish(row: int, sums: Any) -> None:
        source, target = addend[0] + row * addend[1], out[0] + row * out[1]
        if row < rows and columns == WIDTH:
            store(target, at_least(plus(sums, load(source)), splat(floor)))
        elif row < rows:
            sums = plus(sums, load_first(source, columns))
            store_first(target, at_least(sums, splat(floor)), columns)

    finish(0, s0)
    finish(1, s1)
    finish(2, s2)
    finish(3, s3)
    finish(4, s4)
    finish(5, s5)


@kernel
def pack_panels(b: Matrix, depth: int, columns: int, room: int) -> None:
    """Copy each 16 columns to `depth` lines of their own, the last padded with zeros."""
    source, down, across = b
    panel, whole, rest = depth * LINE, columns // WIDTH, columns % WIDTH
    if across == FLOAT:
        for k in range(depth):
            row = source + k * down
            for j in range(whole):
                prefetch(row + 4 * down + j * LINE)
                store(room + j * panel + k * LINE, load(row + j * LINE))
            if rest:
                store(room + whole * panel + k * LINE, load_first(row + whole * LINE, rest))
        return
    if rest:
        for k in range(depth):
            store(room + whole * panel + k * LINE, splat(0))
    for j in range(0, columns, 8):
        first, target = source + j * across, room + j // WIDTH * panel + j % WIDTH * FLOAT
        squared = depth // 8 * 8 if down == FLOAT and j + 8 <= columns else 0
        for k in range(0, squared, 8):
            for n in range(4):  # the next eight columns, half of them at each turn
                prefetch(first + (8 + k % 16 // 2 + n) * across + k * FLOAT)
            transpose_eight(first + k * FLOAT, across, target + k * LINE, LINE)
        for n in range(min(8, columns - j)):
            for k in range(squared, depth):
                copy_one(first + n * across + k * down, target + k * LINE + n * FLOAT)


@kernel
def _pack_strips(a: Matrix, rows: int, depth: int, room: int) -> None:
    """Copy each six rows of a transposed matrix to a strip, in which a column has eight places."""
    source, _, across = a
    quick = max(rows - 2, 0) // _ROWS  # those after which two more may be read
    for k in range(depth):
        column, target = source + k * across, room + k * 8 * FLOAT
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
    room: int,
    coming: Lines,
) -> None:
    """Meanwhile it asks for the lines that are `coming`: the right operand's next block."""
    rows, depth, columns = shape
    is_near = rows <= WIDTH or depth * b[1] <= _NEAR_BYTES
    if not (is_near and b[1] > 0 and b[2] == FLOAT and columns % WIDTH == 0):
        pack_panels(b, depth, columns, room)
        b = room, LINE, depth * FLOAT
    packs_left = a[1] == FLOAT and depth * a[2] > _NEAR_BYTES
    strips, panels = room + _BLOCK_BYTES, -(-columns // WIDTH)
    # Each tile asks for its share of the left operand's next rows.
    lines = -(-depth // WIDTH) if a[2] == FLOAT else 0
    share = -(-(depth if packs_left else lines) // (panels * (8 if packs_left else 1)))
    run, stride, length, left_over = coming
    asked, quota = 0, left_over * _ROWS // (rows * panels) + 1
    i = 0
    while i < rows:
        height = 4 if rows - i == 8 and not packs_left else min(_ROWS, rows - i)
        left = part(a, i, 0)
        if packs_left:
            if i % _BAND == 0:
                _pack_strips(left, min(rows - i, _BAND + 2), depth, strips)
            left = strips + i % _BAND // _ROWS * _STRIP_BYTES, FLOAT, 8 * FLOAT
        for panel in range(panels):
            j = panel * WIDTH
            target = part(out, i, j)
            for row in range(height):
                prefetch(target[0] + row * target[1] + LINE - FLOAT)
            if packs_left:
                first = (i % _BAND // _ROWS * panels + panel) * share
                for k in range(first, min(first + share, depth)):
                    for line in range(4):
                        prefetch(part(a, i - i % _BAND + _BAND, k)[0] + line * LINE)
            else:
                for line in range(panel * share, min((panel + 1) * share, lines)):
                    for row in range(_ROWS):
                        prefetch(left[0] + (height + row) * left[1] + line * LINE)
            for _ in range(min(quota, left_over)):
                prefetch(run + asked * LINE)
                asked, left_over = asked + 1, left_over - 1
                if asked == length:
                    asked, run = 0, run + stride
            size = height, depth, min(WIDTH, columns - j)
            _tile(left, part(b, 0, j), part(addend, i, j), floor, target, size)
        i += height


@kernel(signature=f"void({_THREE}, {_THREE}, {_THREE}, float32, {_THREE}, {_THREE}, int64)")
def multiply(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: float32,
    out: Matrix,
    shape: tuple[int, int, int],
    room: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, for a `shape` of rows, depth and columns, none zero.

    The rows of `out` and `addend`, which may be one matrix, are dense.
    """
    rows, depth, columns = shape
    deep = -(-depth // -(-depth // _DEEPEST))
    deep = min(-(-deep // 8) * 8, depth)
    widest = _BLOCK_BYTES // (deep * LINE) * WIDTH
    wide = -(-columns // (-(-columns // widest) * WIDTH)) * WIDTH
    for j in range(0, columns, wide):
        target = part(out, 0, j)
        for k in range(0, depth, deep):
            next_k, next_j = (k + deep, j) if k + deep < depth else (0, j + wide)
            size = min(deep, depth - next_k), max(min(wide, columns - next_j), 0)
            _multiply_block(
                part(a, 0, k),
                part(b, k, j),
                target if k else part(addend, 0, j),
                floor if k + deep >= depth else NO_FLOOR,
                target,
                (rows, min(deep, depth - k), min(wide, columns - j)),
                room,
                _lines_of(part(b, next_k, next_j), size[0], size[1]),
            )


@inlined
def matrix_of(stack: Array, batch: int, head: int) -> Matrix:
    strides = stack.strides
    return int64(stack.ctypes.data) + batch * strides[0] + head * strides[1], strides[2], strides[3]
