"""Sliding windows over images, the convolution made of them, and resampling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import METHODS, arrays_of, shape_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.kernels import resampling, windows
from tapes.kernels.resampling import Taps
from tapes.kernels.windows import Pair, Window
from tapes.ops.elementwise import add
from tapes.ops.products import tensordot
from tapes.ops.shapes import integers, reshape, transpose


@defines(arrays_of)
def unfold(images: Array, *, window: Window) -> Array:
    """Each window's contents, from `(N, H, W, C)` to `(N, outH, outW, kH, kW, C)`."""
    return windows.unfold(images, window)


@defines(arrays_of)
def fold(patches: Array, *, window: Window, size: Pair) -> Array:
    """The transpose of `unfold`: images of this size, in which the windows are added up."""
    return windows.fold(patches, window, size)


unfold.backward(
    lambda delta, images_shape, window: fold(delta, window=window, size=images_shape[1:3])
)
fold.backward(lambda delta, window: unfold(delta, window=window))


@defines(arrays_of)
def resample(maps: Array, *, axes: tuple[Taps, ...]) -> Array:
    """Apply a sparse matrix along each spatial axis of `(N, C, ...)` or `(C, ...)`.

    The result is channels-last in memory.
    """
    if maps.ndim == len(axes) + 1:
        return resample.forward(maps[None], axes=axes)[0]
    result = resampling.resample(maps.transpose(0, *range(2, maps.ndim), 1), axes)
    return result.transpose(0, -1, *range(1, maps.ndim - 1))


resample.backward(lambda delta, axes: resample(delta, axes=tuple(x.transposed for x in axes)))


def by_planes(operation: Callable[[Any], Any], volumes: Any) -> Any:
    """Apply an operation on images to each plane of `(N, D, H, W, C)`."""
    count, depth, *image = shape_of(volumes)
    result = operation(reshape(volumes, (count * depth, *image)))
    return reshape(result, (count, depth, *result.shape[1:]))


def _pair(setting: Any, name: str, least: int) -> Pair:
    sizes = integers(setting)
    if len(sizes) not in (1, 2) or min(sizes) < least:
        raise ValueError(f"{name} must be an int or (height, width), from {least}: got {setting}.")
    return sizes[0], sizes[-1]


def im2col(images: Any, kernel: Any, stride: Any, padding: Any) -> Any:
    """`(N, C, H, W)` to `(N, C, kH, kW, outH, outW)`, padded with zeros."""
    shape = np.shape(images)
    if len(shape) != 4:
        raise ValueError(f"im2col needs images of shape (N, C, H, W), not {shape}.")
    kernel, stride = _pair(kernel, "kernel", 1), _pair(stride, "stride", 1)
    padding = _pair(padding, "padding", 0)
    padded = *shape[:2], shape[2] + 2 * padding[0], shape[3] + 2 * padding[1]
    rows, columns = ((n - k) // s + 1 for n, k, s in zip(padded[2:], kernel, stride, strict=True))
    if min(rows, columns) < 1:
        raise ValueError(f"im2col: kernel {kernel} is larger than the padded {padded}.")
    window = Window(kernel, stride, padding, (1, 1), (rows, columns))
    return transpose(unfold(transpose(images, (0, 2, 3, 1)), window=window), (0, 5, 3, 4, 1, 2))


def convn(images: Any, weight: Any, bias: Any, kernel: Any, stride: Any, padding: Any) -> Any:
    """Cross-correlation, for any kernel, stride and padding."""
    shape, filters = np.shape(images), np.shape(weight)
    if len(shape) != 4 or len(filters) != 4 or shape[1] != filters[1]:
        raise ValueError(
            f"convn needs images (N, C, H, W) and a weight (F, C, kH, kW), "
            f"not {shape} and {filters}."
        )
    if kernel is not None and _pair(kernel, "kernel", 1) != filters[2:]:
        raise ValueError(f"convn: kernel {kernel} contradicts the weight's shape {filters}.")
    if bias is not None and np.shape(bias) != filters[:1]:
        raise ValueError(
            f"convn: a weight {filters} needs a bias {filters[:1]}, not {np.shape(bias)}."
        )
    columns = im2col(images, filters[2:], stride, padding)
    result = transpose(tensordot(columns, weight, ((1, 2, 3), (1, 2, 3))), (0, 3, 1, 2))
    return result if bias is None else add(result, reshape(bias, (filters[0], 1, 1)))


METHODS.update(im2col=im2col, convn=convn)
