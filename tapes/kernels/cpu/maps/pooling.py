"""Pooling, a vector of channels at a time. A table for each axis says where the windows lie."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Mutable, Vector, loop, maximum, prefetch, select
from tapes.kernels import windows
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, clear
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    WORD,
    as_vector,
    blocks,
    constant,
    divided,
    entry,
    equal,
    exceeds,
    load,
    load_indices,
    store_exactly,
    store_indices,
)
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import dense
from tapes.kernels.windows import Bins, Pair, Window, argmax_dtype

_AHEAD_BYTES = 2048
_MOST_UNROLLED = 9  # elements of a window


class _Span(NamedTuple):
    """A window's part within the image, along one axis."""

    start: Int
    stop: Int
    step: Int
    number: Int  # this axis's share of the first element's number, by which a maximum is known
    number_step: Int
    divisor: Int  # of an average


def max_pool(images: Array, window: Window | Bins) -> tuple[Array, Array]:
    """Bins may span several pixels along one axis only."""
    maxima = aligned_empty(len(images), *window.output, images.shape[3])
    argmax = np.empty(maxima.shape, np.uint16 if isinstance(window, Bins) else argmax_dtype(window))
    if argmax.itemsize > 2 and isinstance(window, Window):
        return windows.max_pool.plain(images, window)
    _forward(images, maxima, argmax, _plan(window, images.shape[1:3]))
    return maxima, argmax


def max_pool_delta(delta: Array, argmax: Array, window: Window | Bins, image: Pair) -> Array:
    if argmax.itemsize > 2 and isinstance(window, Window):
        return windows.max_pool_delta.plain(delta, argmax, window, image)
    return _backward(delta, np.ascontiguousarray(argmax), image, _plan(window, image))


def flat_argmax(images: Array, window: Window | Bins) -> Array:
    """Each maximum's index in its flattened image."""
    indices = np.empty((len(images), *window.output, images.shape[3]), np.int64)
    _forward(images, indices, indices, _plan(window, images.shape[1:3], is_flat=True))
    return indices


def average_pool(images: Array, window: Window | Bins, margin: Pair) -> Array:
    means = aligned_empty(len(images), *window.output, images.shape[3])
    _forward(images, means, None, _plan(window, images.shape[1:3], margin))
    return means


def average_pool_delta(delta: Array, window: Window | Bins, margin: Pair, image: Pair) -> Array:
    return _backward(delta, None, image, _plan(window, image, margin))


class _Plan(NamedTuple):
    ys: Array  # a row of `_Span`'s fields for each window
    xs: Array
    is_tiled: bool
    unrolled: Pair | None  # the size of small windows that tile the image, which need no loop


def _forward(images: Array, pooled: Array, argmax: Array | None, plan: _Plan) -> None:
    _pool(
        (dense(images), pooled, pooled if argmax is None else argmax, plan.ys, plan.xs),
        items=len(images) * len(plan.ys),
        worth=images.size // GRAIN,
        index_bytes=0 if argmax is None else argmax.itemsize,
        unrolled=plan.unrolled,
    )


def _backward(delta: Array, argmax: Array | None, image: Pair, plan: _Plan) -> Array:
    images = aligned_empty(len(delta), *image, delta.shape[3])
    _unpool(
        (images, dense(delta), delta if argmax is None else argmax, plan.ys, plan.xs),
        items=len(images) * (len(plan.ys) if plan.is_tiled else 1),
        worth=images.size // GRAIN,
        index_bytes=0 if argmax is None else argmax.itemsize,
        unrolled=plan.unrolled,
        is_tiled=plan.is_tiled,
    )
    return images


