"""3x3 convolution with 36 products for each 4x4 square of outputs instead of 144.

This is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
Images and filters are each spread over 36 planes, multiplied plane by plane, and gathered again:
a panel of filters and a chunk of squares at a time, so that the planes stay in cache. A NaN reaches
all outputs of the squares that read it.
"""

from collections.abc import Iterator

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import (
    Int,
    divide_up,
    loop,
    minimum,
    prefetch,
    select,
    when,
)
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.panels import (
    ACCUMULATE,
    PANEL,
    Left,
    Out,
    Right,
    ahead,
    multiply,
)
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, LINE, WORD, load
from tapes.kernels.cpu.maps.weights import (
    add_parts,
    channels_last,
    count_parts,
    filters_last,
    or_zeros,
)
from tapes.kernels.cpu.maps.winograd_squares import (
    ChunkLayout,
    Place,
    Squares,
    plan_chunks,
    squares_in,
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
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.windows import Pair, Window

_LEAST_SQUARES = 192  # in a partial sum of the weight's delta
_HALF = PLANES // 2  # of a chunk's products prefetch one array, and the rest another


def pays(window: Window, images: int, channels: int, filters: int) -> bool:
    """Whether the method applies, and saves more than its transforms cost."""
    squares = images * squares_in(window.output)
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
        squares, panels = len(delta) * squares_in(delta.shape[1:3]), -(-len(out) // PANEL)
        parts = count_parts(squares // _LEAST_SQUARES, panels)
        partial = aligned_empty(parts, images.shape[3], 9, len(out))
        plan, offsets, scratch = plan_chunks(images.shape[3], len(out), squares)
        arrays, items = (images, delta, partial, offsets), parts * panels
        numbers = self.window.padding, plan
        _correlate_blocks(arrays, numbers, items=items, worth=items, scratch=scratch)
        add_parts(partial, out)


def _convolve(
    images: Array, filters: Array, bias: Array | None, padding: Pair, size: Pair
) -> Array:
    """With `(3, 3, C, F)` filters."""
    (_, _, depth, width), squares = filters.shape, len(images) * squares_in(size)
    out = aligned_empty(len(images), *size, width)
    plan, offsets, scratch = plan_chunks(depth, width, squares)
    items = -(-width // PANEL) * -(-squares // plan.chunk)
    arrays = images, filters, or_zeros(bias, width), out, offsets
    _convolve_blocks(arrays, (padding, plan), items=items, worth=items, scratch=scratch)
    return out


def _vectors(planes: Planes, row: Int, columns: Int) -> Iterator[tuple[Int, Int]]:
    """Loop over a row's vectors: each one's offset, and its address in the first plane."""
    for at in loop(0, columns * FLOAT, LINE):
        yield at, planes.at(0, row) + at


def _spread_inputs(
    squares: Squares, start: Int, stop: Int, images: Tensor, padding: Place, plan: ChunkLayout
) -> None:
    for square in loop(start, stop):
        squares.locate(square, images, padding, 6, plan.zeros, plan.table)
        for at, target in _vectors(plan.inputs, square - start, images.shape[3]):
            spread(INPUTS, plan.table, at, target, plan.inputs.stride)


@EmittedKernel
def _convolve_blocks(
    share: Share,
    images: Tensor,
    filters: Tensor,
    bias: Tensor,
    out: Tensor,
    offsets: Tensor,
    padding: Place,
    plan: ChunkLayout,
) -> None:
    """An item is a panel of the filters and a chunk of the squares."""
    (_, _, depth, width), squares = filters.shape, Squares(out)
    plan = plan.set_up(share.scratch)
    by_square, by_channel, by_row = (offsets.data + offsets.strides[0] * n for n in range(3))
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
                p < _HALF,
                squares.pixels(stop, stop + plan.chunk, images, p, _HALF),
                squares.pixels(start, stop, out, p - _HALF, _HALF, left),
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


@EmittedKernel
def _correlate_blocks(
    share: Share,
    images: Tensor,
    delta: Tensor,
    partial: Tensor,
    offsets: Tensor,
    padding: Place,
    plan: ChunkLayout,
) -> None:
    """Fill `(parts, C, 9, F)` with the weight's delta. An item is a panel of a part."""
    (parts, depth, _, width), squares = partial.shape, Squares(delta)
    plan = plan.set_up(share.scratch)
    by_square, by_channel, by_row = (offsets.data + offsets.strides[0] * n for n in range(3))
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
                    p < _HALF,
                    squares.pixels(*following, delta, p, _HALF, left),
                    squares.pixels(*following, images, p - _HALF, _HALF),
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
