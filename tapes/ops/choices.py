"""Elementwise ops that give one of their operands."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import (
    array_of,
    call_on_values,
    implements,
    needs_delta,
    value_of,
    values_of,
)
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, on_host, to_device
from tapes.devices.recording import assume
from tapes.ops.elementwise import alike, define_ufunc, masked, promote


def _has_any(mask: Array) -> bool:
    return bool(np.any(mask))


def _extremum(ufunc: Any, beats: Any) -> None:
    def input_delta(delta: Array, own: Array, other: Array) -> Array:
        # Ties are rare, so on the host it pays to look for them first.
        won, tied = masked(beats(own, other), delta), own == other
        if on_host(tied) and not assume(_has_any, tied):
            return won
        return np.where(tied, 0.5 * delta, won)

    define_ufunc(
        ufunc,
        lambda delta, a, b: input_delta(delta, a, b),
        lambda delta, a, b: input_delta(delta, b, a),
        takes_complex=False,
    )


_extremum(np.maximum, np.greater)
_extremum(np.minimum, np.less)
_extremum(np.fmax, lambda own, other: (own > other) | ((own == own) & (other != other)))
_extremum(np.fmin, lambda own, other: (own < other) | ((own == own) & (other != other)))


def _mask_and_choices(mask: Any, a: Any, b: Any) -> list[Array]:
    mask, a, b = values_of(mask, *promote(a, b))
    return [to_device(mask, array_module(mask, a, b)), a, b]


@defines(_mask_and_choices, takes_complex=True)
def _where(mask: Array, a: Array, b: Array) -> Array:
    return array_module(mask).where(mask, a, b)


_where.backward(
    None, lambda delta, mask: masked(mask, delta), lambda delta, mask: np.where(mask, 0, delta)
)


@implements(np.where)
def where(condition: Any, left: Any = None, right: Any = None) -> Any:
    if left is None and right is None:
        return value_of(condition).nonzero()
    return _where(value_of(condition), left, right)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if not len(condlist) or len(condlist) != len(choicelist):
        raise ValueError("it takes one or more conditions, and as many choices.")
    if any(array_of(condition).dtype != bool for condition in condlist):
        raise TypeError("The conditions of numpy.select must be boolean arrays.")
    *choices, result = alike(*choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return result


@defines(promote)
def _clip(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


_clip.backward(
    lambda delta, x, low, high: masked((x >= low) & (x <= high), delta),
    lambda delta, x, low, high: masked((x < low) & (low <= high), delta),
    lambda delta, x, low, high: masked((x > high) | (low > high), delta),
)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """On a bound, the delta goes to the input."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if array_of(a).dtype.kind in "biu" and not needs_delta(low) and not needs_delta(high):
        return call_on_values(np.clip, (a, low, high), {})
    return _clip(a, -math.inf if low is None else low, math.inf if high is None else high)


@defines()
def _nan_to_num(x: Array, *, nan: float, posinf: Any, neginf: Any) -> Array:
    return array_module(x).nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


_nan_to_num.backward(lambda delta, x: masked(np.isfinite(x), delta))


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return _nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
