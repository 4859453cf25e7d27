"""Convolution, as matrix products over unfolded windows."""

import math
from typing import Any

import numpy as np

from tapes.core.array_tape import NaryTape
from tapes.core.dispatch import needs_delta
from tapes.devices import Array, array_module, on_host
from tapes.kernels.moments import add_to_rows, sum_of_rows
from tapes.kernels.products import add_product, affine, product
from tapes.kernels.routine import may_compile
from tapes.kernels.windows import Window, fold, unfold
from tapes.nn.module import Module
from tapes.nn.parameters import arrays_of, misfit, require_sizes, uniform
from tapes.nn.windows import Sizes, channels_last, place_window, require_rank, sizes

# How many elements are unfolded and multiplied at a time: to stay in cache, or keep a GPU busy.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 27
_LEAST_PIXELS = 512  # with fewer in a chunk, reading the filters would take most of the time


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """Cross-correlate `(N, C, L)` with a weight `(F, C / groups, k)`."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation), groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """Cross-correlate `(N, C, H, W)` with a weight `(F, C / groups, kH, kW)`."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation), groups)


def _convolve(rank: int, input: Any, weight: Any, bias: Any, steps: Any, groups: int) -> Any:
    layer, shape, filters = f"Conv{rank}d", np.shape(input), np.shape(weight)
    require_rank(layer, shape, rank)
    if len(filters) != rank + 2 or groups < 1 or filters[0] % groups:
        advice = f"The weight needs {rank + 2} axes, and filters that make {groups} equal groups."
        raise misfit(layer, shape, weight, advice)
    if shape[-rank - 1] != filters[1] * groups:
        advice = f"It needs {filters[1] * groups} channels, ahead of its spatial axes."
        raise misfit(layer, shape, weight, advice)
    if bias is not None and np.shape(bias) != filters[:1]:
        raise ValueError(f"{layer}: a bias of {np.shape(bias)} does not fit a weight of {filters}.")
    window = place_window(layer, shape, filters[2:], *steps)
    return channels_last(lambda x: _correlate(x, weight, bias, window, groups), input, rank)


class Unfolding:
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


def _correlate(images: Any, weight: Any, bias: Any, window: Window, groups: int) -> Any:
    """The op itself, on `(N, H, W, C)`."""
    x, w, b = arrays_of(images, weight, bias)
    xp, (filters, depth), area = array_module(x), w.shape[:2], math.prod(window.size)
    x = xp.ascontiguousarray(x, w.dtype)
    # One matrix a group, from a window's elements to that group's filters.
    matrices = w.reshape(groups, -1, depth, area).transpose(0, 3, 2, 1)
    matrices = xp.ascontiguousarray(matrices).reshape(groups, area * depth, -1)
    method, chunks = _method(x, matrices, window)
    wants_images, wants_weight = needs_delta(images), needs_delta(weight)

    result = xp.empty((len(x), *window.output, filters), w.dtype)
    for chunk in chunks:
        method.forward(x[chunk], b, result[chunk])

    def rule(delta: Array) -> tuple[Any, Any, Any]:
        delta = xp.ascontiguousarray(delta)
        x_delta = xp.empty_like(x) if wants_images else None
        filters_delta = xp.zeros_like(method.filters) if wants_weight else None
        line_delta = xp.zeros(window.output[1] * filters, w.dtype)
        for chunk in chunks:
            target = None if x_delta is None else x_delta[chunk]
            if b is not None:  # by whole lines of pixels, as loops over a short axis are slow
                line_delta += sum_of_rows(delta[chunk].reshape(-1, len(line_delta)))
            method.backward(x[chunk], delta[chunk], filters_delta, target)

        def weight_delta() -> Array:
            by_group = method.matrices_delta(filters_delta).reshape(groups, area, depth, -1)
            return by_group.transpose(0, 3, 2, 1).reshape(w.shape)

        return x_delta, weight_delta, line_delta.reshape(-1, filters).sum(axis=0)

    return NaryTape.of(result, (images, weight, bias), rule)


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
    return Unfolding(matrices, window), _chunks(images, window, groups * filters)


def _chunks(images: Array, window: Window, filters: int) -> list[slice]:
    pixels = math.prod(window.output)
    each = pixels * (math.prod(window.size) * images.shape[3] + filters)
    room = _HOST_CHUNK if on_host(images) else _DEVICE_CHUNK
    step = max(room // each, math.ceil(_LEAST_PIXELS / pixels))
    return [slice(start, start + step) for start in range(0, len(images), step)]


class _Convolution(Module):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        layer, rank = type(self).__name__, self._rank
        require_sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{layer}: groups={groups} must divide both {in_channels} and {out_channels}."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = sizes(layer, "kernel_size", kernel_size, rank)
        self.stride = sizes(layer, "stride", stride, rank)
        self.dilation = sizes(layer, "dilation", dilation, rank)
        is_named = padding in ("same", "valid")
        self.padding = padding if is_named else sizes(layer, "padding", padding, rank, least=0)
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = uniform(shape, math.prod(shape[1:]), dtype)
        self.bias = uniform(shape[:1], math.prod(shape[1:]), dtype) if bias else None

    def forward(self, x: Any) -> Any:
        steps = self.stride, self.padding, self.dilation
        return _convolve(self._rank, x, self.weight, self.bias, steps, self.groups)


class Conv1d(_Convolution):
    """`conv1d` as a layer. `padding` may also be "same" or "valid"."""

    _rank = 1


class Conv2d(_Convolution):
    """`conv2d` as a layer. `padding` may also be "same" or "valid"."""

    _rank = 2
