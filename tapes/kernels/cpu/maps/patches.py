"""Copying windows out of images, and adding them up again. Neither needs a padded image."""

import functools
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Float, Int, Mutable, Vector, loop, select, when
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, packed
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    LINE,
    WORD,
    Count,
    constant,
    entry,
    fill_blocks,
    load,
    store_before,
    vectors,
)
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import dense
from tapes.kernels.windows import Pair, Window


def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    patches = aligned_empty(len(images), *window.output, *window.size, images.shape[3])
    arrays, lines = (dense(images), patches, np.array([fill], np.float32)), patches.shape[:2]
    _unfold(arrays, (window,), items=lines[0] * lines[1], worth=patches.size // GRAIN)
    return patches


@EmittedKernel
def _unfold(share: Share, images: Tensor, patches: Tensor, fill: Tensor, window: Any) -> None:
    """An item is a row of windows."""
    (_, height, width, channels), filler = images.shape, Float.load(fill.data).splat(LANES)
    (tall, wide), stride, (top, left), gap, (rows, columns) = window
    pixel = channels * FLOAT
    length = columns * tall * wide * pixel
    for line in loop(share.first, share.last):
        image, target = (
            images.data + line // rows * height * width * pixel,
            Mutable(patches.data + line * length),
        )
        end, first_y = target.value + length, line % rows * stride[0] - top
        for column in loop(0, columns):
            first_x = column * stride[1] - left
            is_whole = (gap[1] == 1) & (first_x >= 0) & (first_x + wide <= width)
            run = select(is_whole, wide, 1)  # pixels that are copied at once
            for y in loop(first_y, first_y + tall * gap[0], gap[0]):
                for x in loop(first_x, first_x + wide * gap[1], run * gap[1]):
                    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                    with when(is_inside):
                        source = image + (y * width + x) * pixel
                        for at, count in vectors(run * channels):
                            store_before(end, load(source + at, count), target.value + at, count)
                    with when(~is_inside):
                        for at, count in vectors(run * channels):
                            store_before(end, filler, target.value + at, count)
                    target.value += run * pixel


def fold(patches: Array, window: Window, image: Pair) -> Array:
    patches = packed(patches).reshape(*patches.shape[:3], -1)
    channels = patches.shape[3] // (window.size[0] * window.size[1])
    return _fold_images(patches, None, window, (*image, channels))


def fold_products(maps: Array, terms: Array, window: Window, image: Pair) -> Array:
    """The `fold` of patches that are never built: each pixel of `maps` times each row of `terms`."""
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


def _rows_of(starts: Tensor, rows: Tensor, place: Int) -> tuple[Int, Int, int]:
    """The range of the addresses of one pixel's rows."""
    return (
        rows.data + entry(starts.data, place),
        rows.data + entry(starts.data, place + 1),
        2 * WORD,
    )


@EmittedKernel
def _fold(
    share: Share, maps: Tensor, terms: Tensor, images: Tensor, *tables: Tensor, has_terms: bool
) -> None:
    """An item is a line of the images. Each pixel adds up its windows in their order."""
    (_, height, width, channels), (_, rows, columns, depth) = images.shape, maps.shape
    pixel = channels * FLOAT

    def sums(source: Int, ys: Any, xs: Any, at: Int, wide: int, count: Count) -> list[Vector]:
        totals = [Mutable(constant(0)) for _ in range(wide)]
        for y in loop(*ys):
            line, taps = source + at + entry(y, 0), entry(y, 1)
            for x in loop(*xs):
                start, tap = line + entry(x, 0), taps + entry(x, 1)
                for n, total in enumerate(totals):
                    if has_terms:
                        term = load(terms.data + at + tap + n * LINE)
                        total.value = total.value.plus_product(load(start + n * LINE, count), term)
                    else:
                        total.value += load(start + tap + n * LINE, count)
        return [total.value for total in totals]

    for line in loop(share.first, share.last):
        source = maps.data + line // height * rows * columns * depth * FLOAT
        ys, start = _rows_of(*tables[:2], line % height), images.data + line * width * pixel
        end = start + width * pixel
        for x in loop(0, width):
            compute = functools.partial(sums, source, ys, _rows_of(*tables[2:], x))
            fill_blocks(start + x * pixel, channels, end, compute)
