"""Convolution layers."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, shape_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.kernels.convolution import choose_method
from tapes.kernels.layout import dense
from tapes.kernels.moments import sum_of_rows
from tapes.kernels.windows import Window
from tapes.nn.module import Module
from tapes.nn.parameters import require_sizes, shape_error, uniform
from tapes.nn.windows import Sizes, channels_last, place_window, require_rank, sizes
from tapes.ops.elementwise import cast
from tapes.ops.products import as_matrix
from tapes.ops.windows import unfold


def _as_2d(weight: Array, window: Window) -> Array:
    """A 1-D weight gets height 1."""
    return weight.reshape(*weight.shape[:2], *window.size)


@defines(arrays_of, residuals=["pixels"])
def _conv(
    images: Array, weight: Array, bias: Array | None, *, window: Window, groups: int
) -> tuple[Array, Array]:
    """Cross-correlate `(N, H, W, C)` images."""
    pixels, weight = dense(images.astype(weight.dtype, copy=False)), _as_2d(weight, window)
    return choose_method(pixels, weight, window, groups).forward(pixels, weight, bias), pixels


@_conv.joint_backward
def _conv_backward(
    delta: Array, pixels: Array, weight: Array, window: Window, groups: int
) -> tuple[Into, Into, Into]:
    delta, filters = dense(delta), _as_2d(weight, window)
    method = choose_method(pixels, filters, window, groups)

    def weight_delta(out: Array | None) -> Array:
        out = array_module(weight).empty(weight.shape, weight.dtype) if out is None else out
        method.weight_delta(pixels, delta, _as_2d(out, window))
        return out

    return (
        Into(lambda _: method.images_delta(delta, filters, pixels.shape[1:3])),
        Into(weight_delta),
        Into(lambda out: sum_of_rows(as_matrix(delta), out)),
    )


@_conv.decomposed
def _conv_decomposed(images: Any, weight: Any, bias: Any, *, window: Window, groups: int) -> Any:
    (filters, depth), area = weight.shape[:2], math.prod(window.size)
    pixels = len(images) * math.prod(window.output)
    patches = unfold(cast(images, weight.dtype), window=window).reshape(pixels, area, groups, depth)
    columns = patches.transpose(2, 0, 1, 3).reshape(groups, pixels, area * depth)
    matrices = weight.reshape(groups, -1, depth, area).transpose(0, 3, 2, 1)
    result = columns @ matrices.reshape(groups, area * depth, -1)
    result = result.transpose(1, 0, 2).reshape(len(images), *window.output, filters)
    return result if bias is None else cast(result + bias, weight.dtype)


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
    layer, shape, filters = f"Conv{rank}d", shape_of(input), shape_of(weight)
    require_rank(layer, shape, rank)
    if len(filters) != rank + 2 or groups < 1 or filters[0] % groups:
        advice = f"The weight needs {rank + 2} axes, and filters that make {groups} equal groups."
        raise shape_error(layer, shape, weight, advice)
    if shape[-rank - 1] != filters[1] * groups:
        advice = f"It needs {filters[1] * groups} channels, ahead of its spatial axes."
        raise shape_error(layer, shape, weight, advice)
    if bias is not None and shape_of(bias) != filters[:1]:
        raise ValueError(f"{layer}: a bias of {shape_of(bias)} does not fit a weight of {filters}.")
    window = place_window(layer, shape, filters[2:], *steps)
    return channels_last(
        lambda x: _conv(x, weight, bias, window=window, groups=groups), input, rank
    )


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
