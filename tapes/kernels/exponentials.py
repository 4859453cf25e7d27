"""Softmax, cross-entropy and GELU."""

import functools
import math

import numpy as np
from numpy import float32, int32

from tapes.devices import Array, array_module
from tapes.devices.jit import kernel
from tapes.kernels.moments import accumulate
from tapes.kernels.routine import Routine, any_c_array, operand

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
_TAIL_SCALE = 3.0
_LABELS = any_c_array(1, "int64")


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
    hidden = top == -math.inf
    powers = xp.exp(scores - xp.where(hidden, 0, top))
    total = xp.where(hidden, 1, powers.sum(axis=-1, keepdims=True))
    return powers / total, top, xp.log(total)


@softmax.register
def _softmax(scores: Array, scale: float = 1.0, causal: bool = False) -> tuple[Array, Array, Array]:
    rows = operand(scores, -1, scores.shape[-1])
    out, by_row = np.empty(rows.shape, float32), np.empty((2, len(rows)), float32)
    _softmax_loop(rows, float32(scale), scores.shape[-2] if causal else 0, out, *by_row)
    top, log_total = by_row.reshape(2, *scores.shape[:-1], 1)
    return out.reshape(scores.shape), top, log_total


@Routine
def softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    """The delta of `softmax`'s scores, given that of its probabilities."""
    expected = (probabilities * delta).sum(axis=-1, keepdims=True)
    return (delta - expected) * probabilities * scale


@softmax_delta.register
def _softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    rows = operand(probabilities, -1, delta.shape[-1])
    out = np.empty(rows.shape, float32)
    _softmax_delta_loop(rows, operand(delta, *rows.shape), float32(scale), out)
    return out.reshape(delta.shape)


@Routine
def nll(scores: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's `-log softmax(scores)[label]`, and the softmax."""
    shares, top, log_total = softmax(scores)
    chosen = scores[array_module(scores).arange(len(scores)), labels]
    return (top[:, 0] - chosen) + log_total[:, 0], shares


@nll.register
def _surprise(scores: Array, labels: Array) -> tuple[Array, Array]:
    results = np.empty(len(scores), float32), np.empty(scores.shape, float32)
    _surprise_loop(np.ascontiguousarray(scores), np.ascontiguousarray(labels), *results)
    return results


@Routine
def nll_delta(shares: Array, labels: Array, delta: Array) -> Array:
    """The delta of `nll`'s scores, given that of each row's nll."""
    pulls = shares * delta[:, None]
    pulls[array_module(shares).arange(len(shares)), labels] -= delta
    return pulls


@nll_delta.register
def _surprise_delta(shares: Array, labels: Array, delta: Array) -> Array:
    pulls = np.empty(shares.shape, float32)
    _surprise_delta_loop(*map(np.ascontiguousarray, (shares, labels, delta)), pulls)
    return pulls


nll.least_size = nll_delta.least_size = 1 << 10  # each plain version is many calls


@Routine
def gelu(x: Array) -> tuple[Array, Array]:
    """`x * P(N(0, 1) < x)` and its slope, which share an exponential."""
    xp = array_module(x)
    bell = xp.exp(-0.5 * x * x)
    t = _TAIL_SCALE / (_TAIL_SCALE + xp.abs(x))
    u = 2 * t - 1
    series = 0.0
    for coefficient in _tail_series(24 if x.dtype == np.float64 else 9):
        series = series * u + coefficient
    tail = bell * t * series
    below = xp.where(x < 0, tail, 1 - tail)
    return x * below, below + x * bell * _PEAK_DENSITY


@gelu.register
def _gelu(x: Array) -> tuple[Array, Array]:
    value, slope = np.empty(x.size, float32), np.empty(x.size, float32)
    _gelu_loop(operand(x, -1), tuple(map(float32, _tail_series(9))), value, slope)
    return value.reshape(x.shape), slope.reshape(x.shape)


@functools.cache
def _tail_series(terms: int) -> tuple[float, ...]:
    """Coefficients, highest first, of the p for which P(N(0, 1) > z) = exp(-z²/2) t p(2t - 1).

    NumPy has no erf. In t = s / (s + z) the tail is so smooth that 9 terms give float32's
    precision and 24 give float64's.
    """

    def smooth_part(u: float) -> float:
        t = (u + 1) / 2
        z = _TAIL_SCALE / t - _TAIL_SCALE
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) / t

    # Left of -0.8, z exceeds 27 and the tail is below 1e-160.
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth_part), terms - 1, (-0.8, 1.0))
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


