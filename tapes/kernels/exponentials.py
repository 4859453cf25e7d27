"""Softmax, cross-entropy and the activations.

An activation and its slope are formulas (see `tapes.devices.lanes`): the text below runs on
arrays and on tapes, and is compiled for the CPU. None uses `log1p`, `expm1` or a power, whose
float32 bits differ between processors.
"""

import functools
import math

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
TAIL_SCALE = 3.0
_LINEAR, _CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


@Routine
def softmax(scores: Array, scale: float = 1.0, causal: bool = False) -> tuple[Array, Array, Array]:
    """`softmax(scale * scores)` over the last axis, and each row's `top` and `log_total`.

    A log-probability is `(scale * score - top) - log_total`, which is precise for huge scores too.
    With `causal`, row i of each matrix sees columns 0 to i. A row of -inf alone gives zeros.
    """
    xp = array_module(scores)
    scores = scores * scale
    if causal:
        rows, columns = scores.shape[-2:]
        scores = xp.where(xp.arange(columns) <= xp.arange(rows)[:, None], scores, -math.inf)
    top = scores.max(axis=-1, keepdims=True)
    all_masked = top == -math.inf
    exps = xp.exp(scores - xp.where(all_masked, 0, top))
    total = xp.where(all_masked, 1, exps.sum(axis=-1, keepdims=True))
    return exps / total, top, xp.log(total)


@Routine
def softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    """The delta of `softmax`'s scores, given that of its probabilities."""
    expected = (probabilities * delta).sum(axis=-1, keepdims=True)
    return (delta - expected) * probabilities * scale


@Routine
def log_softmax(scores: Array) -> Array:
    """`log(softmax(scores))` over the last axis."""
    _, top, log_total = softmax(scores)
    return scores - top - log_total


@Routine
def log_softmax_delta(logs: Array, delta: Array) -> Array:
    """The delta of `log_softmax`'s scores, given that of its result."""
    return delta - np.exp(logs) * delta.sum(axis=-1, keepdims=True)


@Routine
def nll(scores: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's `-log softmax(scores)[label]`, and the softmax."""
    probabilities, top, log_total = softmax(scores)
    chosen = scores[array_module(scores).arange(len(scores)), labels]
    return (top[:, 0] - chosen) + log_total[:, 0], probabilities


@Routine
def nll_delta(probabilities: Array, labels: Array, delta: Array) -> Array:
    """The delta of `nll`'s scores, given that of each row's loss."""
    scores_delta = probabilities * delta[:, None]
    scores_delta[array_module(probabilities).arange(len(probabilities)), labels] -= delta
    return scores_delta


@Routine
def gelu(x: Array) -> tuple[Array, Array]:
    """`x * P(N(0, 1) < x)` and its slope, which share an exponential."""
    gaussian = np.exp(-0.5 * x * x)
    t = TAIL_SCALE / (TAIL_SCALE + abs(x))
    u = 2 * t - 1
    series, *coefficients = tail_series(24 if x.dtype == np.float64 else 9)
    for coefficient in coefficients:
        series = series * u + coefficient
    tail = gaussian * t * series
    cdf = np.where(x < 0, tail, 1 - tail)
    return x * cdf, cdf + x * gaussian * PEAK_DENSITY


@functools.cache
def tail_series(terms: int) -> tuple[float, ...]:
    """Coefficients, highest first, of the p for which P(N(0, 1) > z) = exp(-z²/2) t p(2t - 1).

    NumPy has no erf. In t = s / (s + z) the tail is so smooth that 9 terms give float32's
    precision and 24 give float64's.
    """

    def smooth_part(u: float) -> float:
        t = (u + 1) / 2
        z = TAIL_SCALE / t - TAIL_SCALE
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) / t

    # Left of -0.8, z exceeds 27 and the tail is below 1e-160.
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth_part), terms - 1, (-0.8, 1.0))
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


@Routine
def times_slope(delta: Array, slope: Array) -> Array:
    return delta * slope


@Routine
def sigmoid(x: Array) -> Array:
    negative = x < 0
    small = np.exp(np.where(negative, x, -x))  # `abs` would have the wrong slope at 0
    return np.where(negative, small, 1) / (1 + small)


@Routine
def sigmoid_delta(delta: Array, result: Array) -> Array:
    return delta * result * (1 - result)


