"""Activations that are built on the sigmoid, as functions and as layers."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import shape_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.kernels import exponentials
from tapes.nn.activations import softplus
from tapes.nn.formulas import WithoutSettings, chain
from tapes.nn.module import Module
from tapes.nn.parameters import reals_of


def logsigmoid(input: Any) -> Any:
    """`log(sigmoid(x))`, finite even where the sigmoid underflows."""
    return softplus(input, beta=-1, threshold=math.inf)


@defines(reals_of)
def _mish(x: Array) -> Array:
    return exponentials.mish(x)


_mish.backward(lambda delta, x: chain(exponentials.mish_delta, delta, x))


def mish(input: Any, inplace: bool = False) -> Any:
    """`x * tanh(softplus(x))`."""
    return _mish(input)


def _halves(x: Any, axis: int) -> tuple[Any, Any]:
    before, half = (slice(None),) * axis, x.shape[axis] // 2
    return x[(*before, slice(half))], x[(*before, slice(half, None))]


@defines(reals_of)
def _glu(x: Array, *, axis: int) -> Array:
    return exponentials.glu(*_halves(x, axis))


@_glu.backward
def _glu_rule(delta: Array, x: Array, axis: int) -> Array:
    return np.concatenate(chain(exponentials.glu_deltas, delta, *_halves(x, axis)), axis)


def glu(input: Any, dim: int = -1) -> Any:
    """The first half of `x` along `dim`, times the sigmoid of the second."""
    shape = shape_of(input)
    axis = normalize_axis_index(dim, len(shape), "glu")
    if shape[axis] % 2:
        raise ValueError(f"glu: axis {axis} of shape {shape} has no halves, as its length is odd.")
    return _glu(input, axis=axis)


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    forward = staticmethod(logsigmoid)


class Mish(WithoutSettings):
    """`mish` as a layer."""

    forward = staticmethod(mish)


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Any:
        return glu(x, self.dim)
