"""Convolution with no unfolding.

The windows are a strided view of the padded images. The result and both deltas are each a
`_contract` of such views, in which three axes make the rows and three the depth.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import (
    Int,
    Mutable,
    divide_up,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    when,
)
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import padded
from tapes.kernels.cpu.maps.panels import (
    ACCUMULATE,
    PANEL,
    PITCH,
    Left,
    Out,
    Right,
    Upcoming,
    ahead,
    multiply,
)
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, WORD, entry, load, subroutine, vectors
from tapes.kernels.cpu.maps.weights import (
    add_parts,
    channels_last,
    count_parts,
    filters_last,
    or_zeros,
)
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.windows import Pair, Window

_ROWS, _DEPTH = 384, 160  # the most in a block
_SCRATCH = _DEPTH * PITCH + 2 * (_ROWS + _DEPTH + 1) * WORD
_MOST_AHEAD = 256 << 10  # bytes of the left operand to prefetch
_LEAST_WORK = 1 << 20  # multiplications that are worth a thread
_LEAST_PIXELS = 768  # in a partial sum of the weight's delta


class Direct:
    """Serves any window and any groups."""

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        out = aligned_empty(len(images), *self.window.output, len(weight))
        (patches,) = _patches(images, self.groups, self.window)
        _contract(patches, self._by_group(filters_last(weight)), bias, self._by_group(out)[None])
        return out

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        out = aligned_empty(len(delta), *size, weight.shape[1] * self.groups)
        filters = channels_last(weight).reshape(self.groups, -1, *weight.shape[2:], weight.shape[1])
        filters, by_group = filters.transpose(0, 2, 3, 1, 4), self._by_group(out)[None]
        phases = self.window.transposed(size)
        every = _patches(delta, self.groups, *(window for window, _, _ in phases))
        for patches, (_, taps, pixels) in zip(every, phases, strict=True):
            _contract(patches, filters[:, *taps], None, by_group[..., *pixels, :])
        return out

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        (patches,) = _patches(images, self.groups, self.window)
        blocks = -(-out[0].size // _ROWS) * max(self.groups, len(out) // PANEL)
        parts = count_parts(delta.size // len(out) // _LEAST_PIXELS, blocks)
        partial = aligned_empty(parts, *out.shape[1:], self.groups, len(out) // self.groups)
        patches = patches.transpose(0, 4, 5, 6, 1, 2, 3)
        _contract(patches, self._by_group(delta), None, partial.transpose(0, 4, 2, 3, 1, 5))
        add_parts(partial, out)

    def _by_group(self, array: Array) -> Array:
        return array.reshape(*array.shape[:3], self.groups, -1).transpose(3, 0, 1, 2, 4)


def _patches(images: Array, groups: int, *windows: Window) -> list[Array]:
    """For each window, a view shaped `(groups, N, outH, outW, kH, kW, C / groups)`."""
    before, size, views = _plan_patches(images.shape, groups, windows)
    images = images if size == images.shape[1:3] else padded(images, before, size)
    return [np.ndarray(shape, np.float32, images, start, steps) for shape, start, steps in views]


@functools.lru_cache(512)
def _plan_patches(
    shape: tuple[int, ...], groups: int, windows: tuple[Window, ...]
) -> tuple[Pair, Pair, list[Any]]:
    """The padding before the images, their padded size, and each view's shape, start, strides."""
    count, height, width, channels = shape
    margins = [window.margins((height, width)) for window in windows]
    top, left, bottom, right = map(max, (0, 0, 0, 0), *margins)
    height, width, depth = top + height + bottom, left + width + right, channels // groups
    across, down, views = channels * FLOAT, width * channels * FLOAT, []
    for size, stride, padding, dilation, output in windows:
        start = (top - padding[0]) * down + (left - padding[1]) * across if math.prod(size) else 0
        by_window = depth * FLOAT, height * down, stride[0] * down, stride[1] * across
        strides = *by_window, dilation[0] * down, dilation[1] * across, FLOAT
        views.append(((groups, count, *output, *size, depth), start, strides))
    return (top, left), (height, width), views


