"""The loops of layer and RMS norm. This module imports Numba, so import it late."""

from typing import Any

from numpy import float32

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, fma, load, splat, store
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import (
    FLOAT,
    LINE,
    address_of,
    first_or,
    head_and_tail,
    load_up_to,
    sqrt,
    store_lane,
    store_up_to,
    sum_of_lanes,
)

_ROWS, _ROW, _OUT = any_c_array(2), any_c_array(1), "float32[:, ::1]"
_GRAIN = 1 << 15  # elements


@inlined
def _normalize_range(
    first: int,
    last: int,
    x: Array,
    weight: Array,
    bias: Array,
    eps: float32,
    center: bool,
    out: Array,
    by_row: Array,
) -> None:
    count, width = x.shape
    head, rest = head_and_tail(width)
    gains, offsets, share = address_of(weight), address_of(bias), float32(1 / width)
    for i in range(first, last):
        source, target = address_of(x) + i * width * FLOAT, address_of(out) + i * width * FLOAT
        tail, mean = load_up_to(source + head, rest), splat(0)
        if center:
            total = tail
            for at in range(0, head, LINE):
                total = total + load(source + at)
            mean = sum_of_lanes(total) / float32(width)
        tail = first_or(tail - mean, rest, 0.0)
        squares = tail * tail
        for at in range(0, head, LINE):
            centered = load(source + at) - mean
            squares = fma(centered, centered, squares)
        scale = 1.0 / sqrt(sum_of_lanes(squares) * share + eps)
        for at in range(0, head, LINE):
            normal = (load(source + at) - mean) * scale
            store(target + at, fma(normal, load(gains + at), load(offsets + at)))
        tail = fma(tail * scale, load_up_to(gains + head, rest), load_up_to(offsets + head, rest))
        store_up_to(target + head, tail, rest)
        store_lane(address_of(by_row) + i * FLOAT, mean)
        store_lane(address_of(by_row) + (count + i) * FLOAT, scale)


@kernel(signature=f"void({_ROWS}, {_ROW}, {_ROW}, float32, boolean, {_OUT}, {_OUT})")
def normalize(
    x: Array, weight: Array, bias: Array, eps: float32, center: bool, out: Array, by_row: Array
) -> None:
    """`by_row` gets the means and the scales."""
    grain = _GRAIN // (x.shape[1] + 4 * WIDTH) + 1
    parallel_for(_normalize_range, len(x), grain, (x, weight, bias, eps, center, out, by_row))


@inlined
def _deltas_range(
    first: int, last: int, given: tuple[Any, ...], center: bool, out: Array, sums: Array
) -> None:
    x, weight, means, scales, delta = given
    (count, width), blocks, gains = x.shape, len(sums), address_of(weight)
    share = float32(1 / width)
    for block in range(first, last):
        weight_sums = address_of(sums) + block * sums.strides[0]
        bias_sums = weight_sums + sums.strides[0] // 2
        for i in range(count * block // blocks, count * (block + 1) // blocks):
            row, mean, scale = i * width * FLOAT, means[i], scales[i]
            source, pull = address_of(x) + row, address_of(delta) + row
            mean_term = variance_term = splat(0)
            for j in range(0, width, WIDTH):
                at, left = j * FLOAT, width - j
                part, normal = load_up_to(pull + at, left), load_up_to(source + at, left) - mean
                normal, normal_delta = normal * scale, part * load_up_to(gains + at, left)
                mean_term = mean_term + normal_delta
                variance_term = fma(normal_delta, normal, variance_term)
                store(weight_sums + at, fma(part, normal, load(weight_sums + at)))
                store(bias_sums + at, part + load(bias_sums + at))
            mean_term = sum_of_lanes(mean_term) * share if center else splat(0)
            variance_term = sum_of_lanes(variance_term) * (scale * share)
            for j in range(0, width, WIDTH):
                at, left = j * FLOAT, width - j
                normal_delta = load_up_to(pull + at, left) * load_up_to(gains + at, left)
                part = fma(mean - load_up_to(source + at, left), variance_term, normal_delta)
                store_up_to(address_of(out) + row + at, (part - mean_term) * scale, left)


@kernel(signature=f"void({_ROWS}, {_ROW}, {_ROW}, {_ROW}, {_ROWS}, boolean, {_OUT}, {_OUT})")
def deltas(
    x: Array,
    weight: Array,
    means: Array,
    scales: Array,
    delta: Array,
    center: bool,
    out: Array,
    sums: Array,
) -> None:
    """Each row of `sums` gains the weight's and then the bias's delta from one block of rows.

    Both halves of such a row are padded to whole vectors.
    """
    grain = _GRAIN // 2 * len(sums) // (len(x) * (x.shape[1] + 4 * WIDTH)) + 1
    given = x, weight, means, scales, delta
    parallel_for(_deltas_range, len(sums), grain, (given, center, out, sums))
