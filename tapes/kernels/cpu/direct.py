"""Convolution with no unfolding. This module imports Numba, so import it late.

The windows are a strided view of the padded images. The result and both deltas are each a
`_contract` of such views, in which three axes make the rows and three the depth.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, store
from tapes.kernels.cpu.channels import FLOAT, LINE, entry, load_channels, set_entry, stack_space
from tapes.kernels.cpu.layout import aligned_empty, padded, transposed
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.panels import ACCUMULATE, PANEL, multiply
from tapes.kernels.windows import Pair, Window

Triple = tuple[int, int, int]

LEAST_WORK = 1 << 20  # multiplications that are worth a thread
TRIPLE = "UniTuple(int64, 3)"
VIEW = 'Array(float32, {}, "A", readonly=True, aligned=False)'

_ROWS, _DEPTH = 384, 160  # the most in a block
_ROW_TABLE, _DEPTH_TABLE, _PACKED = _ROWS * 8, _DEPTH * 8, _DEPTH * PANEL * FLOAT  # in bytes
_LEAST_PIXELS, _ENOUGH_BLOCKS = 768, 32  # for cutting the weight's delta into partial sums


class Direct:
    """Serves any window and any groups."""

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        out = aligned_empty(len(images), *self.window.output, len(weight))
        (patches,) = _patches(images, self.groups, [self.window])
        filters = self._by_group(filters_last(weight))
        _contract(patches, filters, or_zeros(bias, len(weight)), self._by_group(out)[None])
        return out

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        channels = weight.shape[1] * self.groups
        out, zeros = aligned_empty(len(delta), *size, channels), np.zeros(channels, float32)
        filters = channels_last(weight).reshape(self.groups, -1, *weight.shape[2:], weight.shape[1])
        filters, by_group = filters.transpose(0, 2, 3, 1, 4), self._by_group(out)[None]
        phases = self.window.transposed(size)
        every = _patches(delta, self.groups, [window for window, _, _ in phases])
        for patches, (_, taps, pixels) in zip(every, phases, strict=True):
            _contract(patches, filters[:, *taps], zeros, by_group[..., *pixels, :])
        return out

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        (patches,) = _patches(images, self.groups, [self.window])
        blocks = -(-out[0].size // _ROWS) * max(self.groups, len(out) // PANEL)
        parts = count_parts(delta.size // len(out) // _LEAST_PIXELS, blocks)
        partial = aligned_empty(parts, *out.shape[1:], len(out))
        target = partial.reshape(*partial.shape[:4], self.groups, -1).transpose(0, 4, 2, 3, 1, 5)
        patches = patches.transpose(0, 4, 5, 6, 1, 2, 3)
        _contract(patches, self._by_group(delta), np.zeros(len(out), float32), target)
        filters_first(partial, out)

    def _by_group(self, array: Array) -> Array:
        return array.reshape(*array.shape[:3], self.groups, -1).transpose(3, 0, 1, 2, 4)


def filters_last(weight: Array) -> Array:
    """`(F, C, kH, kW)` as `(kH, kW, C, F)`, with the filters adjacent in memory."""
    matrix = transposed(weight.reshape(1, len(weight), -1))
    return matrix.reshape(*weight.shape[1:], -1).transpose(1, 2, 0, 3)


def channels_last(weight: Array) -> Array:
    """`(F, C, kH, kW)` as `(F, kH, kW, C)`, in C order."""
    stack = weight.reshape(*weight.shape[:2], -1)
    stack = np.ascontiguousarray(stack) if stack.shape[2] == 1 else transposed(stack)
    return stack.reshape(len(weight), *weight.shape[2:], -1)


def filters_first(partial: Array, out: Array) -> None:
    """Add up `(parts, C, kH, kW, F)` into `(F, C, kH, kW)`."""
    total = partial[0] if len(partial) == 1 else partial.sum(axis=0)
    transposed(total.reshape(1, -1, len(out)), out.reshape(1, len(out), -1))


def count_parts(most: int, blocks: int) -> int:
    """How many partial sums a weight's delta of `blocks` is cut into, to have work for threads.

    The number follows from shapes alone. A power of two is shared out most evenly.
    """
    return 1 << max(min(most, _ENOUGH_BLOCKS // blocks).bit_length() - 1, 0)


def or_zeros(bias: Array | None, length: int) -> Array:
    return np.zeros(length, float32) if bias is None else np.ascontiguousarray(bias, float32)


def _patches(images: Array, groups: int, windows: list[Window]) -> Iterator[Array]:
    """For each window, a view shaped `(groups, N, outH, outW, kH, kW, C / groups)`."""
    margins = [window.margins(images.shape[1:3]) for window in windows]
    top, left, bottom, right = map(max, (0, 0, 0, 0), *margins)
    if top or left or bottom or right:
        size = top + images.shape[1] + bottom, left + images.shape[2] + right
        images = padded(images, (top, left), size)
    count, height, width, channels = images.shape
    across, down, depth = channels * FLOAT, width * channels * FLOAT, channels // groups
    for size, stride, padding, dilation, output in windows:
        start = (top - padding[0]) * down + (left - padding[1]) * across if math.prod(size) else 0
        strides = (
            *(depth * FLOAT, height * down, stride[0] * down, stride[1] * across),
            *(dilation[0] * down, dilation[1] * across, FLOAT),
        )
        yield np.ndarray((groups, count, *output, *size, depth), float32, images, start, strides)


@kernel(signature=f"void(int64, {TRIPLE}, {TRIPLE}, int64, int64)")
def tabulate(table: int, shape: Triple, strides: Triple, first: int, count: int) -> None:
    """Write the offsets of `count` elements of a 3-D array, from the `first` in C order."""
    line, k = divmod(first, max(shape[2], 1))
    i, j = divmod(line, max(shape[1], 1))
    offset = i * strides[0] + j * strides[1] + k * strides[2]
    for place in range(count):
        set_entry(table, place, offset)
        k, offset = k + 1, offset + strides[2]
        if k == shape[2]:
            i, j, k = (i + 1, 0, 0) if j + 1 == shape[1] else (i, j + 1, 0)
            offset = i * strides[0] + j * strides[1]


@kernel
def _contract_blocks(
    first: int, last: int, left: Array, right: Array, bias: int, out: Array, chunks: int
) -> None:
    left_rows, out_rows = stack_space(_ROW_TABLE), stack_space(_ROW_TABLE)
    left_depths, right_depths = stack_space(_DEPTH_TABLE), stack_space(_DEPTH_TABLE)
    packed = stack_space(_PACKED)
    parts, groups, width = out.shape[0], out.shape[1], out.shape[5]
    row_shape, depth_shape = left.shape[1:4], left.shape[4:7]
    height = row_shape[0] * row_shape[1] * row_shape[2]
    depth, panels = depth_shape[0] * depth_shape[1] * depth_shape[2], -(-width // PANEL)
    for block in range(first, last):
        part, chunk = divmod(block // (groups * panels), chunks)
        group, column = block // panels % groups, block % panels * PANEL
        top = height * chunk // chunks
        rows, columns = height * (chunk + 1) // chunks - top, min(PANEL, width - column)
        if block == first or block % (groups * panels) == 0:
            tabulate(left_rows, row_shape, left.strides[1:4], top, rows)
            tabulate(out_rows, row_shape, out.strides[2:5], top, rows)
        factor = int64(left.ctypes.data) + group * left.strides[0], left_rows, left_depths
        source = int64(right.ctypes.data) + group * right.strides[0] + column * FLOAT
        target = int64(out.ctypes.data) + part * out.strides[0] + group * out.strides[1]
        addend, stride = bias + (group * width + column) * FLOAT, -(-columns // WIDTH) * LINE
        start, stop = depth * part // parts, depth * (part + 1) // parts
        for steps_left in range(max(-((start - stop) // _DEPTH), 1), 0, -1):
            count = (stop - start) // steps_left
            tabulate(left_depths, depth_shape, left.strides[4:7], start, count)
            tabulate(right_depths, depth_shape, right.strides[1:4], start, count)
            for k in range(count):
                for j in range(0, columns, WIDTH):
                    values = load_channels(source + entry(right_depths, k) + j * FLOAT, columns - j)
                    store(packed + k * stride + j * FLOAT, values)
            result = target + column * FLOAT, out_rows, addend
            multiply(factor, (packed, stride), result, (rows, count, columns))
            start, addend = start + count, ACCUMULATE


@kernel(signature=f"void({VIEW.format(7)}, {VIEW.format(5)}, {any_c_array(1)}, {VIEW.format(6)})")
def _contract(left: Array, right: Array, bias: Array, out: Array) -> None:
    """For each group, `left @ right + bias`, with the depth cut into as many parts as `out` has.

    The shapes are `(groups, *rows, *depth)`, `(groups, *depth, columns)`, `(groups * columns,)`
    and `(parts, groups, *rows, columns)`. Columns are adjacent in memory.
    """
    parts, groups, width = out.shape[0], out.shape[1], out.shape[5]
    height, panels = left.shape[1] * left.shape[2] * left.shape[3], -(-width // PANEL)
    chunks = -(-height // _ROWS)
    if parts * groups * panels * chunks % 2 and height >= 48:  # two threads get equal shares
        chunks += 1
    blocks, work = (
        parts * chunks * groups * panels,
        max(left.size * max(width, WIDTH), out.size * 32),
    )
    arguments = left, right, int64(bias.ctypes.data), out, chunks
    parallel_for(_contract_blocks, blocks, blocks * LEAST_WORK // work, arguments)
