"""Piecewise activations, as functions and as layers."""

from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.kernels import exponentials, moments, rectifiers
from tapes.nn.channels import as_maps, as_rows, in_long_rows
from tapes.nn.formulas import WithoutSettings, chain
from tapes.nn.module import Module
from tapes.nn.parameters import constant, reals_of, require_sizes, shape_error
from tapes.ops.elementwise import cast


@defines(reals_of)
def _hardtanh(x: Array, *, low: float, high: float) -> Array:
    return rectifiers.hardtanh(x, low, high)


_hardtanh.backward(
    lambda delta, x, low, high: chain(rectifiers.hardtanh_delta, delta, x, low, high)
)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    """`x` within the bounds, with slope 0 on them."""
    if not min_val <= max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}.")
    return _hardtanh(input, low=float(min_val), high=float(max_val))


def relu6(input: Any, inplace: bool = False) -> Any:
    """`min(max(x, 0), 6)`."""
    return hardtanh(input, 0, 6)


@defines(reals_of)
def _hardsigmoid(x: Array) -> Array:
    return rectifiers.hardsigmoid(x)


_hardsigmoid.backward(lambda delta, x: chain(rectifiers.hardsigmoid_delta, delta, x))


def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    """`relu6(x + 3) / 6`."""
    return _hardsigmoid(input)


@defines(reals_of)
def _hardswish(x: Array) -> Array:
    return rectifiers.hardswish(x)


_hardswish.backward(lambda delta, x: chain(rectifiers.hardswish_delta, delta, x))


def hardswish(input: Any, inplace: bool = False) -> Any:
    """`x * hardsigmoid(x)`."""
    return _hardswish(input)


@defines(reals_of, residuals=["rows", "slopes"])
def _prelu(x: Array, weight: Array) -> tuple[Array, Array, Array]:
    x = x.astype(weight.dtype, copy=False)
    if weight.size == 1:
        return exponentials.leaky_relu(x, weight.reshape(())), x, weight.reshape(())
    rows, slopes = in_long_rows(as_rows(x), weight)
    return as_maps(exponentials.leaky_relu(rows, slopes), x.shape), rows, slopes


@_prelu.joint_backward
def _prelu_backward(delta: Array, rows: Array, slopes: Array, weight_shape: Any) -> tuple[Any, Any]:
    if not slopes.ndim:
        x_delta, shares = chain(rectifiers.prelu_deltas, delta, rows, slopes)
        return x_delta, shares.sum().reshape(weight_shape)
    by_row = as_rows(delta).reshape(rows.shape)
    x_delta, shares = chain(rectifiers.prelu_deltas, by_row, rows, slopes)
    sums = moments.sum_of_rows(shares).reshape(-1, *weight_shape)
    return as_maps(x_delta, delta.shape), sums.sum(axis=0)


@_prelu.decomposed
def _prelu_decomposed(x: Any, weight: Any) -> Any:
    slopes = weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    return exponentials.leaky_relu.plain(cast(x, weight.dtype), slopes)


def prelu(input: Any, weight: Any) -> Any:
    """`x` where it is positive, else `weight * x`, with one slope or one for each of axis 1."""
    if shape_of(weight) not in ((), (1,), shape_of(input)[1:2]):
        raise shape_error("PReLU", shape_of(input), weight, "It needs the channels second.")
    return _prelu(input, weight)


class ReLU6(WithoutSettings):
    """`relu6` as a layer."""

    forward = staticmethod(relu6)


class Hardsigmoid(WithoutSettings):
    """`hardsigmoid` as a layer."""

    forward = staticmethod(hardsigmoid)


class Hardswish(WithoutSettings):
    """`hardswish` as a layer."""

    forward = staticmethod(hardswish)


class Hardtanh(Module):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Any) -> Any:
        return hardtanh(x, self.min_val, self.max_val)


class PReLU(Module):
    """`prelu` as a layer, whose slopes start at `init`."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = np.float32
    ) -> None:
        require_sizes(self, num_parameters=num_parameters)
        self.num_parameters, self.init = num_parameters, init
        self.weight = constant((num_parameters,), init, dtype)

    def forward(self, x: Any) -> Any:
        return prelu(x, self.weight)
