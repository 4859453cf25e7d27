"""Ops that select elements. Most are an index into their input."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from tapes.core.dispatch import array_of, arrays_of, implements, value_of
from tapes.core.nodes import Patch
from tapes.core.primitive import defines
from tapes.core.tape import Tape
from tapes.devices import Array, array_module, check_range, to_device, to_host
from tapes.devices.recording import recorded
from tapes.ops.shapes import integers, moveaxis, ravel

_BASIC = (int, slice, type(None), type(Ellipsis), np.integer)
_BASIC_TYPES = frozenset(_BASIC)


@defines(arrays_of, takes_complex=True)
def _getitem(x: Array, *, key: tuple[Any, ...], may_repeat: bool) -> Array:
    if _BASIC_TYPES.issuperset(map(type, key)):
        return x[key]
    return to_device(x, array_module(x, *key))[key]  # An index on a device takes `x` there.


@_getitem.backward
def _getitem_rule(delta: Array, x_shape: Any, key: tuple[Any, ...], may_repeat: bool) -> Any:
    if isinstance(delta, Tape):
        return _scatter(delta, shape=x_shape, key=key, may_repeat=may_repeat)
    return Patch(key, delta, may_repeat)


@defines(arrays_of, takes_complex=True)
def _scatter(x: Array, *, shape: Any, key: tuple[Any, ...], may_repeat: bool) -> Array:
    """The transpose of `_getitem`: zeros of `shape`, with `x` added at `key`."""
    total = array_module(x).zeros(shape, x.dtype)
    Patch(key, x, may_repeat).add_to(total)
    return total


_scatter.backward(lambda delta, key, may_repeat: _getitem(delta, key=key, may_repeat=may_repeat))


@implements(operator.getitem)
def getitem(a: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    may_repeat = False
    if not _BASIC_TYPES.issuperset(map(type, parts)):
        parts = tuple(x if isinstance(x, _BASIC) else index_array(value_of(x)) for x in parts)
        may_repeat = any(getattr(part, "ndim", 0) and part.dtype.kind != "b" for part in parts)
        x = array_of(a)
        if (module := array_module(x, *parts)) is not np:
            parts = _for_device(parts, x.shape, module)
    return _getitem(a, key=parts, may_repeat=may_repeat)


@recorded
def index_array(value: Any) -> Array:
    """A private copy, as the caller may reuse its index array before the backward pass."""
    array = array_module(value).array(value)
    if not array.size and isinstance(value, list | tuple):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(f"An index must hold integers or booleans, not {array.dtype}.")
    return array


def _for_device(parts: tuple[Any, ...], shape: tuple[int, ...], module: Any) -> tuple[Any, ...]:
    """Check the index arrays, which a device would wrap around, and upload them."""

    def axes_taken(part: Any) -> int:
        if part is None or part is Ellipsis:
            return 0
        return int(part.ndim) if hasattr(part, "dtype") and part.dtype.kind == "b" else 1

    skipped = len(shape) - sum(map(axes_taken, parts))
    if skipped < 0:
        raise IndexError(f"Too many indices for an array of shape {shape}.")
    axis = 0
    for part in parts:
        if hasattr(part, "dtype") and part.dtype.kind != "b":
            check_range(part, -shape[axis], shape[axis], f"On axis {axis} of {shape}, index")
        axis += skipped if part is Ellipsis else axes_taken(part)
    return tuple(part if isinstance(part, _BASIC) else module.asarray(part) for part in parts)


def along(a: Any, axis: int, index: Any) -> Any:
    """`a[..., index, ...]`, with the index at `axis`."""
    return getitem(a, (*[slice(None)] * normalize_axis_index(axis, np.ndim(a)), index))


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Any:
    indices = array_of(indices)
    if indices.dtype.kind == "b" or not indices.size:
        indices = indices.astype(np.intp)
    return along(ravel(a), 0, indices) if axis is None else along(a, axis, indices)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        arr, axis = ravel(arr), 0
    indices, shape = array_of(indices), np.shape(arr)
    if indices.ndim != len(shape) or indices.dtype.kind not in "iu":
        raise ValueError("the indices must be integers, with as many axes as the array.")
    module = array_module(value_of(arr), indices)
    key = [
        module.arange(size).reshape(size, *[1] * (len(shape) - 1 - i))
        for i, size in enumerate(shape)
    ]
    key[normalize_axis_index(axis, len(shape))] = indices
    return getitem(arr, tuple(key))


@defines(arrays_of, takes_complex=True)
def _permute_along(x: Array, order: Array, *, axis: int) -> Array:
    return np.take_along_axis(x, order, axis)


_permute_along.backward(
    lambda delta, order, axis: _permute_along(delta, np.argsort(order, axis), axis=axis), None
)


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Always stable, so that equal elements get the same deltas on every device."""
    if axis is None:
        a, axis = ravel(a), 0
    x = value_of(a)
    return _permute_along(a, array_module(x).argsort(x, axis, kind="stable"), axis=axis)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1) -> Any:
    """A sort is a partition, and one whose order does not follow the processor."""
    size = np.size(a, axis)
    if not all(-size <= place < size for place in integers(kth)):
        raise ValueError(f"kth={kth} is out of bounds for {size} elements.")
    return sort(a, axis)


@defines(arrays_of, takes_complex=True)
def _repeat(x: Array, *, count: int, axis: int) -> Array:
    return x.repeat(count, axis)


@_repeat.backward
def _repeat_rule(delta: Array, x_shape: tuple[int, ...], count: int, axis: int) -> Array:
    return delta.reshape(*x_shape[: axis + 1], count, *x_shape[axis + 1 :]).sum(axis + 1)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None:
        a, axis = ravel(a), 0
    x = array_of(a)
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(repeats):
        return along(a, axis, np.arange(x.shape[axis]).repeat(to_host(value_of(repeats))))
    return _repeat(a, count=int(repeats), axis=axis)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(a.shape[-2] - row, a.shape[-1] - column))
    return getitem(a, (..., row + steps, column + steps))


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@defines(arrays_of, takes_complex=True)
def _diag(x: Array, *, k: int) -> Array:
    return np.diag(x, k)


_diag.backward(lambda delta, k: delta.diagonal(k))


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    return diagonal(v, k) if np.ndim(v) == 2 else _diag(v, k=k)


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    return _diag(ravel(v), k=k)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    if axis is None:
        arr, axis = ravel(arr), 0
    places = obj if isinstance(obj, slice | list | tuple) else to_host(value_of(obj))
    return along(arr, axis, np.delete(np.arange(np.shape(arr)[axis]), places))


@implements(sliding_window_view)
def sliding_windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    widths = integers(window_shape)
    axes = (
        range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    )
    if len(widths) != len(axes):
        raise ValueError(f"window_shape needs a width for each of {len(axes)} axes.")
    for each, width in zip(axes, widths, strict=True):
        windows = along(x, each, sliding_window_view(np.arange(x.shape[each]), width))
        x = moveaxis(windows, each + 1, -1)
    return x
