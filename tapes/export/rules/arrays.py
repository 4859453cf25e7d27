"""Shapes, joins, reductions, orders and products."""

import math
import string
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.export.graph import Graph, Tensor, working_dtype
from tapes.export.rules.registry import formula, rule
from tapes.ops.indexing import along
from tapes.ops.products import explicit_subscripts

_REDUCTIONS = "sum", "mean", "prod", "max", "min"


def reshaped(graph: Graph, x: Any, shape: Any) -> str:
    return graph.add("Reshape", x, list(shape), allowzero=1)


@rule("reshape")
def _reshape(graph: Graph, out: Tensor, x: Tensor, *, shape: Any, order: str) -> Any:
    return reshaped(graph, x, out.shape) if order == "C" else NotImplemented


formula("reshape")(lambda x, *, shape, order: x.T.reshape(shape[::-1]).T)


@rule("transpose")
def _transpose(graph: Graph, out: Tensor, x: Tensor, *, axes: Any) -> str:
    return graph.add("Transpose", x, perm=[axis % x.ndim for axis in axes]) if axes else x.name


@rule("broadcast_to")
def _broadcast_to(graph: Graph, out: Tensor, x: Tensor, *, shape: Any) -> str:
    return graph.add("Expand", x, list(shape))


@rule(np.zeros_like, np.ones_like, np.full_like)
def _filled(graph: Graph, out: Tensor, like: Any, *settings: Any, **options: Any) -> Any:
    fill = options.get("fill_value", settings[0] if settings else None)
    if type(fill) is Tensor:
        return graph.add("Expand", graph.name_of(fill, out.dtype), list(out.shape))
    return out.value


@rule(np.empty_like)
def _empty(graph: Graph, out: Tensor, *arguments: Any, **options: Any) -> Any:
    return np.zeros_like(out.value)


@rule("tile")
def _tile(graph: Graph, out: Tensor, x: Tensor, *, reps: Any) -> str:
    shape, reps = ([1] * (out.ndim - len(each)) + list(each) for each in (x.shape, reps))
    return graph.add("Tile", reshaped(graph, x, shape), reps)


@formula("repeat")
def _repeat(x: Any, *, count: int, axis: int) -> Any:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = np.broadcast_to(np.expand_dims(x, axis + 1), (*before, size, count, *after))
    return copies.reshape(*before, size * count, *after)


@formula("flip")
def _flip(x: Any, *, axis: Any) -> Any:
    for each in range(x.ndim) if axis is None else np.atleast_1d(axis).tolist():
        x = along(x, each, slice(None, None, -1))
    return x


@formula("roll")
def _roll(x: Any, *, shift: Any, axis: Any) -> Any:
    if axis is None:
        return np.roll(x.ravel(), shift, 0).reshape(x.shape)
    for places, each in np.broadcast(shift, axis):
        cut = -int(math.fmod(places, x.shape[each] or 1))
        x = np.concatenate([along(x, each, np.s_[cut:]), along(x, each, np.s_[:cut])], int(each))
    return x


@rule("triangle")
def _triangle(graph: Graph, out: Tensor, x: Tensor, *, k: int, is_lower: bool) -> str:
    working = working_dtype("Trilu", out.dtype)
    matrices = graph.add("Expand", graph.name_of(x, working), list(out.shape))
    return graph.cast(graph.add("Trilu", matrices, k, upper=int(not is_lower)), working, out.dtype)


@formula("diag")
def _diag(x: Any, *, k: int) -> Any:
    x = np.pad(x, (0, abs(k)))
    return np.where(np.eye(len(x), k=k, dtype=bool), x if k < 0 else x[:, None], 0)


@rule("concatenate")
def _concatenate(graph: Graph, out: Tensor, *arrays: Any, axis: int) -> str:
    return graph.add("Concat", *(graph.name_of(x, out.dtype) for x in arrays), axis=axis)


@rule("stack")
def _stack(graph: Graph, out: Tensor, *arrays: Any, axis: int) -> str:
    parts = [graph.add("Unsqueeze", graph.name_of(x, out.dtype), [axis]) for x in arrays]
    return graph.add("Concat", *parts, axis=axis)


@rule("constant_pad")
def _pad(graph: Graph, out: Tensor, x: Any, *, widths: Any, fill: Any, order: str) -> Any:
    if np.ndim(fill):
        return NotImplemented
    return graph.compute("Pad", out.dtype, x, np.transpose(widths).ravel().tolist(), fill)


@formula("constant_pad")
def _pad_by_sides(x: Any, *, widths: Any, fill: Any, order: str) -> Any:
    for side, value in np.ndenumerate(np.broadcast_to(fill, (x.ndim, 2))):
        only = np.zeros((x.ndim, 2), int)
        only[side] = np.asarray(widths)[side]
        x = np.pad(x, only, constant_values=value)
    return x


