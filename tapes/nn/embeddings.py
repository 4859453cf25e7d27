"""Layers that look rows up in a table."""

from typing import Any, Self, cast

import numpy as np

from tapes.core.dispatch import array_of
from tapes.core.tables import NormalRows, Table
from tapes.core.weight import Weight
from tapes.devices import (
    Array,
    ArrayModule,
    array_module,
    as_array,
    check_range,
    from_tensor,
    on_host,
    to_device,
    to_host,
)
from tapes.devices.recording import recorded
from tapes.kernels.rows import argmax_by_id, distinct
from tapes.nn.module import Module
from tapes.nn.naming import warn
from tapes.nn.parameters import require_sizes
from tapes.ops.rows import look_up, sum_by_id, take_rows

_argmax_by_id = recorded(argmax_by_id)


class Embedding(Module):
    """`weight[ids]`. With `sparse=True` only the rows that are named move, in either direction.

    The row `padding_idx` starts at zero and gets no delta.
    """

    _looks_up_rows = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None:
            check_range(np.asarray(padding_idx), -num_embeddings, num_embeddings, "padding_idx")
            padding_idx %= num_embeddings
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        shape = num_embeddings, embedding_dim
        self.weight = (Table if sparse else Weight).lazy(shape, NormalRows(padding_idx), dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and vars(self).get("sparse") and isinstance(value, Weight):
            if type(value) is Weight:
                table = cast(Table, value)  # changed in place, as the caller may hold on to it
                table.__class__, table._was_dense = Table, True
            elif not isinstance(value, Table):
                warn(
                    f"A {type(value).__name__} cannot be a sparse table, so this layer gets dense "
                    "deltas. Assign a tapes.Weight, or build the layer with sparse=False."
                )
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(cls, embeddings: Array, freeze: bool = True, **options: Any) -> Self:
        """A layer over a copy of the matrix `embeddings`; `options` go to the constructor."""
        array = to_host(as_array(embeddings))
        if array.ndim != 2:
            raise ValueError(f"from_pretrained needs a matrix, not shape {array.shape}.")
        layer = cls(len(array), array.shape[1], **{"dtype": array.dtype, **options})
        layer.load_state_dict({"weight": array})
        return layer.freeze(freeze)

    def forward(self, input: Any) -> Any:
        ids = array_of(input)
        if isinstance(self.weight, Table):
            return look_up(self.weight, ids, fetch=self._fetch, frozen_row=self.padding_idx)
        return take_rows(self.weight, self._checked(ids), frozen_row=self.padding_idx)

    def _fetch(self, ids: Array) -> tuple[Array, Array, Array]:
        """From a sparse table: the distinct ids, their rows, and each id's place among those."""
        table = cast(Table, self.weight)
        unique, inverse = self._distinct(self._integers(ids).ravel())
        rows = table.rows(unique) if len(unique) else np.empty((0, table.shape[1]), table.dtype)
        xp = array_module(ids, rows)
        return unique, to_device(rows, xp), to_device(inverse, xp).reshape(ids.shape)

    def _distinct(self, ids: Array) -> tuple[Array, Array]:
        """The checked ids in order and once each, on the host; and each id's place among those."""
        if on_host(ids):
            return distinct(self._checked(ids), len(self.weight))
        unique, inverse = array_module(ids).unique(ids, return_inverse=True)
        return self._checked(to_host(unique)), inverse

    @recorded
    def _checked(self, ids: Array) -> Array:
        """The ids as a private int64 array."""
        check_range(self._integers(ids), 0, len(self.weight), f"{self._title}: id")
        return ids.astype(np.int64)

    def _integers(self, ids: Array) -> Array:
        if ids.dtype.kind not in "iu" and ids.size:
            flat = to_host(ids).ravel()
            culprit = flat[np.argmax(flat != np.round(flat)) if ids.dtype.kind == "f" else 0]
            raise TypeError(
                f"{self._title}: id {culprit} is {ids.dtype}, not an integer. Keep ids in an "
                "integer column, or convert them with .astype(np.int64)."
            )
        return ids

    @property
    def _title(self) -> str:
        name = getattr(self.weight, "name", "weight")
        return f"{type(self).__name__} {name!r} of shape {self.weight.shape}"


class EmbeddingBag(Embedding):
    """The "sum", "mean" or "max" of each bag's rows. Padding is left out; an empty bag gives 0."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: Any = np.float32,
    ) -> None:
        Bags.check_mode(self, mode)
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Each row of a matrix of ids is a bag; a flat array is cut at `offsets`."""
        bags = Bags(self, array_of(input), offsets, self.include_last_offset)
        rows = super().forward(bags.ids.ravel())
        return bags.pool(rows, self.mode, per_sample_weights, self.padding_idx)


class Bags:
    """The input of a bag layer: a matrix of ids, or flat ids and where each bag starts."""

    def __init__(self, layer: Module, ids: Array, offsets: Any, has_end: bool = False) -> None:
        self.ids, self._offsets, self._has_end = ids, offsets, has_end
        self._layer = type(layer).__name__
        if ids.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"{self._layer} takes a matrix of ids, or flat ids with offsets; not shape "
                f"{ids.shape} {'without' if offsets is None else 'with'} offsets."
            )

    @staticmethod
    def check_mode(layer: Module, mode: str) -> None:
        if mode not in ("sum", "mean", "max"):
            kind = type(layer).__name__
            raise ValueError(f"{kind}: mode must be 'sum', 'mean' or 'max', not {mode!r}.")

    def cut(self, xp: ArrayModule) -> tuple[Array, int]:
        """The bag of each id, and the number of bags."""
        if self._offsets is None:
            return xp.arange(len(self.ids)).repeat(self.ids.shape[1]), len(self.ids)
        offsets = to_host(array_of(self._offsets))
        bags = to_device(bag_of_each_id(self._layer, len(self.ids), offsets), xp)
        return bags, max(len(offsets) - self._has_end, 0)

    def pool(self, rows: Any, mode: str, weights: Any, padding: int | None = None) -> Any:
        """Reduce `rows`, one for each id, to one for each bag."""
        ids, xp = self.ids, array_module(array_of(rows))
        if weights is not None:
            if mode != "sum" or np.shape(weights) != ids.shape:
                raise ValueError(
                    f"{self._layer}: per_sample_weights need mode='sum' and the ids' shape "
                    f"{ids.shape}, not {mode!r} and {np.shape(weights)}."
                )
            scales = np.reshape(from_tensor(weights), (-1, 1)).astype(rows.dtype)
            rows = rows * (to_device(scales, xp) if isinstance(scales, np.ndarray) else scales)

        bags, count = self.cut(xp)
        if padding is not None:  # padding goes to one more bag, which is dropped
            bags = xp.where(to_device(ids, xp).ravel() == padding, count, bags)
        return _reduce_bags(rows, bags, count + 1, mode)[:count]


