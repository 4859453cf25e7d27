"""3x3 convolution with 16 products for each 2x2 square of outputs instead of 36.

This is F(2x2, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
Images and filters are each spread over 16 planes, multiplied plane by plane, and gathered again,
a few squares at a time so that the planes stay in cache. This module imports Numba.
"""

from typing import Any

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.simd import load, store, vadd, vsub
from tapes.kernels.cpu.gemm import FLOAT, LINE, NO_FLOOR, Matrix, gemm, transposed, workspace
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.windows import Pair, Window

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], float32)
_FILTERS = np.kron(_FILTER, _FILTER)
_SQUARES = 48  # at a time
_IMAGES, _PLANES = any_c_array(4), any_c_array(3)
_PAIR, _OUT = "UniTuple(int64, 2)", "float32[:, :, :, ::1]"

Four = tuple[Any, Any, Any, Any]


class Winograd:
    """A faster equivalent of the im2col convolution, for channels in multiples of 16."""

    def __init__(self, matrices: Array, window: Window) -> None:
        self.window = window
        self.filters = (_FILTERS @ matrices.reshape(9, -1)).reshape(16, -1, matrices.shape[2])

    def forward(self, images: Array, bias: Array | None, out: Array) -> None:
        bias = np.zeros(out.shape[3], float32) if bias is None else np.array(bias, float32)
        _forward(images, self.filters, bias, self.window.padding, out)

    def backward(
        self, images: Array, delta: Array, filters_delta: Array | None, images_delta: Array | None
    ) -> None:
        filters_t = self.filters.mT.copy()
        _backward(images, filters_t, delta, self.window.padding, filters_delta, images_delta)

    def matrices_delta(self, filters_delta: Array) -> Array:
        return _FILTERS.T @ filters_delta.reshape(16, -1)


# The transforms along one axis. Each `gather` is the transpose of its `spread`.


@inlined
def _spread_input(x: Four) -> Four:
    return vsub(x[0], x[2]), vadd(x[1], x[2]), vsub(x[2], x[1]), vsub(x[3], x[1])


@inlined
def _gather_input(p: Four) -> Four:
    return p[0], vsub(vsub(p[1], p[2]), p[3]), vsub(vadd(p[1], p[2]), p[0]), p[3]


@inlined
def _spread_output(first: Any, second: Any) -> Four:
    return first, vadd(first, second), vsub(first, second), second


@inlined
def _gather_output(p: Four) -> tuple[Any, Any]:
    return vadd(vadd(p[0], p[1]), p[2]), vadd(vsub(p[1], p[2]), p[3])


@inlined
def _four(addresses: Array, first: int, offset: int) -> Four:
    a, b, c, d = addresses[first], addresses[first + 1], addresses[first + 2], addresses[first + 3]
    return load(a + offset), load(b + offset), load(c + offset), load(d + offset)


@inlined
def _store_column(addresses: Array, column: int, offset: int, values: Four) -> None:
    for row in range(4):
        store(addresses[4 * row + column] + offset, values[row])


@kernel
def _spread_inputs(pixels: Array, planes: Array, channels: int) -> None:
    """Here and below, `pixels` and `planes` hold the addresses of one square's channels."""
    for at in range(0, channels * FLOAT, LINE):
        a, b = _spread_input(_four(pixels, 0, at)), _spread_input(_four(pixels, 4, at))
        c, d = _spread_input(_four(pixels, 8, at)), _spread_input(_four(pixels, 12, at))
        for j in range(4):
            _store_column(planes, j, at, _spread_input((a[j], b[j], c[j], d[j])))


@kernel
def _add_to_inputs(planes: Array, pixels: Array, channels: int) -> None:
    for at in range(0, channels * FLOAT, LINE):
        a, b = _gather_input(_four(planes, 0, at)), _gather_input(_four(planes, 4, at))
        c, d = _gather_input(_four(planes, 8, at)), _gather_input(_four(planes, 12, at))
        for j in range(4):
            column = _gather_input((a[j], b[j], c[j], d[j]))
            for i in range(4):
                store(pixels[4 * i + j] + at, vadd(load(pixels[4 * i + j] + at), column[i]))


@kernel
def _spread_outputs(pixels: Array, planes: Array, channels: int) -> None:
    for at in range(0, channels * FLOAT, LINE):
        x = _four(pixels, 0, at)
        a, b = _spread_output(x[0], x[1]), _spread_output(x[2], x[3])
        for j in range(4):
            _store_column(planes, j, at, _spread_output(a[j], b[j]))


@kernel
def _gather_outputs(planes: Array, bias: int, pixels: Array, channels: int) -> None:
    for at in range(0, channels * FLOAT, LINE):
        a, b = _gather_output(_four(planes, 0, at)), _gather_output(_four(planes, 4, at))
        c, d = _gather_output(_four(planes, 8, at)), _gather_output(_four(planes, 12, at))
        for j in range(2):
            above, below = _gather_output((a[j], b[j], c[j], d[j]))
            store(pixels[j] + at, vadd(above, load(bias + at)))
            store(pixels[2 + j] + at, vadd(below, load(bias + at)))


