"""Activations, as functions and as layers. `inplace` is accepted for ported code, and unused."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.primitive import Primitive, defines
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array
from tapes.kernels import exponentials, masks
from tapes.kernels.cpu.late import suits_kernels
from tapes.kernels.routine import Routine
from tapes.nn.formulas import WithoutSettings, chain
from tapes.nn.module import Module
from tapes.nn.parameters import as_operand, reals_of
from tapes.ops.elementwise import cast, keeping_zeros


@defines(reals_of)
def _relu(x: Array) -> Array:
    return masks.rectify(x)


@defines(arrays_of)
def _where_positive(x: Array, gate: Array) -> Array:
    return masks.where_positive(x, gate)


_relu.backward(lambda delta, result: _where_positive(delta, value_of(result)))
_where_positive.backward(lambda delta, gate: _where_positive(delta, gate), None)


def relu(input: Any, inplace: bool = False) -> Any:
    """`max(x, 0)`, with slope 0 at 0."""
    return _relu(input)


@defines(reals_of)
def _leaky_relu(x: Array, *, slope: float) -> Array:
    return exponentials.leaky_relu(x, slope)


_leaky_relu.backward(lambda delta, x, slope: chain(exponentials.leaky_relu_delta, delta, x, slope))


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    """`x` where it is positive, else `negative_slope * x`."""
    return _leaky_relu(input, slope=float(negative_slope))


@defines(reals_of)
def _elu(x: Array, *, alpha: float) -> Array:
    return exponentials.elu(x, alpha)


_elu.backward(lambda delta, x, alpha: chain(exponentials.elu_delta, delta, x, alpha))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _elu(input, alpha=float(alpha))


def _normal_density(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


@defines(reals_of)
def _normal_cdf(x: Array) -> Array:
    # NumPy has no erf, but GELU's slope is this plus `x * density`.
    return exponentials.gelu(x)[1] - x * _normal_density(x)


_normal_cdf.backward(keeping_zeros(lambda delta, x: delta * _normal_density(x)))


@defines(reals_of, residuals=["slope"])
def _gelu(x: Array) -> tuple[Array, Array]:
    return exponentials.gelu(x)


_gelu.backward(lambda delta, slope: chain(exponentials.times_slope, delta, slope))
_gelu.decomposed(lambda x: x * _normal_cdf(x))


@defines(reals_of)
def _tanh_gelu(x: Array) -> Array:
    return exponentials.tanh_gelu(x)


_tanh_gelu.backward(lambda delta, x: chain(exponentials.tanh_gelu_delta, delta, x))


def gelu(input: Any, approximate: str = "none") -> Any:
    """`x * P(N(0, 1) < x)`, or its approximation with `approximate="tanh"`."""
    if approximate == "tanh":
        return _tanh_gelu(input)
    if approximate != "none":
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return _gelu(input)


@defines(reals_of)
def _sigmoid(x: Array) -> Array:
    return exponentials.sigmoid(x)


_sigmoid.backward(lambda delta, result: chain(exponentials.sigmoid_delta, delta, result))


def sigmoid(input: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    return _sigmoid(input)


@defines(arrays_of)
def _tanh(x: Array) -> Array:
    return exponentials.tanh(x)


_tanh.backward(lambda delta, result: chain(exponentials.tanh_delta, delta, result))


@defines(reals_of)
def _silu(x: Array) -> Array:
    return exponentials.silu(x)


_silu.backward(lambda delta, x: chain(exponentials.silu_delta, delta, x))


def silu(input: Any, inplace: bool = False) -> Any:
    """`x * sigmoid(x)`."""
    return _silu(input)


@defines(reals_of)
def _softplus(x: Array, *, beta: float, threshold: float) -> Array:
    return exponentials.softplus(x, beta, threshold)


_softplus.backward(
    lambda delta, x, beta, threshold: chain(exponentials.softplus_delta, delta, x, beta, threshold)
)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, without overflow; `x` where `beta * x > threshold`."""
    return _softplus(input, beta=float(beta), threshold=float(threshold))


@defines(reals_of)
def scaled_softmax(scores: Array, *, scale: float = 1.0, causal: bool = False) -> Array:
    """The softmax of `scale * scores` over the last axis; with `causal`, up to the diagonal."""
    return exponentials.softmax(scores, scale, causal)[0]


def _chain_rows(routine: Routine[..., Any], delta: Any, result: Any, *settings: float) -> Any:
    """The same for an op that mixes the elements along the last axis."""
    if suits_kernels(routine.least_size, delta, result):
        return routine.cpu(result, delta, *settings)
    has_tapes = value_of(delta) is not delta or value_of(result) is not result
    version = routine.plain if has_tapes else routine
    return keep_zeros(version(result, delta, *settings), delta, -1)


scaled_softmax.backward(
    lambda delta, result, scale: _chain_rows(exponentials.softmax_delta, delta, result, scale)
)


@defines(reals_of)
def _log_softmax(scores: Array) -> Array:
    return exponentials.log_softmax(scores)


_log_softmax.backward(
    lambda delta, result: _chain_rows(exponentials.log_softmax_delta, delta, result)
)


def _along(op: Primitive, input: Any, dim: int, dtype: Any, name: str) -> Any:
    """An op on the last axis, along another. Channels-last maps need no copy for it."""
    if dtype is not None:
        input = cast(as_operand(input), dtype)
    if normalize_axis_index(dim, np.ndim(input), name) == np.ndim(input) - 1:
        return op(input)
    return np.moveaxis(op(np.moveaxis(input, dim, -1)), -1, dim)


def softmax(input: Any, dim: int = -1, *, dtype: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along `dim`, without overflow."""
    return _along(scaled_softmax, input, dim, dtype, "softmax")


def log_softmax(input: Any, dim: int = -1, *, dtype: Any = None) -> Any:
    """`log(softmax(x))` along `dim`, finite even where the softmax underflows."""
    return _along(_log_softmax, input, dim, dtype, "log_softmax")


class ReLU(WithoutSettings):
    """`relu` as a layer."""

    forward = staticmethod(relu)


class SiLU(WithoutSettings):
    """`silu` as a layer."""

    forward = staticmethod(silu)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    forward = staticmethod(sigmoid)


class Tanh(Module):
    """`np.tanh` as a layer."""

    def forward(self, x: Any) -> Any:
        return _tanh(x)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Any:
        return leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Any:
        return elu(x, self.alpha)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Any:
        return gelu(x, self.approximate)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Any) -> Any:
        return softplus(x, self.beta, self.threshold)


class _AlongAxis(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim


class Softmax(_AlongAxis):
    """`softmax` as a layer."""

    def forward(self, x: Any) -> Any:
        return softmax(x, self.dim)


class LogSoftmax(_AlongAxis):
    """`log_softmax` as a layer."""

    def forward(self, x: Any) -> Any:
        return log_softmax(x, self.dim)
