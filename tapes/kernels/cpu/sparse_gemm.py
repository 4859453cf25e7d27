"""A GEMM that skips the zeros of the left operand: after a ReLU, about half of its elements.

Each row's non-zeros are listed first. A term then costs a little more than one in `gemm`, as it
loads its own line of the right operand. A skipped zero adds nothing, even where it would multiply
an infinity or a NaN. This module imports Numba, so import it late.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined
from tapes.devices.simd import (
    WIDTH,
    fma,
    load,
    load_splat,
    load_word,
    prefetch,
    splat,
    store,
    store_word,
    vadd,
    vmax,
)
from tapes.kernels.cpu.gemm import FLOAT, LINE, NO_FLOOR, Matrix, pack_panels, submatrix

_BLOCK_COLUMNS = 4 * WIDTH  # eight 256-bit sums, which keeps both of a core's adders busy
_BLOCK_DEPTH = 96  # so that a block's part of the right operand stays in the L1 cache
_BLOCK_ROWS = 256  # so that a block's lists stay in L2
_TERM = 2 * FLOAT  # in a list: an element, and where in a panel its line is
_SAMPLES, _LEAST_ZEROS = 128, 48
_MAGNITUDE = 0x7FFFFFFF


@inlined
def sparse_columns(a: Matrix, shape: tuple[int, int, int]) -> int:
    """How many of a product's first columns to compute here, judged by a sample of `a`."""
    (rows, depth, columns), zeros = shape, 0
    if rows < _BLOCK_COLUMNS or columns < 2 * _BLOCK_COLUMNS:  # not worth packing and listing
        return 0
    for n in range(_SAMPLES):
        zeros += load_word(submatrix(a, n // 8 * 37 % rows, n * 5 % depth)[0]) & _MAGNITUDE == 0
    return columns // _BLOCK_COLUMNS * _BLOCK_COLUMNS if zeros >= _LEAST_ZEROS else 0


@inlined
def _list_terms(a: Matrix, rows: int, depth: int, at: int, ends: Array) -> None:
    """A zero is written like the rest and then overwritten, as a branch would be unpredictable."""
    for i in range(rows):
        for k in range(depth):
            bits = load_word(submatrix(a, i, k)[0])
            store_word(at, bits)
            store_word(at + FLOAT, k * LINE)
            at += _TERM * (bits & _MAGNITUDE != 0)
        ends[i] = at


@inlined
def _multiply_row(
    terms: tuple[int, int], panels: int, panel: int, addend: int, floor: float32, out: int
) -> None:
    at, end = terms
    s0 = s1 = s2 = s3 = splat(0)
    while at != end:
        element, line = load_splat(at), panels + load_word(at + FLOAT)
        s0 = fma(element, load(line), s0)
        s1 = fma(element, load(line + panel), s1)
        s2 = fma(element, load(line + 2 * panel), s2)
        s3 = fma(element, load(line + 3 * panel), s3)
        at += _TERM
    for n, sums in enumerate((s0, s1, s2, s3)):
        store(out + n * LINE, vmax(vadd(sums, load(addend + n * LINE)), splat(floor)))


@inlined
def sparse_gemm(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: float32,
    out: Matrix,
    shape: tuple[int, int, int],
    scratch: int,
) -> None:
    """As `gemm`, for columns that are a multiple of `_BLOCK_COLUMNS`."""
    rows, depth, columns = shape
    block_depth = -(-depth // (-(-depth // _BLOCK_DEPTH) * 8)) * 8
    memory, ends = (
        np.empty((_BLOCK_ROWS * block_depth + 1) * _TERM, np.uint8),
        np.empty(_BLOCK_ROWS, int64),
    )
    lists = int64(memory.ctypes.data)
    for top in range(0, rows, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, rows - top)
        for k in range(0, depth, block_depth):
            length, start = min(block_depth, depth - k), out if k else addend
            least = floor if k + block_depth >= depth else NO_FLOOR
            _list_terms(submatrix(a, top, k), height, length, lists, ends)
            for j in range(0, columns, _BLOCK_COLUMNS):
                pack_panels(submatrix(b, k, j), length, _BLOCK_COLUMNS, scratch)
                for i in range(height):
                    target = submatrix(out, top + i, j)[0]
                    for n in range(4):
                        prefetch(target + 2 * out[1] + n * LINE)
                    terms = ends[i - 1] if i else lists, ends[i]
                    source = submatrix(start, top + i, j)[0]
                    _multiply_row(terms, scratch, length * LINE, source, least, target)
    memory[0] = 0  # Numba would free it after its last use
