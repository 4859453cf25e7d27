"""Dropout and the delta of ReLU, each in one pass."""

from typing import Any

import numpy as np
from numpy import uint32

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.kernels import masks
from tapes.kernels.cpu.operands import any_c_array, operand
from tapes.kernels.masks import Key, threshold_and_gain

# As in `masks`. They are repeated because Numba's cache would miss a change to that file.
_FIRST, _SECOND = uint32(0x85EBCA6B), uint32(0xC2B2AE35)


@masks.drop.register_cpu
def drop(x: Array, p: float, key: Key) -> Array:
    out = np.empty(x.size, np.float32)
    threshold, gain = threshold_and_gain(p)
    _drop_loop(operand(x, -1), uint32(key[0]), uint32(key[1]), threshold, np.float32(gain), out)
    return out.reshape(x.shape)


@masks.where_positive.register_cpu
def where_positive(delta: Array, y: Array) -> Array:
    if not y.flags.c_contiguous:  # walk memory in order, as maps are channels-last
        order = np.argsort(y.strides)[::-1]
        out = where_positive(delta.transpose(order), np.ascontiguousarray(y.transpose(order)))
        return out.transpose(np.argsort(order))
    out = np.empty(y.shape, np.float32)
    _where_positive_loop(delta.ravel(), y.ravel(), out.ravel())
    return out


@kernel(signature=f"void({any_c_array(1)}, {any_c_array(1)}, float32[::1])")
def _where_positive_loop(delta: Array, y: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = delta[i] * (np.float32(1) if y[i] > 0 else np.float32(0))


@kernel
def _drop_loop(x: Array, low: Any, high: Any, threshold: Any, gain: Any, out: Array) -> None:
    # Numba widens every result to 64 bits, hence the casts.
    for i in range(len(x)):
        bits = uint32(uint32(i) ^ low)
        bits = uint32(uint32(bits ^ (bits >> 16)) * _FIRST)
        bits = uint32(uint32(bits ^ (bits >> 13)) * _SECOND + high)
        bits = uint32(uint32(bits ^ (bits >> 16)) * _FIRST)
        out[i] = x[i] * (gain if bits >= threshold else np.float32(0))
