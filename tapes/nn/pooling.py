"""Pooling over sliding windows, and down to a given size."""

import functools
import math
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.kernels.windows import (
    Bins,
    Pair,
    Window,
    average_pool,
    average_pool_delta,
    max_pool,
    max_pool_delta,
)
from tapes.nn.module import Module
from tapes.nn.windows import Sizes, channels_last, place_window, require_rank, sizes
from tapes.ops.windows import unfold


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


class _Pool(Module):
    _rank: int

    def _prepare(self, x: Any) -> Any:
        require_rank(type(self).__name__, x.shape, self._rank)
        return x if x.dtype.kind == "f" else x.astype(np.float32)

    def _pool(self, images: Any, window: Window) -> Any:
        raise NotImplementedError


class _SlidingPool(_Pool):
    def __init__(
        self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        layer, rank = type(self).__name__, self._rank
        self.kernel_size = sizes(layer, "kernel_size", size, rank)
        self.stride = sizes(layer, "stride", size if stride is None else stride, rank)
        self.padding = sizes(layer, "padding", padding, rank, least=0)
        self.dilation, self.ceil_mode = sizes(layer, "dilation", dilation, rank), ceil_mode
        if any(2 * pad > n for pad, n in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(f"{layer}: padding {padding} must be at most half the kernel {size}.")

    def forward(self, x: Any) -> Any:
        x = self._prepare(x)
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        window = place_window(type(self).__name__, x.shape, *settings)
        return channels_last(lambda images: self._pool(images, window), x, self._rank)


class _MaxPool(_SlidingPool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def _pool(self, images: Any, window: Window) -> Any:
        return _max_pool(images, window=window)


class _AvgPool(_SlidingPool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def _pool(self, images: Any, window: Window) -> Any:
        margin = window.padding if self.count_include_pad else (0, 0)
        return _average_pool(images, window=window, margin=margin)


@functools.lru_cache(256)
def _adapt(lengths: tuple[int, ...], output_size: tuple[int | None, ...]) -> Window | Bins:
    """A sliding window, if one does the same."""
    counts = [count or n for count, n in zip(output_size, lengths, strict=True)]
    (*_, height, width), (*_, rows, columns) = (1, *lengths), (1, *counts)
    if not height * width or height % rows or width % columns:
        return Bins((rows, columns))
    size = height // rows, width // columns
    return Window(size, size, (0, 0), (1, 1), (rows, columns))


class _AdaptivePool(_Pool):
    """Output i of n covers from `floor(i * length / n)` to `ceil((i + 1) * length / n)`."""

    def __init__(self, output_size: int | tuple[int | None, ...] | None) -> None:
        given = output_size if isinstance(output_size, tuple | list) else [output_size] * self._rank
        checked = [1 if size is None else size for size in given]
        sizes(type(self).__name__, "output_size", checked, self._rank)
        self.output_size = tuple(given)

    def forward(self, x: Any) -> Any:
        x = self._prepare(x)
        window = _adapt(x.shape[-self._rank :], self.output_size)
        pool: Any = self._pool if isinstance(window, Window) else self._pool_unevenly
        return channels_last(lambda images: pool(images, window), x, self._rank)

    def _pool_unevenly(self, images: Any, bins: Bins) -> Any:
        raise NotImplementedError


class _AdaptiveAvgPool(_AdaptivePool):
    def _pool(self, images: Any, window: Window) -> Any:
        return _average_pool(images, window=window, margin=(0, 0))

    def _pool_unevenly(self, images: Any, bins: Bins) -> Any:
        return _average_pool(images, window=bins, margin=(0, 0))


class _AdaptiveMaxPool(_AdaptivePool):
    def _pool(self, images: Any, window: Window) -> Any:
        return _max_pool(images, window=window)

    def _pool_unevenly(self, images: Any, bins: Bins) -> Any:
        """Axis by axis. The width goes first, so that ties break as in `MaxPool2d`."""
        spans = bins.spans(images.shape[1:3])
        for axis in 2, 1:
            parts = (images[(slice(None),) * axis + (slice(*span),)] for span in spans[axis - 1])
            images = np.concatenate([_first_maximum(part, axis) for part in parts], axis)
        return images


def _first_maximum(x: Any, axis: int) -> Any:
    return np.take_along_axis(x, array_of(x).argmax(axis=axis, keepdims=True), axis)


class MaxPool1d(_MaxPool):
    """The maximum of each window over `(N, C, L)`. The first of tied maxima gets the delta."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over `(N, C, H, W)`. The first of tied maxima gets the delta."""

    _rank = 2


class AvgPool1d(_AvgPool):
    """The mean of each window over `(N, C, L)`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window over `(N, C, H, W)`."""

    _rank = 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages `(N, C, L)` down to `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages `(N, C, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 2


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Takes maxima of `(N, C, L)` down to `output_size`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Takes maxima of `(N, C, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 2
