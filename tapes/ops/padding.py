"""`np.pad`, in its modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, implements, needs_delta, value_of, without_rule
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.ops.elementwise import multiply
from tapes.ops.indexing import along
from tapes.ops.joins import concatenate
from tapes.ops.statistics import median

Widths = Sequence[Sequence[int]]  # before and after, for each axis

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": median,
}
_COPYING = "edge", "reflect", "symmetric", "wrap"


def inside(shape: Sequence[int], widths: Widths) -> tuple[slice, ...]:
    """The index of what lies within margins of these widths."""
    return tuple(slice(before, n - after) for n, (before, after) in zip(shape, widths, strict=True))


@defines(arrays_of, takes_complex=True)
def constant_pad(x: Array, *, widths: Widths, fill: Any, order: str) -> Array:
    """`fill` broadcasts to a pair for each axis. `order` is as in `np.empty_like`."""
    shape = tuple(n + sum(ends) for n, ends in zip(x.shape, widths, strict=True))
    out, inner = array_module(x).empty_like(x, order=order, shape=shape), inside(shape, widths)
    out[inner] = x
    fills = np.broadcast_to(fill, (x.ndim, 2))
    for axis, kept in enumerate(inner):
        if any(widths[axis]):
            whole, rest = (slice(None),) * axis, inner[axis + 1 :]
            out[*whole, : kept.start, *rest], out[*whole, kept.stop :, *rest] = fills[axis]
    return out


constant_pad.backward(lambda delta, widths: delta[inside(delta.shape, widths)])


def _pad_axis(array: Any, axis: int, before: int, after: int, mode: Any) -> Any:
    if mode in _COPYING:
        return along(array, axis, np.pad(np.arange(array.shape[axis]), (before, after), mode))
    first = [_margin(array, axis, before, mode, 0)] if before else []
    last = [np.flip(_margin(array, axis, after, mode, -1), axis)] if after else []
    return concatenate([*first, array, *last], axis)


def _margin(array: Any, axis: int, width: int, mode: str, edge: int) -> Any:
    """A statistic of the axis, or a ramp from 0 up to the values at `edge`."""
    if mode in _STATISTICS:
        return _STATISTICS[mode](array, axis, keepdims=True).repeat(width, axis)
    steps = np.arange(width).reshape(width, *[1] * (array.ndim - 1 - axis))
    return multiply(along(array, axis, [edge]), steps) / width


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if isinstance(pad_width, dict):
        by_axis = np.zeros((np.ndim(array), 2), int)
        for axis, width in pad_width.items():
            by_axis[axis] = width
        pad_width = by_axis
    widths = np.broadcast_to(np.asarray(pad_width), (np.ndim(array), 2)).tolist()
    if np.min(widths, initial=0) < 0:
        raise ValueError(f"a width must not be negative: got {pad_width}.")
    if mode in (*_COPYING, *_STATISTICS, "linear_ramp"):
        for axis, (before, after) in enumerate(widths):
            if before or after:
                array = _pad_axis(array, axis, before, after, mode)
        return array
    if mode != "constant":
        return without_rule(np.pad, (array, pad_width, mode), {}, f" with mode={mode!r}")
    if needs_delta(constant_values):
        raise TypeError("numpy.pad has no gradient rule for constant_values; use np.concatenate.")
    # NumPy's own layout, as the bits of a later sum follow it.
    return constant_pad(array, widths=widths, fill=value_of(constant_values), order="A")
