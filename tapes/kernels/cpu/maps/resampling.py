"""Resampling a line at a time: input lines are mixed into one in cache, and then its pixels."""

import functools
from typing import NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Float, Int, Mutable, Vector, loop, when
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, LINE, Count, constant, entry, load, vectors
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import dense
from tapes.kernels.resampling import Taps

_BLOCK = 4  # vectors that share a loop over the taps


def resample(maps: Array, axes: tuple[Taps, ...]) -> Array:
    count, (width, channels) = len(maps), maps.shape[-2:]
    out = aligned_empty(count, *(taps.count for taps in axes), channels)
    if out.size:
        lines = [x.reshape(count, -1, *x.shape[-2:]) for x in (dense(maps), out)]
        arrays, worth = (*lines, *_tables(axes[:-1]), *_tables(axes[-1:])), maps.size + out.size
        items, scratch = count * lines[1].shape[1], width * channels * FLOAT + LINE
        _resample_lines(arrays, items=items, worth=worth // GRAIN, scratch=scratch)
    return out


@functools.lru_cache(256)
def _tables(axes: tuple[Taps, ...]) -> tuple[Array, Array, Array]:
    """`_Matrix`'s tables for some axes that are flattened into one: their Kronecker product."""
    whole = Taps(1, 1, 0, 0, 1)
    for taps in axes:
        targets = np.add.outer(whole.targets * taps.count, taps.targets)
        sources = np.add.outer(whole.sources * taps.length, taps.sources)
        shape = whole.count * taps.count, whole.length * taps.length
        whole = Taps(*shape, targets, sources, np.outer(whole.weights, taps.weights))
    return whole.starts, whole.sources, whole.weights.astype(np.float32)


class _Matrix(NamedTuple):
    """The addresses of a `Taps`' arrays."""

    starts: Int
    sources: Int
    weights: Int


def _mix(matrix: _Matrix, row: Int, inputs: Int, floats: Int, target: Int, end: Int) -> None:
    """One row of `matrix` times inputs of `floats` each. It may write past the target, to `end`."""
    first, last, pitch = entry(matrix.starts, row), entry(matrix.starts, row + 1), floats * FLOAT

    def sums(start: Int, wide: int, count: Count = None) -> list[Vector]:
        totals = [Mutable(constant(0)) for _ in range(wide)]
        for tap in loop(first, last):
            source = start + entry(matrix.sources, tap) * pitch
            weight = Float.load(matrix.weights + tap * FLOAT).splat(LANES)
            for n, total in enumerate(totals):
                total.value = total.value.plus_product(load(source + n * LINE, count), weight)
        return [total.value for total in totals]

    blocks = floats // (_BLOCK * LANES) * (_BLOCK * LINE)
    for at in loop(0, blocks, _BLOCK * LINE):
        for n, total in enumerate(sums(inputs + at, _BLOCK)):
            total.store(target + at + n * LINE)
    for at, count in vectors(floats % (_BLOCK * LANES)):
        (total,), place = sums(inputs + blocks + at, 1, count), target + blocks + at
        with when(place + LINE <= end):  # without AVX-512, a masked store is many times slower
            total.store(place)
        with when(place + LINE > end):
            total.store(place, count)


@EmittedKernel
def _resample_lines(share: Share, maps: Tensor, out: Tensor, *tables: Tensor) -> None:
    """An item is a line of `out`, which is `(N, lines, width, C)`."""
    (_, height, width, channels), (_, rows, columns, _) = maps.shape, out.shape
    down, across = (_Matrix(*(each.data for each in tables[n : n + 3])) for n in (0, 3))
    floats, pixel, mixed = width * channels, channels * FLOAT, share.scratch
    for line in loop(share.first, share.last):
        image = maps.data + line // rows * height * width * pixel
        _mix(down, line % rows, image, floats, mixed, mixed + width * pixel + LINE)
        start = out.data + line * columns * pixel
        end = start + columns * pixel
        for column in loop(0, columns):
            _mix(across, column, mixed, channels, start + column * pixel, end)
