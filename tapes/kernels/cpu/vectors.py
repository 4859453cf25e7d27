"""What the kernels that walk along rows share. This module imports Numba, so import it late.

A row is summed in 16 lanes, which are then added in a fixed tree, on any processor.
"""

from typing import Any

import numpy as np
from numba import types
from numpy import float32, int64

from tapes.devices import Array, lanes
from tapes.devices.formulas import LANE, vectorized
from tapes.devices.jit import inlined
from tapes.devices.simd import (
    WIDTH,
    Address,
    Vector,
    instruction,
    load,
    load_first,
    store,
    store_first,
)

FLOAT = 4
LINE = WIDTH * FLOAT
MINUS_INFINITY = float32(-np.inf)

exp = vectorized(np.exp)
log = vectorized(np.log)
sqrt = vectorized(np.sqrt)
keep_zeros = vectorized(lanes.keep_zeros)


@vectorized
def sum_of_lanes(x: Any) -> Any:
    """In every lane."""
    for distance in 8, 4, 2, 1:
        x = x + x.take(LANE ^ distance)
    return x


@vectorized
def max_of_lanes(x: Any) -> Any:
    """In every lane. A NaN may be missed."""
    for distance in 8, 4, 2, 1:
        other = x.take(LANE ^ distance)
        x = np.where(x < other, other, x)
    return x


@vectorized
def first_or(x: Any, count: Any, fill: Any) -> Any:
    """The first `count` lanes of `x`, and then `fill`."""
    return np.where(count > LANE, x, fill)


@inlined
def address_of(array: Array) -> Any:
    return int64(array.ctypes.data)


@inlined
def load_up_to(address: int, count: int) -> Any:
    """Masked moves are slow on AVX2, so a whole vector avoids them."""
    return load(address) if count >= WIDTH else load_first(address, count)


@inlined
def store_up_to(address: int, value: Any, count: int) -> None:
    if count >= WIDTH:
        store(address, value)
    else:
        store_first(address, value, count)


@inlined
def store_before(end: int, address: int, value: Any) -> None:
    """Like `store_up_to`, where what follows the row's end, up to `end`, is yet to be written."""
    store_up_to(address, value, (end - address) >> 2)


@instruction(types.void(Address, Vector))
def store_lane(builder: Any, address: Any, value: Any) -> None:
    """Store the first lane alone."""
    first = builder.extract_element(value, address.type(0))
    builder.store(first, builder.inttoptr(address, first.type.as_pointer()), align=1)


@inlined
def head_and_tail(width: int) -> tuple[int, int]:
    """The bytes of a row before its last vector, and the 1 to 16 elements in that one."""
    whole = (width - 1) >> 4
    return whole * LINE, width - whole * WIDTH
