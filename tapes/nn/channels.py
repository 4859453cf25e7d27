"""`(N, C, ...)` as the kernels take it, with the channels last. Such maps need no copy."""

import math

from tapes.devices import Array, array_module
from tapes.kernels.layout import dense

_MOST_JOINED, _WIDE = 64, 128  # pixels; channels


def as_pixels(x: Array) -> Array:
    """`(N, pixels, C)`, in C order."""
    shape = x.shape
    last = dense(x.transpose(0, *range(2, len(shape)), 1))
    return last.reshape(shape[0], math.prod(shape[2:]), shape[1])


def as_rows(x: Array) -> Array:
    """A row for each pixel of each sample."""
    pixels = as_pixels(x)
    return pixels.reshape(len(x) * pixels.shape[1], x.shape[1])


def as_maps(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Back from either of those to `shape`, as a view."""
    last = len(shape) - 1
    return pixels.reshape(shape[0], *shape[2:], shape[1]).transpose(0, last, *range(1, last))


def joined(pixels: Array, by_channel: Array) -> tuple[Array, Array]:
    """Both with several pixels to a row, if the channels are few. Short rows are slow."""
    *samples, count, channels = pixels.shape
    times = math.gcd(count, _MOST_JOINED) if channels < _WIDE else 1
    if times == 1:
        return pixels, by_channel
    rows = pixels.reshape(*samples, count // times, times * channels)
    return rows, array_module(by_channel).tile(by_channel, times)
