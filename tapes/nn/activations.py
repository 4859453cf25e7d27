"""Activations, as functions and as layers. `inplace` is accepted for ported code, and unused."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.primitive import defines
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module, from_tensor
from tapes.kernels import exponentials, masks
from tapes.nn.module import Module
from tapes.ops.elementwise import keeping_zeros


@defines(arrays_of)
def _relu(x: Array) -> Array:
    return masks.rectify(x)


@defines(arrays_of)
def _where_positive(x: Array, gate: Array) -> Array:
    return masks.where_positive(x, gate)


_relu.backward(lambda delta, result: _where_positive(delta, value_of(result)))
_where_positive.backward(lambda delta, gate: _where_positive(delta, gate), None)


def relu(input: Any) -> Any:
    """`max(x, 0)`, with slope 0 at 0."""
    return _relu(input)


@defines(arrays_of, residuals=["positive"])
def _leaky_relu(x: Array, *, slope: float) -> tuple[Array, Array]:
    positive = x > 0
    return np.where(positive, x, x * slope), positive


_leaky_relu.backward(lambda delta, positive, slope: np.where(positive, delta, delta * slope))


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    """`x` where it is positive, else `negative_slope * x`."""
    return _leaky_relu(input, slope=float(negative_slope))


@defines(arrays_of)
def _elu(x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


@_elu.backward
def _elu_rule(delta: Array, x: Array, alpha: float) -> Array:
    return keep_zeros(delta * np.where(x > 0, 1, alpha * np.exp(np.clip(x, None, 0))), delta)


def elu(input: Any, alpha: float = 1.0) -> Any:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _elu(input, alpha=float(alpha))


def _normal_density(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


@defines(arrays_of)
def _normal_cdf(x: Array) -> Array:
    # NumPy has no erf, but GELU's slope is this plus `x * density`.
    return exponentials.gelu(x)[1] - x * _normal_density(x)


_normal_cdf.backward(keeping_zeros(lambda delta, x: delta * _normal_density(x)))


@defines(arrays_of, residuals=["slope"])
def _gelu(x: Array) -> tuple[Array, Array]:
    return exponentials.gelu(x)


_gelu.backward(keeping_zeros(lambda delta, slope: delta * slope))
_gelu.decomposed(lambda x: x * _normal_cdf(x))


def gelu(input: Any, approximate: str = "none") -> Any:
    """`x * P(N(0, 1) < x)`, or its approximation with `approximate="tanh"`."""
    if approximate == "tanh":
        input = from_tensor(input)
        cubic = input + 0.044715 * input * input * input
        return input * sigmoid(math.sqrt(8 / math.pi) * cubic)
    if approximate != "none":
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return _gelu(input)


@defines(arrays_of)
def _sigmoid(x: Array) -> Array:
    xp = array_module(x)
    small = xp.exp(-xp.abs(x))
    return xp.where(x < 0, small, 1) / (1 + small)


_sigmoid.backward(keeping_zeros(lambda delta, result: delta * result * (1 - result)))


def sigmoid(input: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    return _sigmoid(input)


@defines(arrays_of, residuals=["gate"])
def _silu(x: Array) -> tuple[Array, Array]:
    gate = _sigmoid.forward(x)
    return x * gate, gate


_silu.backward(keeping_zeros(lambda delta, x, gate: delta * gate * (1 + x * (1 - gate))))
_silu.decomposed(lambda x: x * _sigmoid(x))


def silu(input: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _silu(input)


@defines(arrays_of)
def _softplus(x: Array, *, beta: float) -> Array:
    x = x * beta
    return (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))) / beta


_softplus.backward(keeping_zeros(lambda delta, x, beta: delta * _sigmoid(x * beta)))


def softplus(input: Any, beta: float = 1.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    return _softplus(input, beta=float(beta))


@defines(arrays_of)
def scaled_softmax(scores: Array, *, scale: float = 1.0, causal: bool = False) -> Array:
    """The softmax of `scale * scores` over the last axis; with `causal`, up to the diagonal."""
    return exponentials.softmax(scores, scale, causal)[0]


@defines(arrays_of)
def _softmax_backward(probabilities: Array, delta: Array, *, scale: float) -> Array:
    return exponentials.softmax_delta(probabilities, delta, scale)


@_softmax_backward.decomposed
def _softmax_backward_decomposed(probabilities: Any, delta: Any, *, scale: float) -> Any:
    return (delta - (probabilities * delta).sum(axis=-1, keepdims=True)) * probabilities * scale


scaled_softmax.backward(
    lambda delta, result, scale: keep_zeros(
        _softmax_backward(result, delta, scale=scale), delta, -1
    )
)


def softmax(input: Any, dim: int = -1) -> Any:
    """`exp(x) / sum(exp(x))` along `dim`, without overflow."""
    if normalize_axis_index(dim, np.ndim(input), "softmax") == np.ndim(input) - 1:
        return scaled_softmax(input)
    return np.swapaxes(scaled_softmax(np.swapaxes(input, dim, -1)), dim, -1)


@defines(arrays_of, residuals=["probabilities"])
def _log_softmax(x: Array, *, axis: int) -> tuple[Array, Array]:
    probabilities, top, log_total = (
        part.swapaxes(axis, -1) for part in exponentials.softmax(x.swapaxes(axis, -1))
    )
    return x - top - log_total, probabilities


@_log_softmax.backward
def _log_softmax_rule(delta: Array, probabilities: Array, axis: int) -> Array:
    return keep_zeros(delta - probabilities * delta.sum(axis, keepdims=True), delta, axis)


@_log_softmax.decomposed
def _log_softmax_decomposed(x: Any, *, axis: int) -> Any:
    shifted = x - value_of(x).max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def log_softmax(input: Any, dim: int = -1) -> Any:
    """`log(softmax(x))` along `dim`, finite even where the softmax underflows."""
    return _log_softmax(input, axis=normalize_axis_index(dim, np.ndim(input), "log_softmax"))


class _WithoutSettings(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_WithoutSettings):
    """`relu` as a layer."""

    forward = staticmethod(relu)


class SiLU(_WithoutSettings):
    """`silu` as a layer."""

    forward = staticmethod(silu)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    forward = staticmethod(sigmoid)


class Tanh(Module):
    """`np.tanh` as a layer."""

    def forward(self, x: Any) -> Any:
        return np.tanh(x)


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

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = beta

    def forward(self, x: Any) -> Any:
        return softplus(x, self.beta)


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
