"""Matrix products of float32 arrays, whose bits follow neither the processor nor the threads."""

import functools
from collections.abc import Callable

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore

from tapes.devices import Array
from tapes.kernels import products
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.routine import FLOAT32

HAS_OWN_PRODUCT = bool(__cpu_features__.get("AVX2") and __cpu_features__.get("FMA3"))
"""On other processors BLAS is the quicker."""

_LEAST_ALIGNED = 1 << 13  # elements; a smaller result does not repay the microsecond


def product(left: Array, right: Array, out: Array | None = None) -> Array:
    return affine(left, right, None, out)


def affine(
    left: Array, right: Array, row: Array | None, out: Array | None = None, rectified: bool = False
) -> Array:
    if (shape := _result_shape(left, right)) is None:
        if row is None and not rectified:
            return np.matmul(left, right, out=out)
        return products.affine.plain(left, right, row, out, rectified)
    if row is not None and (row.shape != shape[-1:] or not _has_dense_rows(row)):
        row = np.broadcast_to(row, shape[-1]).astype(FLOAT32, order="C")
    if out is None:
        out = (
            aligned_empty(*shape)
            if shape[-1] * shape[-2] >= _LEAST_ALIGNED
            else np.empty(shape, FLOAT32)
        )
    elif not _can_hold(out, shape):
        np.copyto(out, affine(left, right, row, None, rectified))
        return out
    _load_multiply()(left, right, row, rectified, out)
    return out


def add_product(left: Array, right: Array, total: Array) -> Array:
    if _result_shape(left, right) != total.shape or total.dtype != FLOAT32:
        return products.add_product.plain(left, right, total)
    if not _can_hold(total, total.shape):
        np.copyto(total, add_product(left, right, total.copy()))
        return total
    _load_multiply()(left, right, total, False, total)
    return total


def batched_product(left: Array, right: Array) -> Array:
    shape, out = _result_shape(left, right), None
    # Values, whose heads the next layer wants side by side.
    if shape is not None and len(shape) == 4 and right.strides[-1] == right.itemsize:
        batch, heads, rows, columns = shape
        out = np.empty((batch, rows, heads, columns), FLOAT32).swapaxes(1, 2)
    return product(left, right, out)


def _result_shape(left: Array, right: Array) -> tuple[int, ...] | None:
    """None for what is left to NumPy: another dtype or device, nothing to add up, or a mistake."""
    if not isinstance(right, np.ndarray) or not left.dtype == right.dtype == FLOAT32:
        return None
    return _shape_of_product(left.shape, right.shape)


@functools.lru_cache(1024)
def _shape_of_product(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...] | None:
    if min(len(left), len(right)) < 2 or left[-1] != right[-2] or 0 in left + right:
        return None
    return *np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]


def _has_dense_rows(array: Array) -> bool:
    is_dense: bool = array.strides[-1] == array.itemsize or array.shape[-1] == 1
    return is_dense and array.dtype == FLOAT32


def _can_hold(out: Array, shape: tuple[int, ...]) -> bool:
    return out.shape == shape and _has_dense_rows(out) and out.flags.writeable


@functools.cache
def _load_multiply() -> Callable[..., None]:
    from tapes.kernels.cpu.matmul.library import host_multiplier

    return host_multiplier().multiply


if HAS_OWN_PRODUCT:
    for _version in product, affine, add_product, batched_product:
        _routine = getattr(products, _version.__name__)
        _routine.register_cpu(_version)
        _routine.least_size = 1
