"""Pooling, a vector of channels at a time. This module imports Numba, so import it late."""

import math

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, splat, vadd, vdiv
from tapes.kernels import windows
from tapes.kernels.cpu.channels import (
    FLOAT,
    load_bytes,
    load_channels,
    store_bytes,
    store_channels,
    where_equal,
    where_greater,
)
from tapes.kernels.cpu.layout import GRAIN, IMAGES, PAIR, aligned_empty, clear
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.layout import dense
from tapes.kernels.windows import Pair, Window, argmax_dtype

Geometry = tuple[Pair, Pair, Pair, Pair, Pair]
"""A `Window` as a plain tuple, which Numba takes sooner."""

_SIGNATURE = f"void({IMAGES}, {IMAGES}, {any_c_array(4, 'uint8')}, UniTuple({PAIR}, 5), {PAIR}, b1)"
_NO_ARGMAX = np.empty((0, 0, 0, 0), np.uint8)


def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    if argmax_dtype(window) != np.uint8:
        return windows.max_pool.plain(images, window)
    maxima = aligned_empty(len(images), *window.output, images.shape[3])
    argmax = np.empty(maxima.shape, np.uint8)
    _pool(dense(images), maxima, argmax, tuple(window), (0, 0), False)
    return maxima, argmax


def max_pool_delta(delta: Array, argmax: Array, window: Window, image: Pair) -> Array:
    if argmax.dtype != np.uint8:
        return windows.max_pool_delta.plain(delta, argmax, window, image)
    images = aligned_empty(len(delta), *image, delta.shape[3])
    _pool(images, dense(delta), np.ascontiguousarray(argmax), tuple(window), (0, 0), True)
    return images


def average_pool(images: Array, window: Window, margin: Pair) -> Array:
    means = aligned_empty(len(images), *window.output, images.shape[3])
    _pool(dense(images), means, _NO_ARGMAX, tuple(window), margin, False)
    return means


def average_pool_delta(delta: Array, window: Window, margin: Pair, image: Pair) -> Array:
    images = aligned_empty(len(delta), *image, delta.shape[3])
    _pool(images, dense(delta), _NO_ARGMAX, tuple(window), margin, True)
    return images


@inlined
def _span(window: Geometry, axis: int, place: int, length: int, margin: int) -> tuple[int, ...]:
    """Along one axis: where a window starts, its taps within the image, and how many count."""
    size, stride, padding, gap = window[0][axis], window[1][axis], window[2][axis], window[3][axis]
    start, first, last = place * stride - padding, int64(0), size
    while start + first * gap < 0:
        first += 1
    while start + (last - 1) * gap >= length:
        last -= 1
    return start, first, last, min(start + size, length + margin) - max(start, -margin)


@kernel
def _pool_images(
    first: int,
    last: int,
    images: Array,
    pooled: Array,
    argmax: Array,
    window: Geometry,
    margin: Pair,
) -> None:
    (_, height, width, channels), (size, _, _, dilation, (rows, columns)) = images.shape, window
    down, across = dilation[0] * width * channels * FLOAT, dilation[1] * channels * FLOAT
    for line in range(first * rows, last * rows):
        top, i0, i1, tall = _span(window, 0, line % rows, height, margin[0])
        for x in range(columns):
            left, j0, j1, wide = _span(window, 1, x, width, margin[1])
            corner = ((line // rows * height + top) * width + left) * channels
            for c in range(0, channels, WIDTH):
                source, count = int64(images.ctypes.data) + (corner + c) * FLOAT, channels - c
                at = (line * columns + x) * channels + c
                if len(argmax):
                    result, index = splat(-math.inf), splat(0)
                    for i in range(i0, i1):
                        for j in range(j0, j1):
                            value = load_channels(source + i * down + j * across, count)
                            index = where_greater(value, result, splat(i * size[1] + j), index)
                            result = where_greater(value, result, value, result)
                    store_bytes(int64(argmax.ctypes.data) + at, index, count)
                else:
                    result = splat(0)
                    for i in range(i0, i1):
                        for j in range(j0, j1):
                            value = load_channels(source + i * down + j * across, count)
                            result = vadd(result, value)
                    result = vdiv(result, splat(float32(tall * wide)))
                store_channels(int64(pooled.ctypes.data) + at * FLOAT, result, count)


@kernel
def _unpool_images(
    first: int,
    last: int,
    images: Array,
    pooled: Array,
    argmax: Array,
    window: Geometry,
    margin: Pair,
) -> None:
    (_, height, width, channels), (size, _, _, dilation, (rows, columns)) = images.shape, window
    down, across = dilation[0] * width * channels * FLOAT, dilation[1] * channels * FLOAT
    start, cleared = int64(images.ctypes.data), first * height
    for line in range(first * rows, last * rows):
        top, i0, i1, tall = _span(window, 0, line % rows, height, margin[0])
        # Rows are cleared as the windows reach them, to be in cache for the additions.
        reached = line // rows * height + min(top + (size[0] - 1) * dilation[0] + 1, height)
        clear(start + cleared * width * channels * FLOAT, (reached - cleared) * width * channels)
        cleared = max(cleared, reached)
        for x in range(columns):
            left, j0, j1, wide = _span(window, 1, x, width, margin[1])
            corner = ((line // rows * height + top) * width + left) * channels
            for c in range(0, channels, WIDTH):
                target, count = start + (corner + c) * FLOAT, channels - c
                at = (line * columns + x) * channels + c
                delta = load_channels(int64(pooled.ctypes.data) + at * FLOAT, count)
                if len(argmax):
                    index = load_bytes(int64(argmax.ctypes.data) + at, count)
                else:
                    index, delta = splat(0), vdiv(delta, splat(float32(tall * wide)))
                for i in range(i0, i1):
                    for j in range(j0, j1):
                        share, place = delta, target + i * down + j * across
                        if len(argmax):
                            share = where_equal(index, splat(i * size[1] + j), delta)
                        store_channels(place, vadd(load_channels(place, count), share), count)
    clear(start + cleared * width * channels * FLOAT, (last * height - cleared) * width * channels)


@kernel(signature=_SIGNATURE)
def _pool(
    images: Array, pooled: Array, argmax: Array, window: Geometry, margin: Pair, is_backward: bool
) -> None:
    """Fill `pooled` from `images`, or the reverse. With an empty `argmax`, it averages."""
    arguments = images, pooled, argmax, window, margin
    grain = len(images) * GRAIN // max(images.size, 1)
    if is_backward:
        parallel_for(_unpool_images, len(images), grain, arguments)
    else:
        parallel_for(_pool_images, len(images), grain, arguments)
