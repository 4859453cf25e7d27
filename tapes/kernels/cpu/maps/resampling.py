"""Resampling a line at a time: input lines are mixed into one in cache, and then its pixels."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Float, Int, Mutable, loop, select, when
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN, transposed
from tapes.kernels.cpu.maps.vectors import (
    FLOAT,
    LANES,
    LINE,
    blocks,
    constant,
    entry,
    load,
    store_before,
)
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import FEW_CHANNELS, dense
from tapes.kernels.resampling import Taps

_ONE = int(np.float32(1).view(np.int32))  # a line with this weight alone is read where it lies


def resample(maps: Array, axes: tuple[Taps, ...]) -> Array:
    """With few channels the vectors would be nearly empty, so they run along the other axes."""
    lines, across = math.prod(maps.shape[1:-2]) if axes[1:] else len(maps), axes[-1]
    is_padding = 2 * len(_runs(across)) < across.count
    if maps.shape[-1] > FEW_CHANNELS or lines < 8 or is_padding or not all(x.count for x in axes):
        return _resample(maps, axes)
    if across.count > across.length:  # the transposes get the smaller array
        return _down(_across(dense(maps), across), axes[:-1])
    return _across(_down(dense(maps), axes[:-1]), across)


def _down(maps: Array, axes: tuple[Taps, ...]) -> Array:
    """Along all axes but the width, with each line as one pixel."""
    if not axes:
        return maps
    out = _resample(maps.reshape(*maps.shape[:-2], -1), axes)
    return out.reshape(*out.shape[:-1], *maps.shape[-2:])


def _across(maps: Array, taps: Taps) -> Array:
    """Along the width, with each column as one pixel."""
    count, (width, channels) = len(maps) if maps.ndim > 3 else 1, maps.shape[-2:]
    columns = transposed(maps.reshape(count, -1, width * channels))
    mixed = _resample(columns.reshape(count, width, -1), (taps,))
    out = transposed(mixed.reshape(count, taps.count * channels, -1))
    return out.reshape(*maps.shape[:-2], taps.count, channels)


def _resample(maps: Array, axes: tuple[Taps, ...]) -> Array:
    count, (width, channels) = len(maps), maps.shape[-2:]
    out = aligned_empty(count, *(taps.count for taps in axes), channels)
    if out.size:
        lines = [x.reshape(count, -1, *x.shape[-2:]) for x in (dense(maps), out)]
        arrays = *lines, _runs(axes[-1]), *_tables(axes[:-1]), *_tables(axes[-1:])
        items, scratch = count * lines[1].shape[1], width * channels * FLOAT + LINE
        _resample_lines(arrays, items=items, worth=(maps.size + out.size) // GRAIN, scratch=scratch)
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


@functools.lru_cache(256)
def _runs(taps: Taps) -> Array:
    """The bounds of the runs in which each output has the taps of the last, moved on by one.

    A run is mixed as if it were one wide pixel. Most of a padded line is one run.
    """
    counts = np.diff(taps.starts)
    earlier = np.arange(len(taps.sources)) - counts[taps.targets]
    is_moved = (taps.sources[earlier] + 1 == taps.sources) & (taps.weights[earlier] == taps.weights)
    is_bound = np.r_[True, counts[1:] != counts[:-1], True]
    is_bound[taps.targets[~is_moved]] = True
    return np.flatnonzero(is_bound)


class _Matrix(NamedTuple):
    """The addresses of a `Taps`' arrays, and the bytes from one of its inputs to the next."""

    starts: Int
    sources: Int
    weights: Int
    pitch: Int


def _mix(matrix: _Matrix, row: Int, inputs: Int, floats: Int, target: Int, end: Int) -> None:
    """One row of `matrix` times inputs of `floats` each. It may write past the target, to `end`."""
    first, last = entry(matrix.starts, row), entry(matrix.starts, row + 1)
    for at, parts, count in blocks(floats, 4):
        totals = {part: Mutable(constant(0)) for part in parts}
        for tap in loop(first, last):
            source = inputs + at + entry(matrix.sources, tap) * matrix.pitch
            weight = Float.load(matrix.weights + tap * FLOAT).splat(LANES)
            for part, total in totals.items():
                total.value = total.value.plus_product(load(source + part, count), weight)
        for part, total in totals.items():
            store_before(end, total.value, target + at + part, count)


@EmittedKernel
def _resample_lines(share: Share, maps: Tensor, out: Tensor, runs: Tensor, *tables: Tensor) -> None:
    """An item is a line of `out`, which is `(N, lines, width, C)`."""
    (_, height, width, channels), (_, rows, columns, _) = maps.shape, out.shape
    addresses, pixel = [table.data for table in tables], channels * FLOAT
    down, across = (
        _Matrix._make([*addresses[:3], width * pixel]),
        _Matrix._make([*addresses[3:], pixel]),
    )
    for line in loop(share.first, share.last):
        image, row = maps.data + line // rows * height * down.pitch, line % rows
        tap, mixed = entry(down.starts, row), Mutable(share.scratch)
        needs_mixing = Mutable(Int.of(0) == 0)
        with when(entry(down.starts, row + 1) == tap + 1):
            needs_mixing.value = Int.load(down.weights + tap * FLOAT, 32) != _ONE
            picked = image + entry(down.sources, tap) * down.pitch
            mixed.value = select(needs_mixing.value, mixed.value, picked)
        with when(needs_mixing.value):
            _mix(down, row, image, width * channels, mixed.value, mixed.value + down.pitch + LINE)
        start = out.data + line * columns * pixel
        end = start + columns * pixel
        for run in loop(0, runs.shape[0] - 1):
            first, last = entry(runs.data, run), entry(runs.data, run + 1)
            _mix(across, first, mixed.value, (last - first) * channels, start + first * pixel, end)
