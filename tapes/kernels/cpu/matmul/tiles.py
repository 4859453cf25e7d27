"""The micro-kernel: a tile of sums in registers, moved along strips of up to six rows."""

import itertools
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
    when,
)
from tapes.kernels.cpu.matmul.layout import FLOAT, LINE, ROWS, Matrix, Shape

CHUNK = LINE // FLOAT  # terms between two rounds of prefetches

Sums = list[list[Mutable[Vector]]]


class Ahead(NamedTuple):
    """Lines that are needed soon, and are fetched a few at a time while the sums are computed."""

    address: Int
    gap: Integer  # between the lines of a round
    step: Integer  # from round to round
    leap: Integer  # from tile to tile
    jump: Integer  # from strip to strip

    def at(self, strip: Integer, tile: Integer) -> "Ahead":
        return self._replace(address=self.address + strip * self.jump + tile * self.leap)


def multiply_strips(
    a: Matrix,
    strip_stride: Int,
    b: Matrix,
    addend: Matrix,
    floor: Float,
    out: Matrix,
    shape: Shape,
    next_a: Ahead,
    next_b: Ahead,
    *,
    lanes: int,
    height: int,
    vectors: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, in tiles of `height` rows by `vectors` vectors.

    The last strip may lack one row. The last vector may reach beyond the columns, and `b` must be
    readable there. Within a tile all but `a` have dense rows, so their `across` only says where
    tiles start.
    """
    rows, depth, columns = shape
    width, lines = lanes * vectors, -(-lanes * vectors * FLOAT // LINE)
    for strip in loop(0, divide_up(rows, height)):
        top = strip * height
        numbers = [*range(height - 1), minimum(rows - top, height) - 1]
        lefts = [a.at(i, 0) + strip * strip_stride for i in numbers]
        for j in loop(0, columns, width):
            corner = out.at(top, 0) + j * FLOAT
            targets = [corner + i * out.down for i in numbers]
            with when(depth > CHUNK):  # or the lines would come no sooner
                for target, line in itertools.product(targets, range(1, lines + 1)):
                    prefetch(target + (min(line * LINE, width * FLOAT) - FLOAT))
            sums = [[Mutable(Vector.zeros(lanes)) for _ in range(vectors)] for _ in range(height)]
            offset, right = Mutable(Int.of(0)), Mutable(b.at(0, j))
            upcoming = (next_a.at(strip, j // width), ROWS), (next_b.at(strip, j // width), lines)
            for first in loop(0, depth, CHUNK):
                with when(depth > CHUNK):
                    for ahead, count in upcoming:
                        _prefetch_round(ahead, first // CHUNK, count)
                for _ in loop(first, minimum(first + CHUNK, depth)):
                    _add_term(sums, [left + offset.value for left in lefts], right.value, lanes)
                    offset.value += a.across
                    right.value += b.down
            corner = addend.at(top, j)
            _finish(sums, [corner + i * addend.down for i in numbers], floor, targets, columns - j)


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
