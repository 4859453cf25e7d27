"""Embeddings, bags, and the keys of dynamic tables."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tapes.devices.recording import recorded
from tapes.export.graph import Graph, RefusalError, Tensor, is_text, working_dtype
from tapes.export.rules.registry import rule
from tapes.kernels.rows import argmax_by_id
from tapes.nn import DynamicEmbedding
from tapes.nn.bags import bag_of_each_id
from tapes.nn.keyed_tables import KeyedTable
from tapes.nn.keys import MISSING, keys_of
from tapes.nn.lookups import checked_ids

_TEXT_ADVICE = (
    "Give all the texts, with texts= or --data; or let the ONNX model take their keys, with "
    "integers in the example or with --text-as-keys"
)


class Tables:
    """What an export stores for each dynamic table, worked out once for all its traces.

    State: the texts that may be ids, which are read only if a table is given text.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts
        self.rows = functools.cache(self._rows)
        self.places = functools.cache(self._places)

    @staticmethod
    def _rows(table: KeyedTable) -> np.ndarray:
        """With a last row of zeros, for the keys that have none."""
        return np.concatenate([table.value, np.zeros((1, table.shape[1]), table.dtype)])

    @functools.cached_property
    def _texts_and_keys(self) -> tuple[np.ndarray, np.ndarray]:
        try:
            texts = np.array(sorted({"", *map(str, self._texts)}), object)
        except (OSError, ValueError) as error:
            raise RefusalError(
                f"cannot read the text of its ids: {error} {_TEXT_ADVICE}"
            ) from error
        return texts, keys_of(texts)

    def _places(self, table: KeyedTable, by_text: bool) -> tuple[np.ndarray, np.ndarray]:
        """The keys, or the texts that hash to them, and the row of each."""
        if not by_text:
            return np.asarray(table.keys), np.arange(len(table))
        texts, keys = self._texts_and_keys
        if keys[0] not in table.keys:  # ONNX has no missing text, so the empty one stands for it
            keys = np.append(MISSING, keys[1:])
        is_found, places = table._find(keys)
        if absent := len(table) - len(np.unique(places)):
            raise RefusalError(
                f"gives text to a dynamic table, {table.name!r}. That keeps only the hashes of its "
                f"ids, and the text of {absent:,} of its {len(table):,} is unknown (an empty text "
                f"and a missing one cannot both be ids). {_TEXT_ADVICE}"
            )
        return texts[is_found], places


@recorded
def translate(texts: np.ndarray, known: np.ndarray, codes: np.ndarray, default: int) -> np.ndarray:
    """Each text's code, as one step of a trace."""
    code_of = dict(zip(known.tolist(), codes.tolist(), strict=True))
    found = [code_of.get(text, default) for text in texts.ravel().tolist()]
    return np.array(found, np.int64).reshape(texts.shape)


@rule(translate)
def _translate(graph: Graph, out: Any, ids: Any, known: Any, codes: Any, default: int) -> str:
    if not len(known):  # which LabelEncoder refuses
        known, codes = np.array(["" if is_text(known.dtype) else 0]), np.array([default])
    tensors = {"keys_tensor": known, "values_tensor": codes, "default_tensor": np.array([default])}
    return graph.add("LabelEncoder", ids, **tensors)


@rule(checked_ids)
def _checked(graph: Graph, out: Any, ids: Tensor, count: int, title: str = "") -> str:
    """Gather refuses an id that is too large, but would count a negative one from the end."""
    name = graph.name_of(ids, np.int64)
    return graph.add("Where", graph.add("Less", name, 0), count, name)


@rule("take_rows")
def _take_rows(graph: Graph, out: Tensor, table: Any, ids: Any, frozen_row: Any = None) -> str:
    return graph.add("Gather", table, graph.name_of(ids, np.int64))


@rule("look_up")
def _look_up(graph: Graph, out: Any, table: None, ids: Any, *, fetch: Any, **unused: Any) -> str:
    layer = fetch.__self__
    if not isinstance(layer, DynamicEmbedding):
        return graph.add("Gather", layer.weight.value, _checked(graph, out, ids, len(layer.weight)))
    if layer.training and layer.weight.is_trainable:
        raise RefusalError("reads a dynamic table in training mode; call the model's eval() first")
    by_text = is_text(ids.dtype)
    keys = graph.name_of(ids, None if by_text else np.int64)
    if ids.dtype.kind == "f":
        keys = graph.add("Where", graph.add("IsNaN", ids), MISSING, keys)
    known, rows = graph.tables.places(layer.weight, by_text)
    places = _translate(graph, out, keys, known, rows, len(layer.weight))
    return graph.add("Gather", graph.tables.rows(layer.weight), places)


@rule("look_up_bags")
def _look_up_bags(
    graph: Graph, out: Tensor, table: None, ids: Any, offsets: Any, *, fetch: Any, **unused: Any
) -> str:
    rows, (length,) = _look_up(graph, out, table, ids, fetch=fetch), ids.shape
    bags = _cut(graph, out, "", length, offsets)
    sums = _scatter(graph, np.zeros(out.shape, out.dtype), bags, rows, "add")
    if fetch.__self__.mode == "sum":
        return sums
    zeros, ones = np.zeros((out.shape[0], 1), out.dtype), np.ones((length, 1), out.dtype)
    sizes = graph.add("Max", _scatter(graph, zeros, bags, ones, "add"), out.dtype.type(1))
    return graph.add("Div", sums, sizes)


@rule(bag_of_each_id)
def _cut(graph: Graph, out: Any, layer: str, length: int, offsets: Any) -> str:
    """An id's bag is one less than the number of bags that start at or before it."""
    zeros, ones = np.zeros(length + 1, np.int64), np.ones(offsets.shape, np.int64)
    starts = graph.name_of(offsets, np.int64)
    counts = graph.add("ScatterElements", zeros, starts, ones, reduction="add")
    return graph.add("Sub", graph.add("CumSum", graph.add("Slice", counts, [0], [-1]), 0), 1)


def _scatter(graph: Graph, start: np.ndarray, ids: Any, rows: Any, reduction: str) -> str:
    """Reduce rows by their ids. onnxruntime's ScatterND would race on repeated ones."""
    places = graph.add("Expand", graph.add("Unsqueeze", ids, [1]), [1, start.shape[1]])
    return graph.add("ScatterElements", start, places, rows, reduction=reduction)


@rule("sum_by_id")
def _sum_by_id(graph: Graph, out: Tensor, rows: Any, ids: Any, *, count: int) -> str:
    working = working_dtype("ScatterElements", out.dtype)
    sums = _scatter(graph, np.zeros(out.shape, working), ids, graph.name_of(rows, working), "add")
    return graph.cast(sums, working, out.dtype)


@rule(argmax_by_id)
def _argmax_by_id(graph: Graph, out: Tensor, rows: Any, ids: Any, count: int) -> str:
    working, length = working_dtype("ScatterElements", rows.dtype), rows.shape[0]
    values = graph.name_of(rows, working)
    maxima = _scatter(graph, np.full(out.shape, -np.inf, working), ids, values, "max")
    wins = graph.add("Equal", values, graph.add("Gather", maxima, ids))
    places = graph.add("Where", wins, np.arange(length)[:, None], -1)
    # Any winner has the same value. An empty bag gets -1, which is the caller's row of zeros.
    winners = _scatter(graph, np.full(out.shape, -1), ids, places, "max")
    return graph.cast(winners, np.int64, out.dtype)
