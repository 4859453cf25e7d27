"""Zeroing some elements: dropout, and ReLU and its delta."""

import math
from typing import Any

import numpy as np
from numpy import uint32

from tapes.devices import Array, array_module
from tapes.devices.jit import kernel
from tapes.kernels.routine import Routine, any_c_array, operand

Key = tuple[int, ...]

# The multipliers of MurmurHash3's finaliser.
_FIRST, _SECOND = uint32(0x85EBCA6B), uint32(0xC2B2AE35)


@Routine
def drop(x: Array, p: float, key: Key) -> Array:
    """Zero a share `p` of `x`, chosen by `key` and position alone, and scale up the rest.

    The mask is a hash of a counter, so every device makes the same one, and none is uploaded.
    """
    counters = array_module(x).arange(math.prod(x.shape), dtype=uint32)
    bits = counters ^ uint32(key[0])
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND + uint32(key[1])
    bits = (bits ^ (bits >> 16)) * _FIRST
    threshold, gain = threshold_and_gain(p)
    return x * ((bits >= threshold).astype(x.dtype) * gain).reshape(x.shape)


@drop.register
def _drop(x: Array, p: float, key: Key) -> Array:
    out = np.empty(x.size, np.float32)
    threshold, gain = threshold_and_gain(p)
    _drop_loop(operand(x, -1), uint32(key[0]), uint32(key[1]), threshold, np.float32(gain), out)
    return out.reshape(x.shape)


@Routine
def rectify(x: Array) -> Array:
    """`max(x, 0)`."""
    return x.clip(0, math.inf if x.dtype.kind == "f" else None)  # NumPy's quickest way to it


@Routine
def where_positive(delta: Array, y: Array) -> Array:
    """`delta * (y > 0)`."""
    return delta * (y > 0)


@where_positive.register
def _where_positive(delta: Array, y: Array) -> Array:
    if not y.flags.c_contiguous:  # walk memory in order, as maps are channels-last
        order = np.argsort(y.strides)[::-1]
        out = _where_positive(delta.transpose(order), np.ascontiguousarray(y.transpose(order)))
        return out.transpose(np.argsort(order))
    out = np.empty(y.shape, np.float32)
    _where_positive_loop(delta.ravel(), y.ravel(), out.ravel())
    return out


@kernel(signature=f"void({any_c_array(1)}, {any_c_array(1)}, float32[::1])")
def _where_positive_loop(delta: Array, y: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = delta[i] * (np.float32(1) if y[i] > 0 else np.float32(0))


def threshold_and_gain(p: float) -> tuple[uint32, float]:
    return uint32(p * 0xFFFFFFFF), 1 / (1 - p) if p < 1 else 0.0


@kernel
def _drop_loop(x: Array, low: Any, high: Any, threshold: Any, gain: Any, out: Array) -> None:
    # Numba widens every result to 64 bits, hence the casts.
    for i in range(len(x)):
        bits = uint32(uint32(i) ^ low)
        bits = uint32(uint32(bits ^ (bits >> 16)) * _FIRST)
        bits = uint32(uint32(bits ^ (bits >> 13)) * _SECOND + high)
        bits = uint32(uint32(bits ^ (bits >> 16)) * _FIRST)
        out[i] = x[i] * (gain if bits >= threshold else np.float32(0))
