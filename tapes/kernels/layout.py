"""Copies that change the order of an array's axes in memory."""

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine


@Routine
def transposed(stack: Array, out: Array | None = None) -> Array:
    """A C-ordered copy of a stack of matrices, each transposed; in `out`, if that is given."""
    if out is None:
        return array_module(stack).ascontiguousarray(stack.swapaxes(1, 2))
    out[...] = stack.swapaxes(1, 2)
    return out


def dense(images: Array) -> Array:
    """`(N, ..., C)` in C order. It is copied only if it is not channels-last in memory already."""
    if images.flags.c_contiguous:
        return images
    planes = images.transpose(0, -1, *range(1, images.ndim - 1)) if images.ndim > 2 else images
    if planes.flags.c_contiguous:
        return transposed(planes.reshape(*planes.shape[:2], -1)).reshape(images.shape)
    return array_module(images).ascontiguousarray(images)
