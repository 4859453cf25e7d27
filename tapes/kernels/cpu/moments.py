"""Layer, RMS and group norm, and the sum of a matrix's rows, with no temporary arrays."""

import numpy as np
from numpy import ascontiguousarray, float32

from tapes.devices import Array
from tapes.kernels import groups, moments
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.cpu.operands import aligned_empty, per_column
from tapes.kernels.moments import Arrays

_norms, _sums = LateModule("layer_norm"), LateModule("row_sums")
_groups = LateModule("group_norm")

# Their plain versions make many NumPy calls, so Numba pays sooner.
moments.normalize_rows.least_size = moments.normalize_rows_deltas.least_size = 1 << 10
groups.normalize_groups.least_size = groups.normalize_groups_deltas.least_size = 1 << 10


@moments.normalize_rows.register_cpu
def normalize_rows(x: Array, weight: Array, bias: Array, eps: float, center: bool) -> Arrays:
    out, by_row = np.empty(x.shape, float32), np.empty((2, len(x)), float32)
    _norms.normalize(
        *_packed(x), per_column(weight, x), per_column(bias, x), eps, center, out, by_row
    )
    return out, by_row[0], by_row[1]


@moments.normalize_rows_deltas.register_cpu
def normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> Arrays:
    width, padded = x.shape[1], -(-x.shape[1] // 16) * 16
    out, sums = np.empty(x.shape, float32), np.zeros((_blocks(x), 2 * padded), float32)
    _norms.deltas(*_packed(x, per_column(weight, x), mean, scale, delta), center, out, sums)
    totals = sum_of_rows(sums)
    return out, totals[:width], totals[padded : padded + width]


@groups.normalize_groups.register_cpu
def normalize_groups(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Arrays:
    out, by_group = aligned_empty(*x.shape), np.empty((2, len(x), groups), float32)
    affine = per_column(weight, x[0]), per_column(bias, x[0])
    _groups.normalize(*_packed(x), *affine, eps, out, by_group)
    return out, by_group[0], by_group[1]


@groups.normalize_groups_deltas.register_cpu
def normalize_groups_deltas(
    x: Array, weight: Array, mean: Array, variance: Array, delta: Array, eps: float
) -> Arrays:
    out, sums = aligned_empty(*x.shape), np.empty((len(x), 2, x.shape[2]), float32)
    _groups.deltas(*_packed(x, per_column(weight, x[0]), mean, variance, delta), eps, out, sums)
    weight_delta, bias_delta = moments.sum_of_rows(sums.reshape(len(x), -1)).reshape(2, -1)
    return out, weight_delta, bias_delta


@moments.sum_of_rows.register_cpu
def sum_of_rows(x: Array, out: Array | None = None) -> Array:
    if out is None or out.dtype != float32:
        out = np.empty(x.shape[1], float32)
    _sums.sum_of_rows(ascontiguousarray(x), _blocks(x), out)
    return out


def _blocks(x: Array) -> int:
    """The parts in which rows are summed, for threads to share. It depends on the shape alone."""
    return min(-(-len(x) // 32), 64)


def _packed(*arrays: Array) -> list[Array]:
    return [ascontiguousarray(array, float32) for array in arrays]
