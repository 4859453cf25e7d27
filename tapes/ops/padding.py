"""`np.pad`, in its modes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, implements, needs_delta, value_of, without_rule
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.ops.elementwise import multiply
from tapes.ops.indexing import along
from tapes.ops.joins import concatenate
from tapes.ops.statistics import median

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": median,
}
_COPYING = "edge", "reflect", "symmetric", "wrap"


@defines(arrays_of, takes_complex=True)
def _pad(x: Array, *, widths: list[list[int]], fill: Any) -> Array:
    return array_module(x).pad(x, widths, constant_values=fill)


@_pad.backward
def _pad_rule(delta: Array, x_shape: tuple[int, ...], widths: list[list[int]]) -> Array:
    return delta[tuple(slice(at, at + n) for (at, _), n in zip(widths, x_shape, strict=True))]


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
    widths = np.broadcast_to(np.asarray(pad_width), (np.ndim(array), 2)).tolist()
    if mode in (*_COPYING, *_STATISTICS, "linear_ramp"):
        if np.min(widths, initial=0) < 0:
            raise ValueError(f"a width must not be negative: got {pad_width}.")
        for axis, (before, after) in enumerate(widths):
            if before or after:
                array = _pad_axis(array, axis, before, after, mode)
        return array
    if mode != "constant":
        return without_rule(np.pad, (array, pad_width, mode), {}, f" with mode={mode!r}")
    if needs_delta(constant_values):
        raise TypeError("numpy.pad has no gradient rule for constant_values; use np.concatenate.")
    return _pad(array, widths=widths, fill=value_of(constant_values))
