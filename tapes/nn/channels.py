"""`(N, C, ...)` as the kernels take it, with the channels last. Such maps need no copy."""

import functools
import math

from tapes.devices import Array
from tapes.kernels.layout import dense

_SHORT_ROW, _LONG_ROW = 64, 1024  # elements
_LEAST_ROWS = 8  # that share a repeated operand, for it to pay


def as_pixels(x: Array) -> Array:
    """`(N, pixels, C)`, in C order."""
    shape = x.shape
    last = dense(x.transpose(0, *range(2, len(shape)), 1))
    return last.reshape(shape[0], math.prod(shape[2:]), shape[1])


def as_rows(x: Array) -> Array:
    """A row for each pixel of each sample."""
    if x.ndim == 2:
        return dense(x)
    pixels = as_pixels(x)
    return pixels.reshape(len(x) * pixels.shape[1], x.shape[1])


def as_maps(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Back from either of those to `shape`, as a view."""
    if (last := len(shape) - 1) == 1:
        return pixels.reshape(shape)
    return pixels.reshape(shape[0], *shape[2:], shape[1]).transpose(0, last, *range(1, last))


def in_long_rows(pixels: Array, by_channel: Array) -> tuple[Array, Array]:
    """Both with several pixels to a row, if the channels are few. Short rows are slow."""
    *samples, count, channels = pixels.shape
    times = _pixels_a_row(count, channels)
    if times == 1:
        return pixels, by_channel
    rows = pixels.reshape(*samples, count // times, times * channels)
    return rows, by_channel[..., None, :].repeat(times, -2).reshape(
        *by_channel.shape[:-1], rows.shape[-1]
    )


@functools.lru_cache(256)
def _pixels_a_row(count: int, channels: int) -> int:
    most = min(_LONG_ROW // channels, count // _LEAST_ROWS) if 0 < channels < _SHORT_ROW else 1
    return max(times for times in range(1, max(most, 1) + 1) if count % times == 0)
