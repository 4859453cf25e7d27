"""Matrix products, and which of them are quicker in `tiles` than in BLAS."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.masks import rectify
from tapes.kernels.moments import add_to_rows
from tapes.kernels.routine import FLOAT32, Routine

LONGEST_SIDE = 256  # of a matrix in a stack that is small, and so slow in BLAS on any device

# In multiplications: fewer do not repay importing Numba, and more repay all of BLAS's packing.
_LEAST_WORK, _MOST_WORK = 1 << 20, 1 << 30
_LEAST_SIDE = 8


@Routine
def product(left: Array, right: Array, out: Array | None = None) -> Array:
    """`left @ right`, of two matrices or of two equally long stacks of them."""
    return array_module(left).matmul(left, right, out=out)


@product.register
def _product(left: Array, right: Array, out: Array | None = None) -> Array:
    if not _suits_tiles(left, right, out):
        return np.matmul(left, right, out=out)
    return _in_tiles(left, right, None, -math.inf, out)


@Routine
def affine(
    left: Array, right: Array, row: Array | None, out: Array | None = None, rectified: bool = False
) -> Array:
    """`left @ right + row`, in `out`; or if `rectified`, its positive part, anywhere."""
    out = product(left, right, out)
    if row is not None:
        add_to_rows(out, row)
    return rectify(out) if rectified else out


@affine.register
def _affine(
    left: Array, right: Array, row: Array | None, out: Array | None = None, rectified: bool = False
) -> Array:
    if not _suits_tiles(left, right, out):
        return affine.plain(left, right, row, out, rectified)
    addend = None if row is None else np.ascontiguousarray(row, np.float32)
    return _in_tiles(left, right, addend, 0.0 if rectified else -math.inf, out)


@Routine
def add_product(left: Array, right: Array, total: Array) -> Array:
    """`total += left @ right`."""
    total += product(left, right)
    return total


@add_product.register
def _add_product(left: Array, right: Array, total: Array) -> Array:
    if not _suits_tiles(left, right, total):
        return add_product.plain(left, right, total)
    return _in_tiles(left, right, total, -math.inf, total)


@Routine
def batched_product(left: Array, right: Array) -> Array:
    """`left @ right`, of attention's `(batch, heads, rows, columns)`."""
    return left @ right


@batched_product.register
def _batched_product(left: Array, right: Array) -> Array:
    if left.ndim != 4 or not _suits_tiles(left, right, None):
        return left @ right
    (batch, heads, rows, _), columns = left.shape, right.shape[-1]
    out = None
    if right.strides[-1] == right.itemsize:  # values, whose heads the next layer wants side by side
        out = np.empty((batch, rows, heads, columns), np.float32).swapaxes(1, 2)
    return _in_tiles(left, right, None, -math.inf, out)


product.least_size = affine.least_size = add_product.least_size = 1 << 12


def gemm_beats_blas(rows: int, depth: int, columns: int) -> bool:
    """For matrices of these sizes, on this processor."""
    if max(rows, depth, columns) <= LONGEST_SIDE and not has_avx2_alone():
        return rows * depth * columns < _LEAST_WORK
    return has_avx2_alone() and rows * depth * columns <= _MOST_WORK


@functools.cache
def has_avx2_alone() -> bool:
    """The tiles are cut for its registers. With wider ones, BLAS has kernels that are quicker."""
    from numpy._core._multiarray_umath import __cpu_features__ as has  # type: ignore

    return bool(has.get("AVX2") and has.get("FMA3") and not has.get("AVX512F"))


def _suits_tiles(left: Array, right: Array, out: Array | None) -> bool:
    return (
        right.dtype == FLOAT32
        and (out is None or out.strides[-1] == right.itemsize)
        and _shapes_suit_tiles(left.shape, right.shape)
    )


@functools.lru_cache(1024)
def _shapes_suit_tiles(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    if not 2 <= len(left) == len(right) <= 4 or (*left[:-2], left[-1]) != right[:-1]:
        return False
    return (
        min(left[-2], right[-1]) >= _LEAST_SIDE
        and math.prod(left) * right[-1] >= _LEAST_WORK
        and gemm_beats_blas(left[-2], left[-1], right[-1])
    )


def _in_tiles(
    left: Array, right: Array, addend: Array | None, floor: float, out: Array | None
) -> Array:
    if out is None:
        out = np.empty((*left.shape[:-1], right.shape[-1]), FLOAT32)
    wrap = (None,) * (4 - left.ndim)
    if addend is not None:
        addend = addend[(None,) * (4 - addend.ndim)]
    _multiply_stacks()(left[wrap], right[wrap], addend, floor, out[wrap])
    return out


@functools.cache
def _multiply_stacks() -> Callable[..., None]:
    from tapes.kernels.cpu.batched_gemm import multiply_stacks

    return multiply_stacks
