"""3x3 convolution with 36 products for each 4x4 square of outputs instead of 144.

This is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
Images and filters are each spread over 36 planes, multiplied plane by plane, and gathered again:
a panel of filters and a chunk of squares at a time, so that the planes stay in cache. A NaN reaches
all outputs of the squares that read it. This module imports Numba, so import it late.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, load, splat
from tapes.kernels.cpu.channels import FLOAT, LINE, set_entry, stack_space
from tapes.kernels.cpu.direct import (
    VIEW,
    channels_last,
    count_parts,
    filters_first,
    filters_last,
    or_zeros,
    tabulate,
)
from tapes.kernels.cpu.layout import IMAGES, PAIR, aligned_empty, clear
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.panels import ACCUMULATE, PANEL, multiply
from tapes.kernels.cpu.winograd_transforms import (
    gather_filter,
    gather_output,
    spread_filter,
    spread_input,
    spread_output,
)
from tapes.kernels.windows import Pair, Window

_PLANES, _SQUARES = 36, 48  # the most squares in a chunk
_TABLE = 8 * _PLANES  # bytes for the addresses of a square's pixels
_PITCH = PANEL * FLOAT  # between a panel's rows
_LEAST_SQUARES = 192  # in a partial sum of the weight's delta


def pays(window: Window, images: int, channels: int, filters: int) -> bool:
    """Whether the method applies, and saves more than its transforms cost."""
    squares = images * -(-window.output[0] // 4) * -(-window.output[1] // 4)
    return (
        (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and channels % WIDTH == filters % WIDTH == 0
        and squares >= 8
        and images * window.output[0] * window.output[1] >= 8 * squares
    )


class Winograd:
    """Serves 3x3 windows of stride 1, with channels and filters in whole vectors."""

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        out = aligned_empty(len(images), *self.window.output, len(weight))
        _convolve(
            images, filters_last(weight), or_zeros(bias, len(weight)), self.window.padding, out
        )
        return out

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        out, zeros = (
            aligned_empty(len(delta), *size, weight.shape[1]),
            or_zeros(None, weight.shape[1]),
        )
        flipped = channels_last(weight).transpose(1, 2, 0, 3)[::-1, ::-1]
        _convolve(delta, flipped, zeros, self.window.flipped_padding(), out)
        return out

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        squares = len(delta) * -(-delta.shape[1] // 4) * -(-delta.shape[2] // 4)
        parts = count_parts(squares // _LEAST_SQUARES, -(-len(out) // PANEL))
        partial = aligned_empty(parts, images.shape[3], 9, len(out))
        _correlate(images, delta, self.window.padding, partial)
        filters_first(partial, out)


@inlined
def _grid(outputs: Array) -> Pair:
    """The squares down and across an image."""
    return (outputs.shape[1] + 3) // 4, (outputs.shape[2] + 3) // 4


@kernel(signature=f"void({IMAGES}, int64, {PAIR}, {PAIR}, int64, int64, int64)")
def _locate(
    images: Array, square: int, grid: Pair, padding: Pair, side: int, margin: int, table: int
) -> None:
    """Tabulate the addresses of a square's pixels. Those outside the image get `margin`."""
    _, height, width, channels = images.shape
    image, place = divmod(square, grid[0] * grid[1])
    top, left = place // grid[1] * 4 - padding[0], place % grid[1] * 4 - padding[1]
    for y in range(top, top + side):
        start = int64(images.ctypes.data) + (image * height + y) * width * channels * FLOAT
        for x in range(left, left + side):
            is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            set_entry(table, 0, start + x * channels * FLOAT if is_inside else margin)
            table += 8


@kernel(signature=f"void({IMAGES}, {PAIR}, {PAIR}, {PAIR}, int64, {PAIR})")
def _spread_inputs(
    images: Array, squares: Pair, grid: Pair, padding: Pair, zeros: int, planes: Pair
) -> None:
    table, length = stack_space(_TABLE), images.shape[3] * FLOAT
    for n in range(squares[1] - squares[0]):
        _locate(images, squares[0] + n, grid, padding, 6, zeros, table)
        for at in range(0, length, LINE):
            spread_input(table, at, (planes[0] + n * (length + LINE) + at, planes[1]))


