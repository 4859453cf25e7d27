"""Convolution of `(N, H, W, C)` images, as matrix products over unfolded windows."""

import math
from typing import Any

import numpy as np

from tapes.devices import Array, array_module, on_host
from tapes.kernels.moments import add_to_rows, sum_of_rows
from tapes.kernels.products import add_product, affine, product
from tapes.kernels.routine import may_compile
from tapes.kernels.windows import Window, fold, unfold

# How many elements are unfolded and multiplied at a time: to stay in cache, or keep a GPU busy.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 27
_LEAST_PIXELS = 512  # with fewer in a chunk, reading the filters would take most of the time


class Convolution:
    """Some images and a weight `(F, C / groups, kH, kW)`, laid out for the quickest method."""

    def __init__(self, images: Array, weight: Array, window: Window, groups: int) -> None:
        xp, depth, area = array_module(images), weight.shape[1], math.prod(window.size)
        self._images = xp.ascontiguousarray(images, weight.dtype)
        self._window, self._weight_shape = window, weight.shape
        self._by_group = groups, area, depth, len(weight) // groups
        # One matrix a group, from a window's elements to that group's filters.
        matrices = weight.reshape(groups, -1, depth, area).transpose(0, 3, 2, 1)
        matrices = xp.ascontiguousarray(matrices).reshape(groups, area * depth, -1)
        self._method, self._chunks = _method(self._images, matrices, window)

    def forward(self, bias: Array | None) -> Array:
        x = self._images
        shape = len(x), *self._window.output, self._weight_shape[0]
        result = array_module(x).empty(shape, x.dtype)
        for chunk in self._chunks:
            self._method.forward(x[chunk], bias, result[chunk])
        return result

    def backward(self, delta: Array, wanted: list[bool]) -> tuple[Any, Any, Any]:
        """The deltas of the images, the weight and the bias; None for one that is not `wanted`."""
        x, method, filters = self._images, self._method, self._weight_shape[0]
        xp = array_module(x)
        delta = xp.ascontiguousarray(delta)
        images_delta = xp.empty_like(x) if wanted[0] else None
        weight_delta = xp.zeros_like(method.filters) if wanted[1] else None
        line_delta = xp.zeros(self._window.output[1] * filters, x.dtype)
        for chunk in self._chunks:
            target = None if images_delta is None else images_delta[chunk]
            if wanted[2]:  # by whole lines of pixels, as loops over a short axis are slow
                line_delta += sum_of_rows(delta[chunk].reshape(-1, len(line_delta)))
            method.backward(x[chunk], delta[chunk], weight_delta, target)
        if wanted[1]:
            by_group = method.matrices_delta(weight_delta).reshape(self._by_group)
            weight_delta = by_group.transpose(0, 3, 2, 1).reshape(self._weight_shape)
        bias_delta = line_delta.reshape(-1, filters).sum(axis=0) if wanted[2] else None
        return images_delta, weight_delta, bias_delta


class Im2col:
    """Convolves a few `(N, H, W, C)` images at a time, as one matrix product for each group."""

    def __init__(self, matrices: Array, window: Window) -> None:
        self.window, self.filters = window, matrices

    def forward(self, images: Array, bias: Array | None, out: Array) -> None:
        columns = self._columns(images)
        if len(self.filters) == 1:
            affine(columns[0], self.filters[0], bias, self._by_group(out)[0])
            return
        product(columns, self.filters, self._by_group(out))
        if bias is not None:
            add_to_rows(out, bias)

    def backward(
        self, images: Array, delta: Array, filters_delta: Array | None, images_delta: Array | None
    ) -> None:
        """Add to `filters_delta` and fill `images_delta`. The windows are unfolded anew."""
        window, delta = self.window, self._by_group(delta)
        if filters_delta is not None:
            add_product(self._columns(images).swapaxes(1, 2), delta, filters_delta)
        if images_delta is not None:
            columns = product(delta, self.filters.swapaxes(1, 2))
            patches = columns.reshape(*columns.shape[:2], math.prod(window.size), -1)
            shape = len(images), *window.output, *window.size, -1
            patches = patches.transpose(1, 2, 0, 3).reshape(shape)
            images_delta[...] = fold(patches, window, images.shape[1:3])

    def matrices_delta(self, filters_delta: Array) -> Array:
        return filters_delta

    def _columns(self, images: Array) -> Array:
        groups, length, _ = self.filters.shape
        area = math.prod(self.window.size)
        patches = unfold(images, self.window).reshape(-1, area, groups, length // area)
        return patches.transpose(2, 0, 1, 3).reshape(groups, -1, length)

    def _by_group(self, outputs: Array) -> Array:
        groups, _, filters = self.filters.shape
        return outputs.reshape(-1, groups, filters).transpose(1, 0, 2)


def _method(images: Array, matrices: Array, window: Window) -> tuple[Any, list[slice]]:
    """Winograd's, where there are enough channels and pixels to repay its transforms."""
    (groups, _, filters), channels = matrices.shape, images.shape[3]
    if (
        (type(images), images.dtype, groups) == (np.ndarray, np.float32, 1)
        and (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and may_compile.get()
        and channels % 16 == filters % 16 == 0
        and images.size >= _LEAST_PIXELS * channels
    ):
        from tapes.kernels.cpu.winograd import Winograd

        return Winograd(matrices, window), [slice(None)]
    return Im2col(matrices, window), _chunks(images, window, groups * filters)


def _chunks(images: Array, window: Window, filters: int) -> list[slice]:
    pixels = math.prod(window.output)
    each = pixels * (math.prod(window.size) * images.shape[3] + filters)
    room = _HOST_CHUNK if on_host(images) else _DEVICE_CHUNK
    step = max(room // each, math.ceil(_LEAST_PIXELS / pixels))
    return [slice(start, start + step) for start in range(0, len(images), step)]
