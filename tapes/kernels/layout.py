"""Copies that change the order of elements in memory."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

FEW_CHANNELS = 4  # so few leave a vector along the channels nearly empty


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


@Routine
def join_columns(*matrices: Array) -> Array:
    """The matrices side by side."""
    return array_module(*matrices).concatenate(matrices, 1)


@Routine
def split_columns(matrix: Array, widths: Sequence[int]) -> tuple[Array, ...]:
    """The parts that would join to `matrix`, as views or as copies."""
    return tuple(matrix[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0)))
