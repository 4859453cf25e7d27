"""Sliding windows over channels-last images, shaped (N, H, W, C)."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array, ArrayModule, array_module
from tapes.kernels.resampling import Taps
from tapes.kernels.routine import Routine

Pair = tuple[int, int]
Phase = tuple["Window", tuple[slice, slice], tuple[slice, slice]]
"""A part of a transposed window, with the filter's taps that it uses and the pixels it gives."""


class Window(NamedTuple):
    """The geometry of a sliding window; each field is (height, width).

    `padding` is the amount before the image. After it comes as much as the `output` size needs.
    A volume's window has the depth first, and is only split: `in_plane` and `through_planes`.
    """

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    output: Pair

    @classmethod
    def tiling(cls, size: Any, output: Any) -> Window:
        """Windows that lie side by side."""
        zeros, ones = (tuple([n] * len(size)) for n in (0, 1))
        return cls._make([size, size, zeros, ones, output])

    def in_plane(self) -> Window:
        return Window._make(field[1:] for field in self)

    def through_planes(self, pixels: int) -> Window:
        """Over an image in which each of a volume's planes is a row of so many pixels."""
        across = Window.tiling((1,), (pixels,))
        return Window._make((ours[0], each[0]) for ours, each in zip(self, across, strict=True))

    def overlaps(self, image: Pair) -> Iterator[tuple[Any, Any]]:
        """For each element of the window, its index in the patches and in the images."""
        for i, (rows, image_rows) in enumerate(self._spans(0, image[0])):
            for j, (columns, image_columns) in enumerate(self._spans(1, image[1])):
                yield np.s_[:, rows, columns, i, j], np.s_[:, image_rows, image_columns]

    def tiles(self, image: Pair) -> bool:
        """Whether the windows lie side by side, and cover the image exactly."""
        covered = self.output[0] * self.size[0], self.output[1] * self.size[1]
        return covered == image and self[1:4] == (self.size, (0, 0), (1, 1))

    def starts(self, xp: ArrayModule, axis: int, length: int) -> Array:
        """Along one axis, where each window starts."""
        return xp.arange(self.output[axis]) * self.stride[axis] - self.padding[axis]

    def offset(self, place: Array, width: int) -> Array:
        """From a window's first pixel to this one of its own, in a flat image of this width."""
        (down, across), wide = self.dilation, self.size[1]
        return place // wide * (down * width) + place % wide * across

    def picks(self, axis: int, length: int) -> Taps:
        """Along one axis, the matrix that gives the elements of each window in turn."""
        taps = np.arange(self.size[axis]) * self.dilation[axis]
        return Taps.by_output(length, np.add.outer(self.starts(np, axis, length), taps).ravel())

    def counts(self, xp: ArrayModule, axis: int, length: int, margin: int) -> Array:
        """Along one axis, how many elements of each window are within `margin` of the image."""
        starts = self.starts(xp, axis, length)
        return xp.minimum(starts + self.size[axis], length + margin) - xp.maximum(starts, -margin)

    def margins(self, image: Pair) -> tuple[int, int, int, int]:
        """How far the windows reach past the image's top, left, bottom and right."""
        if 0 in self.size:
            return 0, 0, 0, 0
        bottom, right = (
            (output - 1) * stride + (size - 1) * dilation + 1 - padding - length
            for size, stride, padding, dilation, output, length in zip(*self, image, strict=True)
        )
        return *self.padding, bottom, right

    def flipped_padding(self) -> Pair:
        """The padding of an output's delta, over which the flipped window gives the image's."""
        (tall, wide), _, (top, left), (down, across), _ = self
        return (tall - 1) * down - top, (wide - 1) * across - left

    @functools.lru_cache(256)  # noqa: B019  (a window holds only numbers)
    def transposed(self, image: Pair) -> list[Phase]:
        """The transpose of a strided window, as windows of stride 1 over its output.

        The pixels that have the same place within a stride are seen by the same taps.
        """
        phases = []
        for down, across in itertools.product(self._phases(0, image[0]), self._phases(1, image[1])):
            *fields, taps, pixels = zip(down, across, strict=True)
            phases.append((Window(*fields), taps, pixels))
        return phases

    def _phases(self, axis: int, length: int) -> Iterator[tuple[Any, ...]]:
        """Along one axis: each phase's five fields, its taps from the last, and its pixels."""
        size, stride, padding, dilation, _ = (field[axis] for field in self)
        common = math.gcd(stride, dilation)
        for first in range(min(stride, length)):
            taps = [k for k in range(size) if (k * dilation - padding - first) % stride == 0]
            before = (taps[-1] * dilation - padding - first) // stride if taps else 0
            backwards = slice(taps[-1], None, -stride // common) if taps else slice(0)
            fields = len(taps), 1, before, dilation // common, len(range(first, length, stride))
            yield *fields, backwards, slice(first, None, stride)

    def _spans(self, axis: int, length: int) -> Iterator[tuple[slice, slice]]:
        size, stride, padding, dilation, output = (field[axis] for field in self)
        for offset in range(-padding, size * dilation - padding, dilation):
            first = max(0, -(offset // stride))
            count = max(0, min(output, -((offset - length) // stride)) - first)
            start = first * stride + offset
            yield slice(first, first + count), slice(start, start + count * stride, stride)


class Bins(NamedTuple):
    """An adaptive pool's windows, which differ in size, for an output of this height and width."""

    output: Pair

    def in_plane(self) -> Bins:
        return Bins._make([self.output[1:]])

    def through_planes(self, pixels: int) -> Bins:
        return Bins((self.output[0], pixels))

    def starts(self, xp: ArrayModule, axis: int, length: int) -> Array:
        return xp.arange(self.output[axis]) * length // self.output[axis]

    def spans(self, image: Pair) -> list[list[Pair]]:
        """For each axis, where each window starts and stops."""
        return [
            [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            for count, length in zip(self.output, image, strict=True)
        ]


@Routine
def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    """im2col: each window's contents, shaped (N, outH, outW, kH, kW, C), padded with `fill`."""
    count, height, width, channels = images.shape
    if window.tiles((height, width)):  # with no loop, as a global pool's window is large
        (rows, columns), (tall, wide) = window.output, window.size
        return images.reshape(count, rows, tall, columns, wide, channels).swapaxes(2, 3).copy()
    shape = (count, *window.output, *window.size, channels)
    patches = array_module(images).full(shape, fill, images.dtype)
    for in_patches, in_images in window.overlaps((height, width)):
        patches[in_patches] = images[in_images]
    return patches


@Routine
def fold(patches: Array, window: Window, image: Pair) -> Array:
    """col2im, the transpose of `unfold`: the windows, added up in images of size `image`."""
    if window.tiles(image):
        return patches.swapaxes(2, 3).copy().reshape(len(patches), *image, patches.shape[-1])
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
    if window.tiles(image):
        places = xp.arange(math.prod(window.size)).reshape(*window.size, 1)
        each = np.s_[:, :, :, None, None]
        return fold.plain(xp.where(argmax[each] == places, delta[each], 0), window, image)
    images = xp.zeros((len(delta), *image, delta.shape[3]), delta.dtype)
    for index, (in_patches, in_images) in enumerate(window.overlaps(image)):
        outputs = in_patches[:3]
        images[in_images] += xp.where(argmax[outputs] == index, delta[outputs], 0)
    return images


@Routine
def average_pool(images: Array, window: Window | Bins, margin: Pair) -> Array:
    """Each window's mean. The padding counts as zeros up to `margin` from the image."""
    xp = array_module(images)
    if isinstance(window, Bins):
        rows, columns = window.spans(images.shape[1:3])
        images = xp.stack([images[:, :, a:b].mean(axis=2) for a, b in columns], axis=2)
        return xp.stack([images[:, a:b].mean(axis=1) for a, b in rows], axis=1)
    wide = np.result_type(images.dtype, np.float32)  # float16's sums would overflow
    sums = unfold(images, window).sum(axis=(3, 4), dtype=wide)
    means = sums / _window_sizes(sums, window, margin, images.shape[1:3])
    return means.astype(images.dtype, copy=False)


@Routine
def average_pool_delta(delta: Array, window: Window | Bins, margin: Pair, image: Pair) -> Array:
    """The delta of `average_pool`'s images, of size `image`, given that of its means."""
    xp = array_module(delta)
    if isinstance(window, Bins):
        for spans, length in zip(window.spans(image), image, strict=True):  # each axis in turn
            spread = xp.zeros((len(delta), length, *delta.shape[2:]), delta.dtype)
            for i, (start, stop) in enumerate(spans):
                spread[:, start:stop] += delta[:, i : i + 1] / (stop - start)
            delta = spread.swapaxes(1, 2)
        return delta
    wide = delta.astype(np.result_type(delta.dtype, np.float32), copy=False)
    shares = (wide / _window_sizes(wide, window, margin, image)).astype(delta.dtype, copy=False)
    shape = *delta.shape[:3], *window.size, delta.shape[3]
    return fold(xp.broadcast_to(shares[:, :, :, None, None], shape), window, image)


def _window_sizes(like: Array, window: Window, margin: Pair, image: Pair) -> Array:
    tall, wide = (window.counts(array_module(like), n, image[n], margin[n]) for n in (0, 1))
    return (tall[:, None] * wide)[:, :, None].astype(like.dtype)


def argmax_dtype(window: Window) -> Any:
    return np.min_scalar_type(math.prod(window.size))
