"""Copying windows out of images, and adding them up again."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Float, Int, Mutable, loop, when
from tapes.kernels import windows
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, packed, padded
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    WORD,
    blocks,
    constant,
    entry,
    load,
    store_before,
    vectors,
)
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import FEW_CHANNELS, dense
from tapes.kernels.windows import Pair, Window


def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    (count, height, width, channels), images = images.shape, dense(images)
    patches = aligned_empty(count, *window.output, *window.size, channels)
    is_listed, margins = channels <= FEW_CHANNELS, window.margins((height, width))
    if is_listed and not fill and max(margins) > 0:  # so that the list serves every window
        top, left, bottom, right = (max(n, 0) for n in margins)
        images = padded(images, (top, left), (top + height + bottom, left + width + right))
        window = window._replace(padding=(0, 0))
    offsets = _elements(window, images.shape[2], channels if is_listed else 0)
    arrays = images, patches, offsets, np.array([fill], np.float32)
    _unfold(arrays, (window,), items=count * window.output[0], worth=patches.size // GRAIN)
    return patches


@functools.lru_cache(256)
def _elements(window: Window, width: int, channels: int) -> Array:
    """The offset of each of a window's elements from its first."""
    pixels = window.offset(np.arange(window.size[0] * window.size[1]), width)
    return np.add.outer(pixels * channels, np.arange(channels)).ravel() * FLOAT


@EmittedKernel
def _unfold(
    share: Share, images: Tensor, patches: Tensor, offsets: Tensor, fill: Tensor, window: Any
) -> None:
    """An item is a row of windows. If there are `offsets`, they serve those within the image."""
    (_, height, width, channels), filler = images.shape, Float.load(fill.data).splat(LANES)
    (tall, wide), stride, padding, gap, (rows, columns) = window
    pixel, reach = channels * FLOAT, ((tall - 1) * gap[0], (wide - 1) * gap[1])
    patch = tall * wide * pixel

    def copy_pixels(corner: Int, top: Int, left: Int, start: Int, end: Int) -> None:
        target = Mutable(start)
        for y in loop(top, top + reach[0] + 1, gap[0]):
            for x in loop(left, left + reach[1] + 1, gap[1]):
                is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                source = corner + ((y - top) * width + x - left) * pixel
                with when(is_inside):
                    for at, count in vectors(channels):
                        store_before(end, load(source + at, count), target.value + at, count)
                with when(~is_inside):
                    for at, count in vectors(channels):
                        store_before(end, filler, target.value + at, count)
                target.value += pixel

    for line in loop(share.first, share.last):
        top, start = line % rows * stride[0] - padding[0], patches.data + line * columns * patch
        source = images.data + (line // rows * height + top) * width * pixel
        may_list = (offsets.shape[0] > 0) & (top >= 0) & (top + reach[0] < height)
        for column in loop(0, columns):
            left, target = column * stride[1] - padding[1], start + column * patch
            corner = source + left * pixel
            is_listed = may_list & (left >= 0) & (left + reach[1] < width)
            with when(is_listed):
                for k in loop(0, offsets.shape[0]):
                    Float.load(corner + entry(offsets.data, k)).store(target + k * FLOAT)
            with when(~is_listed):
                copy_pixels(corner, top, left, target, start + columns * patch)


def fold(patches: Array, window: Window, image: Pair) -> Array:
    channels = patches.shape[-1]
    if channels == 1 or (channels <= FEW_CHANNELS and window.tiles(image)):
        return windows.fold.plain(patches, window, image)  # as the vectors would be nearly empty
    patches = packed(patches).reshape(*patches.shape[:3], -1)
    return _fold_images(patches, None, window, (*image, channels))


def fold_products(maps: Array, terms: Array, window: Window, image: Pair) -> Array:
    """The `fold` of patches that are never built: each pixel times each row of `terms`."""
    return _fold_images(maps, terms, window, (*image, maps.shape[3]))


def _fold_images(maps: Array, terms: Array | None, window: Window, shape: tuple[int, ...]) -> Array:
    images, pitch = aligned_empty(len(maps), *shape), maps.shape[3] * FLOAT
    step = (images if terms is None else terms).shape[-1] * FLOAT
    down = _windows_over(window, 0, shape[0], window.output[1] * pitch, window.size[1] * step)
    across = _windows_over(window, 1, shape[1], pitch, step)
    arrays = maps, np.empty((0, 0)) if terms is None else terms, images, *down, *across
    worth = (maps.size + images.size) // GRAIN
    _fold(arrays, items=len(images) * shape[0], worth=worth, has_terms=terms is not None)
    return images


@functools.lru_cache(256)
def _windows_over(window: Window, axis: int, length: int, pitch: int, step: int) -> list[Array]:
    """Along one axis: where each pixel's rows start, and a row for each window that holds it.

    A row is two offsets: the window's number times `pitch`, and the tap's times `step`.
    """
    taps = window.picks(axis, length).transposed
    numbers, places = np.divmod(taps.sources, window.size[axis])
    return [taps.starts * 2 * WORD, np.stack([numbers * pitch, places * step], axis=1)]


def _rows_of(tables: tuple[Tensor, ...], place: Int) -> tuple[Int, Int, int]:
    """The range of the addresses of one pixel's rows."""
    starts, rows = (table.data for table in tables)
    return rows + entry(starts, place), rows + entry(starts, place + 1), 2 * WORD


def _windows(image: Int, ys: Any, xs: Any) -> Iterator[tuple[Int, Int]]:
    """Loop over the windows that hold a pixel: each one's address, and the offset of its tap."""
    for y in loop(*ys):
        line, taps = image + entry(y, 0), entry(y, 1)
        for x in loop(*xs):
            yield line + entry(x, 0), taps + entry(x, 1)


@EmittedKernel
def _fold(
    share: Share, maps: Tensor, terms: Tensor, images: Tensor, *tables: Tensor, has_terms: bool
) -> None:
    """An item is a line of the images. Each pixel adds up its windows in their order."""
    (_, height, width, channels), (_, rows, columns, depth) = images.shape, maps.shape
    pixel = channels * FLOAT
    for line in loop(share.first, share.last):
        image = maps.data + line // height * rows * columns * depth * FLOAT
        ys, start = _rows_of(tables[:2], line % height), images.data + line * width * pixel
        end = start + width * pixel
        for column in loop(0, width):
            xs = _rows_of(tables[2:], column)
            for at, parts, count in blocks(channels, 4):
                totals = {part: Mutable(constant(0)) for part in parts}
                for source, tap in _windows(image + at, ys, xs):
                    for part, total in totals.items():
                        if has_terms:
                            factors = load(source + part, count), load(terms.data + at + tap + part)
                            total.value = total.value.plus_product(*factors)
                        else:
                            total.value += load(source + tap + part, count)
                for part, total in totals.items():
                    store_before(end, total.value, start + column * pixel + at + part, count)
