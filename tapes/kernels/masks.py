"""Zeroing some elements: dropout, and ReLU and its delta."""

import math
from typing import Any

import numpy as np
from numpy import uint32

from tapes.devices import Array, array_module
from tapes.kernels.routine import FLOAT32, Routine

Key = tuple[int, ...]

# The multipliers of MurmurHash3's finaliser.
_FIRST, _SECOND = uint32(0x85EBCA6B), uint32(0xC2B2AE35)


@Routine
def drop(x: Array, p: float, key: Key) -> Array:
    """Zero a fraction `p` of `x`, chosen by `key` and position alone, and scale up the rest.

    The mask is a hash of a counter, so every device makes the same one, and none is uploaded.
    """
    counters = array_module(x).arange(math.prod(x.shape), dtype=uint32)
    bits = hashed(counters, uint32(key[0]), uint32(key[1]))
    threshold, gain = threshold_and_gain(p)
    return x * ((bits >= threshold).astype(x.dtype) * gain).reshape(x.shape)


@Routine
def drop_channels(pixels: Array, p: float, key: Key) -> Array:
    """`drop` with one choice for each sample and channel of `(N, pixels, C)`."""
    ones = array_module(pixels).ones((len(pixels), 1, pixels.shape[2]), pixels.dtype)
    return pixels * drop(ones, p, key)


def hashed(counters: Array, low: Any, high: Any) -> Array:
    """32 random bits for each counter, under a key of two uint32s."""
    bits = counters ^ low
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND + high
    return (bits ^ (bits >> 16)) * _FIRST


@Routine
def rectify(x: Array) -> Array:
    """`max(x, 0)`. In float32, NaN and -0.0 stay, as they do under the GEMM's floor."""
    if x.dtype == FLOAT32:
        return np.where(x < 0, 0, x)
    return x.clip(0, math.inf if x.dtype.kind == "f" else None)  # NumPy's quickest way to it


@Routine
def where_positive(delta: Array, y: Array) -> Array:
    """`delta` where `y` is positive, and elsewhere 0 whatever the delta is."""
    return np.where(y > 0, delta, 0)


def threshold_and_gain(p: float) -> tuple[uint32, float]:
    return uint32(p * 0xFFFFFFFF), 1 / (1 - p) if p < 1 else 0.0
