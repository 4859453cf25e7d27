"""Batch norm's passes, each of which reads its matrices once."""

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Int, Mutable, Vector, loop, minimum, prefetch
from tapes.kernels.columns import Arrays
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, packed
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    WORD,
    Count,
    as_vector,
    constant,
    divided,
    load,
    load_wide,
    minus,
    narrowed,
    splat_wide,
    square_root,
    store_before,
    times,
    vectors,
    widened,
)
from tapes.kernels.cpu.operands import aligned_empty, per_column

_MOST_BANDS, _LEAST_ROWS = 32, 64  # a band of rows has sums of its own, so that threads can share
_ROWS = 8  # at a time: few enough to stream from memory, while their terms stay in registers


def column_moments(x: Array) -> Array:
    moments = np.empty(1 + 2 * x.shape[1])
    moments[0] = len(x)
    np.add.reduce(_by_band(x)[:, :, :-LANES], 0, out=moments[1:].reshape(2, -1))
    return moments


def _by_band(left: Array, *others: Array) -> Array:
    """`column_sums` of each band of rows. With no `right` and `center`, they are `left` and 0."""
    (rows, width), worth = left.shape, left.size // GRAIN
    bands = 1 << (min(_MOST_BANDS, rows // _LEAST_ROWS, worth) | 1).bit_length() - 1
    partial = np.zeros((bands, 2, width + LANES))
    _sum_bands((partial, packed(left), *others), items=bands, worth=worth, is_square=not others)
    return partial


@EmittedKernel
def _sum_bands(
    share: Share, partial: Tensor, left: Tensor, *others: Tensor, is_square: bool
) -> None:
    (rows, width), bands = left.shape, partial.shape[0]
    down = width * FLOAT
    for band in loop(share.first, share.last):
        start, stop = rows * band // bands, rows * (band + 1) // bands
        sums = partial.data + band * partial.strides[1] * 2
        for top in loop(start, stop, _ROWS):
            for j, count in vectors(width):
                places = sums + j * 2, sums + partial.strides[1] + j * 2
                total, product = (Mutable(load_wide(place)) for place in places)
                for at in loop(top * down + j, minimum(top + _ROWS, stop) * down, down):
                    prefetch(left.data + at + _ROWS * down + 1024)
                    term = factor = widened(load(left.data + at, count))
                    if not is_square:
                        right, center = others[0].data + at, others[1].data + j
                        prefetch(right + _ROWS * down + 1024)
                        factor = widened(minus(load(right, count), load(center, count)))
                    total.value += term
                    product.value += times(term, factor)
                total.value.store(places[0])
                product.value.store(places[1])


def normalize_columns(x: Array, weight: Array, bias: Array, moments: Array, eps: float) -> Arrays:
    terms = np.empty((3, x.shape[1]), np.float32)
    _find_terms((terms, per_column(weight, x), moments, np.array(eps, float)), items=1, worth=1)
    center, gain = terms[0], terms[2]
    return _run(x, center, gain, per_column(bias, x)), center, terms[1], gain


@EmittedKernel
def _find_terms(_: Share, terms: Tensor, weight: Tensor, moments: Tensor, eps: Tensor) -> None:
    width, rows = terms.shape[1], splat_wide(moments.data)
    zero, one = widened(constant(0)), widened(constant(1))
    for j, count in vectors(width):
        totals = moments.data + WORD + j * 2
        mean, square = (
            divided(load_wide(at, count), rows) for at in (totals, totals + width * WORD)
        )
        variance = minus(square, times(mean, mean)).at_least(zero)
        scale = narrowed(divided(one, square_root(variance + splat_wide(eps.data))))
        gain = times(scale, load(weight.data + j, count))
        _store_rows(terms, j, count, narrowed(mean), scale, gain)


def column_deltas(x: Array, center: Array, scale: Array, gain: Array, delta: Array) -> Arrays:
    out, partial = np.empty((4, x.shape[1]), np.float32), _by_band(delta, packed(x), packed(center))
    arrays = out, partial, per_column(scale, x), per_column(gain, x)
    _find_deltas(arrays, (len(x),), items=1, worth=1)
    return out[0], out[1], out[2], out[3]


@EmittedKernel
def _find_deltas(
    _: Share, out: Tensor, partial: Tensor, scales: Tensor, gains: Tensor, rows: Int
) -> None:
    down = partial.strides[1]
    for j, count in vectors(out.shape[1]):
        first = partial.data + j * 2
        totals, products = Mutable(load_wide(first)), Mutable(load_wide(first + down))
        for at in loop(first + down * 2, first + partial.shape[0] * down * 2, down * 2):
            totals.value += load_wide(at)
            products.value += load_wide(at + down)
        total, scale = narrowed(totals.value), load(scales.data + j, count)
        weight_delta = times(narrowed(products.value), scale)
        pull = divided(load(gains.data + j, count), as_vector(rows * -1))
        slope = times(times(pull, scale), weight_delta)
        _store_rows(out, j, count, weight_delta, total, slope, times(pull, total))


def _store_rows(matrix: Tensor, at: Int, count: Count, *values: Vector) -> None:
    for row, value in enumerate(values):
        value.store(matrix.data + matrix.shape[1] * (row * FLOAT) + at, count)


def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    return _run(x, per_column(center, x), per_column(slope, x), per_column(offset, x))


def mix_columns(
    x: Array, center: Array, slope: Array, offset: Array, other: Array, gain: Array
) -> Array:
    terms = per_column(center, x), per_column(slope, x), per_column(offset, x)
    return _run(x, *terms, packed(other), per_column(gain, x))


def _run(x: Array, *operands: Array) -> Array:
    out = aligned_empty(*x.shape)
    _mix((out, packed(x), *operands), items=len(x), worth=x.size // GRAIN, operands=len(operands))
    return out


@EmittedKernel
def _mix(share: Share, out: Tensor, x: Tensor, *given: Tensor, operands: int) -> None:
    width, end = x.shape[1], share.last * x.shape[1] * FLOAT
    for start in loop(share.first * width * FLOAT, end, width * FLOAT):
        for j, count in vectors(width):
            center, slope, offset = (load(each.data + j, count) for each in given[:3])
            value = offset.plus_product(minus(load(x.data + start + j, count), center), slope)
            if operands > 3:
                other, gain = given[3].data + start + j, given[4].data + j
                value = value.plus_product(load(other, count), load(gain, count))
            store_before(out.data + end, value, out.data + start + j, count)
