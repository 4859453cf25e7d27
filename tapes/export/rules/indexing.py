"""Reading and assigning by NumPy's indices."""

import math
import operator
from typing import Any

import numpy as np

from tapes.export.graph import Graph, RefusalError, Tensor
from tapes.export.rules.arrays import reshaped
from tapes.export.rules.registry import formula, rule

_END = 2**63 - 1


@rule("getitem", operator.getitem)
def _getitem(graph: Graph, out: Tensor, x: Any, key: Any, may_repeat: bool = False) -> str:
    return _select(graph, graph.name_of(x), x.ndim, key)


def _select(graph: Graph, name: str, rank: int, key: Any) -> str:
    parts = [each for part in (key if type(key) is tuple else [key]) for each in _indices(part)]
    places = [place for place, part in enumerate(parts) if _is_index(part)]
    are_adjacent = bool(places) and places[-1] - places[0] < len(places)
    skipped = [slice(None)] * (rank - sum(part is not None and part is not ... for part in parts))
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = skipped

    if new := [axis for axis, part in enumerate(parts) if part is None]:
        name = graph.add("Unsqueeze", name, new)
    cuts = {i: part for i, part in enumerate(parts) if type(part) is slice and part != slice(None)}
    if cuts:
        starts, stops, steps = map(list, zip(*map(_bounds, cuts.values()), strict=True))
        name = graph.add("Slice", name, starts, stops, list(cuts), steps)
    indices = {axis: part for axis, part in enumerate(parts) if _is_index(part)}
    if len(indices) == 1 or not any(index.ndim for index in indices.values()):
        for axis, index in reversed(indices.items()):
            name = graph.add("Gather", name, graph.name_of(index, np.int64), axis=axis)
        return name
    return _gather_together(graph, name, len(parts), indices, are_adjacent)


def _gather_together(
    graph: Graph, name: str, rank: int, indices: dict[int, Any], are_adjacent: bool
) -> str:
    """Several indices broadcast. Their axes come first, unless they stood side by side."""
    shape = list(np.broadcast_shapes(*(index.shape for index in indices.values())))
    spread = [graph.add("Expand", graph.name_of(x, np.int64), shape) for x in indices.values()]
    points = graph.add("Concat", *(graph.add("Unsqueeze", x, [-1]) for x in spread), axis=-1)
    others = [axis for axis in range(rank) if axis not in indices]
    found = graph.add("GatherND", graph.add("Transpose", name, perm=[*indices, *others]), points)
    order = list(range(len(shape), len(shape) + len(others)))
    first = min(indices) if are_adjacent else 0
    return graph.add("Transpose", found, perm=[*order[:first], *range(len(shape)), *order[first:]])


def _indices(part: Any) -> list[Any]:
    """A part of a key with arrays for its numbers and lists, and a mask as its places."""
    if not _is_index(part):
        return [part]
    if type(part) is Tensor:
        if part.dtype == bool:
            raise RefusalError("selects by a mask, so a size follows the values; use np.where")
        return [part]
    index = np.asarray(part)
    return list(index.nonzero()) if index.dtype == bool else [index]


def _is_index(part: Any) -> bool:
    return part is not None and part is not ... and type(part) is not slice


def _bounds(cut: slice) -> tuple[int, int, int]:
    step = 1 if cut.step is None else operator.index(cut.step)
    start, stop = (0, _END) if step > 0 else (-1, -_END - 1)
    start = start if cut.start is None else operator.index(cut.start)
    return start, stop if cut.stop is None else operator.index(cut.stop), step


@rule(operator.setitem)
def _setitem(graph: Graph, out: Tensor, x: Any, key: Any, value: Any) -> Any:
    if type(key) is Tensor and key.dtype == bool:
        return NotImplemented
    numbered = np.arange(math.prod(x.shape)).reshape(x.shape)
    places = _select(graph, graph.name_of(numbered), x.ndim, key)
    values = graph.add("Expand", graph.name_of(value, out.dtype), graph.add("Shape", places))
    flat = [graph.add("Reshape", each, [-1]) for each in (x, places, values)]
    return reshaped(graph, graph.add("ScatterElements", *flat), out.shape)


@formula(operator.setitem)
def _assign_where(x: Any, mask: Any, value: Any) -> Any:
    if np.ndim(value) > x.ndim - mask.ndim:
        raise RefusalError("assigns through a mask, so a size follows the values; use np.where")
    return np.where(mask[(..., *[None] * (x.ndim - mask.ndim))], value, x)
