"""A weight that is read and updated by row, and need never exist as one array."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tapes.core.weight import Weight, seed_for
from tapes.devices import Array, array_module, to_device, to_host

_CHUNK = 1 << 15  # elements drawn at a time, so that the temporaries stay in cache


@dataclass(frozen=True)
class RowInitialiser:
    """An initialiser of rows, each a function of its id, whatever else is drawn."""

    zero_row: int | None = None

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
        ids = np.arange(shape[0] if shape else 1)
        return self.rows(rng, ids, math.prod(shape[1:]), dtype).reshape(shape)

    def rows(self, rng: np.random.Generator, ids: Array, width: int, dtype: Any) -> Array:
        key, rows = self._key(rng), np.empty((len(ids), width), dtype)
        step = max(1, _CHUNK // max(width, 1))
        for start in range(0, len(ids), step):
            self._fill(rows[start : start + step], ids[start : start + step], key)
        if self.zero_row is not None:
            rows[ids == self.zero_row] = 0
        return rows

    def _key(self, rng: np.random.Generator) -> Any:
        return rng.integers(1 << 64, dtype=np.uint64)

    def _fill(self, rows: Array, ids: Array, key: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class NormalRows(RowInitialiser):
    mean: float = 0.0
    std: float = 1.0

    def _fill(self, rows: Array, ids: Array, key: Any) -> None:
        pairs = (rows.shape[1] + 1) // 2
        radius, angle = polar_normals(random_bits(ids, pairs, key))
        rows[:, :pairs] = radius * np.cos(angle)
        rows[:, pairs:] = (radius * np.sin(angle))[:, : rows.shape[1] - pairs]
        if (self.mean, self.std) != (0, 1):
            rows *= self.std
            rows += self.mean


def random_bits(ids: Array, count: int, key: Any) -> Array:
    """`count` uint64s for each id."""
    return split_mix(
        ids[:, None].astype(np.uint64) * count + np.arange(count, dtype=np.uint64), key
    )


def split_mix(counters: Array, key: Any) -> Array:
    """Outputs number `counters` of the SplitMix64 generator that starts from `key`."""
    bits = counters * 0x9E3779B97F4A7C15 + key
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> shift
        bits *= multiplier
    return bits ^ (bits >> 31)


def polar_normals(bits: Array) -> tuple[Array, Array]:
    """Box and Muller's pair of normals from 64 bits, as a radius and an angle."""
    uniform = ((bits >> 33).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-31
    angle = bits.astype(np.int32).astype(np.float32) * (np.pi * 2.0**-31)
    return np.sqrt(-2 * np.log(uniform)), angle


class Table(Weight):
    """The weight of a sparse embedding. Its delta is `SparseRows`."""

    is_sparse = True
    source: Callable[[Array], Array] | None = None
    """From sorted, unique ids to their current rows, on the host. A run sets it."""
    _instead = ", or build the layer with sparse=False"  # for one who needs it whole
    _was_dense = False  # a plain `Weight`, until a sparse layer was given it

    @property
    def data(self) -> Array:
        if self.source is not None:
            raise TypeError(
                f"The sparse table {self.name!r} lives on the servers, so it cannot be used as a "
                f"whole. Look rows up through its layer{self._instead}."
            )
        return super().data

    @data.setter
    def data(self, array: Array) -> None:
        vars(Weight)["data"].fset(self, array)

    def rows(self, ids: Array) -> Array:
        """The current rows for these sorted, unique host ids."""
        if self.source is not None:
            return self.source(ids)
        if self._data is not None or not isinstance(self._initialiser, RowInitialiser):
            data = self.value
            return data.take(to_device(ids, array_module(data)), axis=0)
        self._read_as = self._local_name
        return self._draw_rows(0, self._read_as, ids)

    def initial_lookup(self, seed: int, name: str) -> Callable[[Array], Array]:
        """From ids to `initial(seed, name)[ids]`, without building the table."""
        if self.is_given:
            return to_host(self._data).__getitem__
        if not isinstance(self._initialiser, RowInitialiser):
            return self.initial(seed, name).__getitem__
        return partial(self._draw_rows, *self._stream(seed, name))

    def _first_value(self) -> float:
        if self._data is None and isinstance(self._initialiser, RowInitialiser):
            return float(self._draw_rows(0, self._local_name, [0]).item(0))
        return float((self.value if self._data is None else self._data).item(0))

    def _draw_rows(self, seed: int, name: str, ids: Array) -> Array:
        assert isinstance(self._initialiser, RowInitialiser)
        rng = np.random.default_rng(seed_for(seed, name))
        return self._initialiser.rows(rng, np.asarray(ids, np.int64), self.shape[1], self.dtype)
