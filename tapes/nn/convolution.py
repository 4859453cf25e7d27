"""Convolution layers."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.nn.module import Module
from tapes.nn.padding import MODES, pad
from tapes.nn.parameters import require_real, require_sizes, shape_error, uniform
from tapes.nn.windows import Sizes, channels_last, margins, place_window, require_rank, sizes
from tapes.ops.convolution import conv, conv_volumes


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


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """Cross-correlate `(N, C, D, H, W)` with a weight `(F, C / groups, kD, kH, kW)`."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation), groups)


def _convolve(rank: int, input: Any, weight: Any, bias: Any, steps: Any, groups: int) -> Any:
    layer, shape = f"Conv{rank}d", shape_of(input)
    require_real(layer, input)
    require_operands(layer, rank, shape, weight, bias, groups)
    window = place_window(layer, shape, shape_of(weight)[2:], *steps)
    convolve = conv_volumes if rank == 3 else conv
    return channels_last(
        lambda x: convolve(x, weight, bias, window=window, groups=groups), input, rank
    )


def require_operands(
    layer: str,
    rank: int,
    shape: tuple[int, ...],
    weight: Any,
    bias: Any,
    groups: int,
    is_transposed: bool = False,
) -> None:
    """Refuse an input of this shape, a weight and a bias that do not fit each other."""
    filters = shape_of(weight)
    require_rank(layer, shape, rank)
    if len(filters) != rank + 2 or groups < 1 or filters[0] % groups:
        advice = f"The weight needs {rank + 2} axes, and filters that make {groups} equal groups."
        raise shape_error(layer, shape, weight, advice)
    inputs, outputs = (filters[1] * groups, filters[0])[:: -1 if is_transposed else 1]
    if shape[-rank - 1] != inputs:
        advice = f"It needs {inputs} channels, ahead of its spatial axes."
        raise shape_error(layer, shape, weight, advice)
    if bias is not None and shape_of(bias) != (outputs,):
        raise ValueError(f"{layer}: a bias of {shape_of(bias)} does not fit a weight of {filters}.")


class _Convolution(Module):
    _rank: int
    _is_transposed = False
    padding_mode = "zeros"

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
        padding_mode: str = "zeros",
        *,
        dtype: Any = np.float32,
    ) -> None:
        layer, rank = type(self).__name__, self._rank
        require_sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{layer}: groups={groups} must divide both {in_channels} and {out_channels}."
            )
        modes = ("zeros",) if self._is_transposed else ("zeros", *MODES)
        if padding_mode not in modes:
            raise ValueError(f"{layer}: padding_mode must be in {modes}, not {padding_mode!r}.")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = sizes(layer, "kernel_size", kernel_size, rank)
        self.stride = sizes(layer, "stride", stride, rank)
        self.dilation = sizes(layer, "dilation", dilation, rank)
        is_named = padding in ("same", "valid") and not self._is_transposed
        self.padding = padding if is_named else sizes(layer, "padding", padding, rank, least=0)
        self.padding_mode = padding_mode
        filters, channels = (out_channels, in_channels)[:: -1 if self._is_transposed else 1]
        shape = filters, channels // groups, *self.kernel_size
        self.weight = uniform(shape, math.prod(shape[1:]), dtype)
        self.bias = uniform((out_channels,), math.prod(shape[1:]), dtype) if bias else None

    def forward(self, x: Any) -> Any:
        layer, padding = type(self).__name__, self.padding
        if self.padding_mode != "zeros":
            require_rank(layer, shape_of(x), self._rank)
            totals = margins(layer, self.kernel_size, self.stride, padding, self.dilation)
            widths = [n for total in totals[::-1] for n in (total // 2, total - total // 2)]
            x, padding = pad(x, widths, self.padding_mode), 0
        steps = self.stride, padding, self.dilation
        return _convolve(self._rank, x, self.weight, self.bias, steps, self.groups)


class Conv1d(_Convolution):
    """`conv1d` as a layer. `padding` may also be "same" or "valid"."""

    _rank = 1


class Conv2d(_Convolution):
    """`conv2d` as a layer. `padding` may also be "same" or "valid"."""

    _rank = 2


class Conv3d(_Convolution):
    """`conv3d` as a layer. `padding` may also be "same" or "valid"."""

    _rank = 3
