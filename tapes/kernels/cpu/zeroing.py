"""The loops of dropout and ReLU. This module imports Numba, so import it late."""

from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.formulas import LANE, vectorized
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH
from tapes.kernels import masks
from tapes.kernels.cpu.masks import Dropout
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, address_of, line_start, load_up_to, store_up_to

_IN, _OUT = any_c_array(1), "float32[::1]"
_GRAIN = 1 << 15  # elements

DROPOUT = "Tuple((int64, int64, int64, float32))"

_rectify, _where_positive = vectorized(masks.rectify.plain), vectorized(masks.where_positive.plain)
_counters = vectorized(lambda first, step: (first + step * LANE).view(np.float32))
_gains = vectorized(
    lambda counters, low, high, threshold, gain: np.where(
        masks.hashed(counters.view(np.uint32), low, high) >= threshold, gain, 0
    )
)


@inlined
def dropout_gains(first: int, step: int, dropout: Dropout) -> Any:
    """0 or `gain`, for 16 elements whose positions go up by `step`."""
    return _gains(_counters(first, step), *dropout)


@inlined
def _drop_range(first: int, last: int, x: Array, dropout: Dropout, out: Array) -> None:
    _, places, channels = x.shape
    vectors = -(-channels // WIDTH)
    for row in range(first // vectors, -(-last // vectors)):
        position = row // places * places * channels + row % places
        start, stop = max(first - row * vectors, 0), min(last - row * vectors, vectors)
        for j in range(start * WIDTH, stop * WIDTH, WIDTH):
            at, gains = (
                (row * channels + j) * FLOAT,
                dropout_gains(position + j * places, places, dropout),
            )
            given = load_up_to(address_of(x) + at, channels - j)
            store_up_to(address_of(out) + at, given * gains, channels - j)


@kernel(signature=f"void({any_c_array(3)}, {DROPOUT}, {_OUT})")
def drop(x: Array, dropout: Dropout, out: Array) -> None:
    """Positions are counted with the last two axes of `x` swapped, as in channels-last maps."""
    vectors = x.shape[0] * x.shape[1] * -(-x.shape[2] // WIDTH)
    parallel_for(_drop_range, vectors, _GRAIN // WIDTH, (x, dropout, out))


@inlined
def _gate_range(first: int, last: int, x: Array, delta: Array, is_delta: bool, out: Array) -> None:
    middle = line_start(out, first, last)
    for start, stop in (first, middle), (middle, last):
        for i in range(start, stop, WIDTH):
            at, count = i * FLOAT, stop - i
            value = load_up_to(address_of(x) + at, count)
            if is_delta:
                value = _where_positive(load_up_to(address_of(delta) + at, count), value)
            else:
                value = _rectify(value)
            store_up_to(address_of(out) + at, value, count)


@kernel(signature=f"void({_IN}, {_IN}, boolean, {_OUT})")
def gate(x: Array, delta: Array, is_delta: bool, out: Array) -> None:
    """The ReLU of `x`; or if `is_delta`, `delta` where `x` is positive."""
    parallel_for(_gate_range, len(x), _GRAIN, (x, delta, is_delta, out))
