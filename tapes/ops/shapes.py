"""Ops that rearrange or repeat the elements of one array."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapes.core.dispatch import arrays_of, implements, shape_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.ops.elementwise import unchanged


def integers(sizes: Any) -> tuple[int, ...]:
    """One int or a sequence of them, where each may be an integer tape."""
    is_sequence = isinstance(sizes, tuple | list | range) or np.ndim(sizes)
    return tuple(map(operator.index, sizes if is_sequence else (sizes,)))


def _like(a: Any) -> Any:
    """An array of `a`'s shape that takes no memory, on which NumPy can work out a new shape."""
    return np.broadcast_to(False, np.shape(a))


@defines(arrays_of, takes_complex=True)
def _reshape(x: Array, *, shape: tuple[int, ...], order: str) -> Array:
    return x.reshape(shape, order=order)


_reshape.backward(lambda delta, x_shape, order: delta.reshape(x_shape, order=order))


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
    return _reshape(a, shape=integers(shape), order=order)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    return reshape(a, -1, order)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    return reshape(a, _like(a).squeeze(axis).shape)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    return reshape(a, np.expand_dims(_like(a), axis).shape)


def _at_least(function: Any) -> None:
    @implements(function)
    def op(*arrays: Any) -> Any:
        results = tuple(reshape(a, function(_like(a)).shape) for a in arrays)
        return results[0] if len(results) == 1 else results


for _function in np.atleast_1d, np.atleast_2d, np.atleast_3d:
    _at_least(_function)


@defines(arrays_of, takes_complex=True)
def _transpose(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@_transpose.backward
def _transpose_rule(delta: Array, axes: tuple[int, ...]) -> Array:
    back = [0] * len(axes)
    for place, axis in enumerate(axes):
        back[axis] = place
    return delta.transpose(tuple(back))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    order = range(len(shape_of(a)))[::-1] if axes is None else integers(axes)
    return _transpose(a, axes=tuple(order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    axes = list(range(len(shape_of(a))))
    first, second = (normalize_axis_index(axis, len(axes)) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return _transpose(a, axes=tuple(axes))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -1, -2)


def _numbered(a: Any) -> Any:
    """An array of `a`'s rank, in which the length of each axis is its number."""
    return np.broadcast_to(False, range(len(shape_of(a))))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return _transpose(a, axes=np.moveaxis(_numbered(a), source, destination).shape)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return _transpose(a, axes=np.rollaxis(_numbered(a), axis, start).shape)


@defines(arrays_of, takes_complex=True)
def _broadcast_to(x: Array, *, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, shape)


_broadcast_to.backward(unchanged)  # The node undoes broadcasting.


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    return _broadcast_to(array, shape=integers(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(shape_of, arrays))
    return tuple(broadcast_to(a, shape) for a in arrays)


@implements(np.meshgrid)
def meshgrid(*xi: Any, sparse: bool = False, indexing: Any = "xy") -> tuple[Any, ...]:
    stand_ins = np.meshgrid(*map(_like, xi), sparse=True, indexing=indexing)
    lines = [reshape(x, stand_in.shape) for x, stand_in in zip(xi, stand_ins, strict=True)]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@defines(arrays_of, takes_complex=True)
def _flip(x: Array, *, axis: Any) -> Array:
    return np.flip(x, axis)


_flip.backward(lambda delta, axis: np.flip(delta, axis))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    return _flip(m, axis=axis)


@implements(np.flipud)
def flipud(m: Any) -> Any:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Any) -> Any:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, np.ndim(m))
    flipped = flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@defines(arrays_of, takes_complex=True)
def _roll(x: Array, *, shift: Any, axis: Any) -> Array:
    return np.roll(x, shift, axis)


@_roll.backward
def _roll_rule(delta: Array, shift: Any, axis: Any) -> Array:
    return np.roll(delta, tuple(-n for n in shift) if np.ndim(shift) else -shift, axis)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return _roll(a, shift=tuple(shift) if np.ndim(shift) else shift, axis=axis)


@defines(arrays_of, takes_complex=True)
def _triangle(x: Array, *, k: int, is_lower: bool) -> Array:
    return (np.tril if is_lower else np.triu)(x, k)


_triangle.backward(lambda delta, k, is_lower: _triangle(delta, k=k, is_lower=is_lower))


@implements(np.tril)
def tril(m: Any, k: int = 0) -> Any:
    return _triangle(m, k=k, is_lower=True)


@implements(np.triu)
def triu(m: Any, k: int = 0) -> Any:
    return _triangle(m, k=k, is_lower=False)


@defines(arrays_of, takes_complex=True)
def _tile(x: Array, *, reps: tuple[int, ...]) -> Array:
    return array_module(x).tile(x, reps)


@_tile.backward
def _tile_rule(delta: Array, x_shape: tuple[int, ...], reps: tuple[int, ...]) -> Array:
    rank = max(len(x_shape), len(reps))
    sizes, counts = ((1,) * (rank - len(each)) + each for each in (x_shape, reps))
    apart = tuple(n for pair in zip(counts, sizes, strict=True) for n in pair)
    return delta.reshape(apart).sum(axis=tuple(range(0, 2 * rank, 2))).reshape(x_shape)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    return _tile(A, reps=integers(reps))
