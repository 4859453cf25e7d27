"""Winograd's transforms for F(4x4, 3x3), as instructions on vectors. This module imports Numba.

A square of values is read as a polynomial in two variables, and `spread` over 36 planes: its
values at pairs of the points 0, a, -a, b, -b and infinity. A `gather` is the transpose of that.
Opposite points share their even and odd terms, so the matrices' rows are for the point 0, a's even
and odd terms, b's even and odd terms, and infinity.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapes.devices import Array
from tapes.devices.simd import WIDTH, Address, Count, Vector
from tapes.kernels.cpu.channels import FLOATS, emit_fma, emit_load, emit_store

_A, _B = 0.625, 1.5  # they round far less than the customary 1 and 2
_AA, _BB = _A * _A, _B * _B

_INPUTS = np.array(
    [
        [_AA * _BB, 0, -_AA - _BB, 0, 1, 0],
        [0, 0, -_BB, 0, 1, 0],
        [0, -_A * _BB, 0, _A, 0, 0],
        [0, 0, -_AA, 0, 1, 0],
        [0, -_B * _AA, 0, _B, 0, 0],
        [0, _AA * _BB, 0, -_AA - _BB, 0, 1],
    ]
)
_OUTPUTS = np.array(
    [
        [1, 0, 0, 0],
        [1, 0, _AA, 0],
        [0, _A, 0, _A * _AA],
        [1, 0, _BB, 0],
        [0, _B, 0, _B * _BB],
        [0, 0, 0, 1],
    ]
)
_DIVISORS = np.repeat([_AA * _BB, 2 * _AA * (_AA - _BB), 2 * _BB * (_BB - _AA), 1], [1, 2, 2, 1])
_FILTERS = np.vstack([_OUTPUTS[:5, :3], [0, 0, 1]]) / _DIVISORS[:, None]

_WORD = ir.IntType(64)
_PLANES = types.UniTuple(types.int64, 2)  # an address, and the stride between planes


def _times(builder: Any, matrix: Array, vectors: list[Any]) -> list[Any]:
    results = []
    for row in matrix.astype(np.float32).tolist():
        # A factor of one goes first, where it needs no instruction.
        (factor, vector), *others = sorted(
            (term for term in zip(row, vectors, strict=True) if term[0]), key=lambda t: t[0] != 1
        )
        total = builder.fmul(FLOATS([factor] * WIDTH), vector)
        for factor, vector in others:
            total = emit_fma(builder, FLOATS([factor] * WIDTH), vector, total)
        results.append(total)
    return results


def _butterflies(builder: Any, v: list[Any]) -> list[Any]:
    pairs = (
        operation(v[i], v[i + 1]) for i in (1, 3) for operation in (builder.fadd, builder.fsub)
    )
    return [v[0], *pairs, v[5]]


def _both_ways(
    transform: Callable[[list[Any]], list[Any]],
    side: int,
    read: Callable[[int], Any],
    write: Callable[[int, Any], None],
) -> None:
    """Transform the rows of a square, and then its columns. Places count in C order."""
    rows = [transform([read(i * side + j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(list(column))):
            write(i * len(rows[0]) + j, value)


def _addresses(builder: Any, table: Any, offset: Any, planes: Any) -> tuple[Any, Any]:
    """Functions from a place to its address: in the square, by a table, and in the planes."""
    start, stride = cgutils.unpack_tuple(builder, planes)

    def in_square(place: int) -> Any:
        return builder.add(emit_load(builder, builder.add(table, _WORD(8 * place)), _WORD), offset)

    return in_square, lambda place: builder.add(start, builder.mul(stride, _WORD(place)))


def _spread(matrix: Array) -> Any:
    def generate(context: Any, builder: Any, _: Any, operands: Any) -> None:
        in_square, in_planes = _addresses(builder, *operands)
        _both_ways(
            lambda line: _butterflies(builder, _times(builder, matrix, line)),
            matrix.shape[1],
            lambda place: emit_load(builder, in_square(place)),
            lambda place, value: emit_store(builder, in_planes(place), value),
        )

    signature = types.void(Address, Count, _PLANES)
    return intrinsic(lambda _, table, offset, planes: (signature, generate))


def _gather(matrix: Array) -> Any:
    def generate(context: Any, builder: Any, _: Any, operands: Any) -> None:
        (in_square, in_planes), bias = _addresses(builder, *operands[:3]), operands[3]
        _both_ways(
            lambda line: _times(builder, matrix.T, _butterflies(builder, line)),
            len(matrix),
            lambda place: emit_load(builder, in_planes(place)),
            lambda place, value: emit_store(builder, in_square(place), builder.fadd(value, bias)),
        )

    signature = types.void(Address, Count, _PLANES, Vector)
    return intrinsic(lambda _, table, offset, planes, bias: (signature, generate))


spread_input, spread_output, spread_filter = map(_spread, (_INPUTS, _OUTPUTS, _FILTERS))
gather_output, gather_filter = map(_gather, (_OUTPUTS, _FILTERS))
