"""Ops that join, split and pad arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import arrays_of, implements, needs_delta, value_of, without_rule
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_device, to_host
from tapes.kernels.layout import join_columns, split_columns
from tapes.ops.elementwise import cast, promote
from tapes.ops.indexing import along
from tapes.ops.shapes import ravel, reshape


def _arrays(*operands: Any) -> list[Array]:
    """The values as arrays of one device; bare numbers take the dtype of the arrays."""
    values = promote(*operands)
    module = array_module(*values)
    if all(hasattr(value, "dtype") for value in values):
        return [to_device(value, module) for value in values]
    dtype = np.result_type(*[getattr(value, "dtype", value) for value in values])
    return [to_device(value, module, dtype) for value in values]


@defines(_arrays)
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


@defines(_arrays)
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


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@defines(arrays_of)
def _pad(x: Array, *, widths: list[list[int]], fill: Any) -> Array:
    return array_module(x).pad(x, widths, constant_values=fill)


@_pad.backward
def _pad_rule(delta: Array, x_shape: tuple[int, ...], widths: list[list[int]]) -> Array:
    return delta[tuple(slice(at, at + n) for (at, _), n in zip(widths, x_shape, strict=True))]


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    shape = np.shape(array)
    widths = np.broadcast_to(np.asarray(pad_width), (len(shape), 2)).tolist()
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, (size, width) in enumerate(zip(shape, widths, strict=True)):
            if any(width):
                array = along(array, axis, np.pad(np.arange(size), width, mode))
        return array
    if mode != "constant":
        return without_rule(np.pad, (array, pad_width, mode), {}, f" with mode={mode!r}")
    if needs_delta(constant_values):
        raise TypeError("numpy.pad has no gradient rule for constant_values; use np.concatenate.")
    return _pad(array, widths=widths, fill=value_of(constant_values))
