"""Transposed and padded copies. This module imports Numba, so import it late."""

import math

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, copy_one, splat, transpose_eight
from tapes.kernels.cpu.channels import FLOAT, LINE, load_channels, store_channels
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.windows import Pair

GRAIN = 1 << 15  # floats that take some ten microseconds to copy
IMAGES, PAIR = any_c_array(4), "UniTuple(int64, 2)"

_SIDE = 64  # of the blocks that are transposed at a time


def aligned_empty(*shape: int) -> Array:
    """float32s that start at a cache line, as a vector that spans two takes twice as long."""
    memory = np.empty(math.prod(shape) + WIDTH, float32)
    return np.ndarray(shape, float32, memory, _distance_to_line(memory))


@kernel(signature="int64(float32[::1])")
def _distance_to_line(memory: Array) -> int:
    return int64(-int64(memory.ctypes.data) % LINE)  # Python takes longer to find an address


def transposed(stack: Array, out: Array | None = None) -> Array:
    count, rows, columns = stack.shape
    out = aligned_empty(count, columns, rows) if out is None else out
    _transpose(np.ascontiguousarray(stack), out)
    return out


@kernel
def _transpose_blocks(first: int, last: int, stack: int, out: int, rows: int, columns: int) -> None:
    down, across = -(-rows // _SIDE), -(-columns // _SIDE)
    for block in range(first, last):
        start = block // (down * across) * rows * columns * FLOAT
        top, left = block // across % down * _SIDE, block % across * _SIDE
        bottom, right = min(top + _SIDE, rows), min(left + _SIDE, columns)
        for i in range(top, bottom, 8):
            for j in range(left, right, 8):
                source = stack + start + (i * columns + j) * FLOAT
                target = out + start + (j * rows + i) * FLOAT
                if i + 8 <= bottom and j + 8 <= right:
                    transpose_eight(source, columns * FLOAT, target, rows * FLOAT)
                    continue
                for x in range(min(8, right - j)):
                    for y in range(min(8, bottom - i)):
                        copy_one(
                            source + (y * columns + x) * FLOAT, target + (x * rows + y) * FLOAT
                        )


@kernel(signature=f"void({any_c_array(3)}, float32[:, :, ::1])")
def _transpose(stack: Array, out: Array) -> None:
    count, rows, columns = stack.shape
    blocks = count * -(-rows // _SIDE) * -(-columns // _SIDE)
    arguments = int64(stack.ctypes.data), int64(out.ctypes.data), rows, columns
    parallel_for(_transpose_blocks, blocks, blocks * GRAIN // max(stack.size, 1), arguments)


def padded(images: Array, before: Pair, size: Pair) -> Array:
    """C-ordered images within larger ones of zeros."""
    out = aligned_empty(len(images), *size, images.shape[3])
    _pad(images, before, out)
    return out


@kernel
def clear(address: int, count: int) -> None:
    for k in range(0, count, WIDTH):
        store_channels(address + k * FLOAT, splat(0), count - k)


@kernel
def _pad_rows(first: int, last: int, images: Array, before: Pair, out: Array) -> None:
    (_, height, width, channels), (_, rows, columns, _) = images.shape, out.shape
    margin, length = before[1] * channels, width * channels
    for row in range(first, last):
        target, y = int64(out.ctypes.data) + row * out.strides[1], row % rows - before[0]
        if not 0 <= y < height:
            clear(target, columns * channels)
            continue
        source = int64(images.ctypes.data) + (row // rows * height + y) * length * FLOAT
        clear(target, margin)
        for k in range(0, length, WIDTH):
            values = load_channels(source + k * FLOAT, length - k)
            store_channels(target + (margin + k) * FLOAT, values, length - k)
        clear(target + (margin + length) * FLOAT, columns * channels - margin - length)


@kernel(signature=f"void({IMAGES}, {PAIR}, float32[:, :, :, ::1])")
def _pad(images: Array, before: Pair, out: Array) -> None:
    count, rows, columns, channels = out.shape
    parallel_for(_pad_rows, count * rows, GRAIN // (columns * channels), (images, before, out))
