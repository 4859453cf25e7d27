"""A convolution's weight `(F, C, kH, kW)` in the orders that the products read and write."""

import numpy as np

from tapes.devices import Array
from tapes.kernels.cpu.maps.layout import packed, transposed

_ENOUGH_BLOCKS = 32


def filters_last(weight: Array) -> Array:
    """`(kH, kW, C, F)`, with the filters adjacent in memory."""
    matrix = transposed(weight.reshape(1, len(weight), -1))
    return matrix.reshape(*weight.shape[1:], -1).transpose(1, 2, 0, 3)


def channels_last(weight: Array) -> Array:
    """`(F, kH, kW, C)`, in C order."""
    stack = weight.reshape(*weight.shape[:2], -1)
    stack = packed(stack) if stack.shape[2] == 1 else transposed(stack)
    return stack.reshape(len(weight), *weight.shape[2:], -1)


def count_parts(most: int, blocks: int) -> int:
    """How many partial sums a weight's delta of `blocks` is cut into, to have work for threads.

    The number follows from shapes alone. A power of two is shared out most evenly.
    """
    return 1 << (min(most, _ENOUGH_BLOCKS // blocks) | 1).bit_length() - 1


def add_parts(partial: Array, out: Array) -> None:
    """Add up `(parts, C, kH, kW, F)` into a weight's delta."""
    total = partial[0] if len(partial) == 1 else partial.sum(axis=0)
    transposed(total.reshape(1, -1, len(out)), out.reshape(1, len(out), -1))


def or_zeros(bias: Array | None, length: int) -> Array:
    return np.zeros(length, np.float32) if bias is None else packed(bias)
