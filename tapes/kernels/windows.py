"""Sliding windows over channels-last images, shaped (N, H, W, C)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

Pair = tuple[int, int]


class Window(NamedTuple):
    """The geometry of a sliding window; each field is (height, width).

    `padding` is the amount before the image. After it comes as much as the `output` size needs.
    """

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    output: Pair

    def overlaps(self, image: Pair) -> Iterator[tuple[Any, Any]]:
        """For each element of the window, its index in the patches and in the images."""
        for i, (rows, image_rows) in enumerate(self._spans(0, image[0])):
            for j, (columns, image_columns) in enumerate(self._spans(1, image[1])):
                yield np.s_[:, rows, columns, i, j], np.s_[:, image_rows, image_columns]

    def _spans(self, axis: int, length: int) -> Iterator[tuple[slice, slice]]:
        size, stride, padding, dilation, output = (field[axis] for field in self)
        for offset in range(-padding, size * dilation - padding, dilation):
            first = max(0, -(offset // stride))
            count = max(0, min(output, -((offset - length) // stride)) - first)
            start = first * stride + offset
            yield slice(first, first + count), slice(start, start + count * stride, stride)


@Routine
def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    """im2col: each window's contents, shaped (N, outH, outW, kH, kW, C), padded with `fill`."""
    count, height, width, channels = images.shape
    shape = (count, *window.output, *window.size, channels)
    patches = array_module(images).full(shape, fill, images.dtype)
    for in_patches, in_images in window.overlaps((height, width)):
        patches[in_patches] = images[in_images]
    return patches


@Routine
def fold(patches: Array, window: Window, image: Pair) -> Array:
    """col2im, the transpose of `unfold`: the windows, added up in images of size `image`."""
    images = array_module(patches).zeros((len(patches), *image, patches.shape[-1]), patches.dtype)
    for in_patches, in_images in window.overlaps(image):
        images[in_images] += patches[in_patches]
    return images


@Routine
def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and where in the window it first occurs."""
    patches = unfold.plain(images, window, -math.inf)
    patches = patches.reshape(*patches.shape[:3], math.prod(window.size), images.shape[3])
    return patches.max(axis=3), patches.argmax(axis=3).astype(argmax_dtype(window))


@Routine
def max_pool_delta(delta: Array, argmax: Array, window: Window, image: Pair) -> Array:
    """The delta of `max_pool`'s images, of size `image`, given that of its maxima."""
    xp = array_module(delta)
    images = xp.zeros((len(delta), *image, delta.shape[3]), delta.dtype)
    for index, (in_patches, in_images) in enumerate(window.overlaps(image)):
        outputs = in_patches[:3]
        images[in_images] += xp.where(argmax[outputs] == index, delta[outputs], 0)
    return images


def argmax_dtype(window: Window) -> Any:
    return np.min_scalar_type(math.prod(window.size))
