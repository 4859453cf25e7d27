"""Functions of the vectors along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.primitive import defines
from tapes.core.tape import closing_intermediates
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module, on_host
from tapes.kernels import exponentials, moments
from tapes.nn.formulas import chain
from tapes.nn.parameters import floats_like, require_real
from tapes.ops.elementwise import cast
from tapes.ops.products import as_matrix

Axes = int | Sequence[int]


def _along(function: Callable[[Any], Any], x: Any, dim: Axes) -> Any:
    """A function of rows, on the vectors along the axes `dim`, which a reduction keeps as 1s."""
    shape, axes = x.shape, normalize_axis_tuple(dim, x.ndim, "dim")
    order = *(axis for axis in range(x.ndim) if axis not in axes), *axes
    rest, own = [shape[axis] for axis in order[: x.ndim - len(axes)]], [shape[a] for a in axes]
    is_moved = order != tuple(range(x.ndim))
    found = function(_shaped(x.transpose(order) if is_moved else x, *rest, math.prod(own)))
    found = _shaped(found, *rest, *(own if found.ndim > len(rest) else [1] * len(own)))
    return found.transpose(np.argsort(order).tolist()) if is_moved else found


def _shaped(x: Any, *shape: int) -> Any:
    return x if x.shape == shape else x.reshape(shape)


@defines(arrays_of, residuals=["shares"])
def _logsumexp(x: Array) -> tuple[Array, Array]:
    xp = array_module(x)
    if not x.size:
        return xp.full(x.shape[:-1], -math.inf, x.dtype), x
    with np.errstate(invalid="ignore"):
        shares, top, log_total = exponentials.softmax(x)
    result = (top + log_total)[..., 0]
    if not on_host(x) or np.isnan(result).any():  # which an infinite element makes too
        result = xp.where(result == result, result, x.max(axis=-1))
    return result, shares


@_logsumexp.backward
def _logsumexp_rule(delta: Array, shares: Array) -> Array:
    return chain(exponentials.times_slope, np.broadcast_to(delta[..., None], shares.shape), shares)


@_logsumexp.decomposed
def _logsumexp_decomposed(x: Any) -> Any:
    top = value_of(x).max(axis=-1) if x.size else value_of(x).sum(axis=-1)
    top = np.where(np.isinf(top), 0, top)
    return np.log(np.exp(x - top[..., None]).sum(axis=-1)) + top


def logsumexp(input: Any, dim: Axes, keepdim: bool = False) -> Any:
    """`log(sum(exp(x)))` over the axes `dim`, without overflow."""
    require_real("logsumexp", input)

    def compute() -> Any:
        found = _along(_logsumexp, floats_like(input, input), dim)
        return found if keepdim else np.squeeze(found, normalize_axis_tuple(dim, found.ndim))

    return closing_intermediates(compute)


@defines(arrays_of, residuals=["rows", "gains", "scale", "is_short"])
def _unit(x: Array, *, eps: float) -> tuple[Array, ...]:
    """Each row over its length, which is RMS norm with a constant weight; or over `eps`."""
    xp, rows, root = array_module(x), as_matrix(x), math.sqrt(x.shape[-1])
    gains, zeros = xp.full(x.shape[-1], 1 / root, x.dtype), xp.zeros(x.shape[-1], x.dtype)
    result, _, scale = moments.normalize_rows(
        rows, gains, zeros, float(np.finfo(x.dtype).tiny), False
    )
    is_short = root / scale < eps
    result = _short_rows_over(eps, is_short, rows, result)
    return result.reshape(x.shape), rows, gains, scale, is_short


@_unit.backward
def _unit_rule(
    delta: Array, rows: Array, gains: Array, scale: Array, is_short: Array, eps: float
) -> Array:
    by_row, means = as_matrix(delta), array_module(scale).zeros_like(scale)
    found = moments.normalize_rows_deltas(rows, gains, means, scale, by_row, False)[0]
    found = _short_rows_over(eps, is_short, by_row, found)
    return keep_zeros(found, by_row, -1).reshape(delta.shape)


def _short_rows_over(eps: float, is_short: Array, rows: Array, found: Array) -> Array:
    if on_host(is_short) and not is_short.any():
        return found
    return np.where(is_short[:, None], rows / eps, found)


@_unit.decomposed
def _over_norm(x: Any, *, eps: float, order: float = 2) -> Any:
    return x / np.maximum(np.linalg.norm(x, order, -1, True), eps)


def normalize(input: Any, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Any:
    """`x / max(norm(x), eps)`, with the `p`-norm over the axes `dim`."""
    require_real("normalize", input)

    def scaled(x: Any) -> Any:
        if p == 2 and x.size and x.dtype.itemsize > 2:
            return _unit(x, eps=float(eps))
        wide = cast(x, np.result_type(x.dtype, np.float32))  # float16 has no such small `eps`
        return cast(_over_norm(wide, eps=float(eps), order=float(p)), x.dtype)

    return closing_intermediates(lambda: _along(scaled, floats_like(input, input), dim))


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    """`sum(x1 * x2)` along `dim`, over the two norms, each at least `eps`. The inputs broadcast."""
    for x in x1, x2:
        require_real("cosine_similarity", x)

    def compute() -> Any:
        pair = floats_like(x1, x1), floats_like(x1, x2)
        shape = np.broadcast_shapes(*(x.shape for x in pair))
        axis = normalize_axis_index(dim, len(shape), "dim") - len(shape)
        first, second = (normalize(_stretched(x, axis, shape[axis]), 2, axis, eps) for x in pair)
        return (first * second).sum(axis=axis)

    return closing_intermediates(compute)


def _stretched(x: Any, axis: int, length: int) -> Any:
    """Broadcast along one axis, which is counted from the end."""
    shape = np.broadcast_shapes(x.shape, (length, *[1] * (-axis - 1)))
    return x if shape == x.shape else np.broadcast_to(x, shape)
