"""GEMV: a matrix times a vector, for which a tile would leave most lanes idle.

It has an order of its own. Within a block of the depth, term `k` goes to partial sum `k % 16`, and
the sixteen are then added in halves. The blocks' sums are added in order, and the addend last.
"""

from tapes.devices.emitter import (
    Float,
    Int,
    Mutable,
    Vector,
    loop,
    minimum,
    round_up,
    select,
    when,
)
from tapes.kernels.cpu.matmul.layout import FLOAT, LINE, Matrix, Shape

_LANES = 16  # on every processor
_BLOCK_DEPTH = 256 * _LANES
_BLOCK_ROWS = 1024
_TOGETHER = 4  # rows or columns that are read side by side


def suits_gemv(shape: Shape) -> Int:
    """One row or very few columns, and enough terms to repay adding up the partial sums."""
    rows, depth, columns = shape
    return ((rows == 1) & (depth >= _LANES)) | ((columns <= 3) & (depth >= columns * _LANES))


def gemv(
    a: Matrix, b: Matrix, addend: Matrix, floor: Float, out: Matrix, shape: Shape, scratch: Int
) -> None:
    """As `gemm`, a column at a time, or all at once if there is one row."""
    rows, depth, columns = shape
    a, b, addend, out, rows, columns = select(
        rows == 1,
        (b.transposed(), a.transposed(), addend.transposed(), out.transposed(), columns, rows),
        (a, b, addend, out, rows, columns),
    )
    totals, copy = scratch, scratch + _BLOCK_ROWS * FLOAT
    spare = copy + _BLOCK_DEPTH * FLOAT
    by_columns = (Int.of(a.down) == FLOAT) & (Int.of(a.across) != FLOAT)
    for top in loop(0, rows, _BLOCK_ROWS):
        height = minimum(rows - top, _BLOCK_ROWS)
        for j in loop(0, columns):
            _clear(totals, height)
            for k in loop(0, depth, _BLOCK_DEPTH):
                length, block = minimum(depth - k, _BLOCK_DEPTH), a.starting_at(top, k)
                vector = _dense(b.transposed().starting_at(j, k), length, copy)
                with when(by_columns):
                    _add_columns(block, vector, totals, height, length, spare)
                with when(~by_columns):
                    _add_dots(block, vector, totals, height, length, spare)
            for i in loop(0, height):
                total = Vector.load(totals + i * FLOAT, 1) + Vector.load(addend.at(top + i, j), 1)
                total.at_least(floor.splat(1)).store(out.at(top + i, j))


def _clear(address: Int, count: Int) -> None:
    for i in loop(0, count, _LANES):
        Vector.zeros(_LANES).store(address + i * FLOAT)


def _dense(row: Matrix, length: Int, spare: Int) -> Int:
    """The address of the first row, or of a copy if there are gaps in it."""
    has_gaps = Int.of(row.across) != FLOAT
    with when(has_gaps):
        for k in loop(0, length):
            Float.load(row.at(0, k)).store(spare + k * FLOAT)
    return Int.of(select(has_gaps, spare, row.address))


def _add_dots(a: Matrix, vector: Int, totals: Int, rows: Int, length: Int, spare: Int) -> None:
    """For a matrix whose rows are dense, or can be made so. The partial sums are the lanes."""
    whole = length // _LANES * _LANES

    def add_rows(first: Int, starts: list[Int]) -> None:
        sums = [Mutable(Vector.zeros(_LANES)) for _ in starts]

        def add_terms(k: Int, count: Int | None = None) -> None:
            factor = Vector.load(vector + k * FLOAT, _LANES, count)
            for total, start in zip(sums, starts, strict=True):
                element = Vector.load(start + k * FLOAT, _LANES, count)
                total.value = total.value.plus_product(element, factor)

        for k in loop(0, whole, _LANES):
            add_terms(k)
        with when(whole < length):
            add_terms(whole, length - whole)
        place = totals + first * FLOAT
        (Vector.load(place, len(sums)) + _fold([total.value for total in sums])).store(place)

    grouped = select(Int.of(a.across) == FLOAT, rows // _TOGETHER * _TOGETHER, 0)
    for i in loop(0, grouped, _TOGETHER):
        add_rows(i, [a.at(i + n, 0) for n in range(_TOGETHER)])
    for i in loop(grouped, rows):
        add_rows(i, [_dense(a.starting_at(i, 0), length, spare)])


def _fold(vectors: list[Vector]) -> Vector:
    """A lane for each vector, with the sum of that vector's lanes."""
    width = _LANES
    while half := width // 2:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = len(vectors[0]) * min(len(vectors), 2)
        lows = [lane for lane in range(lanes) if lane % width < half]
        highs = [lane + half for lane in lows]
        vectors, width = [x.shuffle(lows, y) + x.shuffle(highs, y) for x, y in pairs], half
    return vectors[0]


def _add_columns(a: Matrix, vector: Int, totals: Int, rows: Int, length: Int, spare: Int) -> None:
    """For a matrix whose columns are dense. The partial sums are sixteen columns in `spare`."""
    partials = Matrix(spare, FLOAT, round_up(rows, _LANES) * FLOAT + LINE)
    whole = rows // _LANES * _LANES

    def add_columns(partial: Int, columns: list[Int]) -> None:
        factors = [Float.load(vector + k * FLOAT).splat(_LANES) for k in columns]
        starts = [a.at(0, k) for k in columns]

        def add_terms(i: Int, count: Int | None = None) -> None:
            total = Vector.load(partial + i * FLOAT, _LANES)
            for start, factor in zip(starts, factors, strict=True):
                total = total.plus_product(Vector.load(start + i * FLOAT, _LANES, count), factor)
            total.store(partial + i * FLOAT)

        for i in loop(0, whole, _LANES):
            add_terms(i)
        with when(whole < rows):
            add_terms(whole, rows - whole)

    grouped = length // (_TOGETHER * _LANES) * (_TOGETHER * _LANES)
    for lane in loop(0, _LANES):
        _clear(partial := partials.at(0, lane), rows)
        for k in loop(lane, grouped, _TOGETHER * _LANES):
            add_columns(partial, [k + n * _LANES for n in range(_TOGETHER)])
        for k in loop(grouped + lane, length, _LANES):
            add_columns(partial, [k])
    for i in loop(0, rows, _LANES):
        sums = [Vector.load(partials.at(i, lane), _LANES) for lane in range(_LANES)]
        while half := len(sums) // 2:
            sums = [sums[n] + sums[n + half] for n in range(half)]
        (Vector.load(totals + i * FLOAT, _LANES) + sums[0]).store(totals + i * FLOAT)