def _contract(left: Array, right: Array, bias: Array | None, out: Array) -> None:
    """For each group, `left @ right + bias`, with the depth cut into as many parts as `out` has.

    The shapes are `(groups, *rows, *depth)`, `(groups, *depth, columns)`, `(groups * columns,)`
    and `(parts, groups, *rows, columns)`. Columns are adjacent in memory.
    """
    parts, groups, *rows, width = out.shape
    height, others = math.prod(rows), parts * groups * -(-width // PANEL)
    chunks = -(-height // _ROWS)
    if others * chunks % 2 and height >= 48:  # so that two threads get equal shares
        chunks += 1
    worth = max(left.size * max(width, LANES), 2 * LANES * out.size) // _LEAST_WORK
    arrays = left, right, or_zeros(bias, groups * width), out
    _contract_blocks(arrays, (chunks,), items=others * chunks, worth=worth, scratch=_SCRATCH)


class _Axes(NamedTuple):
    """Three lengths, or three strides."""

    outer: Int
    middle: Int
    inner: Int


@subroutine
def _tabulate(table: Int, shape: _Axes, strides: _Axes, first: Int, count: Int) -> None:
    """Write the offsets of `count` elements of a 3-D array, from the `first` in C order."""
    length, lines = maximum(shape.inner, 1), maximum(shape.middle, 1)
    line, end = first // length, first + count
    i, j = Mutable(line // lines), Mutable(line % lines)
    for start in loop(line * length, end, length):
        lowest = maximum(start, first)
        offset = Mutable(
            i.value * strides.outer + j.value * strides.middle + (lowest - start) * strides.inner
        )
        for place in loop(lowest - first, minimum(start + length, end) - first):
            offset.value.store(table + place * WORD)
            offset.value += strides.inner
        is_last = j.value + 1 == lines
        i.value, j.value = select(is_last, (i.value + 1, 0), (i.value, j.value + 1))


def _following(address: Int, table: Int, count: Int, part: Int, parts: Int) -> Upcoming:
    """A part of as much memory after a table's offsets as they span, if that fits the cache."""
    last = entry(table, maximum(count - 1, 0))
    span = last - entry(table, 0)
    return ahead(address + last, select((span > 0) & (span < _MOST_AHEAD), span, 0), part, parts)


@EmittedKernel
def _contract_blocks(
    share: Share, left: Tensor, right: Tensor, bias: Tensor, out: Tensor, chunks: Int
) -> None:
    """An item is a chunk of the rows by a panel of the columns, for a group and a part."""
    parts, groups, *_, width = out.shape
    row_axes, depth_axes = left.shape[1:4], left.shape[4:]
    height, depth = (first * second * third for first, second, third in (row_axes, depth_axes))
    panels, packed = divide_up(width, PANEL), share.scratch
    left_rows = packed + _DEPTH * PITCH
    out_rows, left_depths = left_rows + _ROWS * WORD, left_rows + 2 * _ROWS * WORD
    right_depths = left_depths + _DEPTH * WORD
    for block in loop(share.first, share.last):
        slab, within = block // (groups * panels), block % (groups * panels)
        part, chunk = slab // chunks, slab % chunks
        group, column = within // panels, within % panels * PANEL
        top = height * chunk // chunks
        rows, columns = height * (chunk + 1) // chunks - top, minimum(width - column, PANEL)
        with when((block == share.first) | (within == 0)):
            _tabulate(left_rows, row_axes, left.strides[1:4], top, rows)
            _tabulate(out_rows, row_axes, out.strides[2:5], top, rows)
        factor = Left(left.data + group * left.strides[0], left_rows, left_depths)
        source = right.data + group * right.strides[0] + column * FLOAT
        target = out.data + part * out.strides[0] + group * out.strides[1] + column * FLOAT
        start = depth * part // parts
        length, down = depth * (part + 1) // parts - start, round_up(columns, LANES) * FLOAT
        steps = maximum(divide_up(length, _DEPTH), 1)
        for step in loop(0, steps):
            first = start + length * step // steps
            count = start + length * (step + 1) // steps - first
            _tabulate(left_depths, depth_axes, left.strides[4:], first, count)
            _tabulate(right_depths, depth_axes, right.strides[1:4], first, count + 1)
            for k in loop(0, count):
                for j, lanes in vectors(columns):
                    load(source + entry(right_depths, k) + j, lanes).store(packed + k * down + j)
            next_right = Upcoming(source + entry(right_depths, count), right.strides[3], count)
            next_left = select(
                left.strides[6] == FLOAT,  # then it is the rows that go through the images
                _following(
                    left.data, left_rows, rows, within * steps + step, groups * panels * steps
                ),
                _following(left.data, left_depths, count, chunk, chunks),
            )
            addend = select(step == 0, bias.data + (group * width + column) * FLOAT, ACCUMULATE)
            operands = factor, Right(packed, down), Out(target, out_rows, addend)
            multiply(*operands, rows, count, columns, next_right, next_left, is_lanewise=False)
