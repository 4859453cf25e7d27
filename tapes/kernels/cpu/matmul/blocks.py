"""GEMM: cutting a product into blocks that fit the caches.

A block of the right operand is packed, and stays in L2 while strips of the left operand pass over
it. The left operand is read in place, unless it is transposed and wide. BLAS clears the result,
and leaves the bias and the ReLU to further passes; here each tile is written complete.
"""

import math
from collections.abc import Sequence

from tapes.devices.emitter import (
    Float,
    Function,
    Int,
    Integer,
    Mutable,
    divide_up,
    loop,
    minimum,
    round_up,
    select,
    when,
)
from tapes.kernels.cpu.matmul.layout import (
    BLOCK_DEPTH,
    FLOAT,
    LINE,
    ROWS,
    WIDE,
    Matrix,
    Shape,
    Target,
)
from tapes.kernels.cpu.matmul.packing import STRIP_BYTES, STRIP_LANES, pack_strips, panels_at
from tapes.kernels.cpu.matmul.tiles import CHUNK, Ahead

_NEAR_BYTES = 32 << 10  # an operand that spans no more is not worth packing
_FEW_ROWS = 3 * ROWS  # nor is one that so few rows meet
_NEAR_STRIDE = 2 << 10  # columns further apart crowd a few sets of the cache, and the TLB
_BAND_ROWS = CHUNK * ROWS  # of the left operand, packed at a time
SCRATCH_BYTES = WIDE.block_bytes + CHUNK * STRIP_BYTES

Run = tuple[Int, Int, Int]
"""Where some equal tiles start and stop, and the size of one."""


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
    length, width = Mutable(round_up(depth, CHUNK)), Mutable(columns)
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
    tiles: Sequence[Function],
) -> None:
    """One block, band by band. It prefetches `upcoming`, the right operand's next block.

    `tiles` has `multiply_strips` for each of `HEIGHTS`, and within that for each number of vectors.
    """
    rows, depth, columns = shape
    is_transposed = Int.of(a.down) == FLOAT
    packs_left = is_transposed & (Int.of(a.across) > _NEAR_STRIDE) & (columns > target.columns)
    strides = select(packs_left, (FLOAT, STRIP_LANES * FLOAT), (a.down, a.across))
    next_block, nothing = _ahead_of_block(upcoming, shape, target), Ahead(scratch, 0, 0, 0, 0)
    for top in loop(0, rows, _BAND_ROWS):
        height, band = minimum(rows - top, _BAND_ROWS), a.starting_at(top, 0)
        with when(packs_left):
            pack_strips(band, height, depth, scratch)
        next_strip = Ahead(band.at(ROWS, 0), a.down, LINE, 0, ROWS * a.down)
        next_a = select(is_transposed, _ahead_of_band(band, depth), next_strip)
        next_b = select(top == 0, next_block, nothing)
        for first, last, tile_rows in _runs_of_rows(height, may_split=~packs_left):
            strip = first // ROWS
            left, strip_stride = select(
                packs_left,
                (scratch + strip * STRIP_BYTES, STRIP_BYTES),
                (band.at(first, 0), tile_rows * a.down),
            )
            for start, stop, vectors in _runs_of_columns(columns, target):
                with when((last > first) & (stop > start)):
                    Function.pick(tiles, (tile_rows // 2 - 1) * target.vectors + vectors - 1)(
                        Matrix(left, *strides),
                        strip_stride,
                        b.starting_at(0, start),
                        addend.starting_at(top + first, start),
                        floor,
                        out.starting_at(top + first, start),
                        Shape(last - first, depth, stop - start),
                        next_a.at(strip, 0),
                        next_b.at(strip, start // target.columns),
                    )


def _runs_of_rows(rows: Int, may_split: Int) -> list[Run]:
    """Whole strips, and the rest. As a low tile is slow, 6 + 2 rows become 4 + 4."""
    rest = rows % ROWS
    splits = may_split & (rows > ROWS) & (rest > 0) & (rest <= 2)
    middle = rows - rest - select(splits, ROWS, 0)
    whole = Int.of(0), middle, Int.of(ROWS)
    return [whole, (middle, rows, select(splits, 4, round_up(rest, 2)))]


def _runs_of_columns(columns: Int, target: Target) -> list[Run]:
    """Whole tiles, and one with fewer vectors."""
    vectors = divide_up(columns, target.lanes)
    middle = minimum(vectors // target.vectors * target.columns, columns)
    whole = Int.of(0), middle, Int.of(target.vectors)
    return [whole, (middle, columns, vectors % target.vectors)]


def _ahead_of_band(band: Matrix, depth: Int) -> Ahead:
    """How the strips of a transposed matrix's band prefetch the next band, column by column."""
    start = band.at(_BAND_ROWS, 0) + (LINE - FLOAT)
    return Ahead(start, LINE, band.across, 0, divide_up(depth, CHUNK) * band.across)


def _ahead_of_block(block: Matrix, shape: Shape, target: Target) -> Ahead:
    """How a band's strips prefetch a block, in the order of its memory."""
    address, down, across = block
    rows, columns = divide_up(shape.depth, CHUNK), divide_up(shape.columns, CHUNK)
    return select(  # type: ignore[no-any-return]
        Int.of(down) == FLOAT,
        Ahead(address, across, LINE, target.columns * FLOAT // LINE * across, columns * across),
        Ahead(address, LINE, down, target.columns * across, rows * down),
    )
