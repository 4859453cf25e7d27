"""Sliding windows over channels-last images, shaped (N, H, W, C)."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, uint64

from tapes.devices import Array, array_module
from tapes.devices.jit import kernel
from tapes.kernels.routine import Routine, operand

Pair = tuple[int, int]


class Window(NamedTuple):
    """Where a window goes; each field is (height, width).

    `padding` is what lies before the image. Whatever `output` positions need lies after it.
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


class _Layout:
    """A window's places as offsets into one flat, padded image, so that loops need no tests."""

    def __init__(self, window: Window, height: int, width: int, channels: int) -> None:
        size, stride, (top, left), dilation, output = window
        rows, columns = (
            max(before + length, (output[i] - 1) * stride[i] + (size[i] - 1) * dilation[i] + 1)
            for i, (before, length) in enumerate([(top, height), (left, width)])
        )

        def grid(counts: Pair, steps: Pair) -> Array:
            down, across = (np.arange(n, dtype=uint64) for n in counts)
            return (down[:, None] * steps[0] * columns + across * steps[1]) * channels

        self.shape = rows, columns, channels
        self.interior = np.s_[:, top : top + height, left : left + width]
        self.starts, self.pixels = grid(output, stride).ravel(), grid(size, dilation).ravel()
        # A window is copied in runs of adjacent elements, or one by one if those would be short.
        run = channels * (size[1] if dilation[1] == 1 else 1)
        run = run if run >= 16 else 1
        elements = (self.pixels[:, None] + np.arange(channels, dtype=uint64)).ravel()
        self.runs = elements[::run].copy(), uint64(run)

    def pad(self, images: Array, fill: float) -> Array:
        """One row for each padded image."""
        if images.shape[1:] == self.shape:
            return operand(images, len(images), -1)
        padded = np.full((len(images), *self.shape), fill, float32)
        padded[self.interior] = images
        return operand(padded, len(images), -1)


_layout = functools.lru_cache(64)(_Layout)


@Routine
def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    """Each window's contents, shaped (N, outH, outW, kH, kW, C), with `fill` for padding."""
    count, height, width, channels = images.shape
    shape = (count, *window.output, *window.size, channels)
    patches = array_module(images).full(shape, fill, images.dtype)
    for in_patches, in_images in window.overlaps((height, width)):
        patches[in_patches] = images[in_images]
    return patches


unfold.least_size = 1 << 11  # it writes several times as much as it reads


@unfold.register
def _unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    patches = np.empty((len(images), *window.output, *window.size, images.shape[3]), float32)
    layout = _layout(window, *images.shape[1:])
    flat = patches.reshape(len(images), -1)
    _unfold_loop(layout.pad(images, fill), layout.starts, *layout.runs, flat)
    return patches


@Routine
def fold(patches: Array, window: Window, image: Pair) -> Array:
    """The transpose of `unfold`: images of size `image`, in which the windows are added up."""
    images = array_module(patches).zeros((len(patches), *image, patches.shape[-1]), patches.dtype)
    for in_patches, in_images in window.overlaps(image):
        images[in_images] += patches[in_patches]
    return images


@fold.register
def _fold(patches: Array, window: Window, image: Pair) -> Array:
    count, layout = len(patches), _layout(window, *image, patches.shape[-1])
    padded = np.zeros((count, *layout.shape), float32)
    _fold_loop(operand(patches, count, -1), layout.starts, *layout.runs, padded.reshape(count, -1))
    return padded[layout.interior]


@Routine
def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and where in the window it first occurs."""
    patches = unfold.plain(images, window, -math.inf)
    patches = patches.reshape(*patches.shape[:3], math.prod(window.size), images.shape[3])
    return patches.max(axis=3), patches.argmax(axis=3).astype(_place_dtype(window))


@max_pool.register
def _max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    layout = _layout(window, *images.shape[1:])
    flat = len(images), len(layout.starts), images.shape[3]
    maxima, places = np.empty(flat, float32), np.empty(flat, _place_dtype(window))
    # A tuple's length is compiled in, so a small window unrolls and the channels vectorise.
    taps = tuple(layout.pixels) if len(layout.pixels) <= 9 else layout.pixels
    _max_pool_loop(layout.pad(images, -math.inf), layout.starts, taps, maxima, places)
    shape = len(images), *window.output, images.shape[3]
    return maxima.reshape(shape), places.reshape(shape)


@Routine
def max_pool_delta(delta: Array, places: Array, window: Window, image: Pair) -> Array:
    """The delta of `max_pool`'s images, of size `image`, given that of its maxima."""
    xp = array_module(delta)
    images = xp.zeros((len(delta), *image, delta.shape[3]), delta.dtype)
    for place, (in_patches, in_images) in enumerate(window.overlaps(image)):
        outputs = in_patches[:3]
        images[in_images] += xp.where(places[outputs] == place, delta[outputs], 0)
    return images


@max_pool_delta.register
def _max_pool_delta(delta: Array, places: Array, window: Window, image: Pair) -> Array:
    count, layout = len(delta), _layout(window, *image, delta.shape[3])
    padded = np.empty((count, *layout.shape), float32)
    given = (operand(x, count, -1, x.shape[3], dtype=x.dtype) for x in (delta, places))
    _max_pool_delta_loop(*given, layout.starts, layout.pixels, padded.reshape(count, -1))
    return padded[layout.interior]


def _place_dtype(window: Window) -> Any:
    return np.min_scalar_type(math.prod(window.size))


# Offsets are unsigned: a signed index needs a test for wrapping, which stops vectorisation.


@kernel
def _unfold_loop(images: Array, starts: Array, taps: Array, run: uint64, patches: Array) -> None:
    for n in range(len(images)):
        at = uint64(0)
        for start in starts:
            if run == 1:
                for k in range(uint64(len(taps))):
                    patches[n, at + k] = images[n, start + taps[k]]
                at += uint64(len(taps))
                continue
            for tap in taps:
                for k in range(run):
                    patches[n, at + k] = images[n, start + tap + k]
                at += run


@kernel
def _fold_loop(patches: Array, starts: Array, taps: Array, run: uint64, images: Array) -> None:
    for n in range(len(images)):
        at = uint64(0)
        for start in starts:
            for tap in taps:
                for k in range(run):
                    images[n, start + tap + k] += patches[n, at + k]
                at += run


@kernel
def _max_pool_loop(images: Array, starts: Array, taps: Any, maxima: Array, places: Array) -> None:
    for n in range(len(images)):
        for position, start in enumerate(starts):
            for c in range(uint64(maxima.shape[2])):
                best, place = images[n, start + taps[0] + c], int32(0)
                for k in range(1, len(taps)):
                    value = images[n, start + taps[k] + c]
                    wins = (not value <= best) & (best == best)  # the first NaN wins
                    best = value if wins else best
                    place = int32(k) if wins else place
                maxima[n, position, c], places[n, position, c] = best, place


@kernel
def _max_pool_delta_loop(
    delta: Array, places: Array, starts: Array, taps: Array, images: Array
) -> None:
    for n in range(len(images)):
        for k in range(images.shape[1]):  # cleared here, to be in cache for what follows
            images[n, k] = 0
        for position, start in enumerate(starts):
            for c in range(uint64(delta.shape[2])):
                images[n, start + taps[places[n, position, c]] + c] += delta[n, position, c]
