"""Embeddings keyed by raw ids or text, whose tables grow as keys are seen."""

import math
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of
from tapes.devices import Array, array_module, to_device
from tapes.kernels.keys import distinct_keys
from tapes.nn.bags import Bags
from tapes.nn.keyed_tables import KeyedTable, Retention
from tapes.nn.keys import keys_of
from tapes.nn.module import Module
from tapes.nn.parameters import require_sizes
from tapes.ops.rows import look_up, look_up_bags


class DynamicEmbedding(Module):
    """A row for each distinct 64-bit integer or text, and one for a missing value.

    A row starts from normal values that follow from the seed, the layer's name and the key. A key
    reads zeros until it has been seen `min_count` times, and in evaluation if it has no row. It
    loses its row after `steps_to_live` steps unseen, or as one of the longest unseen when the
    table would pass `max_rows`.
    """

    weight: KeyedTable
    _looks_up_rows = True

    def __init__(
        self,
        embedding_dim: int,
        *,
        std: float = 0.01,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        limits = {"steps_to_live": steps_to_live, "max_rows": max_rows}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        require_sizes(self, embedding_dim=embedding_dim, min_count=min_count, **given)
        if not isinstance(std, Real) or not 0 <= float(std) < math.inf:
            raise ValueError(f"{type(self).__name__}: std must be a number from 0, not {std!r}.")
        retention = Retention(int(min_count), **{name: int(x) for name, x in given.items()})
        self.embedding_dim = embedding_dim
        self.weight = KeyedTable(int(embedding_dim), float(std), retention)

    @property
    def keys(self) -> np.ndarray:
        """The keys that have a row, rising. `weight.data` holds their rows in that order."""
        return self.weight.keys

    def forward(self, input: Any) -> Any:
        if isinstance(input, tuple) and hasattr(input, "offsets"):
            raise TypeError(f"{self._title} was given a list column. Use a DynamicEmbeddingBag.")
        options = {"fetch": self._fetch, "frozen_row": None, "counts": self._is_counted}
        return look_up(self.weight, _ids(input), **options)

    @property
    def _is_counted(self) -> bool:
        return self.weight.source is not None and self.weight.retention.counts_keys

    def _fetch(self, ids: Array) -> tuple[Array, Array, Array]:
        try:
            keys = keys_of(ids)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._title}: {error}") from None
        unique, inverse = distinct_keys(keys.ravel())
        rows = self.weight.read(unique, self.training and self.weight.is_trainable)
        xp = array_module(ids, rows)
        return unique, to_device(rows, xp), to_device(inverse, xp).reshape(ids.shape)

    @property
    def _title(self) -> str:
        return f"{type(self).__name__} {self.weight.name!r}"


class DynamicEmbeddingBag(DynamicEmbedding):
    """The "sum", "mean" or "max" of the rows of each bag's keys. An empty bag gives 0."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        std: float = 0.01,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_rows: int | None = None,
        mode: str = "mean",
    ) -> None:
        Bags.check_mode(self, mode)
        limits = {"steps_to_live": steps_to_live, "max_rows": max_rows}
        super().__init__(embedding_dim, std=std, min_count=min_count, **limits)
        self.mode = mode

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Each list, or row of a matrix, is a bag. Flat ids are cut at `offsets`, or by a pair."""
        if isinstance(input, tuple) and len(input) == 2 and offsets is None:
            input, offsets = input
        elif offsets is None:
            input, offsets = _flatten_lists(_ids(input))
        if offsets is not None and self.mode != "max" and per_sample_weights is None:
            options = {"fetch": self._fetch, "cut": self._cut, "counts": self._is_counted}
            return look_up_bags(self.weight, _ids(input), _as_array(offsets), **options)
        bags = Bags(self, _ids(input), offsets)
        return bags.pool(super().forward(bags.ids.ravel()), self.mode, per_sample_weights)

    def _cut(self, ids: Array, offsets: Array) -> tuple[Array, Array]:
        bags, count = Bags(self, ids, offsets).cut(np)
        sizes = np.bincount(bags, minlength=count) if self.mode == "mean" else np.ones(count)
        return bags, np.maximum(sizes, 1).astype(np.float32)[:, None]


def _as_array(input: Any) -> Array:
    """Without a look at its shape or dtype, which would tie a trace to the number of ids."""
    return input if isinstance(input, np.ndarray) else array_of(input)


def _ids(input: Any) -> Array:
    """NumPy would make text of the numbers in a list with text, and floats of some integers."""
    return np.array(input, object) if isinstance(input, list | tuple) else _as_array(input)


def _flatten_lists(ids: Array) -> tuple[Array, Array | None]:
    """Lists of any length, as pandas holds them, become ids and offsets. A missing one is empty."""
    if ids.ndim != 1 or ids.dtype != object:
        return ids, None
    lists = [() if _is_missing(each) else each for each in ids.tolist()]
    if not all(isinstance(each, list | tuple | np.ndarray) for each in lists):
        return ids, None
    lengths = np.fromiter(map(len, lists), np.int64)
    return np.fromiter(chain.from_iterable(lists), object), lengths.cumsum() - lengths


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and math.isnan(item))