@recorded
def bag_of_each_id(layer: str, length: int, offsets: Array) -> Array:
    """The bag of each id."""
    if offsets.ndim == 1 and offsets.dtype.kind in "iu":
        edges = np.append(offsets.astype(np.int64), length)
        if edges[0] == 0 and (sizes := np.diff(edges)).min(initial=0) == 0:
            return np.arange(len(offsets)).repeat(sizes)
    raise ValueError(
        f"{layer}: offsets must be integers that rise from 0 to at most the number of "
        f"ids, {length}; not {offsets}."
    )


def _reduce_bags(rows: Any, bags: Array, count: int, mode: str) -> Any:
    x = array_of(rows)
    xp = array_module(x)
    if mode == "max":
        return _bag_maxima(rows, bags, count)
    sums = sum_by_id(rows, bags, count=count)
    if mode == "sum":
        return sums
    return sums / xp.maximum(sum_by_id(xp.ones((len(x), 1), x.dtype), bags, count=count), 1)


def _bag_maxima(rows: Any, bags: Array, count: int) -> Any:
    x = array_of(rows)
    xp, width = array_module(x), x.shape[1]
    padded = np.concatenate([rows, xp.zeros((1, width), x.dtype)])
    return padded[_argmax_by_id(x, bags, count), xp.arange(width)]
