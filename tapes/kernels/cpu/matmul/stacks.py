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


def _matrices(arrays: Arrays, index: Int) -> list[Matrix]:
    addresses, rest = [Variable(Int.load(array + _DATA)) for array in arrays], Variable(index)
    for back in loop(3, Int.load(arrays.out + _RANK, bits=32) + 1):
        length = _axis(arrays.out, back)[0]
        for address, array in zip(addresses, arrays, strict=True):
            address.value += rest.value % length * _axis(array, back)[1]
        rest.value //= length
    return [
        Matrix(address.value, _axis(array, 2)[1], _axis(array, 1)[1])
        for address, array in zip(addresses, arrays, strict=True)
    ]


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
) -> None:
    """Compute parts `first` to `last` of the result, which are numbered through the whole stack."""
    rows, columns = _axis(arrays.out, 2)[0], _axis(arrays.out, 1)[0]
    depth = _axis(arrays.left, 1)[0]
    down, across = divide_up(rows, part_rows), divide_up(columns, part_columns)
    for part in loop(first, last):
        a, b, addend, out = _matrices(arrays, part // across // down)
        i, j = part // across % down * part_rows, part % across * part_columns
        gemm(
            a.starting_at(i, 0),
            b.starting_at(0, j),
            addend.starting_at(i, j),
            floor,
            out.starting_at(i, j),
            Shape(minimum(part_rows, rows - i), depth, minimum(part_columns, columns - j)),
            scratch,
        )


def multiply_whole(arrays: Arrays, floor: Float, scratch: Int, *, multiply_parts: Function) -> None:
    count = Variable(Int.of(1))
    for back in loop(3, Int.load(arrays.out + _RANK, bits=32) + 1):
        count.value *= _axis(arrays.out, back)[0]
    rows, columns = _axis(arrays.out, 2)[0], _axis(arrays.out, 1)[0]
    multiply_parts(arrays, floor, scratch, rows, columns, 0, count.value)