def _reduce(
    op: str, graph: Graph, out: Tensor, x: Tensor, *, axes: Any, keepdims: bool, dtype: Any = None
) -> str:
    options = {"keepdims": int(keepdims), "noop_with_empty_axes": 1}
    return graph.compute(op, out.dtype, x, list(axes), **options)


for _name in _REDUCTIONS:
    rule(_name)(partial(_reduce, f"Reduce{_name.title()}"))


@formula("cumprod")
def _cumprod(x: Any) -> Any:
    """Along the first axis. Each round doubles the number of factors."""
    span = 1
    while span < len(x):
        x, span = np.concatenate([x[:span], x[:-span] * x[span:]]), 2 * span
    return x


@formula("var")
def _var(x: Any, *, axes: Any, dtype: Any, ddof: float, keepdims: bool) -> Any:
    squares = np.square(x - np.mean(x, axes, dtype, keepdims=True))
    return np.sum(squares, axes, keepdims=keepdims) / (math.prod(x.shape[i] for i in axes) - ddof)


@formula(np.count_nonzero)
def _count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(x.astype(bool), axis, keepdims=keepdims)


formula(np.any)(lambda x, *axis, **options: np.count_nonzero(x, *axis, **options) > 0)
formula(np.all)(lambda x, *axis, **options: ~np.any(np.logical_not(x), *axis, **options))
formula(np.ptp)(lambda x, *axis, **kw: np.max(x, *axis, **kw) - np.min(x, *axis, **kw))
formula(np.isin)(lambda x, choices: np.any(x[..., None] == np.ravel(choices), -1))


@formula(np.searchsorted)
def _searchsorted(edges: Any, x: Any, side: str = "left") -> Any:
    is_before = np.less_equal if side == "left" else np.less
    return np.sum(~is_before(x[..., None], edges), -1)  # NaN comes last


@formula(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    side: Any = "left" if right else "right"
    if bins[0] > bins[-1]:
        return len(bins) - np.searchsorted(bins[::-1], x, side)
    return np.searchsorted(bins, x, side)


def _flat_unless(graph: Graph, x: Tensor, axis: int | None, dtype: Any) -> tuple[str, int]:
    """For an op along one axis, where None means all the elements."""
    name = graph.name_of(x, dtype)
    if axis is None:
        return graph.add("Reshape", name, [-1]), 0
    return name, normalize_axis_index(axis, x.ndim)


@rule("cumsum")
def _cumsum(graph: Graph, out: Tensor, x: Tensor, *, axis: int | None, dtype: Any) -> str:
    working = working_dtype("CumSum", out.dtype)
    sums = graph.add("CumSum", *_flat_unless(graph, x, axis, working))
    return graph.cast(sums, working, out.dtype)


def _arg_extremum(
    op: str, graph: Graph, out: Tensor, x: Tensor, axis: int | None = None, keepdims: bool = False
) -> str:
    if x.dtype.kind == "i":  # which floats would round, and older releases' ArgMax refuses
        name, place = _flat_unless(graph, x, axis, working_dtype("TopK", x.dtype))
        best = graph.add("TopK", name, [1], results=2, axis=place, largest=int(op == "ArgMax"))
        found = graph.add("Squeeze", best, [place])
    else:
        name, place = _flat_unless(graph, x, axis, np.promote_types(x.dtype, np.float32))
        found = graph.add(op, name, axis=place, keepdims=0)
    return reshaped(graph, found, out.shape) if keepdims else found


rule(np.argmax)(partial(_arg_extremum, "ArgMax"))
rule(np.argmin)(partial(_arg_extremum, "ArgMin"))


@rule(np.argsort)
def _argsort(
    graph: Graph,
    out: Tensor,
    x: Tensor,
    axis: int | None = -1,
    kind: Any = None,
    stable: Any = None,
) -> str:
    name, place = _flat_unless(graph, x, axis, working_dtype("TopK", x.dtype))
    return graph.add("TopK", name, [out.shape[place]], results=2, axis=place, largest=0)


@rule("einsum")
def _einsum(graph: Graph, out: Tensor, *arrays: Any, subscripts: str, optimize: Any) -> str:
    terms, output = explicit_subscripts(subscripts, [x.ndim for x in arrays])
    letters = "".join(dict.fromkeys("".join(terms)))
    to_lower = str.maketrans(letters, string.ascii_lowercase[: len(letters)])
    equation = f"{','.join(terms)}->{output}".translate(to_lower)
    return graph.compute("Einsum", out.dtype, *arrays, equation=equation)


@rule("det")
def _det(graph: Graph, out: Tensor, a: Tensor) -> str:
    return graph.compute("Det", out.dtype, a)
