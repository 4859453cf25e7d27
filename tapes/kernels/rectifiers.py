"""Piecewise activations, as formulas (see `tapes.devices.lanes`)."""

import numpy as np

from tapes.devices import Array
from tapes.kernels.routine import Routine


@Routine
def hardtanh(x: Array, low: float, high: float) -> Array:
    return x.clip(low, high)


@Routine
def hardtanh_delta(delta: Array, x: Array, low: float, high: float) -> Array:
    return np.where((x <= low) | (x >= high), 0, delta)


@Routine
def hardsigmoid(x: Array) -> Array:
    return (x + 3).clip(0, 6) / 6


@Routine
def hardsigmoid_delta(delta: Array, x: Array) -> Array:
    return np.where(abs(x) < 3, delta * (1 / 6), 0)


@Routine
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@Routine
def hardswish_delta(delta: Array, x: Array) -> Array:
    return np.where(x <= -3, 0, np.where(x >= 3, delta, delta * (x * (1 / 3) + 0.5)))


@Routine
def prelu_deltas(delta: Array, x: Array, slope: Array) -> tuple[Array, Array]:
    """The delta of a leaky ReLU's `x`, and each element's share of the slope's."""
    return np.where(x > 0, delta, delta * slope), np.where(x > 0, 0, delta * x)


FORMULAS = (
    *(hardtanh, hardtanh_delta),
    *(hardsigmoid, hardsigmoid_delta),
    *(hardswish, hardswish_delta),
    prelu_deltas,
)
