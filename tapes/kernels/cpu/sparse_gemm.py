"""Matrix products that pass over the zeros of the left operand, of which a ReLU leaves one in two.

Each row's other elements are listed first. A term then costs a little more than one in `tiles`, as
it loads its own line of the right operand. A zero that is passed over adds nothing, even where
it meets an infinity or a NaN. This module imports Numba, so import it late.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined
from tapes.devices.simd import (
    WIDTH,
    at_least,
    load,
    load_splat,
    load_word,
    multiply_add,
    plus,
    prefetch,
    splat,
    store,
    store_word,
)
from tapes.kernels.cpu.gemm import FLOAT, LINE, NO_FLOOR, Matrix, pack_panels, part

_WIDE = 4 * WIDTH  # eight 256-bit sums, which keeps both of a core's adders busy
_DEEPEST = 96  # of a block, so that its part of the right operand stays in the first cache
_TALLEST = 256  # of a block, so that its lists stay in the second
_TERM = 2 * FLOAT  # in a list: an element, and where in a panel its line is
_SAMPLES, _LEAST_ZEROS = 128, 48
_MAGNITUDE = 0x7FFFFFFF


@inlined
def columns_that_gain(a: Matrix, shape: tuple[int, int, int]) -> int:
    """How many of a product's first columns to compute here, judged by a sample of `a`."""
    (rows, depth, columns), zeros = shape, 0
    if rows < _WIDE or columns < 2 * _WIDE:  # too few to repay the packing, or the listing
        return 0
    for n in range(_SAMPLES):
        zeros += load_word(part(a, n // 8 * 37 % rows, n * 5 % depth)[0]) & _MAGNITUDE == 0
    return columns // _WIDE * _WIDE if zeros >= _LEAST_ZEROS else 0


@inlined
def _list_terms(a: Matrix, rows: int, depth: int, at: int, ends: Array) -> None:
    """A zero is written like the rest and then written over, as a branch would be a coin toss."""
    for i in range(rows):
        for k in range(depth):
            bits = load_word(part(a, i, k)[0])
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
        s0 = multiply_add(element, load(line), s0)
        s1 = multiply_add(element, load(line + panel), s1)
        s2 = multiply_add(element, load(line + 2 * panel), s2)
        s3 = multiply_add(element, load(line + 3 * panel), s3)
        at += _TERM
    for n, sums in enumerate((s0, s1, s2, s3)):
        store(out + n * LINE, at_least(plus(sums, load(addend + n * LINE)), splat(floor)))


@inlined
def multiply_without_zeros(
    a: Matrix,
    b: Matrix,
    addend: Matrix,
    floor: float32,
    out: Matrix,
    shape: tuple[int, int, int],
    room: int,
) -> None:
    """As `tiles.multiply`, for columns that are a multiple of `_WIDE`."""
    rows, depth, columns = shape
    deep = -(-depth // (-(-depth // _DEEPEST) * 8)) * 8
    memory, ends = np.empty((_TALLEST * deep + 1) * _TERM, np.uint8), np.empty(_TALLEST, int64)
    lists = int64(memory.ctypes.data)
    for top in range(0, rows, _TALLEST):
        height = min(_TALLEST, rows - top)
        for k in range(0, depth, deep):
            length, start = min(deep, depth - k), out if k else addend
            least = floor if k + deep >= depth else NO_FLOOR
            _list_terms(part(a, top, k), height, length, lists, ends)
            for j in range(0, columns, _WIDE):
                pack_panels(part(b, k, j), length, _WIDE, room)
                for i in range(height):
                    target = part(out, top + i, j)[0]
                    for n in range(4):
                        prefetch(target + 2 * out[1] + n * LINE)
                    terms = ends[i - 1] if i else lists, ends[i]
                    source = part(start, top + i, j)[0]
                    _multiply_row(terms, room, length * LINE, source, least, target)
    memory[0] = 0  # Numba would free it after its last use
