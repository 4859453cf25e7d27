"""Normalising a matrix along its rows (layer and RMS norm) or down its columns (batch norm)."""

import numpy as np
from numpy import float32

from tapes.devices import Array, array_module
from tapes.devices.jit import kernel
from tapes.kernels.routine import Routine, any_c_array, operand

Arrays = tuple[Array, Array, Array]


@Routine
def normalize_rows(x: Array, weight: Array, bias: Array, eps: float, center: bool) -> Arrays:
    """`(x - mean) * scale * weight + bias`, with `mean` (0 unless `center`) and `scale`."""
    xp = array_module(x)
    mean = x.mean(axis=1) if center else xp.zeros(len(x), x.dtype)
    centered = x - mean[:, None]
    scale = 1 / xp.sqrt((centered * centered).mean(axis=1) + eps)
    return centered * scale[:, None] * weight + bias, mean, scale


@normalize_rows.register
def _normalize_rows(x: Array, weight: Array, bias: Array, eps: float, center: bool) -> Arrays:
    results = np.empty(x.shape, float32), np.empty(len(x), float32), np.empty(len(x), float32)
    _rows_loop(operand(x), operand(weight), operand(bias), float32(eps), center, *results)
    return results


@Routine
def normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> Arrays:
    """The deltas of `normalize_rows`'s `x`, `weight` and `bias`."""
    normal = (x - mean[:, None]) * scale[:, None]
    pull = delta * weight
    x_delta = pull - normal * (pull * normal).mean(axis=1, keepdims=True)
    if center:
        x_delta -= pull.mean(axis=1, keepdims=True)
    return x_delta * scale[:, None], (delta * normal).sum(axis=0), delta.sum(axis=0)


@normalize_rows_deltas.register
def _normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> Arrays:
    width = x.shape[1]
    results = np.empty(x.shape, float32), np.zeros(width, float32), np.zeros(width, float32)
    _rows_deltas_loop(*map(operand, (x, weight, mean, scale, delta)), center, *results)
    return results


@Routine
def add_to_rows(x: Array, row: Array) -> Array:
    """`x += row`, for a C-contiguous `x` whose last axes have the shape of `row`."""
    x += row
    return x


@Routine
def sum_of_rows(x: Array, out: Array | None = None) -> Array:
    """The sum down each column, in a C-contiguous `out` if that has the same dtype."""
    return x.sum(axis=0, out=out)


@sum_of_rows.register
def _sum_of_rows(x: Array, out: Array | None = None) -> Array:
    if out is None or out.dtype != float32:
        out = np.empty(x.shape[1], float32)
    _sum_of_rows_loop(np.ascontiguousarray(x), out)
    return out


@Routine
def column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    """The sums down the columns of `left` and of `left * (right - center)`, in float64."""
    return (
        left.sum(axis=0, dtype=np.float64),
        (left.astype(np.float64) * (right - center)).sum(axis=0),
    )


@column_sums.register
def _column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    sums = np.zeros(len(center)), np.zeros(len(center))
    _column_sums_loop(operand(left), operand(right), operand(center), *sums)
    return sums


@Routine
def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    """`(x - center) * slope + offset`, each of the three holding one number a column."""
    return (x - center) * slope + offset


@map_columns.register
def _map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    out = np.empty(x.shape, float32)
    _map_columns_loop(*map(operand, (x, center, slope, offset)), out)
    return out


@kernel(fastmath={"reassoc"}, forceinline=True)
def accumulate(total: float32, term: float32) -> float32:
    """The only addition that the compiler may reorder, to spread a sum over vector lanes."""
    return total + term


@kernel
def _rows_loop(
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
def _rows_deltas_loop(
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
        shift = stretch = float32(0)
        for j in range(width):
            pull = delta[i, j] * weight[j]
            shift = accumulate(shift, pull)
            stretch = accumulate(stretch, pull * (x[i, j] - mean))
        shift = shift / float32(width) if center else float32(0)
        stretch *= scale / float32(width)
        for j in range(width):
            normal, own = (x[i, j] - mean) * scale, delta[i, j]
            x_delta[i, j] = (own * weight[j] - normal * stretch - shift) * scale
            weight_delta[j] += own * normal
            bias_delta[j] += own


@kernel(signature=f"void({any_c_array(2)}, float32[::1])")
def _sum_of_rows_loop(x: Array, out: Array) -> None:
    out[:] = 0
    for i in range(0, len(x) - 3, 4):
        for j in range(len(out)):
            out[j] += (x[i, j] + x[i + 1, j]) + (x[i + 2, j] + x[i + 3, j])
    for i in range(len(x) // 4 * 4, len(x)):
        for j in range(len(out)):
            out[j] += x[i, j]


@kernel
def _column_sums_loop(
    left: Array, right: Array, center: Array, sums: Array, products: Array
) -> None:
    for i in range(len(left)):
        for j in range(len(center)):
            term = np.float64(left[i, j])
            sums[j] += term
            products[j] += term * (right[i, j] - center[j])


@kernel
def _map_columns_loop(x: Array, center: Array, slope: Array, offset: Array, out: Array) -> None:
    for i in range(len(x)):
        for j in range(len(center)):
            out[i, j] = (x[i, j] - center[j]) * slope[j] + offset[j]
