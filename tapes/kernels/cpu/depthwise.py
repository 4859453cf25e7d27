"""Convolution in which each filter sees one channel. This module imports Numba, so import it late.

It has little arithmetic for its memory traffic. So a band of an image is padded at a time, in
cache, and the vectors run across its channels.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, splat, store
from tapes.kernels.cpu.channels import FLOAT, LINE, load_channels
from tapes.kernels.cpu.direct import LEAST_WORK, filters_first, tabulate
from tapes.kernels.cpu.layout import IMAGES, PAIR, aligned_empty
from tapes.kernels.cpu.panels import ACCUMULATE, PANEL, multiply_lanewise
from tapes.kernels.windows import Pair, Window

Geometry = tuple[Pair, Pair, Pair, Pair, Pair]
"""A window's size, stride, padding and dilation, and the distance between the image's pixels."""

_BAND = 256  # padded pixels, if that is enough rows


class Depthwise:
    """Serves a weight of shape `(C * multiplier, 1, kH, kW)`."""

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        out = aligned_empty(len(images), *self.window.output, len(weight))
        images = self._for_each_filter(images, len(weight))
        _run(images, _terms(weight, bias), out, (*self.window[:4], (1, 1)), False)
        return out

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        """The flipped filters slide over the delta, which is spread out by the stride."""
        out, window = aligned_empty(len(delta), *size, len(weight)), self.window
        geometry = window.size, (1, 1), window.flipped_padding(), window.dilation, window.stride
        _run(delta, _terms(weight[:, :, ::-1, ::-1], None), out, geometry, False)
        if len(weight) == self.groups:
            return out
        return out.reshape(*out.shape[:3], self.groups, -1).sum(axis=4)

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        partial = aligned_empty(len(images), *self.window.size, len(out))
        images = self._for_each_filter(images, len(out))
        _run(images, partial, delta, (*self.window[:4], (1, 1)), True)
        filters_first(partial, out)

    def _for_each_filter(self, images: Array, filters: int) -> Array:
        return images if filters == self.groups else images.repeat(filters // self.groups, axis=3)


def _terms(weight: Array, bias: Array | None) -> Array:
    """A row for each tap, and one for the bias, each in whole vectors."""
    terms = aligned_empty(1, 1, weight[0].size + 1, -(-len(weight) // WIDTH) * WIDTH)
    terms.fill(0)
    terms[0, 0, :-1, : len(weight)] = weight.reshape(len(weight), -1).T
    if bias is not None:
        terms[0, 0, -1, : len(weight)] = bias
    return terms


def _run(images: Array, terms: Array, maps: Array, geometry: Geometry, to_terms: bool) -> None:
    if images.shape[1] == maps.shape[1] == geometry[0][0] == 1 and not geometry[2][0]:
        # A sequence stands upright, so that it can be cut into bands.
        images, maps = images.swapaxes(1, 2), maps.swapaxes(1, 2)
        geometry = tuple(pair[::-1] for pair in geometry)  # type: ignore[assignment]
    _slide(images, terms, maps, geometry, to_terms)


@kernel(signature=f"void({IMAGES}, {PAIR}, {PAIR}, {PAIR}, {PAIR}, int64)")
def _stage(images: Array, which: Pair, corner: Pair, size: Pair, spacing: Pair, out: int) -> None:
    """Copy a rectangle of `which` image, from `which` channel on, with zeros where it has none."""
    _, height, width, channels = images.shape
    count = min(PANEL, channels - which[1])
    start = int64(images.ctypes.data) + (which[0] * height * width * channels + which[1]) * FLOAT
    first_x = -(-max(corner[1], 0) // spacing[1])
    for row in range(corner[0], corner[0] + size[0]):
        y, x = row // spacing[0], first_x
        end = width if 0 <= y < height and y * spacing[0] == row else 0
        for column in range(corner[1], corner[1] + size[1]):
            if x < end and x * spacing[1] == column:
                source, x = start + (y * width + x) * channels * FLOAT, x + 1
                for j in range(0, count, WIDTH):
                    store(out, load_channels(source + j * FLOAT, count - j))
                    out += LINE
            else:
                for _ in range(0, count, WIDTH):
                    store(out, splat(0))
                    out += LINE


@kernel
def _slide_over_images(
    first: int,
    last: int,
    images: Array,
    terms: Array,
    maps: Array,
    geometry: Geometry,
    to_terms: bool,
) -> None:
    size, stride, padding, dilation, spacing = geometry
    (_, rows, columns, channels), taps = maps.shape, size[0] * size[1]
    reach, panels = (size[0] - 1) * dilation[0] + 1, -(-channels // PANEL)
    width = (columns - 1) * stride[1] + (size[1] - 1) * dilation[1] + 1
    band = max(_BAND // width, 4 * reach) // stride[0] + 1
    band = -(-rows // -(-rows // band))
    pixels, staged = band * columns, ((band - 1) * stride[0] + reach) * width
    memory = np.empty((2 + staged + pixels) * PANEL + 4 * (pixels + taps), float32)
    zeros = -(-int64(memory.ctypes.data) // LINE) * LINE
    image = zeros + PANEL * FLOAT
    delta = image + staged * PANEL * FLOAT
    starts = delta + pixels * PANEL * FLOAT
    offsets, targets = starts + 8 * pixels, starts + 8 * (pixels + taps)
    for j in range(0, PANEL * FLOAT, LINE):
        store(zeros + j, splat(0))
    tabulate(targets, (1, 1, pixels + taps), (0, 0, channels * FLOAT), 0, max(pixels, taps))
    pitch = 0
    for block in range(first, last):
        which = block // panels, block % panels * PANEL
        count = min(PANEL, channels - which[1])
        if pitch != -(-count // WIDTH) * LINE:
            pitch = -(-count // WIDTH) * LINE
            down = width * pitch
            tabulate(
                starts, (1, band, columns), (0, stride[0] * down, stride[1] * pitch), 0, pixels
            )
            tabulate(offsets, (1, *size), (0, dilation[0] * down, dilation[1] * pitch), 0, taps)
        term = int64(terms.ctypes.data) + which[1] * FLOAT
        for top in range(0, rows, band):
            tall = min(band, rows - top)
            corner = top * stride[0] - padding[0], -padding[1]
            _stage(images, which, corner, ((tall - 1) * stride[0] + reach, width), spacing, image)
            if to_terms:
                _stage(maps, which, (top, 0), (tall, columns), (1, 1), delta)
                out = (
                    term + which[0] * taps * channels * FLOAT,
                    targets,
                    ACCUMULATE if top else zeros,
                )
                shape = taps, tall * columns, count
                multiply_lanewise((image, offsets, starts), (delta, pitch), out, shape)
            else:
                at = ((which[0] * rows + top) * columns * channels + which[1]) * FLOAT
                line = terms.shape[3] * FLOAT
                out = int64(maps.ctypes.data) + at, targets, term + taps * line
                shape = tall * columns, taps, count
                multiply_lanewise((image, starts, offsets), (term, line), out, shape)
    memory[0] = 0  # keeps it alive


@kernel(signature=f"void({IMAGES}, {IMAGES}, {IMAGES}, UniTuple({PAIR}, 5), boolean)")
def _slide(images: Array, terms: Array, maps: Array, geometry: Geometry, to_terms: bool) -> None:
    """Fill `maps` by the `_terms`; or `to_terms`, write each image's share of their delta."""
    blocks = len(images) * -(-maps.shape[3] // PANEL)
    grain = blocks * LEAST_WORK // (32 * (images.size + maps.size))
    parallel_for(_slide_over_images, blocks, grain, (images, terms, maps, geometry, to_terms))
