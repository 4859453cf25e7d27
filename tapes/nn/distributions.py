"""The initialisers behind `nn.init`. Their bits are the same on AVX2 and AVX-512 processors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapes.core.tables import NormalRows, RowInitialiser, polar_normals, random_bits, split_mix
from tapes.devices import Array
from tapes.kernels import orthonormal, product

_PANEL = 32  # columns that are made orthogonal to all earlier ones at a time
_NEGLIGIBLE = 40  # twice the log of the ratio of densities beyond which nothing is ever drawn


def _fractions(words: Array) -> Array:
    """From 0 to below 1, made of the low 24 bits."""
    return (words.astype(np.int32) & 0xFFFFFF).astype(np.float32) * 2.0**-24


@dataclass(frozen=True)
class ConstantRows(RowInitialiser):
    value: float = 0.0

    def _key(self, rng: np.random.Generator) -> None:
        """It leaves the generator alone, which tells a weight that its name does not matter."""

    def _fill(self, rows: Array, ids: Array, key: Any) -> None:
        rows[...] = self.value


@dataclass(frozen=True)
class UniformRows(RowInitialiser):
    low: float = 0.0
    high: float = 1.0

    def _fill(self, rows: Array, ids: Array, key: Any) -> None:
        fractions = _fractions(random_bits(ids, rows.shape[1], key))
        rows[...] = fractions * (self.high - self.low) + self.low


@dataclass(frozen=True)
class TruncatedRows(NormalRows):
    """Normal values from `low` to `high`. An element is drawn again until it is accepted."""

    low: float = -2.0
    high: float = 2.0

    def _fill(self, rows: Array, ids: Array, key: Any) -> None:
        bits = random_bits(ids, rows.shape[1], key).ravel()
        values, is_accepted = self._propose(bits)
        pending = np.flatnonzero(~is_accepted)
        while len(pending):
            bits[pending] = again = split_mix(bits[pending], key)
            values[pending], is_accepted = self._propose(again)
            pending = pending[~is_accepted]
        rows[...] = values.reshape(rows.shape) * self.std + self.mean
        rows.clip(self.low, self.high, rows)  # against rounding

    def _propose(self, bits: Array) -> tuple[Array, Array]:
        """Standard values, and which of them to keep."""
        low, high = ((bound - self.mean) / self.std for bound in (self.low, self.high))
        if low <= 0 <= high and high - low >= 2:  # about half of all normal values or more
            radius, angle = polar_normals(bits)
            values = radius * np.cos(angle)
            return values, (values >= low) & (values <= high)
        peak = min(max(0, low), high)
        reach = math.sqrt(peak * peak + _NEGLIGIBLE)
        low, high = max(low, -reach), min(high, reach)
        offsets = _fractions(bits) * (high - low) + (low - peak)
        density = np.exp(-offsets * (offsets / 2 + peak))  # relative to the peak's
        return offsets + peak, _fractions(bits >> 32) < density


def orthogonal(gain: float, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    """Gram-Schmidt on normal values, by panels, in kernels of our own: LAPACK's bits vary."""
    height, width = shape[0], math.prod(shape[1:])
    vectors = NormalRows()(rng, (min(height, width), max(height, width)), np.float32)
    for start in range(0, len(vectors), _PANEL):
        done, panel = vectors[:start], vectors[start : start + _PANEL]
        for _ in range(2 if start else 1):  # again, for what rounding left
            if start:
                panel -= product.cpu(product.cpu(panel, done.T), done)
            found = orthonormal.cpu(panel.T.copy()).T.copy()
            # Each keeps its direction, which makes all orthogonal matrices equally likely.
            panel[...] = np.where((found * panel).sum(axis=1, keepdims=True) < 0, -found, found)
    return (vectors if height <= width else vectors.T).astype(dtype).reshape(shape) * gain


def identity(groups: int, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    """A matrix, or the filters of a convolution, that pass each group's inputs on unchanged."""
    outputs, inputs, *window = shape
    values: Array = np.zeros(shape, dtype)
    middle = values[(..., *(size // 2 for size in window))]
    middle[...] = np.tile(np.eye(outputs // groups, inputs, dtype=dtype), (groups, 1))
    return values
