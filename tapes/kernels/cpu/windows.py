"""Sliding windows as loops over precomputed offsets.

Offsets are unsigned: a signed index needs a test for wrapping, which stops vectorisation.
"""

import functools

import numpy as np
from numpy import float32, uint64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels import windows
from tapes.kernels.cpu.operands import operand
from tapes.kernels.windows import Pair, Window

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
        self.starts = grid(output, stride).ravel()
        # A window is copied in runs of adjacent elements, or one by one if those would be short.
        run = channels * (size[1] if dilation[1] == 1 else 1)
        run = run if run >= 16 else 1
        elements = (grid(size, dilation)[..., None] + np.arange(channels, dtype=uint64)).ravel()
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
