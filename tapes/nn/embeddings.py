"""Layers and functions that look rows up in a table."""

from typing import Any, Self, cast

import numpy as np

from tapes.core.dispatch import array_of, shape_of
from tapes.core.tables import NormalRows, Table
from tapes.core.weight import Weight
from tapes.devices import Array, as_array, check_range, to_host
from tapes.nn.bags import Bags
from tapes.nn.keyed_tables import KeyedTable
from tapes.nn.lookups import rows_of
from tapes.nn.module import Module
from tapes.nn.naming import warn
from tapes.nn.parameters import require_sizes


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """`weight[ids]`, with `Embedding`'s options. Only a sparse layer's weight is `sparse`."""
    padding_idx = _padding_row(padding_idx, _count_rows("embedding", weight, sparse))
    return rows_of("embedding", weight, input, padding_idx, max_norm, norm_type, scale_grad_by_freq)


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """What an `EmbeddingBag` with this weight and these options gives."""
    Bags.check_mode(name := "embedding_bag", mode)
    padding_idx = _padding_row(padding_idx, _count_rows(name, weight, sparse))
    bags = Bags(name, array_of(input), offsets, include_last_offset)
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq
    rows = rows_of(name, weight, bags.ids.ravel(), *options)
    return bags.pool(rows, mode, per_sample_weights, padding_idx)


def _count_rows(function: str, weight: Any, sparse: bool) -> int:
    if isinstance(weight, KeyedTable):
        raise TypeError(f"{function} cannot read a dynamic table. Call its layer.")
    if len(shape := shape_of(weight)) != 2:
        raise ValueError(f"{function} takes the ids and then a matrix, not one of shape {shape}.")
    if sparse and not isinstance(weight, Table):
        raise ValueError(f"{function}: sparse=True needs the weight of a layer with sparse=True.")
    return shape[0]


def _padding_row(padding_idx: int | None, count: int) -> int | None:
    if padding_idx is None:
        return None
    check_range(np.asarray(padding_idx), -count, count, "padding_idx")
    return padding_idx % count


class Embedding(Module):
    """`weight[ids]`. With `sparse=True` only the rows that are named move, in either direction.

    The row `padding_idx` starts at zero and gets no delta. A row whose norm exceeds `max_norm` is
    read scaled down, and gets its delta as if it were stored so. With `scale_grad_by_freq`, a row's
    delta is divided by the number of times that the call names it.
    """

    _looks_up_rows = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        padding_idx = _padding_row(padding_idx, num_embeddings)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_idx, sparse
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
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
    def from_pretrained(
        cls, embeddings: Array, freeze: bool = True, *settings: Any, **options: Any
    ) -> Self:
        """A layer over a copy of the matrix `embeddings`; the rest goes to the constructor."""
        array = to_host(as_array(embeddings))
        if array.ndim != 2:
            raise ValueError(f"from_pretrained needs a matrix, not shape {array.shape}.")
        layer = cls(len(array), array.shape[1], *settings, **{"dtype": array.dtype, **options})
        layer.load_state_dict({"weight": array})
        return layer.freeze(freeze)

    def forward(self, input: Any) -> Any:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return rows_of(type(self).__name__, self.weight, input, *options)


class EmbeddingBag(Embedding):
    """The "sum", "mean" or "max" of each bag's rows. Padding is left out; an empty bag gives 0."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: Any = np.float32,
    ) -> None:
        Bags.check_mode(self, mode)
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Each row of a matrix of ids is a bag; a flat array is cut at `offsets`."""
        bags = Bags(self, array_of(input), offsets, self.include_last_offset)
        rows = super().forward(bags.ids.ravel())
        return bags.pool(rows, self.mode, per_sample_weights, self.padding_idx)
