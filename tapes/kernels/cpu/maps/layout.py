"""Transposed and padded copies."""

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import Float, Int, Vector, divide_up, loop, minimum, prefetch, when
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.vectors import FLOAT, constant, load, vectors
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.windows import Pair

GRAIN = 1 << 15  # floats that take some ten microseconds to copy, and so are worth a thread

_TALL, _WIDE = 32, 128  # of the blocks that are transposed at a time
_ZIPS = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]


def packed(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float32)


def clear(address: Int, floats: Int) -> None:
    for at, count in vectors(floats):
        constant(0).store(address + at, count)


def transposed(stack: Array, out: Array | None = None) -> Array:
    count, rows, columns = stack.shape
    out = aligned_empty(count, columns, rows) if out is None else out
    blocks = count * -(-rows // _TALL) * -(-columns // _WIDE)
    _transpose((packed(stack), out), items=blocks, worth=stack.size // GRAIN)
    return out


@EmittedKernel
def _transpose(share: Share, stack: Tensor, out: Tensor) -> None:
    _, rows, columns = stack.shape
    down, across = divide_up(rows, _TALL), divide_up(columns, _WIDE)
    for block in loop(share.first, share.last):
        start = block // (down * across) * rows * columns * FLOAT
        top, left = block % down * _TALL, block // down % across * _WIDE
        bottom, right = minimum(top + _TALL, rows), minimum(left + _WIDE, columns)
        for j in loop(left, right, 8):
            for i in loop(top, bottom, 8):
                source = stack.data + start + (i * columns + j) * FLOAT
                target = out.data + start + (j * rows + i) * FLOAT
                is_whole = (i + 8 <= bottom) & (j + 8 <= right)
                with when(is_whole):
                    for n in range(4):  # the next block, of which a square is four lines
                        prefetch(source + (_TALL + (j & 8) // 2 + n) * columns * FLOAT, level=2)
                        prefetch(target + (((i & 8) // 2 + n) * rows + _TALL) * FLOAT, level=2)
                    _transpose_square(source, columns * FLOAT, target, rows * FLOAT)
                with when(~is_whole):
                    for x in loop(0, minimum(right - j, 8)):
                        for y in loop(0, minimum(bottom - i, 8)):
                            element = Float.load(source + (y * columns + x) * FLOAT)
                            element.store(target + (x * rows + y) * FLOAT)


def _transpose_square(source: Int, down: Int, target: Int, target_down: Int) -> None:
    """Of 8 by 8. Half rows are paired as they are loaded, so that no shuffle crosses the halves."""
    for left in 0, 4:
        halves = [Vector.load(source + down * n + left * FLOAT, 4) for n in range(8)]
        lines = [halves[n].shuffle(range(8), halves[n + 4]) for n in range(4)]
        for _ in range(2):
            lines = [lines[n].shuffle(order, lines[n + 2]) for n in (0, 1) for order in _ZIPS]
        for n, line in enumerate(lines, left):
            line.store(target + target_down * n)


def padded(images: Array, before: Pair, size: Pair) -> Array:
    """C-ordered images within larger ones of zeros."""
    out = aligned_empty(len(images), *size, images.shape[3])
    _pad((images, out), before, items=len(images) * size[0], worth=out.size // GRAIN)
    return out


@EmittedKernel
def _pad(share: Share, images: Tensor, out: Tensor, top: Int, left: Int) -> None:
    (_, height, width, channels), (_, rows, columns, _) = images.shape, out.shape
    margin, length, whole = left * channels, width * channels, columns * channels
    for row in loop(share.first, share.last):
        target, y = out.data + row * whole * FLOAT, row % rows - top
        is_inside = (y >= 0) & (y < height)
        with when(~is_inside):
            clear(target, whole)
        with when(is_inside):
            source = images.data + (row // rows * height + y) * length * FLOAT
            clear(target, margin)
            for at, count in vectors(length):
                load(source + at, count).store(target + margin * FLOAT + at, count)
            clear(target + (margin + length) * FLOAT, whole - margin - length)
