"""The pooling functions as layers."""

from typing import Any

from tapes.nn import pooling_functions as functions
from tapes.nn.module import Module
from tapes.nn.pooling_functions import OutputSize
from tapes.nn.windows import Sizes


class _SlidingPool(Module):
    _rank: int

    def __init__(self, *window: Any, ceil_mode: bool) -> None:
        settings = functions.window_settings(type(self).__name__, self._rank, *window)
        self.kernel_size, self.stride, self.padding, self.dilation = settings
        self.ceil_mode = ceil_mode

    def _operands(self, x: Any) -> tuple[int, Any, Any, bool]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._rank, x, window, self.ceil_mode


class _MaxPool(_SlidingPool):
    return_indices = False

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
        self.return_indices = return_indices

    def forward(self, x: Any) -> Any:
        return functions.max_pool(*self._operands(x), self.return_indices)


class _AvgPool(_SlidingPool):
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode=ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, x: Any) -> Any:
        return functions.avg_pool(*self._operands(x), self.count_include_pad, self.divisor_override)


class _AdaptivePool(Module):
    _rank: int

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = functions.output_sizes(type(self).__name__, self._rank, output_size)


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, x: Any) -> Any:
        return functions.adaptive_avg_pool(self._rank, x, self.output_size)


class _AdaptiveMaxPool(_AdaptivePool):
    return_indices = False

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, x: Any) -> Any:
        return functions.adaptive_max_pool(self._rank, x, self.output_size, self.return_indices)


class MaxPool1d(_MaxPool):
    """The maximum of each window over `(N, C, L)`. The first of tied maxima gets the delta."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over `(N, C, H, W)`. The first of tied maxima gets the delta."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window over `(N, C, D, H, W)`. The first of a tie gets the delta."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window over `(N, C, L)`."""

    _rank = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """The mean of each window over `(N, C, H, W)`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window over `(N, C, D, H, W)`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages `(N, C, L)` down to `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages `(N, C, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages `(N, C, D, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Takes maxima of `(N, C, L)` down to `output_size`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Takes maxima of `(N, C, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Takes maxima of `(N, C, D, H, W)` down to `output_size`, in which None keeps an axis."""

    _rank = 3
