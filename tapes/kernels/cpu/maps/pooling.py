"""Pooling, a vector of channels at a time. A table for each axis says where the windows lie."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Mutable, Vector, loop, maximum, prefetch, select, when
from tapes.kernels import windows
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, clear
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    WORD,
    Count,
    as_vector,
    constant,
    divided,
    entry,
    equal,
    exceeds,
    load,
    load_indices,
    store_indices,
    vectors,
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
    skipped: Int  # of the window's elements, before `start`
    divisor: Int  # of an average


def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    maxima = aligned_empty(len(images), *window.output, images.shape[3])
    argmax = np.empty(maxima.shape, argmax_dtype(window))
    if argmax.itemsize > 2:
        return windows.max_pool.plain(images, window)
    _run(dense(images), maxima, argmax, window, (0, 0), is_backward=False)
    return maxima, argmax


def max_pool_delta(delta: Array, argmax: Array, window: Window, image: Pair) -> Array:
    if argmax.itemsize > 2:
        return windows.max_pool_delta.plain(delta, argmax, window, image)
    images = aligned_empty(len(delta), *image, delta.shape[3])
    _run(images, dense(delta), np.ascontiguousarray(argmax), window, (0, 0), is_backward=True)
    return images


def average_pool(images: Array, window: Window | Bins, margin: Pair) -> Array:
    means = aligned_empty(len(images), *window.output, images.shape[3])
    _run(dense(images), means, None, window, margin, is_backward=False)
    return means


def average_pool_delta(delta: Array, window: Window | Bins, margin: Pair, image: Pair) -> Array:
    images = aligned_empty(len(delta), *image, delta.shape[3])
    _run(images, dense(delta), None, window, margin, is_backward=True)
    return images


def _run(
    images: Array,
    pooled: Array,
    argmax: Array | None,
    window: Window | Bins,
    margin: Pair,
    is_backward: bool,
) -> None:
    size = images.shape[1:3]
    arrays = images, pooled, pooled if argmax is None else argmax, *_spans(window, margin, size)
    given = arrays, (window.size[1] if isinstance(window, Window) else 0,)
    worth, index_bytes = images.size // GRAIN, 0 if argmax is None else argmax.itemsize
    tile = window.size if isinstance(window, Window) and window.tiles(size) else None
    unrolled = tile if tile and math.prod(tile) <= _MOST_UNROLLED else None
    kind: dict[str, Any] = {"index_bytes": index_bytes, "unrolled": unrolled}
    if is_backward:
        _unpool(*given, items=len(images), worth=worth, is_tiled=bool(tile), **kind)
    else:
        _pool(*given, items=len(images) * pooled.shape[1], worth=worth, **kind)


@functools.lru_cache(256)
def _spans(window: Window | Bins, margin: Pair, image: Pair) -> list[Array]:
    """For each axis, a row of `_Span`'s fields for each window."""
    if isinstance(window, Bins):
        return [np.array([(a, b, 1, 0, b - a) for a, b in each]) for each in window.spans(image)]
    tables = []
    for axis, length in enumerate(image):
        size, _, _, gap, output = (field[axis] for field in window)
        starts = window.starts(np, axis, length)
        skipped = np.maximum(-(starts // gap), 0)
        stops = np.minimum(starts + (size - 1) * gap + 1, length)
        divisors = window.counts(np, axis, length, margin[axis])
        fields = starts + skipped * gap, stops, np.full(output, gap), skipped, divisors
        tables.append(np.stack(fields, axis=1))
    return tables


def _span(table: Tensor, place: Int) -> _Span:
    count = len(_Span._fields)
    return _Span(*(entry(table.data + place * (count * WORD), n) for n in range(count)))


def _channels(channels: Int) -> Iterator[tuple[Int, Count]]:
    """`vectors`, with code of its own for half a vector, which AVX2 stores with no slow mask."""
    has_half = channels % LANES == LANES // 2
    rest = select(has_half, channels - LANES // 2, channels)
    yield from vectors(rest)
    with when(has_half):
        yield rest * FLOAT, Int.of(LANES // 2)


def _taps(
    corner: Int, images: Tensor, y: _Span, x: _Span, wide: Int, unrolled: Pair | None
) -> Iterator[tuple[Int, Vector]]:
    """Loop over a window: each element's address, and its number in the window.

    Small windows that tile the image all have the size `unrolled`, and need no loop.
    """
    across = images.shape[3] * FLOAT
    down, next_row = images.shape[2] * across, as_vector(wide)
    if unrolled:
        start = corner + y.start * down + x.start * across
        for place, (i, j) in enumerate(np.ndindex(unrolled)):
            yield start + down * i + across * j, constant(place)
        return
    first = Mutable(as_vector(y.skipped * wide + x.skipped))
    for row in loop(corner + y.start * down, corner + y.stop * down, y.step * down):
        number = Mutable(first.value)
        for address in loop(row + x.start * across, row + x.stop * across, x.step * across):
            yield address, number.value
            number.value += constant(1)
        first.value += next_row


@EmittedKernel
def _pool(
    share: Share,
    images: Tensor,
    pooled: Tensor,
    argmax: Tensor,
    ys: Tensor,
    xs: Tensor,
    wide: Int,
    *,
    index_bytes: int,
    unrolled: Pair | None,
) -> None:
    """Take maxima, or with no `index_bytes`, means. An item is a row of windows."""
    (_, height, width, channels), (_, rows, columns, _) = images.shape, pooled.shape
    for line in loop(share.first, share.last):
        image, y = (
            images.data + line // rows * height * width * channels * FLOAT,
            _span(ys, line % rows),
        )
        for column in loop(0, columns):
            x, pixel = _span(xs, column), (line * columns + column) * channels * FLOAT
            for c, count in _channels(channels):
                result = Mutable(constant(-math.inf if index_bytes else 0))
                index = Mutable(constant(0))
                for address, number in _taps(image + c, images, y, x, wide, unrolled):
                    prefetch(address + _AHEAD_BYTES)
                    value = load(address, count)
                    if index_bytes:
                        best = result.value
                        wins = exceeds(value, best) & equal(best, best)  # the first NaN wins
                        result.value = select(wins, value, best)
                        index.value = select(wins, number, index.value)
                    else:
                        result.value += value
                if index_bytes:
                    place = argmax.data + (pixel + c) // (FLOAT // index_bytes)
                    store_indices(index.value, place, count, index_bytes)
                else:
                    result.value = divided(result.value, as_vector(y.divisor * x.divisor))
                result.value.store(pooled.data + pixel + c, count)


@EmittedKernel
def _unpool(
    share: Share,
    images: Tensor,
    pooled: Tensor,
    argmax: Tensor,
    ys: Tensor,
    xs: Tensor,
    wide: Int,
    *,
    index_bytes: int,
    unrolled: Pair | None,
    is_tiled: bool,
) -> None:
    """The delta of `_pool`. An item is an image, as its windows may overlap unless `is_tiled`."""
    (_, height, width, channels), (_, rows, columns, _) = images.shape, pooled.shape
    cleared = Mutable(share.first * height)

    def clear_up_to(row: Int) -> None:
        """Rows are cleared as the windows reach them, to be in cache for the additions."""
        if not is_tiled:
            row, length = maximum(row, cleared.value), width * channels
            clear(images.data + cleared.value * length * FLOAT, (row - cleared.value) * length)
            cleared.value = row

    for line in loop(share.first * rows, share.last * rows):
        image, y = (
            images.data + line // rows * height * width * channels * FLOAT,
            _span(ys, line % rows),
        )
        clear_up_to(line // rows * height + y.stop)
        for column in loop(0, columns):
            x, pixel = _span(xs, column), (line * columns + column) * channels * FLOAT
            for c, count in _channels(channels):
                delta = load(pooled.data + pixel + c, count)
                if index_bytes:
                    place = argmax.data + (pixel + c) // (FLOAT // index_bytes)
                    index = load_indices(place, count, index_bytes)
                else:
                    delta = divided(delta, as_vector(y.divisor * x.divisor))
                for address, number in _taps(image + c, images, y, x, wide, unrolled):
                    part = (
                        select(equal(index, number), delta, constant(0)) if index_bytes else delta
                    )
                    (part if is_tiled else part + load(address, count)).store(address, count)
    clear_up_to(share.last * height)
