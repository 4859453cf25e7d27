"""The micro-kernel: a tile of sums in registers, moved along a strip of up to six rows."""

from typing import NamedTuple

from tapes.devices.emitter import Float, Int, Variable, Vector, loop, minimum, prefetch, when
from tapes.kernels.cpu.matmul.layout import FLOAT, LINE, ROWS, Matrix

CHUNK = LINE // FLOAT  # terms between two rounds of prefetches


class Ahead(NamedTuple):
    """Lines that are needed soon, and are fetched a few at a time while the sums are computed."""

    address: Int
    gap: Int  # between the lines of a round
    step: Int  # from round to round
    leap: Int  # from tile to tile


def multiply_strip(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: Float,
    out: Matrix,
    depth: Int,
    columns: Int,
    next_a: Ahead,
    next_b: Ahead,
    *,
    lanes: int,
    height: int,
    vectors: int,
) -> None:
    """`out = max(a @ b + addend, floor)`, in tiles of `height` rows by `vectors` vectors.

    Only the last vector may reach beyond `columns`, and `b` must be readable there. Within a tile
    all but `a` have dense rows, so `b.across` and `addend.across` only say where tiles start.
    """
    width, lines = lanes * vectors, -(-lanes * vectors * FLOAT // LINE)
    for j in loop(0, columns, width):
        target = Matrix(out.address + j * FLOAT, out.down, Int.of(FLOAT))
        for i in range(height):
            for line in range(lines):
                prefetch(target.at(i, 0) + (min((line + 1) * LINE, width * FLOAT) - FLOAT))
        sums = [[Variable(Vector.zeros(lanes)) for _ in range(vectors)] for _ in range(height)]
        for first in loop(0, depth, CHUNK):
            for ahead, count in (next_a, ROWS), (next_b, lines):
                start = ahead.address + j // width * ahead.leap + first // CHUNK * ahead.step
                for line in range(count):
                    prefetch(start + line * ahead.gap, level=2)
            for k in loop(first, minimum(first + CHUNK, depth)):
                _add_term(sums, a.starting_at(0, k), b.at(k, j), lanes)
        source = Matrix(addend.at(0, j), addend.down, Int.of(FLOAT))
        _finish(sums, source, floor, target, columns - j)


def _add_term(sums: list[list[Variable[Vector]]], a: Matrix, b: Int, lanes: int) -> None:
    right = [Vector.load(b + n * lanes * FLOAT, lanes) for n in range(len(sums[0]))]
    for i, row in enumerate(sums):
        left = Float.load(a.at(i, 0)).splat(lanes)
        for total, factor in zip(row, right, strict=True):
            total.value = total.value.plus_product(left, factor)


def _finish(
    sums: list[list[Variable[Vector]]], addend: Matrix, floor: Float, out: Matrix, columns: Int
) -> None:
    lanes, last = len(sums[0][0].value), len(sums[0]) - 1

    def write(n: int, count: Int | None = None) -> None:
        for i, row in enumerate(sums):
            total = row[n].value + Vector.load(addend.at(i, n * lanes), lanes, count)
            total.at_least(floor).store(out.at(i, n * lanes), count)

    for n in range(last):
        write(n)
    rest = columns - last * lanes
    with when(rest >= lanes):  # a masked store is slow on some processors
        write(last)
    with when(rest < lanes):
        write(last, rest)
