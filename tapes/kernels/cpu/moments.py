"""Normalisation and sums of a matrix, with no temporary arrays."""

import numpy as np
from numpy import float32

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels import moments
from tapes.kernels.cpu.operands import any_c_array, operand
from tapes.kernels.moments import Arrays


@moments.normalize_rows.register_cpu
def normalize_rows(x: Array, weight: Array, bias: Array, eps: float, center: bool) -> Arrays:
    results = np.empty(x.shape, float32), np.empty(len(x), float32), np.empty(len(x), float32)
    _normalize_rows_loop(operand(x), operand(weight), operand(bias), float32(eps), center, *results)
    return results


@moments.normalize_rows_deltas.register_cpu
def normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> Arrays:
    width = x.shape[1]
    results = np.empty(x.shape, float32), np.zeros(width, float32), np.zeros(width, float32)
    _normalize_rows_deltas_loop(*map(operand, (x, weight, mean, scale, delta)), center, *results)
    return results


@moments.sum_of_rows.register_cpu
def sum_of_rows(x: Array, out: Array | None = None) -> Array:
    if out is None or out.dtype != float32:
        out = np.empty(x.shape[1], float32)
    _sum_of_rows_loop(np.ascontiguousarray(x), out)
    return out


@kernel(fastmath={"reassoc"}, forceinline=True)
def accumulate(total: float32, term: float32) -> float32:
    """The only addition that the compiler may reorder, to spread a sum over a SIMD vector."""
    return total + term


@kernel
def _normalize_rows_loop(
    x: Array,
    weight: Array,
    bias: Array,
    eps: float32,
    center: bool,
    out: Array,
    means: Array,
    scales: Array,
) -> None:
    count, width = x.shape
    for i in range(count):
        total = squares = float32(0)
        if center:
            for j in range(width):
                total = accumulate(total, x[i, j])
        mean = total / float32(width)
        for j in range(width):
            squares = accumulate(squares, (x[i, j] - mean) * (x[i, j] - mean))
        scale = float32(1) / np.sqrt(squares / float32(width) + eps)
        for j in range(width):
            out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
        means[i], scales[i] = mean, scale


@kernel
def _normalize_rows_deltas_loop(
    x: Array,
    weight: Array,
    means: Array,
    scales: Array,
    delta: Array,
    center: bool,
    x_delta: Array,
    weight_delta: Array,
    bias_delta: Array,
) -> None:
    count, width = x.shape
    for i in range(count):
        mean, scale = means[i], scales[i]
        mean_term = variance_term = float32(0)
        for j in range(width):
            normal_delta = delta[i, j] * weight[j]
            mean_term = accumulate(mean_term, normal_delta)
            variance_term = accumulate(variance_term, normal_delta * (x[i, j] - mean))
        mean_term = mean_term / float32(width) if center else float32(0)
        variance_term *= scale / float32(width)
        for j in range(width):
            normal, given = (x[i, j] - mean) * scale, delta[i, j]
            x_delta[i, j] = (given * weight[j] - normal * variance_term - mean_term) * scale
            weight_delta[j] += given * normal
            bias_delta[j] += given


@kernel(signature=f"void({any_c_array(2)}, float32[::1])")
def _sum_of_rows_loop(x: Array, out: Array) -> None:
    out[:] = 0
    for i in range(0, len(x) - 3, 4):
        for j in range(len(out)):
            out[j] += (x[i, j] + x[i + 1, j]) + (x[i + 2, j] + x[i + 3, j])
    for i in range(len(x) // 4 * 4, len(x)):
        for j in range(len(out)):
            out[j] += x[i, j]
