"""GEMM on NumPy's arrays, matrix by matrix, and cut into parts for threads.

An array is passed as the address of its Python object, which costs far less than asking it for
its data and its strides.
"""

from typing import NamedTuple

from tapes.devices.emitter import (
    Float,
    Function,
    Int,
    Variable,
    divide_up,
    loop,
    minimum,
    select,
    when,
)
from tapes.kernels.cpu.matmul.layout import Matrix, Shape
from tapes.kernels.cpu.matmul.vectors import LEAST_DEPTH

_WORD = 8
# The fields of NumPy's PyArrayObject, which are part of its binary interface.
_DATA, _RANK, _SHAPE, _STRIDES = (object.__basicsize__ + n * _WORD for n in range(4))


class Arrays(NamedTuple):
    """All broadcast to `out`'s stack, and `addend` to its rows and columns too."""

    left: Int
    right: Int
    addend: Int
    out: Int


def _axis(array: Int, back: Int | int) -> tuple[Int, Int]:
    """The length and the stride of axis `-back`. One that broadcasts has a stride of zero."""
    place = Int.load(array + _RANK, bits=32) - back
    length, stride = Variable(Int.of(1)), Variable(Int.of(0))
    with when(place >= 0):
        length.value = Int.load(Int.load(array + _SHAPE) + place * _WORD)
        stride.value = Int.load(Int.load(array + _STRIDES) + place * _WORD)
    return length.value, select(length.value == 1, 0, stride.value)


def _offsets(arrays: Arrays, index: Int) -> list[Int]:
    """Where in each array the matrix of that number starts."""
    offsets, rest = [Variable(Int.of(0)) for _ in arrays], Variable(index)
    for back in loop(3, Int.load(arrays.out + _RANK, bits=32) + 1):
        length = _axis(arrays.out, back)[0]
        for offset, array in zip(offsets, arrays, strict=True):
            offset.value += rest.value % length * _axis(array, back)[1]
        rest.value //= length
    return [offset.value for offset in offsets]


def multiply_parts(
    arrays: Arrays,
    floor: Float,
    scratch: Int,
    part_rows: Int,
    part_columns: Int,
    first: Int,
    last: Int,
    *,
    gemm: Function,
    gemv: Function,
) -> None:
    """Compute parts `first` to `last` of the result, which are numbered through the whole stack."""
    rows, columns = _axis(arrays.out, 2)[0], _axis(arrays.out, 1)[0]
    depth = _axis(arrays.left, 1)[0]
    origins = [Matrix(Int.load(x + _DATA), _axis(x, 2)[1], _axis(x, 1)[1]) for x in arrays]
    # The two add in different orders, so the whole shape chooses, and never a part's.
    has_vector = ((rows == 1) | (columns == 1)) & (depth >= LEAST_DEPTH)
    multiply = select(has_vector, gemv, gemm)
    down, across = divide_up(rows, part_rows), divide_up(columns, part_columns)
    for part in loop(first, last):
        index, i, j = Variable(part), Variable(Int.of(0)), Variable(Int.of(0))
        with when(down * across > 1):
            index.value = part // across // down
            i.value, j.value = part // across % down * part_rows, part % across * part_columns
        a, b, addend, out = (
            origin._replace(address=origin.address + offset)
            for origin, offset in zip(origins, _offsets(arrays, index.value), strict=True)
        )
        top, left = i.value, j.value
        multiply(
            a.starting_at(top, 0),
            b.starting_at(0, left),
            addend.starting_at(top, left),
            floor,
            out.starting_at(top, left),
            Shape(minimum(part_rows, rows - top), depth, minimum(part_columns, columns - left)),
            scratch,
        )


def multiply_whole(arrays: Arrays, floor: Float, scratch: Int, *, multiply_parts: Function) -> None:
    count = Variable(Int.of(1))
    for back in loop(3, Int.load(arrays.out + _RANK, bits=32) + 1):
        count.value *= _axis(arrays.out, back)[0]
    rows, columns = _axis(arrays.out, 2)[0], _axis(arrays.out, 1)[0]
    multiply_parts(arrays, floor, scratch, rows, columns, 0, count.value)
