"""Norms of vectors and of matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import implements, value_of
from tapes.ops.complex_parts import squared_size
from tapes.ops.factorizations import svdvals
from tapes.ops.reductions import Axes, as_rows, axes_of, kept, max, min, root, sum


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    if ord is None or (ord, len(axes)) in (("fro", 2), (2, 1)):
        return root(sum(squared_size(x), axes, keepdims=keepdims), degree=2)
    if len(axes) == 2:
        return _matrix_norm(x, ord, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is not a norm over {len(axes)} axes.")
    if ord == 0:
        return (value_of(x) != 0).sum(axes, value_of(x).real.dtype, keepdims=keepdims)
    if math.isinf(ord):
        return (max if ord > 0 else min)(abs(x), axes, keepdims=keepdims)
    return root(sum(abs(x) ** ord, axes, keepdims=keepdims), degree=ord)


def _matrix_norm(x: Any, ord: Any, axes: Axes, keepdims: bool) -> Any:
    if ord in (2, -2, "nuc"):
        values = svdvals(np.moveaxis(x, axes, (-2, -1)))
        result = (sum if ord == "nuc" else max if ord > 0 else min)(values, -1)
        return kept(result, x.shape, axes) if keepdims else result
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f"ord={ord!r} is not a norm of matrices.")
    sums = sum(abs(x), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return (max if ord > 0 else min)(sums, axes, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = axes_of(x, axis)
    result = norm(as_rows(x, axes), ord, 0)
    return kept(result, x.shape, axes) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        values = svdvals(x)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return matrix_norm(x, ord=p) * matrix_norm(np.linalg.inv(x), ord=p)
