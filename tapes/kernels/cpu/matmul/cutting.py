"""Cutting a product's result into parts for threads. No sum is ever cut."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tapes.devices import Array

_WORTH_A_THREAD = 1 << 20  # multiplications: some ten microseconds
# What it costs to pack and to read a part's operands and to write it, as more of each size.
_MORE_ROWS, _MORE_COLUMNS, _MORE_DEPTH = 12, 12, 4


class Cut(NamedTuple):
    """The size of a part, the number of parts in the whole stack, and how many share them."""

    rows: int
    columns: int
    parts: int
    threads: int


@functools.lru_cache(1024)
def plan(shape: tuple[int, ...], depth: int, threads: int, lanes: int) -> tuple[int, Array] | None:
    """How many of the threads to use, and the best `Cut` as an array; or None if one will do."""
    *stack, rows, columns = shape
    matrices = math.prod(stack)

    def work(height: int, width: int) -> int:
        return (height + _MORE_ROWS) * (width + _MORE_COLUMNS) * (depth + _MORE_DEPTH)

    def cut(down: int, across: int) -> Cut:
        height = -(-rows // down)
        width = min(-(-columns // (across * lanes)) * lanes, columns)
        parts = matrices * -(-rows // height) * -(-columns // width)
        return Cut(height, width, parts, min(parts, threads))

    if (threads := min(threads, matrices * work(rows, columns) // _WORTH_A_THREAD)) < 2:
        return None
    options = (
        cut(down, across) for down in range(1, threads + 1) for across in (1, threads // down)
    )
    best = min(options, key=lambda x: -(-x.parts // x.threads) * work(x.rows, x.columns))
    return (best.threads, np.array(best, np.int64)) if best.threads > 1 else None
