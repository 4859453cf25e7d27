"""Transposed convolution, which spreads each pixel over a window of a larger map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.nn.convolution import _Convolution, require_operands
from tapes.nn.parameters import require_real
from tapes.nn.windows import Sizes, channels_last, require_rank, sizes, window_of, with_height
from tapes.ops.convolution import conv_transpose, conv_transpose_volumes


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The transpose of `conv1d`, with a weight `(C, F / groups, k)`."""
    return _transposed(1, input, weight, bias, groups, stride, padding, output_padding, dilation)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The transpose of `conv2d`, with a weight `(C, F / groups, kH, kW)`."""
    return _transposed(2, input, weight, bias, groups, stride, padding, output_padding, dilation)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The transpose of `conv3d`, with a weight `(C, F / groups, kD, kH, kW)`."""
    return _transposed(3, input, weight, bias, groups, stride, padding, output_padding, dilation)


def _least_size(*by_axis: Any) -> list[int]:
    """The result's size with no `output_padding`, from the input's and the window's settings."""
    return [
        (length - 1) * stride - 2 * padding + (size - 1) * dilation + 1
        for length, size, stride, padding, dilation in zip(*by_axis, strict=True)
    ]


def _transposed(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    groups: int,
    stride: Sizes,
    padding: Sizes | str,
    output_padding: Sizes,
    dilation: Sizes,
) -> Any:
    layer, shape, kernel = f"ConvTranspose{rank}d", shape_of(input), shape_of(weight)[2:]
    require_real(layer, input)
    require_operands(layer, rank, shape, weight, bias, groups, is_transposed=True)
    strides, gaps = sizes(layer, "stride", stride, rank), sizes(layer, "dilation", dilation, rank)
    before = sizes(layer, "padding", padding, rank, least=0)
    extras = sizes(layer, "output_padding", output_padding, rank, least=0)
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, gaps, strict=True)):
        raise ValueError(
            f"{layer}: output_padding {extras} must be less than the stride {strides} or the "
            f"dilation {gaps}."
        )
    least = _least_size(shape[-rank:], kernel, strides, before, gaps)
    size = [length + extra for length, extra in zip(least, extras, strict=True)]
    if min(*size, *shape[-rank:]) < 1:
        raise ValueError(
            f"{layer}: an input of shape {shape} is too small for padding {before}, which is cut "
            "from the result."
        )
    # One pixel can have any stride. With this one, no work goes into the zeros around it.
    by_axis = zip(shape[-rank:], kernel, strides, strict=True)
    strides = tuple(max(n, step) if length == 1 else step for length, n, step in by_axis)
    window = window_of(kernel, strides, before, gaps, shape[-rank:])
    settings: Any = {"window": window, "groups": groups, "size": with_height(size)}
    convolve = conv_transpose_volumes if rank == 3 else conv_transpose
    return channels_last(lambda x: convolve(x, weight, bias, **settings), input, rank)


class _TransposedConvolution(_Convolution):
    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        *,
        dtype: Any = np.float32,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, dtype=dtype
        )
        layer = type(self).__name__
        self.output_padding = sizes(layer, "output_padding", output_padding, self._rank, least=0)

    def forward(self, x: Any, output_size: Sequence[int] | None = None) -> Any:
        extras = self.output_padding if output_size is None else self._padding_for(x, output_size)
        steps = self.stride, self.padding, extras, self.dilation
        return _transposed(self._rank, x, self.weight, self.bias, self.groups, *steps)

    def _padding_for(self, x: Any, output_size: Sequence[int]) -> tuple[int, ...]:
        """`output_size` is the result's whole shape, or its spatial axes."""
        layer, rank, shape = type(self).__name__, self._rank, shape_of(x)
        require_rank(layer, shape, rank)
        is_whole = np.shape(output_size) == (len(shape),)
        wanted = sizes(layer, "output_size", output_size[-rank:] if is_whole else output_size, rank)
        least = _least_size(
            shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation
        )
        extras = np.subtract(wanted, least)
        if (extras < 0).any() or (extras >= self.stride).any():
            most = (np.add(least, self.stride) - 1).tolist()
            raise ValueError(
                f"{layer}: for an input of shape {shape}, output_size must be from {least} to "
                f"{most}, not {list(wanted)}."
            )
        return tuple(extras.tolist())


class ConvTranspose1d(_TransposedConvolution):
    """`conv_transpose1d` as a layer. A call's `output_size` replaces `output_padding`."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """`conv_transpose2d` as a layer. A call's `output_size` replaces `output_padding`."""

    _rank = 2


class ConvTranspose3d(_TransposedConvolution):
    """`conv_transpose3d` as a layer. A call's `output_size` replaces `output_padding`."""

    _rank = 3
