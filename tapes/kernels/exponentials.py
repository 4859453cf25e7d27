"""Softmax, cross-entropy and GELU."""

import functools
import math

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
TAIL_SCALE = 3.0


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
    xp = array_module(x)
    gaussian = xp.exp(-0.5 * x * x)
    t = TAIL_SCALE / (TAIL_SCALE + xp.abs(x))
    u = 2 * t - 1
    series = 0.0
    for coefficient in tail_series(24 if x.dtype == np.float64 else 9):
        series = series * u + coefficient
    tail = gaussian * t * series
    cdf = xp.where(x < 0, tail, 1 - tail)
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
