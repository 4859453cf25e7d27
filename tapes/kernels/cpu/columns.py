"""Batch norm's passes, each reading its matrices once. This module imports Numba."""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, fma, splat, vsub
from tapes.kernels.cpu.channels import FLOAT, add_products, load_channels, store_channels
from tapes.kernels.cpu.layout import GRAIN, aligned_empty
from tapes.kernels.cpu.operands import any_c_array

_MATRIX, _ROW = any_c_array(2), any_c_array(1)
_MOST_BANDS, _LEAST_ROWS = 64, 64  # a band of rows has sums of its own, so that threads can share


def column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    sums = np.empty((2, len(center)))
    _column_sums(*map(_dense, (left, right, center)), sums)
    return sums[0], sums[1]


def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    x, out = _dense(x), aligned_empty(*x.shape)
    _mix(x, np.array([center, slope, offset], float32), x[:0], out)
    return out


def mix_columns(
    x: Array, center: Array, slope: Array, offset: Array, other: Array, gain: Array
) -> Array:
    out = aligned_empty(*x.shape)
    _mix(_dense(x), np.array([center, slope, offset, gain], float32), _dense(other), out)
    return out


def _dense(array: Array) -> Array:
    return np.ascontiguousarray(array, float32)


@kernel
def _sum_bands(first: int, last: int, left: Array, right: int, center: int, partial: Array) -> None:
    (rows, width), bands = left.shape, len(partial)
    for band in range(first, last):
        sums = int64(partial.ctypes.data) + band * partial.strides[0]
        for row in range(rows * band // bands, rows * (band + 1) // bands):
            for j in range(0, width, WIDTH):
                at, count = (row * width + j) * FLOAT, width - j
                term = load_channels(int64(left.ctypes.data) + at, count)
                factor = load_channels(right + at, count)
                factor = vsub(factor, load_channels(center + j * FLOAT, count))
                add_products(sums + j * 8, term, splat(1))
                add_products(sums + partial.strides[1] + j * 8, term, factor)


@kernel(signature=f"void({_MATRIX}, {_MATRIX}, {_ROW}, float64[:, ::1])")
def _column_sums(left: Array, right: Array, center: Array, sums: Array) -> None:
    rows, width = left.shape
    bands = 1
    while bands < min(_MOST_BANDS, rows // _LEAST_ROWS, left.size // GRAIN):
        bands *= 2
    partial = np.zeros((bands, 2, -(-width // WIDTH) * WIDTH))
    arguments = left, int64(right.ctypes.data), int64(center.ctypes.data), partial
    parallel_for(_sum_bands, bands, 1, arguments)
    for kind in range(2):
        for j in range(width):
            total = 0.0
            for band in range(bands):
                total += partial[band, kind, j]
            sums[kind, j] = total


@kernel
def _mix_rows(first: int, last: int, x: int, terms: Array, other: int, out: int) -> None:
    width = terms.shape[1]
    for row in range(first, last):
        for j in range(0, width, WIDTH):
            at, count = (row * width + j) * FLOAT, width - j
            term = int64(terms.ctypes.data) + j * FLOAT
            centered = vsub(load_channels(x + at, count), load_channels(term, count))
            slope = load_channels(term + width * FLOAT, count)
            value = fma(centered, slope, load_channels(term + 2 * width * FLOAT, count))
            if len(terms) > 3:
                gain = load_channels(term + 3 * width * FLOAT, count)
                value = fma(load_channels(other + at, count), gain, value)
            store_channels(out + at, value, count)


@kernel(signature=f"void({_MATRIX}, {_MATRIX}, {_MATRIX}, float32[:, ::1])")
def _mix(x: Array, terms: Array, other: Array, out: Array) -> None:
    """`terms` has the center, the slope, the offset and, if `other` counts, its gain."""
    arguments = int64(x.ctypes.data), terms, int64(other.ctypes.data), int64(out.ctypes.data)
    parallel_for(_mix_rows, len(x), GRAIN // x.shape[1], arguments)
