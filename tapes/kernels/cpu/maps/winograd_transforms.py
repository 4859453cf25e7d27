"""Winograd's transforms for F(4x4, 3x3), of one vector of channels.

A square of values is read as a polynomial in two variables, and `spread` over 36 planes: its
values at pairs of the points 0, a, -a, b, -b and infinity. A `gather` is the transpose of that.
Opposite points share their even and odd terms, so the matrices' rows are for the point 0, a's even
and odd terms, b's even and odd terms, and infinity.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Integer, Vector
from tapes.kernels.cpu.maps.vectors import constant, entry, load, minus, times

PLANES = 36

_A, _B = 0.625, 1.5  # they round far less than the customary 1 and 2
_AA, _BB = _A * _A, _B * _B
_DIVISORS = np.repeat([_AA * _BB, 2 * _AA * (_AA - _BB), 2 * _BB * (_BB - _AA), 1], [1, 2, 2, 1])

INPUTS = np.array(
    [
        [_AA * _BB, 0, -_AA - _BB, 0, 1, 0],
        [0, 0, -_BB, 0, 1, 0],
        [0, -_A * _BB, 0, _A, 0, 0],
        [0, 0, -_AA, 0, 1, 0],
        [0, -_B * _AA, 0, _B, 0, 0],
        [0, _AA * _BB, 0, -_AA - _BB, 0, 1],
    ]
)
OUTPUTS = np.array(
    [
        [1, 0, 0, 0],
        [1, 0, _AA, 0],
        [0, _A, 0, _A * _AA],
        [1, 0, _BB, 0],
        [0, _B, 0, _B * _BB],
        [0, 0, 0, 1],
    ]
)
FILTERS = np.vstack([OUTPUTS[:5, :3], [0, 0, 1]]) / _DIVISORS[:, None]


class Planes(NamedTuple):
    """36 matrices: an address, and the strides between the planes and between their rows."""

    address: Any
    stride: Any
    down: Any

    def at(self, plane: Integer, row: Integer = 0) -> Int:
        return Int.of(self.address + self.stride * plane + self.down * row)


def spread(matrix: Array, table: Int, offset: Int, target: Int, stride: Int) -> None:
    """From the square whose addresses are a table's plus `offset`, to planes `stride` apart."""
    side = matrix.shape[1]
    for place, value in _both_ways(
        lambda line: _butterflies(_times(matrix, line)), side, lambda n: entry(table, n) + offset
    ):
        value.store(target + stride * place)


def gather(
    matrix: Array, source: Int, stride: Int, table: Int, offset: Int, bias: Vector | None = None
) -> None:
    """The transpose of `spread`."""
    for place, value in _both_ways(
        lambda line: _times(matrix.T, _butterflies(line)), 6, lambda n: source + stride * n
    ):
        (value if bias is None else value + bias).store(entry(table, place) + offset)


def _both_ways(
    transform: Callable[[list[Vector]], list[Vector]], side: int, address: Callable[[int], Int]
) -> Iterator[tuple[int, Vector]]:
    """Transform the rows of a square, and then its columns. Places count in C order."""
    rows = [transform([load(address(i * side + j)) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(list(column))):
            yield i * len(rows[0]) + j, value


def _times(matrix: Array, line: list[Vector]) -> list[Vector]:
    results = []
    for row in matrix.astype(np.float32).tolist():
        terms = [(factor, value) for factor, value in zip(row, line, strict=True) if factor]
        # A factor of one goes first, where it needs no instruction.
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else times(constant(factor), total)
        for factor, value in others:
            total = total + value if factor == 1 else total.plus_product(constant(factor), value)
        results.append(total)
    return results


def _butterflies(v: list[Vector]) -> list[Vector]:
    return [v[0], v[1] + v[2], minus(v[1], v[2]), v[3] + v[4], minus(v[3], v[4]), v[5]]
