"""Matrix products: our GEMM for the shapes at which it is quicker, and BLAS for the rest."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tapes.devices import Array
from tapes.kernels import products
from tapes.kernels.products import LEAST_WORK, gemm_beats_blas
from tapes.kernels.routine import FLOAT32

_LEAST_SIDE = 8

products.product.least_size = products.affine.least_size = products.add_product.least_size = 1 << 12


@products.product.register_cpu
def product(left: Array, right: Array, out: Array | None = None) -> Array:
    if not _suits_gemm(left, right, out):
        return np.matmul(left, right, out=out)
    return _gemm(left, right, None, -math.inf, out)


@products.affine.register_cpu
def affine(
    left: Array, right: Array, row: Array | None, out: Array | None = None, rectified: bool = False
) -> Array:
    if not _suits_gemm(left, right, out):
        return products.affine.plain(left, right, row, out, rectified)
    addend = None if row is None else np.ascontiguousarray(row, np.float32)
    return _gemm(left, right, addend, 0.0 if rectified else -math.inf, out)


@products.add_product.register_cpu
def add_product(left: Array, right: Array, total: Array) -> Array:
    if not _suits_gemm(left, right, total):
        return products.add_product.plain(left, right, total)
    return _gemm(left, right, total, -math.inf, total)


@products.batched_product.register_cpu
def batched_product(left: Array, right: Array) -> Array:
    if left.ndim != 4 or not _suits_gemm(left, right, None):
        return left @ right
    (batch, heads, rows, _), columns = left.shape, right.shape[-1]
    out = None
    if right.strides[-1] == right.itemsize:  # values, whose heads the next layer wants side by side
        out = np.empty((batch, rows, heads, columns), np.float32).swapaxes(1, 2)
    return _gemm(left, right, None, -math.inf, out)


def _suits_gemm(left: Array, right: Array, out: Array | None) -> bool:
    return (
        right.dtype == FLOAT32
        and (out is None or out.strides[-1] == right.itemsize)
        and _shapes_suit_gemm(left.shape, right.shape)
    )


@functools.lru_cache(1024)
def _shapes_suit_gemm(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    if not 2 <= len(left) == len(right) <= 4 or (*left[:-2], left[-1]) != right[:-1]:
        return False
    return (
        min(left[-2], right[-1]) >= _LEAST_SIDE
        and math.prod(left) * right[-1] >= LEAST_WORK
        and gemm_beats_blas(left[-2], left[-1], right[-1])
    )


def _gemm(
    left: Array, right: Array, addend: Array | None, floor: float, out: Array | None
) -> Array:
    if out is None:
        out = np.empty((*left.shape[:-1], right.shape[-1]), FLOAT32)
    wrap = (None,) * (4 - left.ndim)
    if addend is not None:
        addend = addend[(None,) * (4 - addend.ndim)]
    _load_batched_gemm()(left[wrap], right[wrap], addend, floor, out[wrap])
    return out


@functools.cache
def _load_batched_gemm() -> Callable[..., None]:
    from tapes.kernels.cpu.batched_gemm import batched_gemm

    return batched_gemm
