"""The loops of dropout and ReLU. This module imports Numba, so import it late."""

from typing import Any

import numpy as np
from numpy import float32, uint64

from tapes.devices import Array
from tapes.devices.formulas import LANE, vectorized
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH
from tapes.kernels import masks
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, address_of, load_up_to, store_up_to

_IN, _OUT = any_c_array(1), "float32[::1]"
_GRAIN = 1 << 15  # elements

_counters = vectorized(lambda first, step: (first + step * LANE).view(np.float32))
_gains = vectorized(
    lambda counters, low, high, threshold, gain: np.where(
        masks.hashed(counters.view(np.uint32), low, high) >= threshold, gain, 0
    )
)


@inlined
def dropout_gains(first: int, step: int, key: tuple[int, int], threshold: int, gain: Any) -> Any:
    """0 or `gain`, for 16 elements whose positions go up by `step`."""
    return _gains(_counters(first, step), key[0], key[1], threshold, gain)


@inlined
def _drop_range(
    first: int, last: int, x: Array, key: tuple[int, int], threshold: int, gain: float32, out: Array
) -> None:
    for i in range(first * WIDTH, last * WIDTH, WIDTH):
        given = load_up_to(address_of(x) + i * FLOAT, len(x) - i)
        gains = dropout_gains(i, 1, key, threshold, gain)
        store_up_to(address_of(out) + i * FLOAT, given * gains, len(x) - i)


@kernel(signature=f"void({_IN}, UniTuple(int64, 2), int64, float32, {_OUT})")
def drop(x: Array, key: tuple[int, int], threshold: int, gain: float32, out: Array) -> None:
    parallel_for(_drop_range, -(-len(x) // WIDTH), _GRAIN // WIDTH, (x, key, threshold, gain, out))


@inlined
def _gate_range(first: int, last: int, x: Array, delta: Array, is_delta: bool, out: Array) -> None:
    if is_delta:
        for i in range(uint64(first), uint64(last)):
            out[i] = delta[i] * (float32(1) if x[i] > 0 else float32(0))
    else:
        for i in range(uint64(first), uint64(last)):
            out[i] = float32(0) if x[i] < 0 else x[i]


@kernel(signature=f"void({_IN}, {_IN}, boolean, {_OUT})")
def gate(x: Array, delta: Array, is_delta: bool, out: Array) -> None:
    """The ReLU of `x`; or if `is_delta`, `delta` where `x` is positive."""
    parallel_for(_gate_range, len(x), _GRAIN, (x, delta, is_delta, out))
