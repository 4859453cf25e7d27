"""Cholesky, QR, eigenvalues and singular values, of matrices or of stacks of them.

A primitive has one result, so the factors are packed into one array, and its rule unpacks them.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.linalg._linalg import EighResult, EigResult, QRResult, SVDResult

from tapes.core.dispatch import arrays_of, implements, is_complex, value_of, without_rule
from tapes.core.primitive import defines
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module

Shape = tuple[int, ...]


def _packed(a: Array, factors: Any) -> Array:
    batch = a.shape[:-2]
    rows = [x.reshape(*batch, math.prod(x.shape[len(batch) :])) for x in factors]
    return np.concatenate(rows, -1)


def _unpacked(packed: Any, shapes: list[Shape]) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [
        packed[..., start:stop].reshape(*packed.shape[:-1], *shape)
        for (start, stop), shape in zip(bounds, shapes, strict=True)
    ]


def identity_like(x: Any) -> Array:
    """The mask of the diagonal, for matrices as wide as `x`."""
    return array_module(value_of(x)).eye(x.shape[-1], dtype=bool)


def _diagonal(values: Any) -> Any:
    return np.where(identity_like(values), values[..., None], 0)


def _mirrored(a: Any) -> Any:
    """The symmetric matrix with the lower triangle of `a`, which is all that LAPACK reads."""
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError(f"Square matrices are needed here, not shape {a.shape}.")
    return np.tril(a) + np.tril(a, -1).mT


def _divided(deltas: Any, divisors: Any) -> Any:
    return keep_zeros(deltas / divisors, deltas)


def _over_gaps(deltas: Any, values: Any) -> Any:
    """`deltas[i, j] / (values[j] - values[i])` off the diagonal.

    The vector of a repeated value has no derivative, which matters only if it got a delta.
    """
    is_diagonal = identity_like(values)
    gaps = np.where(is_diagonal, 1, values[..., None, :] - values[..., None])
    return np.where(is_diagonal, 0, _divided(deltas, gaps))


def _leading(basis: Any, delta: Any, count: int) -> tuple[Any, Any]:
    """The first columns of a basis, and their delta. The others move only to stay orthogonal."""
    if basis.shape[-1] == count:
        return basis, delta
    first, others = basis[..., :count], basis[..., count:]
    return first, delta[..., :count] - others @ (delta[..., count:].mT @ first)


@defines(arrays_of)
def _cholesky(a: Array) -> Array:
    return np.linalg.cholesky(a)


@_cholesky.backward
def _cholesky_rule(delta: Array, result: Array) -> Array:
    """Murray, "Differentiation of the Cholesky decomposition", 2016."""
    inner = _mirrored(result.mT @ delta) * 0.5
    return np.linalg.solve(result.mT, np.linalg.solve(result.mT, inner).mT)


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    return _cholesky(_mirrored(a.mT)).mT if upper else _cholesky(_mirrored(a))


def _qr_shapes(shape: Shape, mode: str) -> list[Shape]:
    rows, columns = shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return [(rows, inner), (inner, columns)]


@defines(arrays_of)
def _qr(a: Array, *, mode: Any) -> Array:
    return _packed(a, np.linalg.qr(a, mode))


@_qr.backward
def _qr_rule(delta: Array, a: Array, result: Array, mode: str) -> Array:
    """Liao et al., "Differentiable programming tensor networks", 2019."""
    shapes, k = _qr_shapes(a.shape, mode), min(a.shape[-2:])
    (q, r), (q_delta, r_delta) = _unpacked(result, shapes), _unpacked(delta, shapes)
    q, q_delta = _leading(q, q_delta, k)
    # The further columns of a wide matrix are `q` times those of `r`.
    square, square_delta, rest_delta = r[..., :k, :k], r_delta[..., :k, :k], r_delta[..., :k, k:]
    q_delta = q_delta + a[..., k:] @ rest_delta.mT
    scaled = q_delta + q @ _mirrored(square @ square_delta.mT - q_delta.mT @ q)
    return np.concatenate([np.linalg.solve(square, scaled.mT).mT, q @ rest_delta], -1)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        return without_rule(np.linalg.qr, (a, mode), {}, f" with mode={mode!r}")
    packed = _qr(a, mode="reduced" if mode == "r" else mode)
    q, r = _unpacked(packed, _qr_shapes(a.shape, mode))
    return r if mode == "r" else QRResult(q, r)


def _eigen_shapes(shape: Shape) -> list[Shape]:
    return [shape[-1:], shape[-2:]]


@defines(arrays_of)
def _eigh(a: Array, *, triangle: Any) -> Array:
    return _packed(a, np.linalg.eigh(a, triangle))  # The triangle decides the vectors' signs.


@_eigh.backward
def _eigh_rule(delta: Array, a_shape: Shape, result: Array) -> Array:
    (w, v), (w_delta, v_delta) = (_unpacked(x, _eigen_shapes(a_shape)) for x in (result, delta))
    return v @ (_diagonal(w_delta) + _over_gaps(v.mT @ v_delta, w)) @ v.mT


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    if (triangle := UPLO.upper()) not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}.")
    if is_complex(a):
        return without_rule(np.linalg.eigh, (a, UPLO), {}, " of complex values")
    packed = _eigh(_mirrored(a if triangle == "L" else a.mT), triangle=triangle)
    return EighResult(*_unpacked(packed, _eigen_shapes(a.shape)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO)[0]


@defines(arrays_of, takes_complex=True)
def _eig(a: Array) -> Array:
    return _packed(a, np.linalg.eig(a))


@_eig.backward
def _eig_rule(delta: Array, a_shape: Shape, result: Array) -> Array:
    (w, v), (w_delta, v_delta) = (_unpacked(x, _eigen_shapes(a_shape)) for x in (result, delta))
    # LAPACK keeps each vector's length at 1, and its largest element real.
    along = (v_delta * v).sum(-2, keepdims=True)
    v_delta = v_delta - along.real * np.conjugate(v)
    if is_complex(v):
        plain = value_of(v)
        largest = (abs(plain.real) - abs(plain.imag)).argmax(-2)
        is_largest = largest[..., None, :] == array_module(plain).arange(v.shape[-1])[:, None]
        v_delta = v_delta - np.where(is_largest, along.imag * 1j / np.where(is_largest, v, 1), 0)
    return np.linalg.solve(v.mT, (_diagonal(w_delta) + _over_gaps(v.mT @ v_delta, w)) @ v.mT)


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return EigResult(*_unpacked(_eig(a), _eigen_shapes(a.shape)))


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return eig(a).eigenvalues


def _svd_shapes(shape: Shape, is_full: bool) -> list[Shape]:
    (m, n), k = shape[-2:], min(shape[-2:])
    return [(m, m), (k,), (n, n)] if is_full else [(m, k), (k,), (k, n)]


@defines(arrays_of)
def _svd(a: Array, *, is_full: bool) -> Array:
    return _packed(a, np.linalg.svd(a, is_full))


@_svd.backward
def _svd_rule(delta: Array, a_shape: Shape, result: Array, is_full: bool) -> Array:
    """Townsend, "Differentiating the singular value decomposition", 2016."""
    shapes, k = _svd_shapes(a_shape, is_full), min(a_shape[-2:])
    (u, s, vh), (u_delta, s_delta, vh_delta) = _unpacked(result, shapes), _unpacked(delta, shapes)
    (u, u_delta), (v, v_delta) = _leading(u, u_delta, k), _leading(vh.mT, vh_delta.mT, k)

    def side(basis: Any, basis_delta: Any) -> Any:
        within = basis.mT @ basis_delta
        turns = _over_gaps(within, s * s)
        moved = basis @ ((turns + turns.mT) * s[..., None, :])
        if basis.shape[-2] == k:
            return moved
        return moved + _divided(basis_delta - basis @ within, s[..., None, :])

    return (u * s_delta[..., None, :] + side(u, u_delta)) @ v.mT + u @ side(v, v_delta).mT


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    is_full = bool(full_matrices and compute_uv)
    u, s, vh = _unpacked(_svd(a, is_full=is_full), _svd_shapes(a.shape, is_full))
    s = s.real if is_complex(s) else s  # Constants may be complex.
    return SVDResult(u, s, vh) if compute_uv else s


@implements(np.linalg.svdvals)
def svdvals(x: Any) -> Any:
    return svd(x, compute_uv=False)
