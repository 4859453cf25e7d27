"""Freeing the first axis, and the lengths of padded inputs.

A trace has its batch size baked in wherever Python read a shape. So the model is converted at three
sizes. The graphs must have the same nodes, and each constant that differs between them is replaced
by nodes that compute it from the inputs' shapes: two sizes give a straight line, which the third
must be on.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tapes.export.examples import BATCH
from tapes.export.graph import Graph, Node, RefusalError

Places = Mapping[str, tuple[str, int]]
"""For each free axis, an input that has it, and where in its shape."""

_LOOPS = (
    "runs other operations for another batch size, as a loop over the first axis does. A recurrent "
    "layer needs batch_first=True. It and an adaptive pool also need a fixed length"
)
_UNKNOWN = (
    "uses a constant that changes with the batch size or from call to call, or with a freed "
    "length, and is not a multiple of a length, a range or equal rows. Compute it from the inputs. "
    "Strides, adaptive pools, interpolation, and padding with anything but a constant need a "
    "fixed length"
)


def free_axes(
    graphs: Sequence[Graph], sizes: Sequence[Mapping[str, int]], inputs: Places
) -> tuple[Graph, set[str]]:
    """The first graph, made to fit any sizes; and the axes that cannot pass their third size."""
    for first, *others in zip_longest(*(graph.nodes for graph in graphs)):
        if first is None or not all(other and _is_same(first, other) for other in others):
            raise RefusalError(_LOOPS, next(filter(None, [first, *others])).line)
    graph, lengths = graphs[0], _Lengths(graphs[0], sizes, inputs)
    nodes, graph.nodes = graph.nodes, []
    versions = {name: [each.constants[name] for each in graphs] for name in graph.constants}
    varying = {name: arrays for name, arrays in versions.items() if not _are_equal(arrays)}
    for node in nodes:
        graph.line = node.line
        if node.op == "Reshape" and node.inputs[1] in varying:
            node = _with_inferred_axis(graph, node, varying[node.inputs[1]])
        names = [lengths.compute(varying[x]) if x in varying else x for x in node.inputs]
        graph.nodes.append(node._replace(inputs=names))
    return graph, lengths.bounded


def _is_same(one: Node, other: Node) -> bool:
    if one[:3] != other[:3] or one.attributes.keys() != other.attributes.keys():
        return False
    return all(_are_equal([x, other.attributes[name]]) for name, x in one.attributes.items())


def _are_equal(arrays: Sequence[Any]) -> bool:
    first, *others = arrays
    has_nan = np.asarray(first).dtype.kind == "f"
    return all(other is first or np.array_equal(first, other, has_nan) for other in others)


def _with_inferred_axis(graph: Graph, node: Node, shapes: list[np.ndarray]) -> Node:
    """A -1 in the place of a shape's one free length saves the nodes that would compute it."""
    is_free = np.ptp(shapes, axis=0) > 0
    if is_free.sum() > 1 or not shapes[0].all():
        return node
    return node._replace(inputs=[node.inputs[0], graph.name_of(np.where(is_free, -1, shapes[0]))])


