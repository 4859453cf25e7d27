"""Sliding windows as loops over precomputed offsets.

Offsets are unsigned: a signed index needs a test for wrapping, which stops vectorisation.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy import float32, int32, uint64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels import windows
from tapes.kernels.cpu.operands import operand
from tapes.kernels.windows import Pair, Window, argmax_dtype

windows.unfold.least_size = 1 << 11  # it writes several times as much as it reads


class _WindowOffsets:
    """A window's positions as offsets into one flat, padded image, so that loops need no tests."""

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


_offsets = functools.lru_cache(64)(_WindowOffsets)


@windows.unfold.register_cpu
def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    patches = np.empty((len(images), *window.output, *window.size, images.shape[3]), float32)
    offsets = _offsets(window, *images.shape[1:])
    flat = patches.reshape(len(images), -1)
    _unfold_loop(offsets.pad(images, fill), offsets.starts, *offsets.runs, flat)
    return patches


@windows.fold.register_cpu
def fold(patches: Array, window: Window, image: Pair) -> Array:
    count, offsets = len(patches), _offsets(window, *image, patches.shape[-1])
    padded = np.zeros((count, *offsets.shape), float32)
    flat = padded.reshape(count, -1)
    _fold_loop(operand(patches, count, -1), offsets.starts, *offsets.runs, flat)
    return padded[offsets.interior]


@windows.max_pool.register_cpu
def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    offsets = _offsets(window, *images.shape[1:])
    flat = len(images), len(offsets.starts), images.shape[3]
    maxima, argmax = np.empty(flat, float32), np.empty(flat, argmax_dtype(window))
    # A tuple's length is compiled in, so a small window unrolls and the channels vectorise.
    taps = tuple(offsets.pixels) if len(offsets.pixels) <= 9 else offsets.pixels
    _max_pool_loop(offsets.pad(images, -math.inf), offsets.starts, taps, maxima, argmax)
    shape = len(images), *window.output, images.shape[3]
    return maxima.reshape(shape), argmax.reshape(shape)


@windows.max_pool_delta.register_cpu
def max_pool_delta(delta: Array, argmax: Array, window: Window, image: Pair) -> Array:
    count, offsets = len(delta), _offsets(window, *image, delta.shape[3])
    padded = np.empty((count, *offsets.shape), float32)
    given = (operand(x, count, -1, x.shape[3], dtype=x.dtype) for x in (delta, argmax))
    _max_pool_delta_loop(*given, offsets.starts, offsets.pixels, padded.reshape(count, -1))
    return padded[offsets.interior]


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
def _max_pool_loop(images: Array, starts: Array, taps: Any, maxima: Array, argmax: Array) -> None:
    for n in range(len(images)):
        for position, start in enumerate(starts):
            for c in range(uint64(maxima.shape[2])):
                best, index = images[n, start + taps[0] + c], int32(0)
                for k in range(1, len(taps)):
                    value = images[n, start + taps[k] + c]
                    wins = (not value <= best) & (best == best)  # the first NaN wins
                    best = value if wins else best
                    index = int32(k) if wins else index
                maxima[n, position, c], argmax[n, position, c] = best, index


@kernel
def _max_pool_delta_loop(
    delta: Array, argmax: Array, starts: Array, taps: Array, images: Array
) -> None:
    for n in range(len(images)):
        for k in range(images.shape[1]):  # cleared here, to be in cache for what follows
            images[n, k] = 0
        for position, start in enumerate(starts):
            for c in range(uint64(delta.shape[2])):
                images[n, start + taps[argmax[n, position, c]] + c] += delta[n, position, c]
