"""How the emitted code describes a matrix, and the sizes that its parts agree on."""

from typing import NamedTuple

from tapes.devices.emitter import Int, Integer

FLOAT, LINE = 4, 64  # in bytes
BLOCK_DEPTH = 256  # The only size here that decides the bits.
ROWS = 6  # of a tile
HEIGHTS = 2, 4, ROWS  # of the tiles that are compiled. An odd last row is computed twice.


class Target(NamedTuple):
    """What follows the processor. None of it changes a result."""

    lanes: int  # of a vector
    vectors: int  # across a tile, whose sums fill three quarters of the registers
    block_bytes: int  # of the right operand: about a third of such a processor's L2 cache

    @property
    def columns(self) -> int:
        """Of a tile, and so of a panel of the right operand."""
        return self.lanes * self.vectors


NARROW = Target(8, 2, 128 << 10)  # AVX2
WIDE = Target(16, 4, 384 << 10)  # AVX-512


class Matrix(NamedTuple):
    """An address, and the strides in bytes between rows and between columns."""

    address: Int
    down: Integer
    across: Integer

    def at(self, row: Integer, column: Integer) -> Int:
        return self.address + row * self.down + column * self.across

    def starting_at(self, row: Integer, column: Integer) -> "Matrix":
        return Matrix(self.at(row, column), self.down, self.across)

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.across, self.down)


class Shape(NamedTuple):
    rows: Int
    depth: Int
    columns: Int