class _Lengths:
    """Adds the nodes for a varying constant. State: the names of those computed so far, and the
    axes that are `bounded` by a stored constant.
    """

    def __init__(self, graph: Graph, sizes: Sequence[Mapping[str, int]], inputs: Places) -> None:
        self.bounded: set[str] = set()
        self._graph, self._inputs = graph, inputs
        self._sizes = {axis: [each[axis] for each in sizes] for axis in sizes[0]}
        self._padded = [axis for axis, (_, place) in inputs.items() if place]
        self._made: dict[Any, str] = {}

    def compute(self, arrays: Sequence[np.ndarray]) -> str:
        if len({array.shape for array in arrays}) == 1:
            name = self._line(arrays)
        elif len({array.ndim for array in arrays}) == 1:
            name = self._equal_rows(arrays) or self._range(arrays) or self._prefix(arrays)
        else:
            name = None
        if name is None:
            raise RefusalError(_UNKNOWN, self._graph.line)
        return name

    def _line(self, arrays: Sequence[Any]) -> str | None:
        """For constants whose every element is `slope * length + offset`, of one of the axes, or a
        multiple of the batch size times a padded length.
        """
        values = np.array(arrays)
        if values.dtype.kind not in "iuf":
            return None
        if (key := (values.dtype, values.shape, values.tobytes())) in self._made:
            return self._made[key]
        graph, wide = self._graph, values.astype(np.float64 if values.dtype.kind == "f" else int)
        offsets, terms, is_explained = wide[0], [], (wide == wide[0]).all(axis=0)
        for axis in self._padded:
            areas = np.multiply(self._sizes[BATCH], self._sizes[axis])
            slopes = wide[0] // areas[0]
            fits = (np.multiply.outer(areas, slopes) == wide).all(axis=0) & ~is_explained
            if fits.any():
                offsets, is_explained = np.where(fits, 0, offsets), is_explained | fits
                area = graph.add("Mul", self._length(BATCH), self._length(axis))
                area = graph.cast(area, np.int64, wide.dtype)
                terms.append(graph.add("Mul", area, np.where(fits, slopes, 0)))
        for axis, (first, _, third) in self._sizes.items():  # the second is one above the first
            slopes = wide[1] - wide[0]
            fits = np.isclose(wide[2] - wide[0], slopes * (third - first), 1e-5, 0) & ~is_explained
            if fits.any():
                slopes, is_explained = np.where(fits, slopes, 0), is_explained | fits
                offsets = offsets - slopes * first
                length = graph.cast(self._length(axis), np.int64, wide.dtype)
                terms.append(length if _is_one(slopes) else graph.add("Mul", length, slopes))
        if not is_explained.all():
            return None
        total = graph.name_of(offsets) if not terms or np.any(offsets) else terms.pop()
        for term in terms:
            total = graph.add("Add", total, term)
        return self._made.setdefault(key, graph.cast(total, wide.dtype, values.dtype))

    def _length(self, axis: str) -> str:
        if axis not in self._made:
            name, place = self._inputs[axis]
            self._made[axis] = self._graph.add("Gather", self._graph.add("Shape", name), place)
        return self._made[axis]

    def _equal_rows(self, arrays: Sequence[np.ndarray]) -> str | None:
        """For such as `np.zeros((len(x), 8))`, or a weight that is tiled."""
        shapes = [array.shape for array in arrays]
        first = tuple(slice(1 if free else None) for free in np.ptp(shapes, axis=0))
        row = arrays[0][first]
        if not row.size or not all(_are_equal([x, np.broadcast_to(row, x.shape)]) for x in arrays):
            return None
        shape = self._line(shapes)
        return shape and self._graph.add("Expand", row, shape)

    def _range(self, arrays: Sequence[np.ndarray]) -> str | None:
        """For such as `np.arange(len(x))`: in any shape, with any start, step and repeats."""
        graph, longest = self._graph, arrays[-1].ravel()
        if longest.dtype.kind not in "iuf" or longest.size < 3:
            return None
        most = int(np.argmax(longest != longest[0])) or 1
        start, step = longest[0], longest[most] - longest[0]
        runs = [next(iter(np.flatnonzero(x != start)), 0) or most for x in arrays]
        for array, run in zip(arrays, runs, strict=True):
            if not np.array_equal(array.ravel(), np.arange(array.size) // run * step + start):
                return None
        size, shape = self._line([x.size for x in arrays]), self._line([x.shape for x in arrays])
        if size is None or shape is None or (repeats := self._line(runs)) is None:
            return None
        counts = graph.add("Div", graph.add("Range", 0, size, 1), repeats)
        scaled = graph.add("Mul", graph.cast(counts, np.int64, longest.dtype), step)
        return graph.add("Reshape", graph.add("Add", scaled, start), shape, allowzero=1)

    def _prefix(self, arrays: Sequence[np.ndarray]) -> str | None:
        """For such as `positions[:length]`, or a causal mask: the longest is stored, and cut."""
        graph, shapes = self._graph, [array.shape for array in arrays]
        lengths = {self._sizes[axis][2] - self._sizes[axis][0]: axis for axis in self._padded}
        growths = np.subtract(shapes[2], shapes[0]).tolist()
        whole = arrays[2][tuple(slice(1 if x and x not in lengths else None) for x in growths)]
        if min(growths) < 0:
            return None
        for array in arrays:
            start = whole[tuple(map(slice, array.shape))]
            if not start.size or not _are_equal([array, np.broadcast_to(start, array.shape)]):
                return None
        if (shape := self._line(shapes)) is None:
            return None
        name = graph.name_of(whole)
        for place, growth in enumerate(growths):
            if growth in lengths:
                self.bounded.add(lengths[growth])
                kept = graph.add("Range", 0, graph.add("Gather", shape, place), 1)
                name = graph.add("Gather", name, kept, axis=place)
        return graph.add("Expand", name, shape)


def _is_one(slopes: np.ndarray) -> bool:
    return bool(slopes.ndim == 0 and slopes == 1)
