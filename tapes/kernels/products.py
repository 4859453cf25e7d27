"""Matrix products, and the sizes at which our own GEMM is quicker than BLAS."""

import functools

from tapes.devices import Array, array_module
from tapes.kernels.masks import rectify
from tapes.kernels.moments import add_to_rows
from tapes.kernels.routine import Routine

LONGEST_SIDE = 256  # a stack of matrices no larger than this is slow in BLAS, on any device

# In multiplications. Fewer are not worth importing Numba for; with more, BLAS's packing pays off.
LEAST_WORK, _MOST_WORK = 1 << 20, 1 << 30


@Routine
def product(left: Array, right: Array, out: Array | None = None) -> Array:
    """`left @ right`, of two matrices or of two equally long stacks of them."""
    return array_module(left).matmul(left, right, out=out)


@Routine
def affine(
    left: Array, right: Array, row: Array | None, out: Array | None = None, rectified: bool = False
) -> Array:
    """`left @ right + row`, in `out`; or if `rectified`, its ReLU, which may be a new array."""
    out = product(left, right, out)
    if row is not None:
        add_to_rows(out, row)
    return rectify(out) if rectified else out


@Routine
def add_product(left: Array, right: Array, total: Array) -> Array:
    """`total += left @ right`."""
    total += product(left, right)
    return total


@Routine
def batched_product(left: Array, right: Array) -> Array:
    """`left @ right`, of attention's `(batch, heads, rows, columns)`."""
    return left @ right


def gemm_beats_blas(rows: int, depth: int, columns: int) -> bool:
    """Whether our GEMM is the quicker for matrices of these sizes, on this processor."""
    if max(rows, depth, columns) <= LONGEST_SIDE and not has_avx2_alone():
        return rows * depth * columns < LEAST_WORK
    return has_avx2_alone() and rows * depth * columns <= _MOST_WORK


@functools.cache
def has_avx2_alone() -> bool:
    """AVX2 and FMA without AVX-512. Our GEMM is tuned for that; with AVX-512, BLAS is quicker."""
    from numpy._core._multiarray_umath import __cpu_features__ as has  # type: ignore

    return bool(has.get("AVX2") and has.get("FMA3") and not has.get("AVX512F"))
