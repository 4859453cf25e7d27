"""Functions of the vectors along an axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.primitive import defines
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module, on_host
from tapes.kernels import exponentials
from tapes.nn.formulas import chain
from tapes.nn.losses import like

Axes = int | Sequence[int]


def _along(function: Any, dim: Axes, keepdim: bool, *arrays: Any) -> Any:
    """A reduction of the last axis, over the axes `dim` of arrays of one shape."""
    shape = arrays[0].shape
    axes = normalize_axis_tuple(dim, len(shape), "dim")
    rest = [axis for axis in range(len(shape)) if axis not in axes]
    if axes != (len(shape) - 1,):
        sizes = *(shape[axis] for axis in rest), math.prod(shape[axis] for axis in axes)
        arrays = tuple(x.transpose(*rest, *axes).reshape(sizes) for x in arrays)
    found = function(*arrays)
    return found.reshape([n if a in rest else 1 for a, n in enumerate(shape)]) if keepdim else found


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
    return closing_intermediates(lambda: _along(_logsumexp, dim, keepdim, like(input, input)))


def normalize(input: Any, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Any:
    """`x / max(norm(x), eps)`, with the `p`-norm over the axes `dim`."""

    def scaled(x: Any) -> Any:
        norms = _along(lambda rows: np.linalg.norm(rows, float(p), -1), dim, True, x)
        return x / np.maximum(norms, float(eps))

    return closing_intermediates(lambda: scaled(like(input, input)))


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    """`sum(x1 * x2)` along `dim`, over the two norms, each at least `eps`. The inputs broadcast."""

    def cosine(a: Any, b: Any) -> Any:
        norms = [np.maximum(np.linalg.norm(x, axis=-1), float(eps)) for x in (a, b)]
        return (a * b).sum(axis=-1) / norms[0] / norms[1]

    def compute() -> Any:
        a = like(x1, x1)
        b = like(a, x2)
        shape = np.broadcast_shapes(a.shape, b.shape)
        return _along(cosine, dim, False, *(np.broadcast_to(x, shape) for x in (a, b)))

    return closing_intermediates(compute)
