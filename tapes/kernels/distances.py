"""Losses of each element against its target, as formulas (see `tapes.devices.lanes`)."""

import math

import numpy as np

from tapes.devices import Array
from tapes.kernels.routine import Routine

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's, which keep a sure mistake finite


@Routine
def total(x: Array, loss: Routine[..., Array], *others: Array | float) -> Array:
    """The sum of one of the formulas below."""
    return loss.plain(x, *others).sum()


@Routine
def squared_error(x: Array, target: Array) -> Array:
    error = x - target
    return error * error


@Routine
def squared_error_delta(delta: Array, x: Array, target: Array) -> Array:
    return delta * (2 * (x - target))


@Routine
def absolute_error(x: Array, target: Array) -> Array:
    return abs(x - target)


@Routine
def absolute_error_delta(delta: Array, x: Array, target: Array) -> Array:
    return delta * np.sign(x - target)


@Routine
def huber(x: Array, target: Array, bound: float, scale: float) -> Array:
    error = x - target
    slope = error.clip(-bound, bound)
    return slope * (error - slope * 0.5) * scale


@Routine
def huber_delta(delta: Array, x: Array, target: Array, bound: float, scale: float) -> Array:
    return delta * (x - target).clip(-bound, bound) * scale


def _log(p: Array, floor: float = 0.0, at_floor: float = 0.0) -> Array:
    return np.where(p <= floor, at_floor, np.log(np.where(p <= floor, 1, p)))


def _floored_log(p: Array) -> Array:
    return _log(p, math.exp(_LEAST_LOG), float(_LEAST_LOG))


@Routine
def log_loss(x: Array, target: Array) -> Array:
    """The binary cross-entropy of the probability `x`."""
    return (target - 1) * _floored_log(1 - x) - target * _floored_log(x)


@Routine
def log_loss_delta(delta: Array, x: Array, target: Array) -> Array:
    return delta * (x - target) / (x * (1 - x)).clip(_LEAST_VARIANCE, 1)


@Routine
def log_loss_target_delta(delta: Array, target: Array, x: Array) -> Array:
    return delta * (_floored_log(1 - x) - _floored_log(x))


@Routine
def divergence(x: Array, target: Array) -> Array:
    """A term of the Kullback-Leibler divergence, for the log-probability `x`."""
    log_ratio = np.where(target == 0, 0, _log(target) - x)
    return np.where(target < 0, math.nan, target * log_ratio)


@Routine
def divergence_delta(delta: Array, x: Array, target: Array) -> Array:
    return -delta * target


@Routine
def divergence_target_delta(delta: Array, target: Array, x: Array) -> Array:
    return delta * np.where(target == 0, 0, _log(target) - x + 1)


@Routine
def log_divergence(x: Array, target: Array) -> Array:
    """The same for a `target` that is a log-probability too."""
    return np.exp(target) * (target - x)


@Routine
def log_divergence_delta(delta: Array, x: Array, target: Array) -> Array:
    return -delta * np.exp(target)


@Routine
def log_divergence_target_delta(delta: Array, target: Array, x: Array) -> Array:
    return delta * np.exp(target) * (target - x + 1)


FORMULAS = (
    *(squared_error, squared_error_delta),
    *(absolute_error, absolute_error_delta),
    *(huber, huber_delta),
    *(log_loss, log_loss_delta, log_loss_target_delta),
    *(divergence, divergence_delta, divergence_target_delta),
    *(log_divergence, log_divergence_delta, log_divergence_target_delta),
)
