"""Matrix products. On x86-64, those of float32 never use BLAS: see `tapes.kernels.cpu.matmul`."""

from tapes.devices import Array, array_module
from tapes.kernels.masks import rectify
from tapes.kernels.moments import add_to_rows
from tapes.kernels.routine import Routine

LONGEST_SIDE = 256  # a stack of matrices no larger than this is slow in BLAS, on any device


@Routine
def product(left: Array, right: Array, out: Array | None = None) -> Array:
    """`left @ right`, of matrices or of stacks of them. On a GPU, stacks are equally long."""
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