@kernel(
    signature="Tuple((float32[::1], UniTuple(int64, 5), UniTuple(UniTuple(int64, 2), 3)))(i8, i8)"
)
def _workspace(channels: int, filters: int) -> tuple[Array, tuple[int, ...], tuple[Pair, ...]]:
    """An array to keep alive, some addresses in it, and its planes for each of the three roles.

    The addresses are of a pixel of zeros, a spare pixel, and the tables of the offsets of the
    inputs' squares, their channels, and a panel's rows. A stride has an odd number of cache
    lines, as those of a power of two would share a few of the cache's sets.
    """
    pixel, longest = max(channels, filters) * FLOAT, max(channels, _SQUARES)
    pitch = channels * FLOAT + LINE
    strides = _SQUARES * pitch + LINE, channels * _PITCH + LINE, _SQUARES * _PITCH + LINE
    planes = _PLANES * (strides[0] + strides[1] + strides[2])
    memory = np.empty((LINE + 2 * pixel + planes + 3 * 8 * longest) // FLOAT, float32)
    zeros = -(-int64(memory.ctypes.data) // LINE) * LINE
    inputs = zeros + 2 * pixel
    weights = inputs + _PLANES * strides[0]
    outputs = weights + _PLANES * strides[1]
    tables = inputs + planes, inputs + planes + 8 * longest, inputs + planes + 16 * longest
    clear(zeros, pixel // FLOAT)
    for table, step in zip(tables, (pitch, FLOAT, _PITCH)):  # noqa: B905  (Numba has no `strict`)
        tabulate(table, (1, 1, longest), (0, 0, step), 0, longest)
    roles = (inputs, strides[0]), (weights, strides[1]), (outputs, strides[2])
    return memory, (zeros, zeros + pixel, *tables), roles


@kernel
def _convolve_blocks(
    first: int,
    last: int,
    images: Array,
    filters: Array,
    bias: int,
    padding: Pair,
    out: Array,
    chunks: int,
) -> None:
    (_, _, depth, width), grid, table = filters.shape, _grid(out), stack_space(_TABLE)
    memory, addresses, (inputs, weights, outputs) = _workspace(depth, width)
    zeros, spare, by_square, by_channel, by_row = addresses
    squares = len(out) * grid[0] * grid[1]
    for block in range(first, last):
        left, chunk = block // chunks * PANEL, block % chunks
        start, stop = squares * chunk // chunks, squares * (chunk + 1) // chunks
        columns = min(PANEL, width - left)
        if block == first or chunk == 0:
            tabulate(table, (1, 3, 3), (0, filters.strides[0], filters.strides[1]), 0, 9)
            for c in range(depth):
                source = int64(filters.ctypes.data) + c * filters.strides[2] + left * FLOAT
                for at in range(0, columns * FLOAT, LINE):
                    spread_filter(table, source + at, (weights[0] + c * _PITCH + at, weights[1]))
        if block == first or chunks > 1:
            _spread_inputs(images, (start, stop), grid, padding, zeros, inputs)
        for p in range(_PLANES):
            multiply(
                (inputs[0] + p * inputs[1], by_square, by_channel),
                (weights[0] + p * weights[1], _PITCH),
                (outputs[0] + p * outputs[1], by_row, zeros),
                (stop - start, depth, columns),
            )
        for n in range(stop - start):
            _locate(out, start + n, grid, (0, 0), 4, spare, table)
            for at in range(0, columns * FLOAT, LINE):
                planes, offset = (outputs[0] + n * _PITCH + at, outputs[1]), left * FLOAT + at
                gather_output(table, offset, planes, load(bias + offset))
    memory[0] = 0  # keeps it alive


@kernel(signature=f"void({IMAGES}, {VIEW.format(4)}, {any_c_array(1)}, {PAIR}, {IMAGES})")
def _convolve(images: Array, filters: Array, bias: Array, padding: Pair, out: Array) -> None:
    """Fill `out`, given `(3, 3, C, F)` filters."""
    grid, panels = _grid(out), -(-out.shape[3] // PANEL)
    chunks = -(-len(out) * grid[0] * grid[1] // _SQUARES)
    arguments = images, filters, int64(bias.ctypes.data), padding, out, chunks
    parallel_for(_convolve_blocks, panels * chunks, 1, arguments)


@kernel
def _correlate_blocks(
    first: int, last: int, images: Array, delta: Array, padding: Pair, partial: Array
) -> None:
    (parts, depth, _, width), grid, table = partial.shape, _grid(delta), stack_space(_TABLE)
    memory, addresses, (inputs, weights, outputs) = _workspace(depth, width)
    zeros, _, by_square, by_channel, by_row = addresses
    squares, panels = len(delta) * grid[0] * grid[1], -(-width // PANEL)
    for block in range(first, last):
        part, left = block // panels, block % panels * PANEL
        start, end = squares * part // parts, squares * (part + 1) // parts
        columns, addend = min(PANEL, width - left), zeros
        for chunks_left in range(-((start - end) // _SQUARES), 0, -1):
            count = (end - start) // chunks_left
            if block == first or squares > _SQUARES:
                _spread_inputs(images, (start, start + count), grid, padding, zeros, inputs)
            for n in range(count):
                _locate(delta, start + n, grid, (0, 0), 4, zeros, table)
                for at in range(0, columns * FLOAT, LINE):
                    spread_output(
                        table, left * FLOAT + at, (outputs[0] + n * _PITCH + at, outputs[1])
                    )
            for p in range(_PLANES):
                multiply(
                    (inputs[0] + p * inputs[1], by_channel, by_square),
                    (outputs[0] + p * outputs[1], _PITCH),
                    (weights[0] + p * weights[1], by_row, addend),
                    (depth, count, columns),
                )
            start, addend = start + count, ACCUMULATE
        tabulate(table, (1, 1, 9), (0, 0, width * FLOAT), 0, 9)
        for c in range(depth):
            target = int64(partial.ctypes.data) + ((part * depth + c) * 9 * width + left) * FLOAT
            for at in range(0, columns * FLOAT, LINE):
                gather_filter(
                    table, target + at, (weights[0] + c * _PITCH + at, weights[1]), splat(0)
                )
    memory[0] = 0  # keeps it alive


@kernel(signature=f"void({IMAGES}, {IMAGES}, {PAIR}, {IMAGES})")
def _correlate(images: Array, delta: Array, padding: Pair, partial: Array) -> None:
    """Fill `(parts, C, 9, F)` with the weight's delta, each part from its share of the squares."""
    blocks = len(partial) * -(-partial.shape[3] // PANEL)
    parallel_for(_correlate_blocks, blocks, 1, (images, delta, padding, partial))
