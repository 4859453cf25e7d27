"""Products of NumPy's arrays, matrix by matrix, and cut into parts for threads.

Python passes one `job`: the address of the tuple `(left, right, addend, out, floor, scratch, cut)`
of arrays. Reading their fields here costs far less than asking each for its data and its strides.
"""

from typing import NamedTuple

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
from tapes.kernels.cpu.matmul.blocks import SCRATCH_BYTES
from tapes.kernels.cpu.matmul.layout import LINE, Matrix, Shape
from tapes.kernels.cpu.matmul.vectors import suits_gemv

_WORD = 8
# The fields of NumPy's PyArrayObject, which are part of its binary interface.
_DATA, _RANK, _SHAPE, _STRIDES = (object.__basicsize__ + n * _WORD for n in range(4))


class _Array(NamedTuple):
    """The address of an `np.ndarray` object."""

    address: Int

    def data(self) -> Int:
        return Int.load(self.address + _DATA)

    def rank(self) -> Int:
        return Int.load(self.address + _RANK, bits=32)

    def axis(self, back: Integer) -> tuple[Int, Int]:
        """The length and the stride of axis `-back`. One that broadcasts has a stride of zero."""
        place, length, stride = self.rank() - back, Mutable(Int.of(1)), Mutable(Int.of(0))
        with when(place >= 0):
            length.value = Int.load(Int.load(self.address + _SHAPE) + place * _WORD)
            stride.value = Int.load(Int.load(self.address + _STRIDES) + place * _WORD)
        return length.value, select(length.value == 1, 0, stride.value)


def _unpack(job: Int, count: int) -> list[_Array]:
    return [_Array(Int.load(job + tuple.__basicsize__ + n * _WORD)) for n in range(count)]


def multiply_whole(job: Int, *, multiply_parts: Function) -> None:
    """The entry for one thread, which needs no `cut`."""
    out, count = _unpack(job, 4)[-1], Mutable(Int.of(1))
    for back in loop(3, out.rank() + 1):
        count.value *= out.axis(back)[0]
    multiply_parts(job, 0, out.axis(2)[0], out.axis(1)[0], 0, count.value)


def multiply_shares(job: Int, first: Int, last: Int, *, multiply_parts: Function) -> None:
    """The entry for several threads, each with a share of the parts of a `cutting.Cut`."""
    cut = _unpack(job, 7)[-1].data()
    rows, columns, parts, shares = (Int.load(cut + n * _WORD) for n in range(4))
    multiply_parts(job, first, rows, columns, parts * first // shares, parts * last // shares)


def multiply_parts(
    job: Int,
    thread: Int,
    part_rows: Int,
    part_columns: Int,
    first: Int,
    last: Int,
    *,
    gemm: Function,
    gemv: Function,
) -> None:
    """Compute parts `first` to `last` of the result, which are numbered through the whole stack."""
    *arrays, floor, scratch = _unpack(job, 6)
    rows, depth, columns = arrays[-1].axis(2)[0], arrays[0].axis(1)[0], arrays[-1].axis(1)[0]
    # The two add in different orders, so the whole shape chooses, and never a part's.
    multiply = select(suits_gemv(Shape(rows, depth, columns)), gemv, gemm)
    origins = [Matrix(x.data(), x.axis(2)[1], x.axis(1)[1]) for x in arrays]
    down, across = divide_up(rows, part_rows), divide_up(columns, part_columns)
    for part in loop(first, last):
        index, i, j = Mutable(part), Mutable(Int.of(0)), Mutable(Int.of(0))
        with when(down * across > 1):
            index.value = part // across // down
            i.value, j.value = part // across % down * part_rows, part % across * part_columns
        top, left = i.value, j.value
        a, b, addend, out = (
            origin._replace(address=origin.address + offset)
            for origin, offset in zip(origins, _offsets(arrays, index.value), strict=True)
        )
        multiply(
            a.starting_at(top, 0),
            b.starting_at(0, left),
            addend.starting_at(top, left),
            Float.load(floor.data()),
            out.starting_at(top, left),
            Shape(minimum(part_rows, rows - top), depth, minimum(part_columns, columns - left)),
            round_up(scratch.data(), LINE) + thread * SCRATCH_BYTES,
        )


def _offsets(arrays: list[_Array], index: Int) -> list[Int]:
    """Where in each array the matrix of that number starts. The last array has every axis."""
    offsets, rest = [Mutable(Int.of(0)) for _ in arrays], Mutable(index)
    for back in loop(3, arrays[-1].rank() + 1):
        length = arrays[-1].axis(back)[0]
        for offset, array in zip(offsets, arrays, strict=True):
            offset.value += rest.value % length * array.axis(back)[1]
        rest.value //= length
    return [offset.value for offset in offsets]
