"""The product at the heart of every convolution.

Its left operand is never built: element `(i, k)` is read at `address + rows[i] + depths[k]`, from
two tables of offsets. So one loop serves the windows of any stride and dilation, and their
transpose too (Dukhan, "The Indirect Convolution Algorithm", 2019). Each sum runs in order of depth,
so the shape of a tile, which follows the processor, changes no bit.
"""

from typing import NamedTuple

from tapes.devices.emitter import (
    Float,
    Int,
    Integer,
    Mutable,
    Vector,
    divide_up,
    loop,
    minimum,
    prefetch,
    round_up,
    select,
    when,
)
from tapes.devices.native import processor
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    LINE,
    WORD,
    Count,
    entry,
    subroutine,
)

PANEL = 4 * LANES  # the most columns in a product
PITCH = PANEL * FLOAT
ACCUMULATE = 0  # in place of a bias: add to what the result holds

# The rows of a tile, by its columns. Its sums fill most of the registers.
_HAS_AVX512 = "+avx512f" in processor()[1].split(",")
_HEIGHTS = {16: 8, 32: 6, 48: 6, 64: 6} if _HAS_AVX512 else {8: 8, 16: 6}
_SHORT = 4  # the rows of the last tiles


class Left(NamedTuple):
    """An address, and those of the tables of its rows' and its depths' offsets."""

    address: Int
    rows: Int
    depths: Int


class Right(NamedTuple):
    """Each of its rows can be read in whole vectors."""

    address: Int
    down: Int


class Out(NamedTuple):
    """An address, the table of its rows' offsets, and a bias's address or `ACCUMULATE`."""

    address: Int
    rows: Int
    bias: Int


class Upcoming(NamedTuple):
    """Runs of `PITCH` bytes that are needed next. Each tile fetches its share of them."""

    address: Int
    down: Int
    runs: Int


def ahead(address: Int, size: Integer, part: Integer = 0, parts: Integer = 1) -> Upcoming:
    """One of several equal parts of `size` adjacent bytes."""
    runs = divide_up(Int.of(size), parts * PITCH)
    return Upcoming(address + runs * part * PITCH, Int.of(PITCH), runs)


@subroutine
def multiply(
    left: Left,
    right: Right,
    out: Out,
    rows: Int,
    depth: Int,
    columns: Int,
    first: Upcoming,
    second: Upcoming,
    *,
    is_lanewise: bool,
) -> None:
    """`out[i, j] = sum(left[i, k] * right[k, j]) + bias[j]`.

    If `is_lanewise`, it is `left[i, k, j]`: each column has a left operand of its own.
    """
    narrowest, widest = min(_HEIGHTS), max(_HEIGHTS)
    tiles = divide_up(rows, _HEIGHTS[LANES]) * divide_up(columns, widest)
    quotas = [divide_up(each.runs, tiles) for each in (first, second)]
    done = Mutable(Int.of(0))

    def fetch_ahead() -> None:
        for (address, down, runs), quota in zip((first, second), quotas, strict=True):
            for run in loop(done.value * quota, minimum((done.value + 1) * quota, runs)):
                for at in range(0, PITCH, LINE):
                    prefetch(address + run * down + at, level=2)
        done.value += 1

    for column in loop(0, columns, widest):
        across, count = column * FLOAT, minimum(columns - column, widest)
        factor = left._replace(address=left.address + across) if is_lanewise else left
        for wide, tall in _HEIGHTS.items():
            with when(round_up(count, narrowest) == wide):
                # Two short tiles waste less than a tall and a short one on the last 7 or 8 rows.
                whole, rest = rows // tall * tall, rows % tall
                gives_way = (whole > 0) & (rest > 0) & (rest + tall <= 2 * _SHORT)
                whole = select(gives_way, whole - tall, select(rest > _SHORT, rows, whole))
                for height, start, stop in (tall, 0, whole), (_SHORT, whole, rows):
                    for top in loop(start, stop, height):
                        fetch_ahead()
                        numbers = [minimum(top + i, rows - 1) for i in range(height)]
                        for number in numbers:
                            target = out.address + entry(out.rows, number) + across
                            for at in range(0, wide * FLOAT, LINE):
                                prefetch(target + at)
                        line = Right(right.address + across, right.down)
                        sums = _sums(factor, line, numbers, depth, wide, is_lanewise)
                        _finish(sums, out, top, rows, across, count)


def _sums(
    left: Left, right: Right, rows: list[Int], depth: Int, wide: int, is_lanewise: bool
) -> list[list[Vector]]:
    starts = [left.address + entry(left.rows, row) for row in rows]
    lanes, across = min(wide, LANES), range(0, wide * FLOAT, LINE)
    sums = [[Mutable(Vector.zeros(lanes)) for _ in across] for _ in rows]
    line = Mutable(right.address)
    for place in loop(left.depths, left.depths + depth * WORD, WORD):
        offset, factors = Int.load(place), [Vector.load(line.value + at, lanes) for at in across]
        for start, row in zip(starts, sums, strict=True):
            if is_lanewise:
                terms = [Vector.load(start + offset + at, lanes) for at in across]
            else:
                terms = [Float.load(start + offset).splat(lanes)] * len(across)
            for total, term, factor in zip(row, terms, factors, strict=True):
                total.value = total.value.plus_product(term, factor)
        line.value += right.down
    return [[total.value for total in row] for row in sums]


def _finish(
    sums: list[list[Vector]], out: Out, top: Int, rows: Int, across: Int, count: Int
) -> None:
    """Rows beyond the last repeat it, so a column's addends are all read before it is written."""
    numbers = (minimum(top + i, rows - 1) for i in range(len(sums)))
    targets = [out.address + entry(out.rows, number) + across for number in numbers]
    addends = [select(out.bias == ACCUMULATE, target, out.bias + across) for target in targets]

    last, whole = len(sums[0]) - 1, len(sums[0][0])

    def write(n: int, lanes: Count = None) -> None:
        totals = [
            row[n] + Vector.load(at + n * LINE, whole, lanes)
            for row, at in zip(sums, addends, strict=True)
        ]
        for total, target in zip(totals, targets, strict=True):
            total.store(target + n * LINE, lanes)

    for n in range(last):
        write(n)
    rest = count - last * LANES
    with when(rest == whole):  # without AVX-512, a masked store is many times slower
        write(last)
    with when(rest < whole):
        write(last, rest)
