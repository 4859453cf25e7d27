"""3x3 convolution with 36 products for each 4x4 square of outputs instead of 144.

This is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
Images and filters are each spread over 36 planes, multiplied plane by plane, and gathered again:
a panel of filters and a chunk of squares at a time, so that the planes stay in cache. A NaN reaches
all outputs of the squares that read it.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import (
    Int,
    Integer,
    divide_up,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    when,
)
from tapes.kernels.cpu.maps.layout import aligned_empty, clear
from tapes.kernels.cpu.maps.panels import (
    ACCUMULATE,
    PANEL,
    PITCH,
    Ahead,
    Left,
    Out,
    Right,
    ahead,
    multiply,
)
from tapes.kernels.cpu.maps.tasks import Share, Task, Tensor
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, LINE, WORD, load
from tapes.kernels.cpu.maps.weights import (
    add_parts,
    channels_last,
    count_parts,
    filters_last,
    or_zeros,
)
from tapes.kernels.cpu.maps.winograd_transforms import (
    FILTERS,
    INPUTS,
    OUTPUTS,
    PLANES,
    Planes,
    gather,
    spread,
)
from tapes.kernels.windows import Pair, Window

_LEAST_SQUARES = 192  # in a partial sum of the weight's delta

Place = tuple[Integer, Integer]


def pays(window: Window, images: int, channels: int, filters: int) -> bool:
    """Whether the method applies, and saves more than its transforms cost."""
    squares = images * _squares_in(window.output)
    return (
        (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and channels % LANES == filters % LANES == 0
        and squares >= 8
        and images * window.output[0] * window.output[1] >= 6 * squares
    )


class Winograd:
    """Serves 3x3 windows of stride 1, with channels and filters in whole vectors."""

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        return _convolve(
            images, filters_last(weight), bias, self.window.padding, self.window.output
        )

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        flipped = channels_last(weight).transpose(1, 2, 0, 3)[::-1, ::-1]
        return _convolve(delta, flipped, None, self.window.flipped_padding(), size)

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        squares, panels = len(delta) * _squares_in(delta.shape[1:3]), -(-len(out) // PANEL)
        parts = count_parts(squares // _LEAST_SQUARES, panels)
        partial = aligned_empty(parts, images.shape[3], 9, len(out))
        plan, offsets, scratch = _plan(images.shape[3], len(out), squares)
        given, items = (
            ((images, delta, partial, offsets), (self.window.padding, plan)),
            parts * panels,
        )
        _correlate_blocks(*given, items=items, worth=items, scratch=scratch)
        add_parts(partial, out)


def _squares_in(size: Pair) -> int:
    return -(-size[0] // 4) * -(-size[1] // 4)


def _convolve(
    images: Array, filters: Array, bias: Array | None, padding: Pair, size: Pair
) -> Array:
    """With `(3, 3, C, F)` filters."""
    (_, _, depth, width), squares = filters.shape, len(images) * _squares_in(size)
    out = aligned_empty(len(images), *size, width)
    plan, offsets, scratch = _plan(depth, width, squares)
    items = -(-width // PANEL) * -(-squares // plan.chunk)
    arrays = images, filters, or_zeros(bias, width), out, offsets
    _convolve_blocks(arrays, (padding, plan), items=items, worth=items, scratch=scratch)
    return out


class _Plan(NamedTuple):
    """The most squares in a chunk, and where things lie in the scratch space."""

    chunk: Any
    inputs: Planes  # a row for each square
    weights: Planes  # a row for each channel
    outputs: Planes  # a row for each square
    zeros: Any  # a pixel that stands for the padding
    spare: Any  # a pixel for results beyond the image
    table: Any  # of a square's addresses

    def within(self, scratch: Int) -> "_Plan":
        planes = (each._replace(address=scratch + each.address) for each in self[1:4])
        return _Plan(self.chunk, *planes, *(scratch + each for each in self[4:]))


@functools.lru_cache(256)
def _plan(channels: int, filters: int, squares: int) -> tuple[_Plan, Array, int]:
    """Also the offsets of the inputs' squares and channels and of a panel's rows; and the size.

    Strides have a spare cache line, as those of a power of two would share a few of its sets.
    """
    # Narrow layers' planes all fit in L2 with small chunks. Wide ones reread their filters less.
    chunk = min(squares, 24 if channels + filters <= 96 else 48)
    wide, narrow, end = channels * FLOAT + LINE * (channels > PANEL), min(filters * FLOAT, PITCH), 0
    planes: list[Any] = []
    for rows, down in (chunk, wide), (channels, narrow), (chunk, narrow):
        planes.append(Planes(end, rows * down | LINE, down))
        end += PLANES * planes[-1].stride
    pixel = max(channels, filters) * FLOAT
    offsets = np.outer([wide, FLOAT, narrow], np.arange(max(channels, chunk)))
    plan = _Plan(chunk, *planes, end, end + pixel, end + 2 * pixel)
    return plan, offsets, plan.table + PLANES * WORD


class _Squares:
    """The squares that cover some outputs, numbered in C order."""

    def __init__(self, outputs: Tensor) -> None:
        self.down, self.across = divide_up(outputs.shape[1], 4), divide_up(outputs.shape[2], 4)
        self.count = outputs.shape[0] * self.down * self.across

    def _place(self, square: Int) -> tuple[Int, Int, Int]:
        line = square // self.across
        return line // self.down, line % self.down * 4, square % self.across * 4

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
        self, start: Int, stop: Int, maps: Tensor, at: Integer, part: Int, parts: int
    ) -> Ahead:
        """A part of the pixels under some squares, roughly: a panel from `at`, or if None, all."""
        _, height, width, channels = maps.shape
        first, last = (
            (image * height + minimum(top + 1, height)) * width + left * 4
            for image, top, left in map(self._place, (start, stop))
        )
        across, count = channels * FLOAT, maximum(last - first, 0)
        if at is None:
            return ahead(maps.data + first * across, count * across, part, parts)
        down = maximum(across, PITCH)
        runs = divide_up(count * across, down * parts)
        return Ahead(maps.data + first * across + at + part * runs * down, down, runs)


def _vectors(planes: Planes, row: Int, columns: Int) -> Iterator[tuple[Int, Int]]:
    """Loop over a row's vectors: each one's offset, and its address in the first plane."""
    for at in loop(0, columns * FLOAT, LINE):
        yield at, planes.at(0, row) + at


def _spread_inputs(
    squares: _Squares, start: Int, stop: Int, images: Tensor, padding: Place, plan: _Plan
) -> None:
    for square in loop(start, stop):
        squares.locate(square, images, padding, 6, plan.zeros, plan.table)
        for at, target in _vectors(plan.inputs, square - start, images.shape[3]):
            spread(INPUTS, plan.table, at, target, plan.inputs.stride)


def _prepare(share: Share, plan: _Plan, offsets: Tensor) -> tuple[_Plan, list[Int]]:
    clear(share.scratch + plan.zeros, (plan.spare - plan.zeros) // FLOAT)
    return plan.within(share.scratch), [offsets.data + offsets.strides[0] * n for n in range(3)]


@Task
def _convolve_blocks(
    share: Share,
    images: Tensor,
    filters: Tensor,
    bias: Tensor,
    out: Tensor,
    offsets: Tensor,
    padding: Place,
    plan: _Plan,
) -> None:
    """An item is a panel of the filters and a chunk of the squares."""
    (_, _, depth, width), squares = filters.shape, _Squares(out)
    plan, (by_square, by_channel, by_row) = _prepare(share, plan, offsets)
    chunks, (inputs, weights, outputs) = divide_up(squares.count, plan.chunk), plan[1:4]
    for block in loop(share.first, share.last):
        left, chunk = block // chunks * PANEL, block % chunks
        start, stop = (squares.count * each // chunks for each in (chunk, chunk + 1))
        columns = minimum(width - left, PANEL)
        with when((block == share.first) | (chunk == 0)):
            taps = [filters.strides[0] * i + filters.strides[1] * j for i, j in np.ndindex(3, 3)]
            for n, tap in enumerate(taps):
                tap.store(plan.table + n * WORD)
            for c in loop(0, depth):
                source = filters.data + c * filters.strides[2] + left * FLOAT
                for at, target in _vectors(weights, c, columns):
                    for tap in taps:
                        prefetch(source + at + tap + 2 * filters.strides[2], level=2)
                    spread(FILTERS, plan.table, source + at, target, weights.stride)
        with when((block == share.first) | (chunks > 1)):
            _spread_inputs(squares, start, stop, images, padding, plan)
        for p in loop(0, PLANES):
            pixels = select(
                p < PLANES // 2,
                squares.pixels(stop, stop + plan.chunk, images, None, p, PLANES // 2),
                squares.pixels(start, stop, out, left * FLOAT, p - PLANES // 2, PLANES // 2),
            )
            multiply(
                Left(inputs.at(p), by_square, by_channel),
                Right(weights.at(p), weights.down),
                Out(outputs.at(p), by_row, plan.zeros),
                *(stop - start, depth, columns),
                *(ahead(weights.at(p + 1), weights.stride), pixels),
                is_lanewise=False,
            )
        for square in loop(start, stop):
            squares.locate(square, out, (0, 0), 4, plan.spare, plan.table)
            for at, source in _vectors(outputs, square - start, columns):
                offset = left * FLOAT + at
                gather(
                    OUTPUTS, source, outputs.stride, plan.table, offset, load(bias.data + offset)
                )


@Task
def _correlate_blocks(
    share: Share,
    images: Tensor,
    delta: Tensor,
    partial: Tensor,
    offsets: Tensor,
    padding: Place,
    plan: _Plan,
) -> None:
    """Fill `(parts, C, 9, F)` with the weight's delta. An item is a panel of a part."""
    (parts, depth, _, width), squares = partial.shape, _Squares(delta)
    plan, (by_square, by_channel, by_row) = _prepare(share, plan, offsets)
    panels, (inputs, weights, outputs) = divide_up(width, PANEL), plan[1:4]
    for block in loop(share.first, share.last):
        part, left = block // panels, block % panels * PANEL
        first = squares.count * part // parts
        length, columns = squares.count * (part + 1) // parts - first, minimum(width - left, PANEL)
        chunks = divide_up(length, plan.chunk)
        for chunk in loop(0, chunks):
            start, stop = (first + length * each // chunks for each in (chunk, chunk + 1))
            with when((block == share.first) | (squares.count > plan.chunk)):
                _spread_inputs(squares, start, stop, images, padding, plan)
            for square in loop(start, stop):
                squares.locate(square, delta, (0, 0), 4, plan.zeros, plan.table)
                for at, target in _vectors(outputs, square - start, columns):
                    spread(OUTPUTS, plan.table, left * FLOAT + at, target, outputs.stride)
            for p in loop(0, PLANES):
                following = stop, stop + plan.chunk
                pixels = select(
                    p < PLANES // 2,
                    squares.pixels(*following, delta, left * FLOAT, p, PLANES // 2),
                    squares.pixels(*following, images, None, p - PLANES // 2, PLANES // 2),
                )
                multiply(
                    Left(inputs.at(p), by_channel, by_square),
                    Right(outputs.at(p), outputs.down),
                    Out(weights.at(p), by_row, select(chunk == 0, plan.zeros, ACCUMULATE)),
                    *(depth, stop - start, columns),
                    *(ahead(inputs.at(p + 1), inputs.stride), pixels),
                    is_lanewise=False,
                )
        for n in range(9):
            (width * (n * FLOAT)).store(plan.table + n * WORD)
        for c in loop(0, depth):
            target = partial.data + ((part * depth + c) * 9 * width + left) * FLOAT
            for at, source in _vectors(weights, c, columns):
                gather(FILTERS, source, weights.stride, plan.table, target + at)
