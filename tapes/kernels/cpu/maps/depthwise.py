"""Convolution in which each filter sees one channel.

It has little arithmetic for its memory traffic. So a band of an image is padded at a time, in
cache, and the vectors run across its channels.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Mutable, divide_up, loop, maximum, minimum, select, when
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, clear
from tapes.kernels.cpu.maps.panels import (
    ACCUMULATE,
    PANEL,
    PITCH,
    Left,
    Out,
    Right,
    ahead,
    multiply,
)
from tapes.kernels.cpu.maps.patches import fold_products
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, load, vectors
from tapes.kernels.cpu.maps.weights import add_parts, count_parts
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.windows import Pair, Window

_BAND = 256  # padded pixels, if that is enough rows
_LEAST_PIXELS = 256  # in a partial sum of the weight's delta

Place = tuple[Any, Any]


class Depthwise:
    """Serves a weight of shape `(C * multiplier, 1, kH, kW)`."""

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        out = aligned_empty(len(images), *self.window.output, len(weight))
        _slide(self._for_each_filter(images, len(weight)), _terms(weight, bias), out, self.window)
        return out

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        """The flipped filters slide over the delta, unless a stride would put zeros in it."""
        window = self.window
        if window.stride == (1, 1):
            out = aligned_empty(len(delta), *size, len(weight))
            flipped = window._replace(padding=window.flipped_padding(), output=size)
            _slide(delta, _terms(weight[:, :, ::-1, ::-1], None), out, flipped)
        else:
            out = fold_products(delta, _terms(weight, None), window, size)
        if len(weight) == self.groups:
            return out
        return out.reshape(*out.shape[:3], self.groups, -1).sum(axis=4)

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        images = self._for_each_filter(images, len(out))
        plan, tables, scratch = _plan(images.shape[1:], self.window)
        parts = count_parts(
            min(len(images) * plan.bands, delta.size // len(out) // _LEAST_PIXELS), 1
        )
        partial = aligned_empty(parts, out[0].size, len(out))
        arrays, worth = (images, partial, delta, *tables), images.size // GRAIN
        _bands(arrays, (plan,), items=parts, worth=worth, scratch=scratch, is_weight_delta=True)
        add_parts(partial, out)

    def _for_each_filter(self, images: Array, filters: int) -> Array:
        return images if filters == self.groups else images.repeat(filters // self.groups, axis=3)


def _terms(weight: Array, bias: Array | None) -> Array:
    """A row for each tap, and one for the bias, each in whole vectors."""
    terms = aligned_empty(weight[0].size + 1, -(-len(weight) // LANES) * LANES)
    terms.fill(0)
    terms[:-1, : len(weight)] = weight.reshape(len(weight), -1).T
    if bias is not None:
        terms[-1, : len(weight)] = bias
    return terms


def _slide(images: Array, terms: Array, out: Array, window: Window) -> None:
    plan, tables, scratch = _plan(images.shape[1:], window)
    arrays, items = (images, terms, out, *tables), len(images) * plan.bands
    worth = (images.size + out.size) // GRAIN
    _bands(arrays, (plan,), items=items, worth=worth, scratch=scratch, is_weight_delta=False)


class _Plan(NamedTuple):
    """How an image is cut into bands. The numbers are `Int`s within the task."""

    image: Place  # its height and width
    padding: Place
    output: Place
    stride: Any  # between rows of windows
    reach: Any  # of a window, in rows
    width: Any  # of a padded band
    pitch: Any  # between its pixels, in bytes
    band: Any  # rows of windows
    bands: Any


@functools.lru_cache(256)
def _plan(shape: tuple[int, ...], window: Window) -> tuple[_Plan, list[Array], int]:
    """Also the offsets of a band's windows, taps and results, and the scratch space's size."""
    image, channels = (shape[0], shape[1]), shape[2]
    if image[0] == window.size[0] == window.output[0] == 1 and not window.padding[0]:
        # A sequence stands upright, so that it can be cut into bands.
        image, window = image[::-1], Window(*(x[::-1] for x in window))
    size, stride, padding, dilation, (rows, columns) = window
    reach, pitch = (
        (size[0] - 1) * dilation[0] + 1,
        min(-(-channels // LANES) * LANES, PANEL) * FLOAT,
    )
    width = (columns - 1) * stride[1] + (size[1] - 1) * dilation[1] + 1
    bands = -(-rows // (max(_BAND // width, 2 * reach) // stride[0] + 1))
    band = -(-rows // bands)

    def grid(counts: Pair, steps: Pair) -> Array:
        down, across = np.arange(counts[0]) * steps[0], np.arange(counts[1]) * steps[1]
        return ((down[:, None] * width + across) * pitch).ravel()

    targets = np.arange(max(band * columns, size[0] * size[1])) * channels * FLOAT
    plan = _Plan(image, padding, window.output, stride[0], reach, width, pitch, band, bands)
    scratch = PITCH + (band * columns + ((band - 1) * stride[0] + reach) * width) * pitch
    return plan, [grid((band, columns), stride), grid(size, dilation), targets], scratch


def _stage(
    source: Int, across: Int, count: Int, plan: _Plan, corner: Place, size: Place, target: Int
) -> None:
    """Copy a rectangle of `count` channels of an image, with zeros where it has no pixel."""
    (height, width), pitch, first = plan.image, plan.pitch, maximum(corner[1], 0)
    last = maximum(minimum(corner[1] + size[1], width), first)
    lead = minimum(first - corner[1], size[1])
    for i in loop(0, size[0]):
        row, line = corner[0] + i, target + i * size[1] * pitch
        is_inside = (row >= 0) & (row < height)
        after = select(is_inside, lead + last - first, 0)
        clear(line, select(is_inside, lead, 0) * pitch // FLOAT)
        clear(line + after * pitch, (size[1] - after) * pitch // FLOAT)
        with when(is_inside):
            start, place = source + row * width * across, Mutable(line + lead * pitch)
            for pixel in loop(start + first * across, start + last * across, across):
                for j, lanes in vectors(count):
                    load(pixel + j, lanes).store(place.value + j)
                place.value += pitch


@EmittedKernel
def _bands(
    share: Share,
    images: Tensor,
    terms: Tensor,
    maps: Tensor,
    starts: Tensor,
    taps: Tensor,
    targets: Tensor,
    plan: _Plan,
    *,
    is_weight_delta: bool,
) -> None:
    """Fill `maps`, a band for each item; or from their delta, a partial sum in `terms` for each."""
    (rows, columns), channels, area = plan.output, images.shape[3], taps.shape[0]
    across, panels = channels * FLOAT, divide_up(channels, PANEL)
    zeros, delta = share.scratch, share.scratch + PITCH
    padded = delta + starts.shape[0] * plan.pitch
    clear(zeros, Int.of(PANEL))

    def run_band(number: Int, sums: Int | None = None, is_first: Int | None = None) -> None:
        image, top = number // plan.bands, number % plan.bands * plan.band
        tall, line = minimum(rows - top, plan.band), plan.image[1] * across
        source = images.data + image * plan.image[0] * line
        result = maps.data + (image * rows + top) * columns * across
        corner = top * plan.stride - plan.padding[0], Int.of(0) - plan.padding[1]
        size = (tall - 1) * plan.stride + plan.reach, plan.width
        reached = minimum(maximum(corner[0] + size[0], 0), plan.image[0])
        for panel in loop(0, panels):
            at, count = panel * PITCH, minimum(channels - panel * PANEL, PANEL)
            _stage(source + at, across, count, plan, corner, size, padded)
            following = (
                ahead(source + reached * line, size[0] * line, panel, panels),
                ahead(result + tall * columns * across, tall * columns * across, panel, panels),
            )
            if sums is None or is_first is None:
                right = Right(terms.data + at, terms.strides[0])
                out = Out(result + at, targets.data, right.address + area * right.down)
                operands = Left(padded, starts.data, taps.data), right, out, tall * columns, area
            else:
                for pixel in loop(0, tall * columns):
                    for j, lanes in vectors(count):
                        values = load(result + pixel * across + at + j, lanes)
                        values.store(delta + pixel * plan.pitch + j)
                left, right = Left(padded, taps.data, starts.data), Right(delta, plan.pitch)
                out = Out(sums + at, targets.data, select(is_first, zeros, ACCUMULATE))
                operands = left, right, out, area, tall * columns
            multiply(*operands, count, *following, is_lanewise=True)

    for item in loop(share.first, share.last):
        if is_weight_delta:
            total, parts = images.shape[0] * plan.bands, terms.shape[0]
            first = total * item // parts
            for number in loop(first, total * (item + 1) // parts):
                run_band(number, terms.data + item * area * across, number == first)
        else:
            run_band(item)
