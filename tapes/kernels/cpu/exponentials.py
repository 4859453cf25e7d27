"""Softmax, cross-entropy and GELU, on an exponential that vectorises."""

import math

import numpy as np
from numpy import float32, int32

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels import exponentials
from tapes.kernels.cpu.moments import accumulate
from tapes.kernels.cpu.operands import any_c_array, operand
from tapes.kernels.exponentials import PEAK_DENSITY, TAIL_SCALE, tail_series

_LABELS = any_c_array(1, "int64")

# Their plain versions make many NumPy calls, so Numba pays sooner.
exponentials.nll.least_size = exponentials.nll_delta.least_size = 1 << 10


@exponentials.softmax.register_cpu
def softmax(scores: Array, scale: float = 1.0, causal: bool = False) -> tuple[Array, Array, Array]:
    rows = operand(scores, -1, scores.shape[-1])
    out, by_row = np.empty(rows.shape, float32), np.empty((2, len(rows)), float32)
    _softmax_loop(rows, float32(scale), scores.shape[-2] if causal else 0, out, *by_row)
    top, log_total = by_row.reshape(2, *scores.shape[:-1], 1)
    return out.reshape(scores.shape), top, log_total


@exponentials.softmax_delta.register_cpu
def softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    rows = operand(probabilities, -1, delta.shape[-1])
    out = np.empty(rows.shape, float32)
    _softmax_delta_loop(rows, operand(delta, *rows.shape), float32(scale), out)
    return out.reshape(delta.shape)


@exponentials.nll.register_cpu
def nll(scores: Array, labels: Array) -> tuple[Array, Array]:
    results = np.empty(len(scores), float32), np.empty(scores.shape, float32)
    _nll_loop(np.ascontiguousarray(scores), np.ascontiguousarray(labels), *results)
    return results


@exponentials.nll_delta.register_cpu
def nll_delta(probabilities: Array, labels: Array, delta: Array) -> Array:
    scores_delta = np.empty(probabilities.shape, float32)
    _nll_delta_loop(*map(np.ascontiguousarray, (probabilities, labels, delta)), scores_delta)
    return scores_delta


@exponentials.gelu.register_cpu
def gelu(x: Array) -> tuple[Array, Array]:
    value, slope = np.empty(x.size, float32), np.empty(x.size, float32)
    constants = float32(TAIL_SCALE), float32(PEAK_DENSITY), tuple(map(float32, tail_series(9)))
    _gelu_loop(operand(x, -1), *constants, value, slope)
    return value.reshape(x.shape), slope.reshape(x.shape)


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
        reciprocal = float32(1) / total
        for j in range(width):
            out[i, j] *= reciprocal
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
def _nll_loop(scores: Array, labels: Array, losses: Array, probabilities: Array) -> None:
    """The exponentials are taken over many rows at once, as a row may be only two long."""
    count, width = scores.shape
    flat, step = probabilities.reshape(-1), max(1, 4096 // width)
    for first in range(0, count, step):
        last = min(first + step, count)
        for i in range(first, last):
            rank = _ordered(float32(np.finfo(float32).min).view(int32))
            for j in range(width):
                rank = max(rank, _ordered(float32(scores[i, j]).view(int32)))
            top = int32(_ordered(rank)).view(float32)
            for j in range(width):
                probabilities[i, j] = scores[i, j] - top
            losses[i] = -probabilities[i, labels[i]]
        for k in range(np.uint64(first * width), np.uint64(last * width)):
            flat[k] = exp_of_negative(flat[k])
        for i in range(first, last):
            total = float32(0)
            for j in range(width):
                total = accumulate(total, probabilities[i, j])
            losses[i] += np.log(total)
            reciprocal = float32(1) / total
            for j in range(width):
                probabilities[i, j] *= reciprocal


@kernel(signature=f"void({any_c_array(2)}, {_LABELS}, {any_c_array(1)}, float32[:, ::1])")
def _nll_delta_loop(probabilities: Array, labels: Array, delta: Array, scores_delta: Array) -> None:
    for i in range(len(probabilities)):
        for j in range(probabilities.shape[1]):
            scores_delta[i, j] = probabilities[i, j] * delta[i]
        scores_delta[i, labels[i]] -= delta[i]


@kernel(fastmath={"contract"})
def _gelu_loop(
    inputs: Array,
    tail_scale: float32,
    peak_density: float32,
    coefficients: tuple[float32, ...],
    value: Array,
    slope: Array,
) -> None:
    for i in range(len(inputs)):
        x = inputs[i]
        gaussian = exp_of_negative(float32(-0.5) * x * x)
        t = tail_scale / (tail_scale + abs(x))
        u = t + t - float32(1)
        series = coefficients[0]
        for k in range(1, len(coefficients)):
            series = series * u + coefficients[k]
        tail = gaussian * t * series
        cdf = tail if x < 0 else float32(1) - tail
        value[i] = x * cdf
        slope[i] = cdf + x * gaussian * peak_density
