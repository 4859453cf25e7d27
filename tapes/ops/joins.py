"""Ops that join and split arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import implements, value_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_host
from tapes.kernels.layout import join_columns, split_columns
from tapes.ops.elementwise import alike, cast, promote_to_arrays
from tapes.ops.indexing import along
from tapes.ops.shapes import ravel, reshape


@defines(promote_to_arrays, takes_complex=True)
def _concatenate(*arrays: Array, axis: int) -> Array:
    if axis in (1, -1) and arrays and arrays[0].ndim == 2:
        return join_columns(*arrays)
    return array_module(*arrays).concatenate(arrays, axis)


@_concatenate.joint_backward
def _concatenate_rule(delta: Array, arrays_shape: list[Any], axis: int) -> list[Array]:
    axis = normalize_axis_index(axis, delta.ndim)
    if (axis, delta.ndim) == (1, 2):
        return list(split_columns(delta, [shape[1] for shape in arrays_shape]))
    ends = itertools.accumulate((shape[axis] for shape in arrays_shape), initial=0)
    return [delta[*[slice(None)] * axis, slice(*bounds)] for bounds in itertools.pairwise(ends)]


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    operands = map(ravel, arrays) if axis is None else arrays
    return cast(_concatenate(*operands, axis=axis or 0), dtype)


@defines(promote_to_arrays, takes_complex=True)
def _stack(*arrays: Array, axis: int) -> Array:
    return array_module(*arrays).stack(arrays, axis)


_stack.joint_backward(lambda delta, axis: list(np.moveaxis(delta, axis, 0)))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return cast(_stack(*arrays, axis=axis), dtype)


@implements(np.hstack)
def hstack(tup: Any) -> Any:
    operands = [np.atleast_1d(a) for a in tup]
    return concatenate(operands, 0 if operands[0].ndim == 1 else 1)


@implements(np.vstack)
def vstack(tup: Any) -> Any:
    return concatenate([np.atleast_2d(a) for a in tup])


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([np.atleast_3d(a) for a in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([a if np.ndim(a) > 1 else reshape(a, (-1, 1)) for a in tup], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        if type(part) is tuple:
            raise TypeError("numpy.block arranges its blocks in lists, not in tuples.")
        depths = {1 + depth(each) for each in part} if type(part) is list else {0}
        if len(depths) != 1:
            raise ValueError("the lists must not be empty, and must be nested equally deep.")
        return depths.pop()

    def joined(part: Any, axis: int) -> Any:
        if not axis:
            return part
        parts = alike(*(joined(each, axis + 1) for each in part))
        rank = max(-axis, *(x.ndim for x in parts))
        return concatenate([reshape(x, (1,) * (rank - x.ndim) + x.shape) for x in parts], axis)

    return joined(arrays, -depth(arrays))


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return concatenate([arr, values], axis)


def _splitter(function: Any) -> None:
    @implements(function)
    def op(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        size = ary.shape[normalize_axis_index(axis, ary.ndim)]
        pieces = function(np.arange(size), to_host(value_of(indices_or_sections)))
        return [along(ary, axis, slice(p[0], p[-1] + 1) if p.size else slice(0)) for p in pieces]


_splitter(np.split)
_splitter(np.array_split)


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 0 if ary.ndim == 1 else 1)


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 0)


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 2)


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))
