"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg._linalg import SlogdetResult

from tapes.core.dispatch import arrays_of, implements, value_of
from tapes.core.primitive import defines
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module
from tapes.devices.recording import assume
from tapes.ops.complex_parts import squared_size
from tapes.ops.elementwise import alike, conjugated, promote
from tapes.ops.factorizations import identity_like, svdvals
from tapes.ops.products import matmul
from tapes.ops.shapes import expand_dims, squeeze


@defines(promote, takes_complex=True)
def _solve(a: Array, b: Array) -> Array:
    if a.ndim < 2 or not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ValueError("the matrix must be square, with as many rows as the right-hand side.")
    # CuPy's solver does not broadcast batches.
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return np.linalg.solve(*(np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))


@_solve.joint_backward
def _solve_rule(delta: Array, a: Array, result: Array) -> tuple[Any, Array]:
    back = _solve(a.swapaxes(-1, -2), delta)
    return lambda: -back @ result.swapaxes(-1, -2), back


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    return squeeze(_solve(a, expand_dims(b, -1)), -1) if np.ndim(b) == 1 else _solve(a, b)


@defines(arrays_of, takes_complex=True)
def _inv(a: Array) -> Array:
    return np.linalg.inv(a)


_inv.backward(lambda delta, result: -result.swapaxes(-1, -2) @ delta @ result.swapaxes(-1, -2))


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    return _inv(a)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(f"matrix_power needs square matrices, not shape {a.shape}.")
    if operator.index(n) < 0:
        a, n = inv(a), -n
    if n < 2:
        return +a if n else np.where(False, a, identity_like(a))
    half = matrix_power(matmul(a, a), n // 2)
    return matmul(half, a) if n % 2 else half


@defines(arrays_of)
def _pinv(a: Array, *, rcond: Any) -> Array:
    return np.linalg.pinv(a, rcond)


@_pinv.backward
def _pinv_rule(delta: Array, a: Array, result: Array) -> Array:
    """At a constant rank (Golub and Pereyra, 1973)."""
    left, right = delta.mT @ result @ result.mT, result.mT @ (result @ delta.mT)
    outside = left - a @ (result @ left) + right - right @ result @ a
    return outside - result.mT @ (delta @ result.mT)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None) -> Any:
    return _pinv(a, rcond=1e-15 if rcond is None else rcond)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Any, Any, Any, Any]:
    a, b = alike(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise np.linalg.LinAlgError("lstsq takes one matrix, and a vector or a matrix.")
    if rcond is None or rcond < 0:
        rcond = math.ulp(1.0) * (max(a.shape) if rcond is None else 1)
    solution, values = matmul(pinv(a, rcond), b), svdvals(a)
    rank = (value_of(values) > rcond * value_of(values)[:1]).sum()
    residuals = squared_size(matmul(a, solution) - b).sum(0).reshape(-1)
    has_residuals = a.shape[0] > a.shape[1] and assume(_equals, rank, a.shape[1])
    return solution, residuals if has_residuals else residuals[:0], rank, values


def _equals(count: Array, expected: int) -> bool:
    return bool(count == expected)


@defines(arrays_of, takes_complex=True)
def _det(a: Array) -> Array:
    return np.linalg.det(a)


@_det.backward
def _det_rule(delta: Array, a: Array) -> Array:
    return keep_zeros(delta[..., None, None] * _cofactors(a), delta[..., None, None])


@defines(arrays_of, takes_complex=True)
def _cofactors(a: Array) -> Array:
    """`det(a) * inv(a).T`, from the singular values, so that a singular matrix has them too."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)  # LAPACK refuses any other
    u, s, vh = np.linalg.svd(np.where(is_finite, a, 0))
    # The large values come first, and would overflow float32 before the small ones are reached.
    others = np.where(identity_like(s), 1, s[..., None, :]).prod(-1, np.float64).astype(s.dtype)
    scales = others * (np.linalg.det(u) * np.linalg.det(vh))[..., None]
    return np.where(is_finite, (conjugated(u) * scales[..., None, :]) @ conjugated(vh), math.nan)


@_cofactors.backward
def _cofactors_rule(delta: Array, a: Array, result: Array) -> Array:
    inverse = _inv(a).mT
    return (delta * result).sum((-2, -1), keepdims=True) * inverse - result @ delta.mT @ inverse


@implements(np.linalg.det)
def det(a: Any) -> Any:
    return _det(a)


@defines(arrays_of)
def _slogdet(a: Array) -> Array:
    return array_module(a).stack(list(np.linalg.slogdet(a)))


_slogdet.backward(lambda delta, a: delta[1, ..., None, None] * _inv(a).mT)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    both = _slogdet(a)
    return SlogdetResult(value_of(both)[0], both[1])
