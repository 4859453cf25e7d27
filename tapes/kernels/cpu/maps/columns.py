"""Batch norm's passes, each of which reads its matrices once."""

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Mutable, loop, minimum, prefetch
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, packed
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    load,
    load_wide,
    minus,
    times,
    vectors,
    widened,
)
from tapes.kernels.cpu.operands import aligned_empty, per_column

_MOST_BANDS, _LEAST_ROWS = 32, 64  # a band of rows has sums of its own, so that threads can share
_ROWS = 8  # at a time: few enough to stream from memory, while their terms stay in registers


def column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    (rows, width), worth = left.shape, left.size // GRAIN
    bands = 1 << (min(_MOST_BANDS, rows // _LEAST_ROWS, worth) | 1).bit_length() - 1
    partial = np.zeros((bands, 2, width + LANES))
    _sum_bands(
        (packed(left), packed(right), per_column(center, left), partial), items=bands, worth=worth
    )
    sums = partial.sum(axis=0)
    return sums[0, :width], sums[1, :width]


@EmittedKernel
def _sum_bands(share: Share, left: Tensor, right: Tensor, center: Tensor, partial: Tensor) -> None:
    (rows, width), bands = left.shape, partial.shape[0]
    down = width * FLOAT
    for band in loop(share.first, share.last):
        start, stop = rows * band // bands, rows * (band + 1) // bands
        sums = partial.data + band * partial.strides[1] * 2
        for top in loop(start, stop, _ROWS):
            for j, count in vectors(width):
                places = sums + j * 2, sums + partial.strides[1] + j * 2
                total, product = (Mutable(load_wide(place)) for place in places)
                middle = load(center.data + j, count)
                for at in loop(top * down + j, minimum(top + _ROWS, stop) * down, down):
                    prefetch(left.data + at + _ROWS * down + 1024)
                    prefetch(right.data + at + _ROWS * down + 1024)
                    term = widened(load(left.data + at, count))
                    total.value += term
                    product.value += times(
                        term, widened(minus(load(right.data + at, count), middle))
                    )
                total.value.store(places[0])
                product.value.store(places[1])


def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    return _run(x, *(per_column(each, x) for each in (center, slope, offset)))


def mix_columns(
    x: Array, center: Array, slope: Array, offset: Array, other: Array, gain: Array
) -> Array:
    center, slope, offset, gain = (per_column(each, x) for each in (center, slope, offset, gain))
    return _run(x, center, slope, offset, packed(other), gain)


def _run(x: Array, *operands: Array) -> Array:
    out = aligned_empty(*x.shape)
    _mix((out, packed(x), *operands), items=len(x), worth=x.size // GRAIN, operands=len(operands))
    return out


@EmittedKernel
def _mix(share: Share, out: Tensor, x: Tensor, *given: Tensor, operands: int) -> None:
    width = x.shape[1]
    for start in loop(share.first * width * FLOAT, share.last * width * FLOAT, width * FLOAT):
        for j, count in vectors(width):
            center, slope, offset = (load(each.data + j, count) for each in given[:3])
            value = offset.plus_product(minus(load(x.data + start + j, count), center), slope)
            if operands > 3:
                other, gain = given[3].data + start + j, given[4].data + j
                value = value.plus_product(load(other, count), load(gain, count))
            value.store(out.data + start + j, count)
