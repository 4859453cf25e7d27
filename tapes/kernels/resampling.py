"""Linear maps along each spatial axis of channels-last maps. They interpolate, and they pad."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.devices import Array, ArrayModule, array_module, to_device
from tapes.kernels.routine import Routine


class Taps:
    """A sparse matrix for one axis: each of `count` outputs is a weighted sum of `length` inputs.

    Its entries are `targets`, `sources` and `weights`, in order of target. Those of output `i` are
    from `starts[i]` to `starts[i + 1]`. Tables are cached by identity, so keep and reuse a matrix.
    """

    def __init__(self, count: int, length: int, targets: Any, sources: Any, weights: Any) -> None:
        """The entries are broadcast. Those with no weight, or a source outside, are left out."""
        targets, sources, weights = map(np.ravel, np.broadcast_arrays(targets, sources, weights))
        kept = np.flatnonzero((weights != 0) & (sources >= 0) & (sources < length))
        kept = kept[np.argsort(targets[kept], kind="stable")]
        self.count, self.length, self.weights = count, length, weights[kept].astype(np.float64)
        self.targets, self.sources = targets[kept].astype(np.int64), sources[kept].astype(np.int64)
        self.starts = np.searchsorted(self.targets, np.arange(count + 1))
        self.only_picks = np.array_equal(self.targets, np.arange(count)) and all(self.weights == 1)

    @classmethod
    def by_output(cls, length: int, sources: Array, weights: Any = 1) -> Taps:
        """From a row of sources, or a single one, for each output."""
        targets = np.arange(len(sources)).reshape(-1, *[1] * (sources.ndim - 1))
        return cls(len(sources), length, targets, sources, weights)

    @functools.cached_property
    def transposed(self) -> Taps:
        return Taps(self.length, self.count, self.sources, self.targets, self.weights)

    @functools.cached_property
    def is_identity(self) -> bool:
        return self.only_picks and np.array_equal(self.sources, np.arange(self.length))


@functools.lru_cache(256)
def _terms(taps: Taps, xp: ArrayModule, dtype: Any) -> tuple[Array, Array]:
    """Sources and weights on a device, with a row for the first term of each output, and so on.

    An output that has fewer terms reads a zero, which stands after the inputs.
    """
    places = np.arange(len(taps.targets)) - taps.starts[taps.targets], taps.targets
    shape = places[0].max(initial=0) + 1, taps.count
    sources, weights = np.full(shape, taps.length), np.zeros(shape, dtype)
    sources[places], weights[places] = taps.sources, taps.weights
    return to_device(sources, xp), to_device(weights, xp)


@Routine
def resample(maps: Array, axes: tuple[Taps, ...]) -> Array:
    """Apply a matrix along each axis of `(N, ..., C)` between the first and the last."""
    return resample_from(1, maps, axes)


def resample_from(first: int, maps: Array, axes: Sequence[Taps]) -> Array:
    """The matrices go along the axes from `first` on."""
    xp, given = array_module(maps), maps
    for axis, taps in enumerate(axes, first):
        if taps.is_identity:
            continue
        sources, weights = _terms(taps, xp, np.result_type(given.dtype, np.float32))
        if taps.only_picks:
            maps = maps.take(sources[0], axis)
            continue
        if len(taps.sources) < sources.size:
            zero = xp.zeros((*maps.shape[:axis], 1, *maps.shape[axis + 1 :]), maps.dtype)
            maps = np.concatenate([maps, zero], axis)
        weights = weights.reshape(*weights.shape, *[1] * (maps.ndim - axis - 1))
        terms = (maps.take(sources[k], axis) * weights[k] for k in range(len(sources)))
        maps = sum(terms, next(terms))
    return maps.astype(given.dtype, copy=maps is given)
