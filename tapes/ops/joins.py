"""Ops that join, split and pad arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.array_tape import NaryTape, UnaryTape
from tapes.core.dispatch import array_of, implements, needs_delta, value_of, without_rule
from tapes.devices import Array, array_module, to_host
from tapes.ops.elementwise import astype, promote
from tapes.ops.indexing import along
from tapes.ops.shapes import ravel, reshape


def _arrays(operands: Sequence[Any]) -> list[Array]:
    """The values as arrays of one device; bare numbers take the dtype of the arrays."""
    values = promote(*operands)
    module = array_module(*values)
    if all(hasattr(value, "dtype") for value in values):
        return [module.asarray(value) for value in values]
    dtype = np.result_type(*[getattr(value, "dtype", value) for value in values])
    return [module.asarray(value, dtype) for value in values]


def _cast(result: Any, dtype: Any) -> Any:
    return result if dtype is None else astype(result, dtype, copy=False)


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    operands = [ravel(a) for a in arrays] if axis is None else list(arrays)
    values = _arrays(operands)
    result = array_module(*values).concatenate(values, axis or 0)
    axis = normalize_axis_index(axis or 0, result.ndim)
    ends = itertools.accumulate((value.shape[axis] for value in values), initial=0)
    keys = [(*[slice(None)] * axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]
    return _cast(NaryTape.of(result, operands, lambda delta: [delta[key] for key in keys]), dtype)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    operands = list(arrays)
    values = _arrays(operands)
    module = array_module(*values)
    result = module.stack(values, axis)
    return _cast(NaryTape.of(result, operands, lambda d: module.moveaxis(d, axis, 0)), dtype)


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


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    x = array_of(array)
    widths = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, (size, width) in enumerate(zip(x.shape, widths, strict=True)):
            if any(width):
                array = along(array, axis, np.pad(np.arange(size), width, mode))
        return array
    if mode != "constant":
        return without_rule(np.pad, (array, pad_width, mode), {}, f" with mode={mode!r}")
    if needs_delta(constant_values):
        raise TypeError("numpy.pad has no gradient rule for constant_values; use np.concatenate.")
    result = array_module(x).pad(x, widths, constant_values=value_of(constant_values))
    key = tuple(slice(start, start + n) for (start, _), n in zip(widths, x.shape, strict=True))
    return UnaryTape.of(result, array, lambda delta: delta[key])
