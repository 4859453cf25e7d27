"""Copying a block of an operand into the order in which the tiles read it."""

from tapes.devices.emitter import (
    Float,
    Int,
    Integer,
    Vector,
    divide_up,
    loop,
    maximum,
    minimum,
    prefetch,
    round_up,
    when,
)
from tapes.kernels.cpu.matmul.layout import BLOCK_DEPTH, FLOAT, LINE, ROWS, Matrix, Target

STRIP_LANES = 8
STRIP_BYTES = BLOCK_DEPTH * STRIP_LANES * FLOAT + LINE  # odd in lines, to spread over the sets

_ROWS_AHEAD = 4


def pack_strips(a: Matrix, rows: Int, depth: Int, address: Int) -> None:
    """Copy a transposed left operand to strips of six rows, each column padded to eight."""
    whole = maximum(rows - (STRIP_LANES - ROWS), 0) // ROWS  # after which more rows may be read
    for k in loop(0, depth):
        column, copy = a.at(0, k), address + k * (STRIP_LANES * FLOAT)
        for strip in loop(0, whole):
            vector = Vector.load(column + strip * (ROWS * FLOAT), STRIP_LANES)
            vector.store(copy + strip * STRIP_BYTES)
    for strip in loop(whole, divide_up(rows, ROWS)):
        for k in loop(0, depth):
            vector = Vector.load(a.at(strip * ROWS, k), STRIP_LANES, rows - strip * ROWS)
            vector.store(address + strip * STRIP_BYTES + k * (STRIP_LANES * FLOAT))


def panels_at(address: Int, depth: Int, columns: Int, target: Target) -> Matrix:
    """A packed right operand, as `multiply_strip` takes it: each tile's columns lie together."""
    pitch = minimum(round_up(columns, target.lanes), target.columns) * FLOAT
    return Matrix(address, pitch, round_up(depth, target.lanes // 2) * FLOAT)


def pack_panels(b: Matrix, depth: Int, columns: Int, address: Int, *, target: Target) -> None:
    """Copy `b` to `panels_at(address, ...)`, padding each row to whole vectors."""
    lanes, panels = target.lanes, panels_at(address, depth, columns, target)

    def place(k: Integer, j: Int) -> Int:
        within = j % target.columns
        return panels.at(k, j - within) + within * FLOAT

    is_dense, is_transposed = Int.of(b.across) == FLOAT, Int.of(b.down) == FLOAT
    with when(is_dense):
        whole = columns // target.columns * target.columns
        for k in loop(0, depth):
            row, copy = b.at(k, 0), panels.at(k, 0)
            for j in loop(0, whole, target.columns):
                for offset in range(0, target.columns * FLOAT, lanes * FLOAT):
                    source = row + j * FLOAT + offset
                    if offset % LINE == 0:
                        prefetch(source + _ROWS_AHEAD * b.down)
                    Vector.load(source, lanes).store(copy + j * panels.across + offset)
            for j in loop(whole, columns, lanes):
                Vector.load(row + j * FLOAT, lanes, columns - j).store(place(k, j))
    with when(~is_dense & is_transposed):
        for j in loop(0, columns, lanes):
            dense = Matrix(b.at(0, j), b.across, FLOAT)
            _transpose(dense, columns - j, depth, Matrix(place(0, j), panels.down, FLOAT), lanes)
    with when(~is_dense & ~is_transposed):
        for k in loop(0, depth):
            for j in loop(0, round_up(columns, lanes)):
                Float.load(b.at(k, minimum(j, columns - 1))).store(place(k, j))


def _transpose(source: Matrix, rows: Int, length: Int, copy: Matrix, lanes: int) -> None:
    """Turn `lanes` dense rows into columns. Rows beyond the last repeat it."""
    half = lanes // 2
    starts = [source.at(minimum(rows - 1, n), 0) for n in range(lanes)]
    zips = [
        [side + first + n // 2 + n % 2 * lanes for side in (0, half) for n in range(half)]
        for first in (0, half // 2)
    ]

    def move(k: Int, count: Int | None = None) -> None:
        # Half rows are paired as they are loaded, so that no later shuffle crosses the halves.
        halves = [Vector.load(start + k * FLOAT, half, count) for start in starts]
        vectors = [halves[n].shuffle(range(lanes), halves[n + half]) for n in range(half)]
        for _ in range(half.bit_length() - 1):
            pairs = zip(vectors[: half // 2], vectors[half // 2 :], strict=True)
            vectors = [upper.shuffle(order, lower) for upper, lower in pairs for order in zips]
        for n, vector in enumerate(vectors):
            vector.store(copy.at(k + n, 0))

    whole = length // half * half
    for k in loop(0, whole, half):
        move(k)
    with when(whole < length):
        move(whole, length - whole)
