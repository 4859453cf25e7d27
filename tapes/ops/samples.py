"""Sampled functions: grids, differences, integrals, interpolation, filters and polynomials."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapes.core.dispatch import array_of, call_on_values, implements, value_of
from tapes.ops.choices import where
from tapes.ops.elementwise import alike, as_floats, cast, conjugated, multiply, zero_to_one
from tapes.ops.indexing import along, sliding_windows, take
from tapes.ops.joins import concatenate
from tapes.ops.products import matmul
from tapes.ops.shapes import broadcast_to, moveaxis


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = alike(start, stop)
    span, parts = stop - start, num - bool(endpoint)
    counts = np.linspace(0, num, num, False, dtype=np.result_type(span.dtype, 1.0))
    counts = counts.reshape(num, *[1] * span.ndim)
    points = multiply(counts, span / max(parts, 1)) + start
    points = moveaxis(where(counts == max(parts, 1), stop, points), 0, axis)
    is_rounded = dtype is not None and np.dtype(dtype).kind in "iu"
    points = cast(np.floor(points) if is_rounded else points, dtype)
    return (points, span / parts if parts > 0 else math.nan) if retstep else points


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, *, axis: int = 0
) -> Any:
    start, stop, base = np.broadcast_arrays(*alike(start, stop, base))
    return moveaxis(base ** linspace(start, stop, num, endpoint), 0, axis)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"n must not be negative, but is {n}.")
    if n and (prepend is not None or append is not None):
        edge = list(np.shape(a))
        edge[normalize_axis_index(axis, len(edge))] = 1
        parts = alike(*(x for x in (prepend, a, append) if x is not None))
        a = concatenate([x if x.ndim else broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        a = along(a, axis, slice(1, None)) - along(a, axis, slice(None, -1))
    return a


def _derivative(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the last axis. A parabola's slope is linear, and halfway it is that of the chord."""
    if f.shape[-1] <= edge_order or np.shape(spacing) not in ((), f.shape[-1:]):
        raise ValueError(
            f"an axis needs over {edge_order} samples, and one spacing or a coordinate for each."
        )
    f, steps = alike(f, diff(as_floats(*alike(spacing))) if np.ndim(spacing) else spacing)
    steps = cast(steps, f.dtype) if f.dtype.kind in "fc" else steps
    chords = diff(f) / steps
    share = steps[:-1] / (steps[:-1] + steps[1:]) if steps.ndim else 0.5
    inner = chords[..., :-1] * (1 - share) + chords[..., 1:] * share
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return concatenate([first, inner, last], -1)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(np.ndim(f)) if axis is None else normalize_axis_tuple(axis, np.ndim(f))
    if not varargs or (len(varargs) == 1 and not np.ndim(varargs[0])):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes) or edge_order not in (1, 2):
        raise ValueError(f"it takes a spacing for each of {len(axes)} axes, and edge_order 1 or 2.")
    slopes = tuple(
        moveaxis(_derivative(moveaxis(f, each, -1), spacing, edge_order), -1, each)
        for each, spacing in zip(axes, varargs, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        dx = diff(x) if np.ndim(x) == 1 else diff(x, axis=axis)
        dx = moveaxis(dx.reshape(-1, *[1] * (np.ndim(y) - 1)), 0, axis) if dx.ndim == 1 else dx
    y, dx = alike(y, dx)
    sides = along(y, axis, slice(1, None)) + along(y, axis, slice(None, -1))
    return (dx * sides / 2).sum(axis)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    operands = alike(x, xp, fp)
    precision = np.finfo(np.result_type(*[each.dtype for each in operands], 1.0)).dtype
    (x, xp), fp = map(as_floats, alike(x, xp)), operands[-1]
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("xp and fp must be equally long vectors, and not empty.")
    after = np.searchsorted(value_of(xp), value_of(x), "right")
    low = np.maximum(np.minimum(after - 1, len(xp) - 2), 0)
    high = np.minimum(low + 1, len(xp) - 1)
    share = (x - take(xp, low)) / zero_to_one(take(xp, high) - take(xp, low))
    rise = multiply(cast(share, precision), take(fp, high) - take(fp, low))
    inside = where(x >= xp[-1], fp[-1], take(fp, low) + rise)
    inside = where(x < xp[0], fp[0] if left is None else left, inside)
    return inside if right is None else where(x > xp[-1], right, inside)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: float = 2 * math.pi) -> Any:
    """What it adds is a step function."""
    unwrapped = call_on_values(np.unwrap, (p, discont, axis), {"period": period})
    return p + (unwrapped - array_of(p)).astype(unwrapped.dtype)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    long, short = sorted(map(np.atleast_1d, alike(a, v)), key=len, reverse=True)
    if long.ndim != 1 or short.ndim != 1 or not len(short):
        raise ValueError("it takes two vectors that are not empty.")
    width = len(short)
    margins: Any = {"full": width - 1, "same": (width // 2, (width - 1) // 2), "valid": 0}
    if mode not in margins:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}.")
    return matmul(sliding_windows(np.pad(long, margins[mode]), width), short[::-1])


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = alike(a, v)
    if len(a) < len(v):  # "same" then keeps the other of two middles
        return convolve(a[::-1], conjugated(v), mode)[::-1]
    return convolve(a, conjugated(v)[::-1], mode)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    *coefficients, x = alike(*p, x)
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total
