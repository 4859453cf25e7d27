"""The micro-kernel: a tile of sums in registers, moved along a strip of up to six rows."""

from typing import NamedTuple

from tapes.devices.emitter import (
    Float,
    Int,
    Integer,
    Variable,
    Vector,
    loop,
    minimum,
    prefetch,
    when,
)
from tapes.kernels.cpu.matmul.layout import FLOAT, LINE, ROWS, Matrix, Shape

CHUNK = LINE // FLOAT  # terms between two rounds of prefetches

Sums = list[list[Variable[Vector]]]


class Ahead(NamedTuple):
    """Lines that are needed soon, and are fetched a few at a time while the sums are computed."""

    address: Int
    gap: Integer  # between the lines of a round
    step: Integer  # from round to round


def multiply_strip(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: Float,
    out: Matrix,
    shape: Shape,
    next_a: Ahead,
    next_b: Ahead,
    leap: Int,
    *,
    lanes: int,
    height: int,
    vectors: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, in tiles of `height` rows by `vectors` vectors.

    There may be one row fewer. Only the last vector may reach beyond the columns, and `b` must be
    readable there. Within a tile all but `a` have dense rows, so their `across` only says where
    tiles start. From tile to tile, `next_b` moves by `leap`.
    """
    rows, depth, columns = shape
    width, lines = lanes * vectors, -(-lanes * vectors * FLOAT // LINE)
    numbers = [*range(height - 1), rows - 1]
    lefts = [a.at(i, 0) for i in numbers]
    for j in loop(0, columns, width):
        targets = [out.at(i, 0) + j * FLOAT for i in numbers]
        for target in targets:
            for line in range(lines):
                prefetch(target + (min((line + 1) * LINE, width * FLOAT) - FLOAT))
        sums = [[Variable(Vector.zeros(lanes)) for _ in range(vectors)] for _ in range(height)]
        offset, right = Variable(Int.of(0)), Variable(b.at(0, j))
        upcoming = next_b._replace(address=next_b.address + j // width * leap)
        for first in loop(0, depth, CHUNK):
            _prefetch_round(next_a, first // CHUNK, ROWS)
            _prefetch_round(upcoming, first // CHUNK, lines)
            for _ in loop(first, minimum(first + CHUNK, depth)):
                _add_term(sums, [left + offset.value for left in lefts], right.value, lanes)
                offset.value += a.across
                right.value += b.down
        _finish(sums, [addend.at(i, j) for i in numbers], floor, targets, columns - j)


def _prefetch_round(ahead: Ahead, number: Int, lines: int) -> None:
    address = ahead.address + number * ahead.step
    for _ in range(lines):
        prefetch(address, level=2)
        address += ahead.gap


def _add_term(sums: Sums, lefts: list[Int], right: Int, lanes: int) -> None:
    factors = [Vector.load(right + n * lanes * FLOAT, lanes) for n in range(len(sums[0]))]
    for row, left in zip(sums, lefts, strict=True):
        element = Float.load(left).splat(lanes)
        for total, factor in zip(row, factors, strict=True):
            total.value = total.value.plus_product(element, factor)


def _finish(sums: Sums, addends: list[Int], floor: Float, targets: list[Int], columns: Int) -> None:
    lanes, last = len(sums[0][0].value), len(sums[0]) - 1
    floors = floor.splat(lanes)

    def write(n: int, count: Int | None = None) -> None:
        # Every load comes first, as two rows may be one, and the addend may be the result.
        totals = [
            row[n].value + Vector.load(addend + n * lanes * FLOAT, lanes, count)
            for row, addend in zip(sums, addends, strict=True)
        ]
        for total, target in zip(totals, targets, strict=True):
            total.at_least(floors).store(target + n * lanes * FLOAT, count)

    for n in range(last):
        write(n)
    rest = columns - last * lanes
    with when(rest >= lanes):  # a masked store is slow on some processors
        write(last)
    with when(rest < lanes):
        write(last, rest)
