"""GEMM: cutting a product into blocks that fit the caches.

A block of the right operand is packed, and stays in L2 while strips of the left operand pass over
it. The left operand is read in place, unless it is transposed. BLAS clears the result, and leaves
the bias and the ReLU to further passes; here each tile is written complete.
"""

import math
from collections.abc import Sequence

from tapes.devices.emitter import (
    Float,
    Function,
    Int,
    Integer,
    Variable,
    Vector,
    divide_up,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    when,
)
from tapes.kernels.cpu.matmul.layout import FLOAT, LINE, ROWS, WIDE, Matrix, Shape, Target
from tapes.kernels.cpu.matmul.packing import panels_at
from tapes.kernels.cpu.matmul.tiles import CHUNK, Ahead

BLOCK_DEPTH = 256  # The only size here that decides the bits.

_NEAR_BYTES = 32 << 10  # an operand that spans no more is not worth packing
_FEW_ROWS = 2 * ROWS  # nor is one that so few rows meet
_BAND = CHUNK  # strips of a transposed left operand that are packed at a time
_STRIP_LANES = 8
_STRIP_BYTES = BLOCK_DEPTH * _STRIP_LANES * FLOAT + LINE  # odd in lines, to spread over the sets
SCRATCH_BYTES = WIDE.block_bytes + _BAND * _STRIP_BYTES


def gemm(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: Float,
    out: Matrix,
    shape: Shape,
    scratch: Int,
    *,
    target: Target,
    pack_panels: Function,
    multiply_block: Function,
) -> None:
    """`out = max(a @ b + addend, floor)`. The rows of `out` and `addend` are dense."""
    rows, depth, columns = shape
    block_depth, block_width = _block_size(depth, columns, target)
    for j in loop(0, columns, block_width):
        for k in loop(0, depth, block_depth):
            size = Shape(rows, minimum(block_depth, depth - k), minimum(block_width, columns - j))
            right, is_last = b.starting_at(k, j), k + block_depth >= depth
            is_near = (rows <= _FEW_ROWS) | (size.depth * b.down <= _NEAR_BYTES)
            in_place = is_near & (b.across == FLOAT) & (size.columns % target.lanes == 0)
            with when(~in_place):
                pack_panels(right, size.depth, size.columns, scratch)
            upcoming = select(is_last, b.at(0, j + block_width), b.at(k + block_depth, j))
            multiply_block(
                a.starting_at(0, k),
                select(in_place, right, panels_at(scratch, size.depth, size.columns, target)),
                select(k == 0, addend.starting_at(0, j), out.starting_at(0, j)),
                select(is_last, floor, Float.of(-math.inf)),
                out.starting_at(0, j),
                size,
                scratch + target.block_bytes,
                select(
                    is_last & (j + block_width >= columns),
                    Matrix(scratch, 0, 0),
                    Matrix(upcoming, b.down, b.across),
                ),
            )


def _block_size(depth: Int, columns: Int, target: Target) -> tuple[Int, Int]:
    """The branches spare a small product the divisions."""
    length, width = Variable(round_up(depth, CHUNK)), Variable(columns)
    with when(depth > BLOCK_DEPTH):
        length.value = _even_cut(depth, BLOCK_DEPTH, CHUNK)
    panel_bytes = length.value * (target.columns * FLOAT)
    with when(divide_up(columns, target.columns) * panel_bytes > target.block_bytes):
        panels = Int.of(target.block_bytes) // panel_bytes
        width.value = _even_cut(columns, panels * target.columns, target.columns)
    return length.value, width.value


def _even_cut(length: Int, most: Integer, unit: int) -> Int:
    """The size, in whole units, of the fewest blocks of at most `most` that cover `length`."""
    return round_up(divide_up(length, divide_up(length, most)), unit)