@functools.lru_cache(256)
def _plan(
    window: Window | Bins, image: Pair, margin: Pair = (0, 0), is_flat: bool = False
) -> _Plan:
    """Elements are numbered within their window or, if `is_flat`, within the image."""
    tables = []
    for axis, length in enumerate(image):
        starts = window.starts(np, axis, length)
        if isinstance(window, Bins):
            stops = np.array(window.spans(image)[axis])[:, 1]
            gap, skipped, pitch, divisors = 1, 0, 1, stops - starts
        else:
            gap, pitch = window.dilation[axis], (window.size[1], 1)[axis]
            stops = np.minimum(starts + (window.size[axis] - 1) * gap + 1, length)
            skipped = np.maximum(-(starts // gap), 0)
            starts, divisors = starts + skipped * gap, window.counts(np, axis, length, margin[axis])
        flat = (image[1], 1)[axis]
        numbers = (starts * flat, gap * flat) if is_flat else (skipped * pitch, pitch)
        tables.append(np.stack(np.broadcast_arrays(starts, stops, gap, *numbers, divisors), axis=1))
    tile = window.size if isinstance(window, Window) and window.tiles(image) else None
    is_small = tile and math.prod(tile) <= _MOST_UNROLLED
    return _Plan(tables[0], tables[1], bool(tile), tile if is_small else None)


def _span(table: Tensor, place: Int) -> _Span:
    count = len(_Span._fields)
    return _Span(*(entry(table.data + place * (count * WORD), n) for n in range(count)))


def _width(index_bytes: int, unrolled: Pair | None) -> int:
    """The vectors that share a loop over a window: as many as stay in registers."""
    return 1 if unrolled else 2 if index_bytes else 4


def _taps(
    corner: Int, images: Tensor, y: _Span, x: _Span, unrolled: Pair | None
) -> Iterator[tuple[Int, Vector]]:
    """Loop over a window: each element's address, and its number."""
    across = images.shape[3] * FLOAT
    down, first = images.shape[2] * across, Mutable(as_vector(y.number + x.number))
    next_row, next_column = as_vector(y.number_step), as_vector(x.number_step)
    top, left = corner + y.start * down, x.start * across
    if unrolled:
        rows: Any = (top + down * i for i in range(unrolled[0]))
    else:
        rows = loop(top, corner + y.stop * down, y.step * down)
    for row in rows:
        number = Mutable(first.value)
        if unrolled:
            addresses: Any = (row + left + across * j for j in range(unrolled[1]))
        else:
            addresses = loop(row + left, row + x.stop * across, x.step * across)
        for address in addresses:
            yield address, number.value
            number.value += next_column
        first.value += next_row


@EmittedKernel
def _pool(
    share: Share,
    images: Tensor,
    pooled: Tensor,
    argmax: Tensor,
    ys: Tensor,
    xs: Tensor,
    *,
    index_bytes: int,
    unrolled: Pair | None,
) -> None:
    """Take maxima, or with no `index_bytes`, means. An item is a row of windows.

    Indices of 8 bytes are flat ones, and are the only result.
    """
    is_flat = index_bytes == WORD
    (_, height, width, channels), (_, rows, columns, _) = images.shape, pooled.shape
    for line in loop(share.first, share.last):
        image, y = (
            images.data + line // rows * height * width * channels * FLOAT,
            _span(ys, line % rows),
        )
        for column in loop(0, columns):
            x, pixel = _span(xs, column), (line * columns + column) * channels * FLOAT
            for c, parts, count in blocks(channels, _width(index_bytes, unrolled)):
                results = [Mutable(constant(-math.inf if index_bytes else 0)) for _ in parts]
                first = as_vector(y.number + x.number) if is_flat else constant(0)
                indices = [Mutable(first) for _ in parts]
                for address, number in _taps(image + c, images, y, x, unrolled):
                    for part, result, index in zip(parts, results, indices, strict=True):
                        prefetch(address + part + _AHEAD_BYTES)
                        value, best = load(address + part, count), result.value
                        if index_bytes:
                            wins = exceeds(value, best) & equal(best, best)  # the first NaN wins
                            result.value = select(wins, value, best)
                            index.value = select(wins, number, index.value)
                        else:
                            result.value += value
                for part, result, index in zip(parts, results, indices, strict=True):
                    at = pixel + c + part
                    if index_bytes:
                        place = argmax.data + at // FLOAT * index_bytes
                        store_indices(index.value, place, count, index_bytes)
                    else:
                        result.value = divided(result.value, as_vector(y.divisor * x.divisor))
                    if not is_flat:
                        store_exactly(result.value, pooled.data + at, count)


@EmittedKernel
def _unpool(
    share: Share,
    images: Tensor,
    pooled: Tensor,
    argmax: Tensor,
    ys: Tensor,
    xs: Tensor,
    *,
    index_bytes: int,
    unrolled: Pair | None,
    is_tiled: bool,
) -> None:
    """The delta of `_pool`. An item is an image, as windows may overlap; or a row of tiles."""
    (_, height, width, channels), (_, rows, columns, _) = images.shape, pooled.shape
    cleared, lines = Mutable(share.first * height), 1 if is_tiled else rows
    end = argmax.data + pooled.shape[0] * rows * columns * channels * index_bytes
    shrink = FLOAT // max(index_bytes, 1)  # from an offset in `pooled` to one in `argmax`

    def clear_up_to(row: Int) -> None:
        """Rows are cleared as the windows reach them, to be in cache for the additions."""
        if not is_tiled:
            row, length = maximum(row, cleared.value), width * channels
            clear(images.data + cleared.value * length * FLOAT, (row - cleared.value) * length)
            cleared.value = row

    for line in loop(share.first * lines, share.last * lines):
        image, y = (
            images.data + line // rows * height * width * channels * FLOAT,
            _span(ys, line % rows),
        )
        clear_up_to(line // rows * height + y.stop)
        for column in loop(0, columns):
            x, pixel = _span(xs, column), (line * columns + column) * channels * FLOAT
            for c, parts, count in blocks(channels, _width(index_bytes, unrolled)):
                deltas = {part: load(pooled.data + pixel + c + part, count) for part in parts}
                if index_bytes:
                    places = {n: argmax.data + (pixel + c + n) // shrink for n in parts}
                    indices = {n: load_indices(places[n], index_bytes, end) for n in parts}
                else:
                    divisor = as_vector(y.divisor * x.divisor)
                    deltas = {part: divided(deltas[part], divisor) for part in parts}
                for address, number in _taps(image + c, images, y, x, unrolled):
                    for part, delta in deltas.items():
                        if index_bytes:
                            delta = select(equal(indices[part], number), delta, constant(0))
                        at = address + part
                        store_exactly(delta if is_tiled else delta + load(at, count), at, count)
    clear_up_to(share.last * height)
