"""Pooling of channels-last maps. A volume is pooled within its planes, and then through them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapes.core.dispatch import arrays_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.resampling import Taps
from tapes.kernels.windows import (
    Bins,
    Pair,
    Window,
    average_pool,
    average_pool_delta,
    max_pool,
    max_pool_delta,
)
from tapes.ops.shapes import reshape, transpose
from tapes.ops.windows import by_planes, resample, unfold

_kernels = LateModule("maps.pooling")
_EXACT = 1 << 24  # the kernel counts pixels in float32


@defines(arrays_of, residuals=["places"])
def _max_pool(images: Array, *, window: Window) -> tuple[Array, Array]:
    return max_pool(images, window)


@_max_pool.backward
def _max_pool_rule(delta: Array, places: Array, window: Window, images_shape: Any) -> Array:
    return _max_unpool(delta, places, window=window, size=images_shape[1:3])


@defines(arrays_of)
def _max_unpool(maxima: Array, places: Array, *, window: Window, size: Pair) -> Array:
    """Images of zeros, with each maximum added at its place in its window."""
    return max_pool_delta(maxima, places, window, size)


def _max_unpool_rule(delta: Array, places: Array, window: Window) -> Array:
    shape = *places.shape[:3], math.prod(window.size), places.shape[3]
    patches = unfold(delta, window=window).reshape(shape)
    return np.take_along_axis(patches, places[:, :, :, None].astype(np.int64), 3)[:, :, :, 0]


_max_unpool.backward(_max_unpool_rule, None)


@defines(arrays_of)
def _argmax_pool(images: Array, *, window: Window, width: int) -> Array:
    """Each maximum's distance from its window's first pixel, in a flat image of this width."""
    offsets = window.offset(array_module(images).arange(math.prod(window.size)), width)
    return offsets.take(max_pool(images, window)[1])


@defines(arrays_of)
def _average_pool(images: Array, *, window: Window | Bins, margin: Pair) -> Array:
    return average_pool(images, window, margin)


@defines(arrays_of)
def _average_unpool(means: Array, *, window: Window | Bins, margin: Pair, size: Pair) -> Array:
    """The transpose of `_average_pool`: images in which each mean is shared out over its window."""
    return average_pool_delta(means, window, margin, size)


_average_pool.backward(
    lambda delta, window, margin, images_shape: _average_unpool(
        delta, window=window, margin=margin, size=images_shape[1:3]
    )
)
_average_unpool.backward(
    lambda delta, window, margin: _average_pool(delta, window=window, margin=margin)
)


def _through_planes(pool: Callable[[Any], Any], volumes: Any) -> Any:
    """Apply a pool of images to the depth, with each plane as one pixel."""
    count, depth, *plane = volumes.shape
    result = pool(reshape(volumes, (count, depth, 1, math.prod(plane))))
    return reshape(result, (count, result.shape[1], *plane))


class Pass(NamedTuple):
    """A pool of images, which is a step of the pool of other maps."""

    shape: tuple[int, ...]  # of the images
    window: Window | Bins
    axis: int  # the maps' axis that is the images' height


@functools.lru_cache(256)
def passes(shape: tuple[int, ...], window: Window | Bins) -> tuple[Pass, ...]:
    """Those that pool channels-last maps of this shape."""
    count, *size, channels = shape
    if len(size) == 2:
        return (Pass(shape, window, 0),)
    if window == Window.tiling(tuple(size), (1, 1, 1)):
        row = 1, math.prod(size)
        return (Pass((count, *row, channels), Window.tiling(row, (1, 1)), 1),)
    planes = Pass((count * size[0], *shape[2:]), window.in_plane(), 1)
    deep = window.through_planes(1)
    if deep == Window.tiling((1, 1), (size[0], 1)):
        return (planes,)
    return planes, Pass((count, size[0], 1, math.prod(window.output[1:]) * channels), deep, 0)


def _pool_volumes(pool: Callable[..., Any], volumes: Any, window: Window | Bins) -> Any:
    maps = volumes
    for shape, part, axis in passes(volumes.shape, window):
        maps = pool(reshape(maps, shape), part, axis)
    return reshape(maps, (len(volumes), *window.output, volumes.shape[-1]))


def means(maps: Any, window: Window | Bins, margin: tuple[int, ...]) -> Any:
    """Each window's mean. The padding counts as zeros up to `margin` from the map."""
    if maps.ndim == 5:
        return _pool_volumes(lambda x, part, axis: means(x, part, margin[axis:]), maps, window)
    return _average_pool(maps, window=window, margin=margin[:2])


def maxima(maps: Any, window: Window | Bins) -> Any:
    if maps.ndim == 5:
        return _pool_volumes(lambda x, part, _: maxima(x, part), maps, window)
    images, even = _evened(maps, window)
    return _max_pool(images, window=even)


def indices_of_maxima(maps: Array, window: Window | Bins) -> Array:
    """For plain arrays: each maximum's index in the flattened spatial axes."""
    if maps.ndim == 5:
        flat, deep = window.in_plane(), window.through_planes(1)
        planes = by_planes(lambda x: maxima(x, flat), maps)
        within = by_planes(lambda x: indices_of_maxima(x, flat), maps)
        depths = _through_planes(lambda x: indices_of_maxima(x, deep), planes)
        return depths * math.prod(maps.shape[2:4]) + np.take_along_axis(within, depths, 1)
    fuses = math.prod(maps.shape[1:3]) <= _EXACT and suits_kernels(max_pool.least_size, maps)
    return (_flat_argmax if fuses else _flat_argmax_decomposed)(maps, window=window)


@defines(arrays_of)
def _flat_argmax(images: Array, *, window: Window | Bins) -> Array:
    return _kernels.flat_argmax(images, window)


@_flat_argmax.decomposed
def _flat_argmax_decomposed(maps: Array, *, window: Window | Bins) -> Array:
    xp, (height, width), (images, even) = array_module(maps), maps.shape[1:3], _evened(maps, window)
    rows, columns = window.starts(xp, 0, height)[:, None], window.starts(xp, 1, width)
    indices = _argmax_pool(images, window=even, width=width) + (rows * width + columns)[:, :, None]
    if not any(even.padding):
        return indices
    # The padding ties with a maximum of -inf, whose index is that of the window's first pixel.
    rows, columns = (
        np.maximum(x, x % gap) for x, gap in zip((rows, columns), even.dilation, strict=True)
    )
    return np.maximum(indices, (rows * width + columns)[:, :, None])


def _evened(images: Any, window: Window | Bins) -> tuple[Any, Window]:
    """Bins become windows of one size, by repeating the last element of each shorter one."""
    if isinstance(window, Window):
        return images, window
    axes, even = _even_bins(window, images.shape[1:3])
    return transpose(resample(transpose(images, (0, 3, 1, 2)), axes=axes), (0, 2, 3, 1)), even


@functools.lru_cache(256)
def _even_bins(bins: Bins, image: Pair) -> tuple[tuple[Taps, ...], Window]:
    axes, size = [], []
    for spans, length in zip(bins.spans(image), image, strict=True):
        starts, stops = np.array(spans).T[:, :, None]
        size.append(int((stops - starts).max()))
        sources = np.minimum(starts + np.arange(size[-1]), stops - 1)
        axes.append(taps := Taps.by_output(length, sources.ravel()))
        # The pinned bits have the delta of a pixel that is in many bins added from the last bin.
        taps.transposed = Taps(length, taps.count, taps.sources[::-1], taps.targets[::-1], 1)
    return tuple(axes), Window.tiling(tuple(size), bins.output)
