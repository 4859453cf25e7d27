"""Pooling over sliding windows, and down to a given size.

The first of tied maxima gets the delta. With `return_indices`, its index in the flattened spatial
axes is returned too. Output i of an adaptive pool's n covers from `floor(i * length / n)` to
`ceil((i + 1) * length / n)`, and None in its `output_size` keeps an axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tapes.core.dispatch import array_of, shape_of
from tapes.kernels.windows import Bins, Window
from tapes.nn.maxima import pooled_maxima
from tapes.nn.windows import (
    Sizes,
    channels_last,
    floating,
    place_window,
    require_rank,
    sizes,
    with_height,
)
from tapes.ops.pooling import indices_of_maxima, means

OutputSize = int | Sequence[int | None] | None


def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over `(N, C, L)`."""
    return max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over `(N, C, H, W)`."""
    return max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over `(N, C, D, H, W)`."""
    return max_pool(3, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """The mean of each window over `(N, C, L)`."""
    window = kernel_size, stride, padding, 1
    return avg_pool(1, input, window, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The mean of each window over `(N, C, H, W)`."""
    window = kernel_size, stride, padding, 1
    return avg_pool(2, input, window, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The mean of each window over `(N, C, D, H, W)`."""
    window = kernel_size, stride, padding, 1
    return avg_pool(3, input, window, ceil_mode, count_include_pad, divisor_override)


def adaptive_max_pool1d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Take maxima of `(N, C, L)` down to `output_size`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Take maxima of `(N, C, H, W)` down to `output_size`."""
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Take maxima of `(N, C, D, H, W)` down to `output_size`."""
    return adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Any, output_size: OutputSize) -> Any:
    """Average `(N, C, L)` down to `output_size`."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> Any:
    """Average `(N, C, H, W)` down to `output_size`."""
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> Any:
    """Average `(N, C, D, H, W)` down to `output_size`."""
    return adaptive_avg_pool(3, input, output_size)


def window_settings(layer: str, rank: int, *window: Any) -> tuple[tuple[int, ...], ...]:
    """The kernel size, stride, padding and dilation, each checked and given for every axis."""
    size, stride, padding, dilation = window
    kernel = sizes(layer, "kernel_size", size, rank)
    strides = kernel if stride is None else sizes(layer, "stride", stride, rank)
    before = sizes(layer, "padding", padding, rank, least=0)
    if any(2 * pad > n for pad, n in zip(before, kernel, strict=True)):
        raise ValueError(f"{layer}: padding {padding} must be at most half the kernel {size}.")
    return kernel, strides, before, sizes(layer, "dilation", dilation, rank)


def _slide(layer: str, rank: int, input: Any, window: Any, ceil_mode: bool) -> Window:
    require_rank(layer, shape := shape_of(input), rank)
    size, stride, padding, dilation = window_settings(layer, rank, *window)
    return place_window(layer, shape, size, stride, padding, dilation, ceil_mode)


def output_sizes(layer: str, rank: int, output_size: OutputSize) -> tuple[Any, ...]:
    """An adaptive pool's setting, checked and given for every axis."""
    given = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * rank
    counts = tuple(1 if size is None else size for size in given) if None in given else given
    sizes(layer, "output_size", counts, rank)
    return given


def _adapt(layer: str, rank: int, input: Any, output_size: OutputSize) -> Window | Bins:
    require_rank(layer, shape := shape_of(input), rank)
    if 0 in shape[-rank:]:
        raise ValueError(f"{layer}: an input of shape {shape} has nothing to pool.")
    return _bins(shape[-rank:], output_sizes(layer, rank, output_size))


@functools.lru_cache(256)
def _bins(lengths: tuple[int, ...], output_size: tuple[int | None, ...]) -> Window | Bins:
    """A sliding window, if one does the same."""
    counts = with_height([int(count or n) for count, n in zip(output_size, lengths, strict=True)])
    size, rests = zip(*map(divmod, with_height(lengths), counts), strict=True)
    return Bins(counts) if any(rests) else Window.tiling(size, counts)


def _apply(pool: Callable[..., Any], rank: int, input: Any, *settings: Any) -> Any:
    return channels_last(lambda maps: pool(floating(maps), *settings), input, rank)


def _maxima(rank: int, input: Any, window: Window | Bins, return_indices: bool) -> Any:
    result = pooled_maxima(input, window, rank)
    if not return_indices:
        return result
    return result, array_of(_apply(indices_of_maxima, rank, array_of(input), window))


def max_pool(rank: int, input: Any, window: Any, ceil_mode: bool, return_indices: bool) -> Any:
    placed = _slide(f"MaxPool{rank}d", rank, input, window, ceil_mode)
    return _maxima(rank, input, placed, return_indices)


def avg_pool(
    rank: int, input: Any, window: Any, ceil_mode: bool, counts_padding: bool, divisor: int | None
) -> Any:
    placed = _slide(layer := f"AvgPool{rank}d", rank, input, window, ceil_mode)
    if divisor is None:
        return _apply(means, rank, input, placed, placed.padding if counts_padding else (0, 0, 0))
    if not divisor:
        raise ValueError(f"{layer}: divisor_override must not be 0.")
    # With so wide a margin, every sum is divided by the whole window.
    return _apply(means, rank, input, placed, placed.size) * (math.prod(placed.size) / int(divisor))


def adaptive_max_pool(rank: int, input: Any, output_size: OutputSize, return_indices: bool) -> Any:
    bins = _adapt(f"AdaptiveMaxPool{rank}d", rank, input, output_size)
    return _maxima(rank, input, bins, return_indices)


def adaptive_avg_pool(rank: int, input: Any, output_size: OutputSize) -> Any:
    bins = _adapt(f"AdaptiveAvgPool{rank}d", rank, input, output_size)
    return _apply(means, rank, input, bins, (0, 0, 0))