@kernel
def _locate(
    images: Array, square: int, grid: Pair, padding: Pair, side: int, margin: Array, pixels: Array
) -> None:
    """Fill `pixels` with the addresses of a square's; those outside the image get `margin`'s."""
    _, height, width, channels = images.shape
    image, place = divmod(square, grid[0] * grid[1])
    top, left = place // grid[1] * 2 - padding[0], place % grid[1] * 2 - padding[1]
    for y in range(top, top + side):
        for x in range(left, left + side):
            address = int64(margin.ctypes.data)
            if 0 <= y < height and 0 <= x < width:
                number = (image * height + y) * width + x
                address = int64(images.ctypes.data) + number * channels * FLOAT
            pixels[(y - top) * side + x - left] = address


@kernel
def _planes(channels: int) -> tuple[Array, Array]:
    """Memory for 16 planes, and each square's addresses in it.

    The stride has a spare cache line, so that it is not a power of two.
    """
    stride = _SQUARES * channels * FLOAT + LINE
    memory, addresses = np.empty(16 * stride + LINE, np.uint8), np.empty((_SQUARES, 16), int64)
    start = -(-int64(memory.ctypes.data) // LINE) * LINE
    for square, plane in np.ndindex(_SQUARES, 16):
        addresses[square, plane] = start + plane * stride + square * channels * FLOAT
    return memory, addresses


@inlined
def _matrix(address: int, columns: int) -> Matrix:
    return int64(address), columns * FLOAT, FLOAT


@kernel(signature=f"void({_IMAGES}, {_PLANES}, {any_c_array(1)}, {_PAIR}, {_OUT})")
def _forward(images: Array, filters: Array, bias: Array, padding: Pair, out: Array) -> None:
    memory, scratch, zeros = workspace()
    _, depth, width = filters.shape
    (input_memory, inputs), (output_memory, outputs) = _planes(depth), _planes(width)
    blank, spare, pixels = np.zeros(depth, float32), np.empty(width, float32), np.empty(16, int64)
    grid = (out.shape[1] + 1) // 2, (out.shape[2] + 1) // 2
    squares = len(out) * grid[0] * grid[1]
    for first in range(0, squares, _SQUARES):
        count = min(_SQUARES, squares - first)
        for n in range(count):
            _locate(images, first + n, grid, padding, 4, blank, pixels)
            _spread_inputs(pixels, inputs[n], depth)
        for p in range(16):
            a, b = _matrix(inputs[0, p], depth), _matrix(filters[p].ctypes.data, width)
            gemm(
                a, b, zeros, NO_FLOOR, _matrix(outputs[0, p], width), (count, depth, width), scratch
            )
        for n in range(count):
            _locate(out, first + n, grid, (0, 0), 2, spare, pixels)
            _gather_outputs(outputs[n], int64(bias.ctypes.data), pixels, width)
    memory[0] = input_memory[0] = output_memory[0] = blank[0] = spare[0] = 0  # keeps them alive


@kernel(
    signature=f"void({_IMAGES}, {_PLANES}, {_IMAGES}, {_PAIR}, "
    f"optional(float32[:, :, ::1]), optional({_OUT}))"
)
def _backward(
    images: Array,
    filters_t: Array,
    delta: Array,
    padding: Pair,
    filters_delta: Array | None,
    images_delta: Array | None,
) -> None:
    """`filters_t` is each plane's filters, transposed."""
    memory, scratch, zeros = workspace()
    _, width, depth = filters_t.shape
    (input_memory, inputs), (output_memory, outputs) = _planes(depth), _planes(width)
    blank, spare = np.zeros(max(depth, width), float32), np.zeros(depth, float32)
    pixels, grid = np.empty(16, int64), ((delta.shape[1] + 1) // 2, (delta.shape[2] + 1) // 2)
    squares = len(delta) * grid[0] * grid[1]
    if images_delta is not None:
        images_delta.reshape(-1)[:] = 0
    for first in range(0, squares, _SQUARES):
        count = min(_SQUARES, squares - first)
        for n in range(count):
            _locate(delta, first + n, grid, (0, 0), 2, blank, pixels)
            _spread_outputs(pixels, outputs[n], width)
        if filters_delta is not None:
            for n in range(count):
                _locate(images, first + n, grid, padding, 4, blank, pixels)
                _spread_inputs(pixels, inputs[n], depth)
            for p in range(16):
                a, b = transposed(_matrix(inputs[0, p], depth)), _matrix(outputs[0, p], width)
                total = _matrix(filters_delta[p].ctypes.data, width)
                gemm(a, b, total, NO_FLOOR, total, (depth, count, width), scratch)
        if images_delta is not None:
            for p in range(16):
                a, b = _matrix(outputs[0, p], width), _matrix(filters_t[p].ctypes.data, depth)
                shape = count, width, depth
                gemm(a, b, zeros, NO_FLOOR, _matrix(inputs[0, p], depth), shape, scratch)
            for n in range(count):
                _locate(images_delta[:], first + n, grid, padding, 4, spare, pixels)
                _add_to_inputs(inputs[n], pixels, depth)
    memory[0] = input_memory[0] = output_memory[0] = blank[0] = spare[0] = 0  # keeps them alive