@Routine
def tanh(x: Array) -> Array:
    return np.tanh(x)


@Routine
def tanh_delta(delta: Array, result: Array) -> Array:
    return delta * (1 - result * result)


@Routine
def silu(x: Array) -> Array:
    return x * sigmoid(x)


@Routine
def silu_delta(delta: Array, x: Array) -> Array:
    gate = sigmoid(x)
    return delta * gate * (1 + x * (1 - gate))


@Routine
def tanh_gelu(x: Array) -> Array:
    """GELU's approximation, in which `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""
    return x * sigmoid(x * (_LINEAR + _CUBIC * x * x))


@Routine
def tanh_gelu_delta(delta: Array, x: Array) -> Array:
    gate = sigmoid(x * (_LINEAR + _CUBIC * x * x))
    bump = gate * (1 - gate) * x  # first, as it is 0 wherever the square would overflow
    return delta * (gate + bump * _LINEAR + bump * x * x * (3 * _CUBIC))


@Routine
def softplus(x: Array, beta: float, threshold: float = 20.0) -> Array:
    scaled = x * beta
    curve = (np.where(scaled < 0, 0, scaled) + _log1p(np.exp(-abs(scaled)))) / beta
    return np.where(scaled > threshold, x, curve)


def _log1p(small: Array) -> Array:
    rounded = 1 + small
    return np.log(rounded) + (small - (rounded - 1))  # with what the rounding lost


@Routine
def logistic_loss(x: Array, target: Array) -> tuple[Array, Array]:
    """The binary cross-entropy of the logit `x`, and its slope."""
    small = np.exp(-abs(x))
    lesser = small / (1 + small)  # of the two classes' probabilities
    error = np.where(x < 0, -target, 1 - target)  # of the class that `x` predicts
    return x * error + _log1p(small), error + np.where(x < 0, lesser, -lesser)


@Routine
def softplus_delta(delta: Array, x: Array, beta: float, threshold: float = 20.0) -> Array:
    return np.where(x * beta > threshold, delta, delta * sigmoid(x * beta))


@Routine
def elu(x: Array, alpha: float) -> Array:
    t = np.tanh(np.where(x > 0, 0, x) * 0.5)
    return np.where(x > 0, x, 2 * alpha * t / (1 - t))  # which is `alpha * expm1(x)`


@Routine
def elu_delta(delta: Array, x: Array, alpha: float) -> Array:
    return delta * np.where(x > 0, 1, alpha * np.exp(np.where(x > 0, 0, x)))


@Routine
def leaky_relu(x: Array, slope: float) -> Array:
    return np.where(x > 0, x, x * slope)


@Routine
def leaky_relu_delta(delta: Array, x: Array, slope: float) -> Array:
    return np.where(x > 0, delta, delta * slope)


@Routine
def mish(x: Array) -> Array:
    return x * _mish_gates(x)[0]


@Routine
def mish_delta(delta: Array, x: Array) -> Array:
    gate, slope = _mish_gates(x)
    return delta * (gate + x * slope)


def _mish_gates(x: Array) -> tuple[Array, Array]:
    """`tanh(softplus(x))` and its slope, from one exponential that cannot overflow."""
    negative = x < 0
    small = np.exp(np.where(negative, x, -x))
    part = np.where(negative, small * (small + 2), 1 + 2 * small)
    share = 1 / (part + np.where(negative, 2, 2 * small * small))
    return part * share, 4 * np.where(negative, small, small * small) * (1 + small) * share * share


@Routine
def glu(x: Array, gate: Array) -> Array:
    return x * sigmoid(gate)


@Routine
def glu_deltas(delta: Array, x: Array, gate: Array) -> tuple[Array, Array]:
    share = sigmoid(gate)
    return delta * share, delta * share * (1 - share) * x


ACTIVATIONS: tuple[Routine[..., Array], ...] = (
    gelu,
    sigmoid,
    tanh,
    silu,
    tanh_gelu,
    softplus,
    elu,
    leaky_relu,
)
SLOPES: tuple[Routine[..., Array], ...] = (
    times_slope,
    sigmoid_delta,
    tanh_delta,
    silu_delta,
    tanh_gelu_delta,
    softplus_delta,
    elu_delta,
    leaky_relu_delta,
)
FORMULAS = *ACTIVATIONS, *SLOPES, logistic_loss, mish, mish_delta, glu, glu_deltas