@kernel(fastmath={"contract"}, forceinline=True)
def exp_of_negative(x: float32) -> float32:
    """exp(x) for x <= 0, with no call and no branch, so that loops around it vectorise."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    shifted = x * float32(1 / math.log(2)) + float32(12582912 + 127)
    twos = shifted - float32(12582912 + 127)
    # log(2) in two parts, the first short enough for its product to be exact.
    r = x - twos * float32(0.693359375) - twos * float32(math.log(2) - 0.693359375)
    series = float32(1 / 720) + r * float32(1 / 5040)
    series = float32(1 / 24) + r * (float32(1 / 120) + r * series)
    series = float32(1 / 2) + r * (float32(1 / 6) + r * series)
    series = float32(1) + r * (float32(1) + r * series)
    power_of_two = int32(float32(shifted).view(int32) << 23).view(float32)
    return float32(0) if x < float32(-87) else series * power_of_two


@kernel(fastmath=False, forceinline=True)
def _ordered(bits: int32) -> int32:
    """Maps a float's bits to an integer of the same rank, and back: integer maxima vectorise."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel(fastmath={"contract"})
def _softmax_loop(
    scores: Array, scale: float32, causal_rows: int, out: Array, tops: Array, log_totals: Array
) -> None:
    count, width = scores.shape
    lowest = float32(-np.inf)
    for i in range(count):
        last_seen = int32(i % causal_rows if causal_rows else width)
        rank = _ordered(float32(lowest).view(int32))
        for j in range(width):
            score = scores[i, j] * scale if int32(j) <= last_seen else lowest
            out[i, j] = score
            rank = max(rank, _ordered(float32(score).view(int32)))
        top = int32(_ordered(rank)).view(float32)
        shift = float32(0) if top == lowest else top
        for j in range(width):
            out[i, j] = exp_of_negative(out[i, j] - shift)
        total = float32(0)
        for j in range(width):
            total = accumulate(total, out[i, j])
        total = total if total != 0 else float32(1)
        share = float32(1) / total
        for j in range(width):
            out[i, j] *= share
        tops[i], log_totals[i] = total if np.isnan(total) else top, np.log(total)


@kernel(fastmath=False)
def _softmax_delta_loop(probabilities: Array, delta: Array, scale: float32, out: Array) -> None:
    count, width = probabilities.shape
    for i in range(count):
        expected = float32(0)
        for j in range(width):
            expected = accumulate(expected, probabilities[i, j] * delta[i, j])
        for j in range(width):
            out[i, j] = (delta[i, j] - expected) * probabilities[i, j] * scale


@kernel(
    signature=f"void({any_c_array(2)}, {_LABELS}, float32[::1], float32[:, ::1])",
    fastmath={"contract"},
)
def _surprise_loop(scores: Array, labels: Array, losses: Array, shares: Array) -> None:
    """The exponentials are taken over many rows at once, as a row may be only two long."""
    count, width = scores.shape
    flat, step = shares.reshape(-1), max(1, 4096 // width)
    for first in range(0, count, step):
        last = min(first + step, count)
        for i in range(first, last):
            rank = _ordered(float32(np.finfo(float32).min).view(int32))
            for j in range(width):
                rank = max(rank, _ordered(float32(scores[i, j]).view(int32)))
            top = int32(_ordered(rank)).view(float32)
            for j in range(width):
                shares[i, j] = scores[i, j] - top
            losses[i] = -shares[i, labels[i]]
        for k in range(np.uint64(first * width), np.uint64(last * width)):
            flat[k] = exp_of_negative(flat[k])
        for i in range(first, last):
            total = float32(0)
            for j in range(width):
                total = accumulate(total, shares[i, j])
            losses[i] += np.log(total)
            share = float32(1) / total
            for j in range(width):
                shares[i, j] *= share


@kernel(signature=f"void({any_c_array(2)}, {_LABELS}, {any_c_array(1)}, float32[:, ::1])")
def _surprise_delta_loop(shares: Array, labels: Array, delta: Array, pulls: Array) -> None:
    for i in range(len(shares)):
        for j in range(shares.shape[1]):
            pulls[i, j] = shares[i, j] * delta[i]
        pulls[i, labels[i]] -= delta[i]


@kernel(fastmath={"contract"})
def _gelu_loop(
    inputs: Array, coefficients: tuple[float32, ...], value: Array, slope: Array
) -> None:
    for i in range(len(inputs)):
        x = inputs[i]
        bell = exp_of_negative(float32(-0.5) * x * x)
        t = float32(_TAIL_SCALE) / (float32(_TAIL_SCALE) + abs(x))
        u = t + t - float32(1)
        series = coefficients[0]
        for k in range(1, len(coefficients)):
            series = series * u + coefficients[k]
        tail = bell * t * series
        below = tail if x < 0 else float32(1) - tail
        value[i] = x * below
        slope[i] = below + x * bell * float32(_PEAK_DENSITY)
