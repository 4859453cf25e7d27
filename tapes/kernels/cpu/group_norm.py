"""The loops of group norm. This module imports Numba, so import it late.

A sample is summed and then mapped while it is in cache. It is walked in rows of one or more whole
pixels, and each column has its own terms. Threads share the samples or, if those are few, the rows.
"""

import math
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, fma, load, load_first, prefetch, splat, store, store_first
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, first_or

_STACK, _ROWS, _ROW, _OUT = any_c_array(3), any_c_array(2), any_c_array(1), "float32[:, :, ::1]"
_GRAIN = 1 << 15  # elements
_FEW = 4  # samples
_RUN = 4  # rows at a time: few enough to stream from memory, while their sums stay in registers
_BAND, _MOST_BANDS = 64, 64  # a band of rows has sums of its own, so that threads can share
_OFF_CENTER = 8  # squared means of so many variances cost too many digits
_CENTER, _OTHER_CENTER, _SLOPE, _OFFSET, _GAIN = range(5)  # the rows of the terms

Sample = tuple[int, int, int, int]
"""The addresses of `x` and of another array like it, their size, and the width of a row."""


@kernel(no_cpython_wrapper=True)
def _sum_bands(first: int, last: int, sample: Sample, terms: Array, bands: Array) -> None:
    x, other, size, width = sample
    rows, pitch, down = -(-size // width), terms.strides[0], width * FLOAT
    for band in range(first, last):
        start, stop = rows * band // len(bands), rows * (band + 1) // len(bands)
        for top in range(start, stop, _RUN):
            end = min(min(top + _RUN, stop) * width, size) * FLOAT
            for j in range(0, width, WIDTH):
                own, at = address_of(terms) + j * FLOAT, top * down + j * FLOAT
                center, other_center = load(own), load(own + _OTHER_CENTER * pitch)
                total = product = splat(0)
                while at + LINE <= end:  # lanes beyond the row go to sums that nobody reads
                    prefetch(x + at + _RUN * down)
                    prefetch(other + at + _RUN * down)
                    factor = load(other + at) - other_center
                    total, product = total + factor, fma(factor, load(x + at) - center, product)
                    at += down
                while at < end:
                    count = (end - at) // FLOAT
                    factor = first_or(load_first(other + at, count) - other_center, count, 0.0)
                    value = load_first(x + at, count) - center
                    total, product = total + factor, fma(factor, value, product)
                    at += down
                sums = address_of(bands) + 2 * band * pitch + j * FLOAT
                if top > start:
                    total, product = total + load(sums), product + load(sums + pitch)
                store(sums, total)
                store(sums + pitch, product)


@kernel(no_cpython_wrapper=True)
def _sum(sample: Sample, channels: int, terms: Array, bands: Array, sums: Array) -> None:
    """Each channel's sum of the other array, and of its product with `x`, both centered."""
    size, width = sample[2:]
    parallel_for(_sum_bands, len(bands), _GRAIN * len(bands) // size + 1, (sample, terms, bands))
    for part in range(2):
        for j in range(np.uint64(width)):
            sums[part, j] = bands[0, part, j]
        for band in range(1, len(bands)):
            for j in range(np.uint64(width)):
                sums[part, j] += bands[band, part, j]
        for j in range(width - 1, channels - 1, -1):
            sums[part, j - channels] += sums[part, j]


@inlined
def _mapped(x: Any, terms: int, pitch: int) -> Any:
    return fma(x - load(terms), load(terms + _SLOPE * pitch), load(terms + _OFFSET * pitch))


@kernel(no_cpython_wrapper=True)
def _map_rows(first: int, last: int, sample: Sample, terms: Array, out: int) -> None:
    """`(x - center) * slope + offset`, plus the other array times the gain if there is one."""
    x, other, size, width = sample
    pitch = terms.strides[0]
    for start in range(first * width, last * width, width):
        own, at = address_of(terms), start * FLOAT
        end = min(start + width, size) * FLOAT
        while at + LINE <= end:
            value = _mapped(load(x + at), own, pitch)
            if other:
                value = fma(load(other + at), load(own + _GAIN * pitch), value)
            store(out + at, value)
            own, at = own + LINE, at + LINE
        if at < end:
            count = (end - at) // FLOAT
            value = _mapped(load_first(x + at, count), own, pitch)
            if other:
                value = fma(load_first(other + at, count), load(own + _GAIN * pitch), value)
            store_first(out + at, value, count)


@kernel(no_cpython_wrapper=True)
def _map(sample: Sample, channels: int, terms: Array, out: int) -> None:
    size, width = sample[2:]
    _repeat(terms, channels, width)
    parallel_for(_map_rows, -(-size // width), _GRAIN // width + 1, (sample, terms, out))


@inlined
def _repeat(terms: Array, channels: int, width: int) -> None:
    """Copy the first pixel's terms to the others of a row."""
    for j in range(channels, width):
        for row in range(len(terms)):
            terms[row, j] = terms[row, j - channels]


@kernel(no_cpython_wrapper=True)
def _scratch(pixels: int, channels: int) -> tuple[int, Array, Array, Array]:
    """The width of a row, which fills whole vectors if that pays; terms, bands, and sums."""
    joined = WIDTH // math.gcd(channels, WIDTH) if channels < 128 and pixels >= 64 else 1
    padded = -(-joined * channels // WIDTH) * WIDTH
    bands = np.empty((min(-(-pixels // (joined * _BAND)), _MOST_BANDS), 2, padded), np.float32)
    return joined * channels, np.zeros((5, padded), np.float32), bands, np.empty((2, padded))


@inlined
def _grain(x: Array) -> int:
    return _FEW if len(x) < _FEW else _GRAIN * len(x) // x.size + 1


@inlined
def _normalize_range(first: int, last: int, given: Any, out: Array, by_group: Array) -> None:
    x, weight, bias, eps = given
    (_, pixels, channels), groups = x.shape, by_group.shape[2]
    width, terms, bands, sums = _scratch(pixels, channels)
    size, members = pixels * channels, np.uint64(channels // groups)
    share = groups / size
    for n in range(first, last):
        source = address_of(x) + n * size * FLOAT
        for j in range(np.uint64(width)):
            terms[_CENTER, j] = terms[_OTHER_CENTER, j] = 0
        for _ in range(2):  # a sample that is far from zero is summed again, around its means
            _sum((source, source, size, width), channels, terms, bands, sums)
            is_precise = True
            for group in range(np.uint64(groups)):
                own, shift, squares = range(group * members, group * members + members), 0.0, 0.0
                for c in own:
                    shift, squares = shift + sums[0, c], squares + sums[1, c]
                shift *= share
                variance = squares * share - shift * shift
                is_precise &= shift * shift <= _OFF_CENTER * variance
                mean = np.float32(terms[_CENTER, group * members] + shift)
                variance = np.float32(0 if variance < 0 else variance)
                by_group[0, n, group], by_group[1, n, group] = mean, variance
                scale = np.float32(1) / math.sqrt(variance + eps)
                for c in own:
                    terms[_CENTER, c] = terms[_OTHER_CENTER, c] = mean
                    terms[_SLOPE, c], terms[_OFFSET, c] = scale * weight[c], bias[c]
            if is_precise:
                break
            _repeat(terms, channels, width)
        _map(
            (source, np.int64(0), size, width), channels, terms, address_of(out) + n * size * FLOAT
        )


@kernel(signature=f"void({_STACK}, {_ROW}, {_ROW}, float32, {_OUT}, {_OUT})")
def normalize(
    x: Array, weight: Array, bias: Array, eps: float, out: Array, by_group: Array
) -> None:
    """`by_group` gets the means and the variances."""
    parallel_for(_normalize_range, len(x), _grain(x), ((x, weight, bias, eps), out, by_group))


@inlined
def _deltas_range(first: int, last: int, given: Any, out: Array, by_sample: Array) -> None:
    x, weight, means, variances, delta, eps = given
    (_, pixels, channels), groups = x.shape, means.shape[1]
    width, terms, bands, sums = _scratch(pixels, channels)
    size, members = pixels * channels, np.uint64(channels // groups)
    share = groups / size
    for n in range(first, last):
        at = n * size * FLOAT
        sample = address_of(x) + at, address_of(delta) + at, size, width
        for group in range(np.uint64(groups)):
            for c in range(group * members, group * members + members):
                terms[_CENTER, c] = means[n, group]
        _repeat(terms, channels, width)
        _sum(sample, channels, terms, bands, sums)
        for group in range(np.uint64(groups)):
            own, total, product = range(group * members, group * members + members), 0.0, 0.0
            scale = np.float32(1) / math.sqrt(variances[n, group] + eps)
            for c in own:
                total, product = total + weight[c] * sums[0, c], product + weight[c] * sums[1, c]
            slope, offset = -product * share * scale * scale * scale, -total * share * scale
            for c in own:
                terms[_SLOPE, c], terms[_OFFSET, c] = slope, offset
                terms[_GAIN, c] = scale * weight[c]
                by_sample[n, 0, c], by_sample[n, 1, c] = sums[1, c] * scale, sums[0, c]
        _map(sample, channels, terms, address_of(out) + at)


@kernel(signature=f"void({_STACK}, {_ROW}, {_ROWS}, {_ROWS}, {_STACK}, float32, {_OUT}, {_OUT})")
def deltas(
    x: Array,
    weight: Array,
    means: Array,
    variances: Array,
    delta: Array,
    eps: float,
    out: Array,
    by_sample: Array,
) -> None:
    """`by_sample` gets each sample's share of the weight's and of the bias's delta."""
    given = x, weight, means, variances, delta, eps
    parallel_for(_deltas_range, len(x), _grain(x), (given, out, by_sample))
