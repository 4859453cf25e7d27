"""Where Winograd's squares lie: in the images, and as planes in a thread's scratch space."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Integer, divide_up, loop, maximum, minimum, select
from tapes.kernels.cpu.maps.emitted import Tensor
from tapes.kernels.cpu.maps.layout import clear
from tapes.kernels.cpu.maps.panels import PANEL, PITCH, Upcoming, ahead
from tapes.kernels.cpu.maps.vectors import FLOAT, LINE, WORD
from tapes.kernels.cpu.maps.winograd_transforms import PLANES, Planes
from tapes.kernels.windows import Pair

Place = tuple[Integer, Integer]


def squares_in(size: Pair) -> int:
    return -(-size[0] // 4) * -(-size[1] // 4)


class Squares:
    """The squares that cover some outputs, numbered in C order."""

    def __init__(self, outputs: Tensor) -> None:
        self.down, self.across = divide_up(outputs.shape[1], 4), divide_up(outputs.shape[2], 4)
        self.count = outputs.shape[0] * self.down * self.across

    def locate(
        self, square: Int, maps: Tensor, padding: Place, side: int, margin: Int, table: Int
    ) -> None:
        """Tabulate the addresses of a square's pixels. Those outside the image get `margin`."""
        (_, height, width, channels), (image, top, left) = maps.shape, self._place(square)
        for i in loop(0, side):
            y = top + i - padding[0]
            line, is_inside = (image * height + y) * width, (y >= 0) & (y < height)
            for j in range(side):
                x = left + j - padding[1]
                address = maps.data + (line + x) * channels * FLOAT
                address = select(is_inside & (x >= 0) & (x < width), address, margin)
                address.store(table + (i * side + j) * WORD)

    def pixels(
        self, start: Int, stop: Int, maps: Tensor, part: Int, parts: int, panel: Int | None = None
    ) -> Upcoming:
        """A part of the pixels under some squares, roughly; or their `panel` from that channel."""
        _, height, width, channels = maps.shape
        first, last = (
            (image * height + minimum(top + 1, height)) * width + left * 4
            for image, top, left in map(self._place, (start, stop))
        )
        across = channels * FLOAT
        address, size = maps.data + first * across, maximum(last - first, 0) * across
        if panel is None:
            return ahead(address, size, part, parts)
        down = maximum(across, PITCH)
        runs = divide_up(size, down * parts)
        return Upcoming(address + panel * FLOAT + part * runs * down, down, runs)

    def _place(self, square: Int) -> tuple[Int, Int, Int]:
        line = square // self.across
        return line // self.down, line % self.down * 4, square % self.across * 4


class ChunkLayout(NamedTuple):
    """The most squares in a chunk, and where things lie. The numbers are `Int`s within a kernel."""

    chunk: Any
    inputs: Planes  # a row for each square
    weights: Planes  # a row for each channel
    outputs: Planes  # a row for each square
    zeros: Any  # a pixel that stands for the padding
    spare: Any  # a pixel for results beyond the image
    table: Any  # of a square's addresses

    def set_up(self, scratch: Int) -> "ChunkLayout":
        """Write the zeros, and give the plan with addresses in place of offsets."""
        clear(scratch + self.zeros, (self.spare - self.zeros) // FLOAT)
        planes = (each._replace(address=scratch + each.address) for each in self[1:4])
        return ChunkLayout._make([self.chunk, *planes, *(scratch + each for each in self[4:])])


@functools.lru_cache(256)
def plan_chunks(channels: int, filters: int, squares: int) -> tuple[ChunkLayout, Array, int]:
    """Also the offsets of the inputs' squares and channels and of a panel's rows; and the size."""
    # Narrow layers' planes all fit in L2 with small chunks. Wide ones reread their filters less.
    chunk = min(squares, 24 if channels + filters <= 96 else 48)
    # Strides get a spare cache line, as those of a power of two would share a few of its sets.
    wide, narrow = channels * FLOAT + LINE * (channels > PANEL), min(filters * FLOAT, PITCH)
    planes, end = [], 0
    for rows, down in (chunk, wide), (channels, narrow), (chunk, narrow):
        stride = rows * down | LINE
        planes.append(Planes(end, stride, down))
        end += PLANES * stride
    pixel = max(channels, filters) * FLOAT
    offsets = np.outer([wide, FLOAT, narrow], np.arange(max(channels, chunk)))
    plan = ChunkLayout._make([chunk, *planes, end, end + pixel, end + 2 * pixel])
    return plan, offsets, plan.table + PLANES * WORD