def multiply_block(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: Float,
    out: Matrix,
    shape: Shape,
    scratch: Int,
    upcoming: Matrix,
    *,
    target: Target,
    strips: Sequence[Function],
) -> None:
    """One block, strip by strip. It prefetches `upcoming`, the right operand's next block."""
    rows, depth, columns = shape
    count, rounds = divide_up(rows, ROWS), divide_up(depth, CHUNK)
    is_transposed = Int.of(a.down) == FLOAT
    packs_left = is_transposed & (depth * a.across > _NEAR_BYTES)
    strides = select(packs_left, (FLOAT, _STRIP_LANES * FLOAT), (a.down, a.across))
    pace = select(is_transposed, (LINE, a.across), (a.down, LINE))
    # The last tile may have fewer vectors than the others.
    vectors = divide_up(columns, target.lanes)
    full, rest = (
        minimum(vectors // target.vectors * target.columns, columns),
        vectors % target.vectors,
    )
    next_b, leap, jump = _spread_over_strips(upcoming, shape, target)
    for strip in loop(0, count):
        top, place = _top_of(strip, rows), strip % _BAND
        height = _top_of(strip + 1, rows) - top
        left = Variable(a.at(top, 0))
        next_a = Variable(left.value + height * a.down)
        with when(is_transposed):
            next_a.value = a.at((strip - place + _BAND) * ROWS, place * rounds) + (LINE - FLOAT)
        with when(packs_left):
            with when(place == 0):
                _pack_band(a, strip, minimum(strip + _BAND, count), shape, scratch)
            left.value = scratch + place * _STRIP_BYTES
        share = next_b.address + minimum(strip, CHUNK - 1) * jump
        for start, stop, across in (0, full, target.vectors), (full, columns, rest):
            with when(stop > start):
                Function.pick(strips, (height - 1) // 2 * target.vectors + across - 1)(
                    Matrix(left.value, *strides),
                    b.starting_at(0, start),
                    addend.starting_at(top, start),
                    floor,
                    out.starting_at(top, start),
                    Shape(height, depth, stop - start),
                    Ahead(next_a.value, *pace),
                    next_b._replace(address=share + start // target.columns * leap),
                    leap,
                )


def _top_of(strip: Int, rows: Int) -> Int:
    """A strip's first row. The last strips share what is left, as a low tile is slow."""
    later = divide_up(rows, ROWS) - strip
    return maximum(minimum(strip * ROWS, rows - later * (ROWS - 2)), 0)


def _spread_over_strips(block: Matrix, shape: Shape, target: Target) -> tuple[Ahead, Int, Int]:
    """How sixteen strips prefetch a block, and how far that moves at each tile and each strip."""
    lines, rows, columns = (
        target.columns * FLOAT // LINE,
        divide_up(shape.depth, CHUNK),
        divide_up(shape.columns, CHUNK),
    )
    gap, step, leap, jump = select(
        Int.of(block.down) == FLOAT,
        (block.across, LINE, lines * block.across, columns * block.across),
        (LINE, block.down, target.columns * block.across, rows * block.down),
    )
    return Ahead(block.address, gap, step), leap, jump


def _pack_band(a: Matrix, first: Int, last: Int, shape: Shape, scratch: Int) -> None:
    """Copy strips of a transposed matrix, so that each one's columns follow one another."""
    rows, depth, _ = shape
    # Up to here strips have all their rows, and more rows follow to fill the vector.
    regular = minimum(maximum(divide_up(rows, ROWS) - 2, first), last)
    for k in loop(0, depth):
        column, copy = a.at(0, k), scratch + k * (_STRIP_LANES * FLOAT) - first * _STRIP_BYTES
        for strip in loop(first, regular):
            vector = Vector.load(column + strip * (ROWS * FLOAT), _STRIP_LANES)
            vector.store(copy + strip * _STRIP_BYTES)
    for strip in loop(regular, last):
        top, copy = _top_of(strip, rows), scratch + (strip - first) * _STRIP_BYTES
        for k in loop(0, depth):
            vector = Vector.load(a.at(top, k), _STRIP_LANES, rows - top)
            vector.store(copy + k * (_STRIP_LANES * FLOAT))
