"""Activations, as functions and as layers. `inplace` is accepted for ported code, and unused."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.array_tape import UnaryTape
from tapes.core.dispatch import array_of
from tapes.core.zero_deltas import along, keeping_zeros
from tapes.devices import Array, array_module, from_tensor
from tapes.kernels import exponentials, masks
from tapes.nn.module import Module


def relu(input: Any) -> Any:
    """`max(x, 0)`, with slope 0 at 0."""
    y = masks.rectify(array_of(input))
    return UnaryTape.of(y, input, lambda delta: masks.where_positive(delta, y))


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    """`x` where it is positive, else `negative_slope * x`."""
    x, slope = array_of(input), float(negative_slope)
    xp, positive = array_module(x), x > 0

    def bend(array: Array) -> Array:
        return xp.where(positive, array, array * slope)

    return UnaryTape.of(bend(x), input, bend)


def elu(input: Any, alpha: float = 1.0) -> Any:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x, alpha = array_of(input), float(alpha)
    xp, below = array_module(x), np.minimum(x, 0)
    y = xp.where(x > 0, x, alpha * xp.expm1(below))
    rule = keeping_zeros(lambda delta: delta * xp.where(x > 0, 1, alpha * xp.exp(below)))
    return UnaryTape.of(y, input, rule)


def gelu(input: Any, approximate: str = "none") -> Any:
    """`x * P(N(0, 1) < x)`, or its approximation with `approximate="tanh"`."""
    if approximate == "tanh":
        input = from_tensor(input)
        cubic = input + 0.044715 * input * input * input
        return input * sigmoid(math.sqrt(8 / math.pi) * cubic)
    if approximate != "none":
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}.")
    y, slope = exponentials.gelu(array_of(input))
    return UnaryTape.of(y, input, keeping_zeros(lambda delta: delta * slope))


def _logistic(x: Array) -> Array:
    xp = array_module(x)
    small = xp.exp(-xp.abs(x))
    return xp.where(x < 0, small, 1) / (1 + small)


def sigmoid(input: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    y = _logistic(array_of(input))
    return UnaryTape.of(y, input, keeping_zeros(lambda delta: delta * y * (1 - y)))


def silu(input: Any) -> Any:
    """`x * sigmoid(x)`."""
    x = array_of(input)
    gate = _logistic(x)
    rule = keeping_zeros(lambda delta: delta * gate * (1 + x * (1 - gate)))
    return UnaryTape.of(x * gate, input, rule)


def softplus(input: Any, beta: float = 1.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    x = array_of(input) * float(beta)
    y = (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))) / float(beta)
    return UnaryTape.of(y, input, keeping_zeros(lambda delta: delta * _logistic(x)))


def softmax(input: Any, dim: int = -1) -> Any:
    """`exp(x) / sum(exp(x))` along `dim`, without overflow."""
    if normalize_axis_index(dim, np.ndim(input), "softmax") == np.ndim(input) - 1:
        return scaled_softmax(input)
    return np.swapaxes(scaled_softmax(np.swapaxes(input, dim, -1)), dim, -1)


def scaled_softmax(scores: Any, scale: float = 1.0, causal: bool = False) -> Any:
    """The softmax of `scale * scores` over the last axis; with `causal`, up to the diagonal."""
    y, _, _ = exponentials.softmax(array_of(scores), scale, causal)
    rule = keeping_zeros(lambda delta: exponentials.softmax_delta(y, delta, scale), along(-1))
    return UnaryTape.of(y, scores, rule)


def log_softmax(input: Any, dim: int = -1) -> Any:
    """`log(softmax(x))` along `dim`, finite even where the softmax underflows."""
    x = array_of(input)
    axis = normalize_axis_index(dim, x.ndim, "log_softmax")
    shares, top, log_total = (
        part.swapaxes(axis, -1) for part in exponentials.softmax(x.swapaxes(axis, -1))
    )
    rule = keeping_zeros(lambda delta: delta - shares * delta.sum(axis, keepdims=True), along(axis))
    return UnaryTape.of(x - top - log_total, input, rule)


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
